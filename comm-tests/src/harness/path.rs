//! The paths that data can take between ranks, and how to start a job on each.

use std::ffi::OsStr;

use crate::harness::job::{Job, Launcher, commctl};

/// Where a job's ranks run, and what links them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// Threads of one process, which calls `launch` itself.
    Threads,
    /// Processes on the local backend.
    Local,
    /// MPI on one machine, with shared memory.
    Mpi,
    /// MPI with `COMM_MPI_SHM=0`.
    MpiAlone,
    /// MPI on what looks like several machines, of up to two ranks each.
    MpiMachines,
    /// UCX over loopback, on such machines.
    UcxMachines,
}

impl Path {
    /// Every path.
    pub const ALL: &[Self] = &[
        Self::Threads,
        Self::Local,
        Self::Mpi,
        Self::MpiAlone,
        Self::MpiMachines,
        Self::UcxMachines,
    ];

    /// The paths on which each rank is a process.
    pub const PROCESSES: &[Self] = Self::ALL.split_at(1).1;

    /// Its name in a test's name or on a command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Threads => "threads",
            Self::Local => "local",
            Self::Mpi => "mpi-shm",
            Self::MpiAlone => "mpi-alone",
            Self::MpiMachines => "mpi-machines",
            Self::UcxMachines => "ucx-machines",
        }
    }

    /// The path with this [name](Self::name).
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|path| path.name() == name)
    }

    /// Whether it runs under an MPI launcher.
    pub fn is_mpi(self) -> bool {
        matches!(self, Self::Mpi | Self::MpiAlone | Self::MpiMachines)
    }

    /// Whether it needs a build with MPI and UCX, and their libraries.
    pub fn needs_a_library(self) -> bool {
        !matches!(self, Self::Threads | Self::Local)
    }

    /// The backend that serves it.
    pub fn backend(self) -> &'static str {
        match self {
            Self::Threads | Self::Local => "local",
            Self::Mpi | Self::MpiAlone | Self::MpiMachines => "mpi",
            Self::UcxMachines => "ucx",
        }
    }

    /// A job of `ranks` on this path.
    pub fn job(self, ranks: usize, program: impl AsRef<OsStr>) -> Job {
        let job = match self {
            Self::Threads => return Job::new(Launcher::Alone, 1, &program),
            Self::Mpi | Self::MpiAlone | Self::MpiMachines => {
                Job::new(Launcher::mpi(), ranks, &program)
            }
            // The long grace lets survivors report what they saw, however busy the machine is.
            Self::Local | Self::UcxMachines => Job::new(Launcher::Alone, 1, commctl())
                .args(["run", "--grace", "600", "-n", &ranks.to_string(), "--"])
                .args([program.as_ref()]),
        };
        let job = job.env("COMM_BACKEND", self.backend());
        match self {
            Self::MpiAlone => job.env("COMM_MPI_SHM", "0"),
            Self::MpiMachines | Self::UcxMachines => {
                // Neighbours are apart, so that machines are not runs of ranks.
                let machines = ranks.div_ceil(2).max(2);
                let layout: Vec<_> = (0..ranks).map(|rank| (rank % machines).to_string()).collect();
                job.env("COMM_MPI_MACHINES", layout.join(","))
            }
            _ => job,
        }
    }
}
