//! The one error type.

use std::fmt::{self, Display};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

/// The result of a call into this library.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, for a program to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// This rank's own arguments are wrong. No buffer has changed, and the communicator still
    /// works.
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
/// Where the system or another library gave an error of its own, that error is the
/// [`source`](std::error::Error::source), and the message quotes that error too.
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct Error(Arc<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    ranks: Vec<usize>,
    cause: String,
    /// The call that failed, and the rank that made it.
    call: Option<(String, usize)>,
    /// For a timeout, the time limit that was exceeded.
    deadline: Option<Duration>,
    /// See [`Error::hops`].
    hops: u8,
    /// The underlying error. It is never changed, so a panic cannot leave it inconsistent.
    source: Option<Arc<AssertUnwindSafe<Source>>>,
}

type Source = Box<dyn std::error::Error + Send + Sync>;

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

    /// An error with this message, for your own operations or implementation of
    /// `AsyncCommunicator`.
    #[cold]
    pub fn new(kind: ErrorKind, cause: impl Display) -> Self {
        Self(Arc::new(Details {
            kind,
            ranks: Vec::new(),
            cause: cause.to_string(),
            call: None,
            deadline: None,
            hops: 0,
            source: None,
        }))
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
    pub fn launch(cause: impl Display) -> Self {
        Self::new(ErrorKind::Launch, cause)
    }

    /// Sets the [ranks](Error::ranks) at fault.
    #[must_use]
    pub fn with_ranks(self, ranks: impl IntoIterator<Item = usize>) -> Self {
        self.edit(|details| details.ranks = ranks.into_iter().collect())
    }

    /// Appends a remark to the message, such as advice on how to fix the problem.
    #[must_use]
    pub fn with_note(self, note: impl Display) -> Self {
        self.edit(|details| details.cause = format!("{}; {note}", details.cause))
    }

    /// Sets the underlying error, which this error's text quotes.
    #[doc(hidden)]
    pub fn with_source(self, source: impl Into<Source>) -> Self {
        self.edit(|details| details.source = Some(Arc::new(AssertUnwindSafe(source.into()))))
    }

    /// The same failure, as another kind.
    #[doc(hidden)]
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        self.edit(|details| details.kind = kind)
    }

    /// Sets the error's [`hops`](Error::hops).
    #[doc(hidden)]
    pub fn with_hops(self, hops: u8) -> Self {
        self.edit(|details| details.hops = hops)
    }

    /// How many ranks the failure passed through before it reached this rank. A rank that fails
    /// makes its peers fail in turn, so the error with the fewest hops is the closest to the cause.
    #[doc(hidden)]
    pub fn hops(&self) -> u8 {
        self.0.hops
    }

    pub(crate) fn with_deadline(self, deadline: Duration) -> Self {
        self.edit(|details| details.deadline = Some(deadline))
    }

    /// Records which call failed and on which rank, unless the error already says so.
    pub(crate) fn in_call(self, call: &dyn Display, rank: usize) -> Self {
        self.edit(|details| {
            if details.call.is_none() {
                details.call = Some((call.to_string(), rank));
            }
        })
    }

    /// Changes the details. They are copied first if a clone of this error shares them.
    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

impl std::error::Error for Details {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_ref().map(|source| &*source.0 as _)
    }
}

impl Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((call, rank)) = &self.call else { return f.write_str(&self.cause) };
        let timed_out = match self.deadline {
            Some(limit) => format!("timed out after {} s ", limit.as_secs_f64()),
            None => String::new(),
        };
        // The text is written in one piece. Stderr has no buffer and ranks tend to fail at the same
        // moment, so pieces would interleave.
        f.write_str(&format!("{call} {timed_out}on rank {rank}: {}", self.cause))
    }
}

/// Lets `?` work in a function that returns candle's result. `comm_candle::cause` gives the error
/// back.
#[cfg(feature = "candle")]
impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        // `Io` is candle's one variant that keeps both an error's type and its text.
        Self::Io(std::io::Error::other(error))
    }
}

// When `main` returns an error, Rust prints it with `Debug`, so the `Debug` text must be readable
// too.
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
    fn the_source_survives_the_context_that_is_added() {
        let cause = std::io::Error::from_raw_os_error(24);
        let error = Error::backend("no").with_source(cause).with_note("so").in_call(&"init", 0);
        let source = std::error::Error::source(&error).unwrap().downcast_ref::<std::io::Error>();
        assert_eq!(source.unwrap().raw_os_error(), Some(24));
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
