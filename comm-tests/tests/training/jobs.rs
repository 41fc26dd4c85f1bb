//! Runs the examples and `parallel-checks` as jobs, on the local backend and on MPI.

use comm_tests::harness::path::Path;

const TRAINING: &str = env!("CARGO_BIN_EXE_training");
const ON_ANY_RANKS: &[&str] = &["data", "tensor", "pipeline", "sharded", "running-sum"];

fn examples(path: Path, ranks: usize, names: &[&str]) {
    let outcome = path.job(ranks, TRAINING).args(names).run();
    outcome.assert_success();
    for name in names {
        outcome.assert_prints(&format!("{name} on {ranks} ranks of {} matches", path.backend()));
    }
}

fn all_examples(path: Path) {
    examples(path, 2, ON_ANY_RANKS);
    examples(path, 4, ON_ANY_RANKS);
    examples(path, 8, &["mesh"]);
}

fn hpc_examples(path: Path, ranks: usize) {
    let names = ["conjugate-gradients", "sample-sort", "sparse-exchange", "task-farm"];
    let outcome = path.job(ranks, env!("CARGO_BIN_EXE_hpc")).args(names).run();
    outcome.assert_success();
    for name in names {
        outcome.assert_prints(&format!("{name} on {ranks} ranks of {} is right", path.backend()));
    }
}

fn checks(path: Path, ranks: usize) {
    let passed = format!("checks passed on {ranks} ranks of {}", path.backend());
    let job = path.job(ranks, env!("CARGO_BIN_EXE_parallel-checks"));
    job.run().assert_success().assert_prints(&passed);
}

#[test]
fn local_examples() {
    all_examples(Path::Local);
}

#[test]
fn local_examples_alone_and_with_uneven_shares() {
    examples(Path::Local, 1, ON_ANY_RANKS);
    examples(Path::Local, 3, ON_ANY_RANKS);
}

#[test]
fn local_hpc_examples() {
    [1, 2, 3].into_iter().for_each(|ranks| hpc_examples(Path::Local, ranks));
}

#[test]
fn local_checks() {
    [1, 2, 3, 5].into_iter().for_each(|ranks| checks(Path::Local, ranks));
}

/// Not `Path::Mpi`, which would run the local backend's code again.
mod mpi {
    use super::*;

    #[test]
    #[cfg_attr(not(feature = "mpi"), ignore = "needs an MPI launcher")]
    fn examples_pass() {
        all_examples(Path::MpiAlone);
        examples(Path::MpiMachines, 4, ON_ANY_RANKS);
    }

    #[test]
    #[cfg_attr(not(feature = "mpi"), ignore = "needs an MPI launcher")]
    fn hpc_examples_pass() {
        [1, 2, 3].into_iter().for_each(|ranks| hpc_examples(Path::MpiAlone, ranks));
        hpc_examples(Path::MpiMachines, 3);
    }

    /// Short messages are buffered, which would hide a schedule that deadlocks on long ones.
    #[test]
    #[cfg_attr(not(feature = "mpi"), ignore = "needs an MPI launcher")]
    fn the_pipeline_works_when_every_send_waits() {
        let job = Path::MpiAlone.job(4, TRAINING).env("COMM_CHUNK_BYTES", "64").args(["pipeline"]);
        job.run().assert_success().assert_prints("pipeline on 4 ranks of mpi matches");
    }

    #[test]
    #[cfg_attr(not(feature = "mpi"), ignore = "needs an MPI launcher")]
    fn checks_pass() {
        checks(Path::MpiAlone, 3);
        checks(Path::MpiMachines, 5);
    }
}
