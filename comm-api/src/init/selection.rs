//! What `init` found and chose, kept so that a program can ask why.

use std::fmt;

use comm_core::BackendKind;

use super::vote::Objections;

/// How [`init`](crate::init) chose the world's backend. See [`selection`](crate::selection).
///
/// It displays as the backend in use, then a line for each that could not be used.
#[derive(Clone, Debug)]
pub struct Selection {
    pub(super) launcher: &'static str,
    /// Where the ranks met to vote, in words for `commctl doctor`.
    #[doc(hidden)]
    pub channel: String,
    pub(super) backend: BackendKind,
    pub(super) objections: Objections,
    /// The name that identifies the MPI library to the core, if the world depends on MPI. The
    /// program may finalize MPI itself, and the core must end the world before that.
    pub(crate) library: Option<&'static str>,
    /// The ranks on each machine, for `commctl doctor`.
    #[doc(hidden)]
    pub machines: Vec<Vec<usize>>,
}

impl Selection {
    /// Why `backend` could not serve this job, and what to do about it. `None` if it could.
    pub fn why_not(&self, backend: BackendKind) -> Option<&str> {
        let index = BackendKind::ALL.iter().position(|&kind| kind == backend)?;
        self.objections[index].as_deref()
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "using {} (launcher: {})", self.backend, self.launcher)?;
        for kind in BackendKind::ALL {
            if let Some(why) = self.why_not(kind) {
                write!(f, "\n  not {kind}: {why}")?;
            }
        }
        Ok(())
    }
}
