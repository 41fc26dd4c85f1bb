//! What a system other than Linux offers, and what it refuses. `scripts/platforms portable` runs
//! these tests on Linux, with the portable code chosen.

#![cfg(comm_portable)]

use std::io;
use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{Config, ErrorKind, Store};
use comm_tests::harness::job::Job;

fn hello() -> Job {
    Job::command(env!("CARGO_BIN_EXE_hello"))
}

#[test]
fn init_gives_a_world_of_one() {
    for variables in ["", "RANK=0 WORLD_SIZE=1", "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1"] {
        hello().vars(variables).run().assert_success().assert_prints("rank 0 of 1 on local");
    }
}

#[test]
fn init_fails_under_a_launcher_of_several_ranks() {
    let launchers = [
        "RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500",
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2",
        "PMI_RANK=0 PMI_SIZE=2",
        // This launcher does not tell the size.
        "PMIX_RANK=0 PMIX_NAMESPACE=job",
    ];
    for variables in launchers {
        hello().vars(variables).run().assert_error(&["needs Linux", "`launch`"]);
    }
}

#[test]
fn a_backend_that_needs_linux_is_refused_by_name() {
    for backend in ["mpi", "ucx", "nccl"] {
        hello().env("COMM_BACKEND", backend).run().assert_error(&[backend, "Linux"]);
    }
}

#[test]
fn launch_runs_threads() {
    let sums: comm_api::Result<_> = comm_api::launch(3, |comm| {
        let mut values = [comm.rank() as u32];
        comm.all_reduce(&mut values, ReduceOp::Sum)?;
        Ok(values[0])
    });
    assert_eq!(sums.unwrap(), [3, 3, 3]);
}

/// A store that keeps nothing.
struct EmptyStore;

impl Store for EmptyStore {
    fn set(&self, _key: &str, _value: &[u8]) -> io::Result<()> {
        Ok(())
    }

    fn wait(&self, _key: &str, _timeout: Duration) -> io::Result<Option<Vec<u8>>> {
        Ok(None)
    }
}

#[test]
fn connect_takes_one_rank_and_refuses_several() {
    let world = comm_api::connect(EmptyStore, 0, 1, Config::new()).unwrap();
    assert_eq!(world.size(), 1);

    let error = comm_api::connect(EmptyStore, 0, 2, Config::new()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("needs Linux"), "{error}");
}
