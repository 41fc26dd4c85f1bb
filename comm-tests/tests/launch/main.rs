//! `comm_api::init` in real processes, under real launchers and under their variables.
//!
//! The program is mostly `commctl doctor`: it joins the job, runs a checked collective, and prints
//! what it found.

mod containers;
mod doctor;
#[cfg(feature = "nccl")]
mod gpu;
mod mpirun;
mod ranks;
mod variables;

use std::process::ExitCode;

fn main() -> ExitCode {
    let topics = [
        containers::trials(),
        doctor::trials(),
        #[cfg(feature = "nccl")]
        gpu::trials(),
        mpirun::trials(),
        variables::trials(),
    ];
    comm_tests::harness::trials::run(topics.into_iter().flatten())
}
