//! The one error type.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

/// The result of a call into this library.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, for a program to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// This rank's own arguments are wrong. No buffer has changed, and the communicator still works.
    InvalidArgument,
    /// The ranks' calls differ. No buffer has changed, and the communicator still works.
    Mismatch,
    /// A wait passed its deadline. Further calls on the communicator fail at once.
    Timeout,
    /// A rank that the call needs has exited, failed or aborted. Further calls fail at once.
    PeerLost,
    /// This build or machine cannot do what was asked.
    Unsupported,
    /// The job could not be started: the environment is wrong, or the ranks could not meet.
    Launch,
    /// The system, MPI, NCCL or CUDA failed, or this rank aborted the communicator.
    Backend,
}

/// A failure, with its [kind](Error::kind) and the [ranks](Error::ranks) that it points to.
///
/// The message names the operation, its label and this rank, and says what was expected and found.
#[derive(Clone, thiserror::Error)]
#[error("{0}")]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    ranks: Vec<usize>,
    cause: String,
    /// The call that failed, and the rank that made it.
    call: Option<(String, usize)>,
    deadline: Option<Duration>,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks at fault, counted within the communicator: those that differ from the most common
    /// call, did not arrive, or were lost. Empty if the error points to no rank.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }

    /// An error with this message, for your own implementation of `AsyncCommunicator`.
    #[cold]
    pub fn new(kind: ErrorKind, cause: impl Display) -> Self {
        let cause = cause.to_string();
        Self(Arc::new(Details { kind, ranks: Vec::new(), cause, call: None, deadline: None }))
    }

    #[doc(hidden)]
    pub fn invalid(cause: impl Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, cause)
    }

    #[doc(hidden)]
    pub fn backend(cause: impl Display) -> Self {
        Self::new(ErrorKind::Backend, cause)
    }

    #[doc(hidden)]
    pub fn with_ranks(self, ranks: impl IntoIterator<Item = usize>) -> Self {
        self.edit(|details| details.ranks = ranks.into_iter().collect())
    }

    /// Adds a remark, such as what to do about it.
    #[doc(hidden)]
    pub fn with_note(self, note: impl Display) -> Self {
        self.edit(|details| details.cause = format!("{}; {note}", details.cause))
    }

    pub(crate) fn with_deadline(self, deadline: Duration) -> Self {
        self.edit(|details| details.deadline = Some(deadline))
    }

    /// Names the call that failed, unless one is named already.
    pub(crate) fn in_call(self, call: &dyn Display, rank: usize) -> Self {
        self.edit(|details| _ = details.call.get_or_insert_with(|| (call.to_string(), rank)))
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

impl Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((call, rank)) = &self.call else { return f.write_str(&self.cause) };
        let late = self.deadline.map(|limit| format!("timed out after {} s ", limit.as_secs_f64()));
        // In one piece: stderr has no buffer, and ranks tend to fail at the same moment.
        f.write_str(&format!("{call} {}on rank {rank}: {}", late.unwrap_or_default(), self.cause))
    }
}

// `main` prints a returned error with `Debug`, so that must read well too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{:?}: {self}", self.kind()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_written_in_one_piece() {
        struct Pieces(usize);
        impl fmt::Write for Pieces {
            fn write_str(&mut self, _: &str) -> fmt::Result {
                self.0 += 1;
                Ok(())
            }
        }
        let (error, mut pieces) = (Error::backend("no").in_call(&"barrier", 0), Pieces(0));
        fmt::write(&mut pieces, format_args!("{error}{error:?}")).unwrap();
        assert_eq!(pieces.0, 2);
    }

    #[test]
    fn the_innermost_call_is_the_one_named() {
        let error = Error::new(ErrorKind::Timeout, "rank 5 has not arrived")
            .with_deadline(Duration::from_secs(30))
            .in_call(&"barrier", 0)
            .in_call(&"split", 1);
        let expected = "barrier timed out after 30 s on rank 0: rank 5 has not arrived";
        assert_eq!(error.to_string(), expected);
    }
}
