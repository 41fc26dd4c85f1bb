//! The NCCL backend and GPU buffers, on the simulator.

mod bundle;
mod conformance;
mod cost;
mod faults;
mod hangs;
mod kernels;
mod machines;
mod resources;
mod selection;
mod streams;
mod threads;

use std::time::Duration;

use comm_tests::harness::job::{Job, Launcher};
use comm_tests::harness::simulator::with_gpus;

/// A way for GPU buffers to travel.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Route {
    /// NCCL, with shared memory as the host channel.
    Nccl,
    /// NCCL with no host channel, as between machines that have no MPI.
    NcclAlone,
    /// Staged, on the local backend.
    Local,
    /// NCCL, with MPI as the host channel.
    #[cfg(feature = "mpi")]
    NcclOverMpi,
    /// Staged, on MPI.
    #[cfg(feature = "mpi")]
    Mpi,
}

impl Route {
    const ALL: &[Self] = &[
        Self::Nccl,
        Self::NcclAlone,
        Self::Local,
        #[cfg(feature = "mpi")]
        Self::NcclOverMpi,
        #[cfg(feature = "mpi")]
        Self::Mpi,
    ];

    fn backend(self) -> &'static str {
        match self {
            Self::Local => "local",
            #[cfg(feature = "mpi")]
            Self::Mpi => "mpi",
            _ => "nccl",
        }
    }

    fn job(self, ranks: usize, program: &str) -> Job {
        let job = |launcher| with_gpus(Job::new(launcher, ranks, program));
        let job = match self {
            Self::Nccl | Self::Local => job(Launcher::Commctl),
            Self::NcclAlone => job(Launcher::Commctl).env("COMM_NCCL_HOST_CHANNEL", "0"),
            #[cfg(feature = "mpi")]
            Self::NcclOverMpi | Self::Mpi => job(Launcher::mpi()).env("COMM_MPI_SHM", "0"),
        };
        let job = job.env("COMM_BACKEND", self.backend()).env("COMM_TIMEOUT", "120");
        job.limit(Duration::from_secs(300))
    }

    /// The named checks of `gpu-checks`, or with no name all that hold on hardware.
    fn checks(self, ranks: usize, names: &str) -> Job {
        self.job(ranks, CHECKS).args(names.split_whitespace())
    }
}

const CHECKS: &str = env!("CARGO_BIN_EXE_gpu-checks");

/// Runs a job of `gpu-checks`, which must pass.
#[track_caller]
fn passes(job: Job) -> comm_tests::harness::job::Outcome {
    job.run().assert_success().assert_prints("GPU checks passed on rank 0").clone()
}
