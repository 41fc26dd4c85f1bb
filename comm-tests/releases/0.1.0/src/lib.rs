//! A program written against release 0.1.0, which must keep compiling and passing. Never edit it.
//!
//! It uses every public item of `comm-api`, every flag of `commctl` and every `COMM_*` variable.
//! [`main`] with the name of one of [`CHECKS`] runs that check, and panics if it fails. Its caller
//! sets the time limit, and these variables:
//!
//! - `COMMCTL`: the path of `commctl`, built with the same features.
//! - For the `mpi` checks, `MPIRUN`: a launcher and its options, to which `-n N` can be added.
//! - For the `cuda` and `nccl` checks, whatever gives it NCCL and 3 GPUs. The others must see no GPU.

// A frozen file cannot follow new lints, or deprecations.
#![allow(warnings, clippy::all)]

mod asynchronous;
mod calls;
mod command;
mod flags;
#[cfg(feature = "cuda")]
mod gpu;
mod parallel;
mod ranks;
mod signatures;
mod values;
mod variables;

/// Each check by name. A name that begins with a feature's needs that feature's surroundings.
pub const CHECKS: &[(&str, fn())] = &[
    ("values", || values::check().unwrap()),
    ("threads", || ranks::threads().unwrap()),
    ("processes", variables::backend_local),
    ("commctl_help", flags::help),
    ("commctl_run", flags::run),
    ("commctl_bench", flags::bench),
    ("commctl_doctor", flags::doctor),
    ("commctl_trace", flags::trace),
    ("timeout_and_warning", variables::timeout_and_warning),
    ("job_id", variables::job_id),
    ("chunk_bytes", variables::chunk_bytes),
    #[cfg(feature = "mpi")]
    ("mpi", variables::backend_mpi),
    #[cfg(feature = "cuda")]
    ("cuda", variables::staged_gpu_buffers),
    #[cfg(feature = "nccl")]
    ("nccl", variables::backend_nccl),
    #[cfg(feature = "nccl")]
    ("nccl_commctl_bench", flags::bench_on_gpus),
];

/// Runs the check that the first argument names, or is one of the ranks that a check starts.
pub fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["rank", role] => ranks::play(role).unwrap(),
        [name] => CHECKS.iter().find(|check| check.0 == name).expect("a check's name").1(),
        _ => panic!("unexpected arguments: {args:?}"),
    }
}
