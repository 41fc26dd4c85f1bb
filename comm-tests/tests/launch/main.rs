//! `comm_api::init` in real processes, under real launchers and under their variables.
//!
//! The program is mostly `commctl doctor`: it joins the job, runs a checked collective, and prints
//! what it found.

mod containers;
mod doctor;
#[cfg(feature = "nccl")]
mod gpu;
#[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
mod hosts;
mod identity;
mod interrupts;
mod launchers;
#[cfg(all(feature = "mpi-dynamic", not(feature = "mpi")))]
mod libraries;
mod mpirun;
mod network;
mod programs;
mod ranks;
mod rendezvous;
#[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
mod restarts;
mod schedulers;
mod stores;
#[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
mod ucx_programs;
#[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
mod unlaunched;
mod variables;
mod worlds;

use std::process::{ExitCode, Termination};

fn main() -> ExitCode {
    if let [_, flag, name] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == "--rank"
    {
        return programs::main(name).report();
    }
    let topics = [
        containers::trials(),
        doctor::trials(),
        #[cfg(feature = "nccl")]
        gpu::trials(),
        #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
        hosts::trials(),
        identity::trials(),
        interrupts::trials(),
        launchers::trials(),
        #[cfg(all(feature = "mpi-dynamic", not(feature = "mpi")))]
        libraries::trials(),
        mpirun::trials(),
        network::trials(),
        rendezvous::trials(),
        #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
        restarts::trials(),
        schedulers::trials(),
        stores::trials(),
        #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
        unlaunched::trials(),
        variables::trials(),
        worlds::trials(),
    ];
    comm_tests::harness::trials::run(topics.into_iter().flatten())
}
