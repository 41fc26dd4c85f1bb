//! What `init` found and chose, kept so that a program can ask why.

use std::fmt;

use comm_core::BackendKind;

use super::vote::{BACKENDS, Objections};
use crate::Launcher;

/// How [`init`](crate::init) chose the world's backend. See [`selection`](crate::selection).
///
/// It displays as the backend in use, then a line for each that could not be used.
#[derive(Clone, Debug)]
pub struct Selection {
    pub(super) launcher: Launcher,
    pub(super) channel: String,
    pub(super) backend: BackendKind,
    pub(super) objections: Objections,
}

impl Selection {
    /// What started the job.
    pub fn launcher(&self) -> &Launcher {
        &self.launcher
    }

    /// Where the ranks met to vote, for people to read.
    pub fn channel(&self) -> &str {
        &self.channel
    }

    /// The backend in use.
    pub fn backend(&self) -> BackendKind {
        self.backend
    }

    /// Why `backend` could not serve this job, and what to do about it. `None` if it could.
    pub fn why_not(&self, backend: BackendKind) -> Option<&str> {
        self.objections[BACKENDS.iter().position(|&kind| kind == backend)?].as_deref()
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "using {} (launcher: {})", self.backend, self.launcher.name())?;
        let mut refused = BACKENDS.into_iter().filter_map(|kind| Some((kind, self.why_not(kind)?)));
        refused.try_for_each(|(kind, why)| write!(f, "\n  not {kind}: {why}"))
    }
}
