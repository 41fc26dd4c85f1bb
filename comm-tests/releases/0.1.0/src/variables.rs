//! The `COMM_*` variables, and whole jobs on each backend. `COMM_TRACE_DIR` is in `flags::trace`.

use std::process::{Command, Stdio};

use crate::command::{Printed, commctl, fails, playing, succeeds};

fn three(role: &str) -> Command {
    playing(commctl("run -n 3 --"), role)
}

#[track_caller]
fn passes_on(backend: &str, job: &mut Command) {
    let out = succeeds(job);
    assert_eq!(out.stdout.matches(&format!("passed on {backend}\n")).count(), 3, "{}", out.stdout);
}

/// A value that makes no sense is refused by name, which shows that the variable is read.
#[track_caller]
fn is_refused(name: &str, mut job: Command) {
    fails(job.env(name, "sideways")).says(&[name]);
}

pub fn backend_local() {
    passes_on("local", &mut three("everything"));
    passes_on("local", three("everything").env("COMM_BACKEND", "Local"));
    fails(three("everything").env("COMM_BACKEND", "nccl")).says(&["nccl"]);
    is_refused("COMM_BACKEND", three("everything"));
}

pub fn timeout_and_warning() {
    succeeds(playing(Command::new("env"), "absent").env("COMM_TIMEOUT", "0.2"));
    succeeds(three("late").env("COMM_WARN_AFTER", "0.2")).says(&["slow"]);
    succeeds(three("local_rank").env("COMM_TIMEOUT", "none").env("COMM_WARN_AFTER", "none"));
    is_refused("COMM_TIMEOUT", three("local_rank"));
    is_refused("COMM_WARN_AFTER", three("local_rank"));
}

/// Ranks that are started by hand meet by `COMM_JOB_ID` alone.
pub fn job_id() {
    let start = |rank: usize| {
        let mut command = playing(Command::new("env"), "local_rank");
        command.env("COMM_JOB_ID", format!("release-{}", std::process::id()));
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", "3");
        command.stdout(Stdio::piped()).spawn().unwrap()
    };
    for (rank, child) in [0, 1, 2].map(start).into_iter().enumerate() {
        let out = Printed::from(child.wait_with_output().unwrap());
        assert_eq!(
            (out.code, out.stdout),
            (Some(0), format!("rank {rank} is local rank {rank}\n"))
        );
    }
}

pub fn chunk_bytes() {
    passes_on("local", three("everything").env("COMM_CHUNK_BYTES", "64"));
    is_refused("COMM_CHUNK_BYTES", three("local_rank"));
}

#[cfg(feature = "mpi")]
pub fn backend_mpi() {
    let mpirun = |role| {
        let launcher = std::env::var("MPIRUN").expect("MPIRUN is set");
        let mut command = Command::new("env");
        command.args(launcher.split_whitespace()).args(["-n", "3"]);
        playing(command, role)
    };
    passes_on("mpi", &mut mpirun("mpi"));
    passes_on("mpi", &mut mpirun("wrap"));
    passes_on("mpi", mpirun("everything").env("COMM_BACKEND", "mpi").env("COMM_MPI_SHM", "0"));
    is_refused("COMM_MPI_SHM", mpirun("local_rank"));
    passes_on("mpi", mpirun("everything").env("COMM_MPI_MACHINES", "0,1,0"));
    is_refused("COMM_MPI_MACHINES", mpirun("local_rank"));
}

#[cfg(feature = "cuda")]
pub fn staged_gpu_buffers() {
    passes_on("local", three("gpu").env("COMM_BACKEND", "local"));
}

#[cfg(feature = "nccl")]
pub fn backend_nccl() {
    passes_on("nccl", three("nccl").env("COMM_NCCL_LIB", "libnccl.so.2"));
    passes_on("nccl", three("gpu").env("COMM_BACKEND", "nccl").env("COMM_NCCL_HOST_CHANNEL", "0"));
    passes_on("local", three("gpu").env("COMM_NCCL_LIB", "/no/such/libnccl.so.2"));
    let mut forced = three("gpu");
    forced.env("COMM_BACKEND", "nccl");
    is_refused("COMM_NCCL_HOST_CHANNEL", forced);
}
