//! Tests of the `commctl` binary as a user runs it, and through it of `comm_api::init`.

#[cfg(feature = "mpi")]
mod bench;
mod doctor;
#[cfg(feature = "nccl")]
mod gpu;
mod job;
mod launch;
mod mpirun;
