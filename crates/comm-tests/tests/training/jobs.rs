//! Runs the examples and `parallel-checks` as jobs, on the local backend and on MPI.

use comm_tests::job::{Job, Launcher};

const TRAINING: &str = env!("CARGO_BIN_EXE_training");
const ON_ANY_RANKS: &[&str] = &["data", "tensor", "pipeline", "sharded", "running-sum"];

/// A backend's name, and how to make a job of some ranks of a program on it.
type Backend = (&'static str, fn(usize, &str) -> Job);

const LOCAL: Backend = ("local", |ranks, program| Job::new(Launcher::Commctl, ranks, program));

fn examples((backend, job): Backend, ranks: usize, names: &[&str]) {
    let outcome = job(ranks, TRAINING).env("COMM_BACKEND", backend).args(names).run();
    outcome.assert_success();
    for name in names {
        outcome.assert_prints(&format!("{name} on {ranks} ranks of {backend} matches"));
    }
}

fn all_examples(backend: Backend) {
    examples(backend, 2, ON_ANY_RANKS);
    examples(backend, 4, ON_ANY_RANKS);
    examples(backend, 8, &["mesh"]);
}

fn checks((backend, job): Backend, ranks: usize) {
    let job = job(ranks, env!("CARGO_BIN_EXE_parallel-checks")).env("COMM_BACKEND", backend);
    job.run()
        .assert_success()
        .assert_prints(&format!("checks passed on {ranks} ranks of {backend}"));
}

#[test]
fn local_examples() {
    all_examples(LOCAL);
}

#[test]
fn local_examples_alone_and_with_uneven_shares() {
    examples(LOCAL, 1, ON_ANY_RANKS);
    examples(LOCAL, 3, ON_ANY_RANKS);
}

#[test]
fn local_checks() {
    [1, 2, 3, 5].into_iter().for_each(|ranks| checks(LOCAL, ranks));
}

#[cfg(feature = "mpi")]
mod mpi {
    use super::*;

    /// Without shared memory, since with it one machine would run the local backend's code again.
    const MPI: Backend = ("mpi", |ranks, program| {
        Job::new(Launcher::mpi(), ranks, program).env("COMM_MPI_SHM", "0")
    });

    const TWO_MACHINES: Backend = ("mpi", |ranks, program| {
        let machines: Vec<_> = (0..ranks).map(|rank| (2 * rank / ranks).to_string()).collect();
        Job::new(Launcher::mpi(), ranks, program).env("COMM_MPI_MACHINES", machines.join(","))
    });

    #[test]
    fn examples_pass() {
        all_examples(MPI);
        examples(TWO_MACHINES, 4, ON_ANY_RANKS);
    }

    /// Short messages are buffered, which would hide a schedule that deadlocks on long ones.
    #[test]
    fn the_pipeline_works_when_every_send_waits() {
        let tiny = |ranks, program: &str| MPI.1(ranks, program).env("COMM_CHUNK_BYTES", "64");
        examples(("mpi", tiny), 4, &["pipeline"]);
    }

    #[test]
    fn checks_pass() {
        checks(MPI, 3);
        checks(TWO_MACHINES, 5);
    }
}
