//! The backends' public names. This crate only reports them, and treats all backends alike.

use std::fmt;
use std::str::FromStr;

use super::{Error, Result, parse_name};

/// The means by which a communicator moves data. Parses from `local`, `mpi`, `nccl` and `ucx`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackendKind {
    /// Shared memory between the threads or processes of one machine. Always built in.
    Local,
    /// MPI between machines, and shared memory within each.
    Mpi,
    /// NCCL, on GPUs.
    Nccl,
    /// UCX between machines, and shared memory within each. It serves jobs that have no MPI
    /// launcher.
    Ucx,
    /// A transport of the user's own, given to `connect_over`.
    Custom,
}

impl BackendKind {
    /// The backends that ranks vote on, in order of preference.
    #[doc(hidden)]
    pub const ALL: [Self; 4] = [Self::Nccl, Self::Mpi, Self::Local, Self::Ucx];

    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Local => &["local"],
            Self::Mpi => &["mpi"],
            Self::Nccl => &["nccl"],
            Self::Ucx => &["ucx"],
            Self::Custom => &["custom"],
        }
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.names()[0])
    }
}

impl FromStr for BackendKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_name("backend", text, &Self::ALL, Self::names)
    }
}
