//! The code of `docs/testing.md` and `docs/idle-workers.md`, run as those pages say.

use std::thread;
use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{Config, ErrorKind, Result};
use comm_tests::harness::expect_error;
use comm_tests::harness::job::{Job, Launcher};

/// The code under test.
fn mean(comm: &impl Communicator, mut value: f64) -> Result<f64> {
    comm.all_reduce(&mut value, ReduceOp::Avg)?;
    Ok(value)
}

#[test]
fn every_rank_gets_the_mean() -> Result<()> {
    let config = Config::new().timeout(Duration::from_secs(10));
    let means = comm_api::launch_with(config, 3, |comm| mean(&comm, 10.0 * comm.rank() as f64))?;
    assert_eq!(means, [10.0; 3]);
    Ok(())
}

/// A communicator for one test. Every rank must run the same tests, in the same order.
fn communicator(test: &str) -> Result<AnyCommunicator> {
    comm_api::init()?.labeled(test).duplicate()
}

#[test]
fn job_gets_the_mean() -> Result<()> {
    let comm = communicator("job_gets_the_mean")?;
    assert_eq!(mean(&comm, 10.0 * comm.rank() as f64)?, 5.0 * (comm.size() - 1) as f64);
    Ok(())
}

/// It passes unless `FAIL_ON` names this rank.
#[test]
fn job_can_fail_on_one_rank() -> Result<()> {
    let comm = communicator("job_can_fail_on_one_rank")?;
    assert_ne!(std::env::var("FAIL_ON"), Ok(comm.rank().to_string()));
    comm.barrier()
}

#[test]
fn a_failure_under_a_launcher_fails_that_test_alone() {
    // Only a build that links MPI is sure to have its launcher.
    let mpirun = cfg!(feature = "mpi").then(Launcher::mpi);
    for launcher in [Launcher::Commctl].into_iter().chain(mpirun) {
        let tests = || {
            let job = Job::command(std::env::current_exe().unwrap());
            job.args(["job_", "--test-threads=1"]).vars("COMM_TIMEOUT=30").under(launcher, 3)
        };
        tests().run().assert_success().assert_prints("2 passed");
        tests().env("FAIL_ON", "1").run().assert_failure().assert_prints("1 passed; 1 failed");
    }
}

/// Serves rank 0's requests until it sends one that is empty. Returns how many there were.
fn serve(comm: &AnyCommunicator) -> Result<usize> {
    let idle = comm.with_timeout(None).with_warn_after(None);
    let mut served = 0;
    loop {
        let request = idle.recv_tensor(0)?;
        if request.shape() == [0] {
            return Ok(served);
        }
        comm.send(&request, 0)?;
        served += 1;
    }
}

#[test]
fn an_empty_request_ends_a_worker() -> Result<()> {
    let served = comm_api::launch(2, |comm| {
        if comm.rank() == 1 {
            return serve(&comm);
        }
        let mut reply = [0u8; 2];
        comm.send(&[7u8, 8][..], 1)?;
        comm.recv(&mut reply[..], 1)?;
        assert_eq!(reply, [7, 8]);
        comm.send(&[0u8; 0][..], 1).map(|()| 0)
    })?;
    assert_eq!(served[1], 1);
    Ok(())
}

#[test]
fn an_abort_ends_a_worker_and_leaves_the_world() -> Result<()> {
    let wait_for_shutdown = || thread::sleep(Duration::from_millis(50));
    comm_api::launch(2, |world| {
        let requests = world.duplicate()?;
        if world.rank() == 0 {
            return world.barrier();
        }
        let outcome = thread::scope(|scope| {
            let worker = scope.spawn(|| serve(&requests));
            wait_for_shutdown();
            requests.abort("the service is shutting down");
            worker.join().unwrap()
        });
        expect_error(outcome, ErrorKind::Backend, &["shutting down"]);
        world.barrier()
    })?;
    Ok(())
}

#[test]
fn the_pages_show_this_code() {
    let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let code = words(include_str!("guide.rs"));
    let pages =
        concat!(include_str!("../../docs/testing.md"), include_str!("../../docs/idle-workers.md"));
    let blocks: Vec<_> = pages.split("```rust").skip(1).collect();
    assert_eq!(blocks.len(), 4);
    for block in blocks {
        let block = block.split_once("```").unwrap().0;
        assert!(code.contains(&words(block)), "{block}");
    }
}
