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
    /// Where the ranks met to vote, for people to read.
    #[doc(hidden)]
    pub channel: String,
    pub(super) backend: BackendKind,
    pub(super) objections: Objections,
    /// The library that the world needs, and that the program may finalize.
    pub(crate) library: Option<&'static str>,
    /// The ranks on each machine, for `commctl doctor`.
    #[doc(hidden)]
    pub machines: Vec<Vec<usize>>,
}

impl Selection {
    /// Why `backend` could not serve this job, and what to do about it. `None` if it could.
    pub fn why_not(&self, backend: BackendKind) -> Option<&str> {
        self.objections[BackendKind::ALL.iter().position(|&kind| kind == backend)?].as_deref()
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "using {} (launcher: {})", self.backend, self.launcher)?;
        let mut refused =
            BackendKind::ALL.into_iter().filter_map(|kind| Some((kind, self.why_not(kind)?)));
        refused.try_for_each(|(kind, why)| write!(f, "\n  not {kind}: {why}"))
    }
}
