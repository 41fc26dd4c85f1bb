//! A panic in the middle of a transfer, when MPI has the program's memory.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::sleep;

use comm_api::Result;
use comm_api::prelude::*;
use comm_tests::harness::path::Path;
use comm_tests::harness::process::state_of;
use comm_tests::soak::{Shim, with_panicking_subscriber};
use rustix::process::{Signal, getpid, kill_process};

use crate::marks::eventually;
use crate::props::SETTLE;
use crate::scenario::{Rank, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("a_receive_is_taken_back", 2, panic_in_a_receive).on(&[Path::MpiAlone]).judged(
        |stage| {
            // MPI sends a segment this small at once, whether or not its receive is still there.
            stage.job().env("COMM_CHUNK_BYTES", "256").run().assert_success();
        },
    ),
    Scenario::new("a_send_in_flight_ends_the_job", 2, panic_in_a_send)
        .on(&[Path::MpiAlone])
        .judged(|stage| {
            let outcome = Shim::StopInLongReceive.preload(stage.job(), &stage.marks.0).run();
            outcome.assert_failure().assert_prints("MPI cannot take back a transfer");
            assert_eq!(stage.marks.read("caught"), None);
        }),
];

fn stop_self() {
    sleep(SETTLE);
    kill_process(getpid(), Signal::STOP).unwrap();
}

fn await_stop(rank: &Rank) {
    let pid = rank.marks.pid(1);
    eventually(|| state_of(pid).filter(|&state| state == 'T')).expect("rank 1 stops");
}

fn catch_stall(rank: &Rank, call: impl FnOnce(&AnyCommunicator) -> Result<()>) {
    let comm = rank.with_warn_after(SETTLE * 5);
    assert!(catch_unwind(AssertUnwindSafe(|| with_panicking_subscriber(|| call(&comm)))).is_err());
    rank.marks.set("caught");
}

/// The sender stops between its envelope and its data, which it sends only after the panic.
fn panic_in_a_receive(rank: &Rank) -> Result<()> {
    let (side, mut buffer) = (rank.duplicate()?, [0u8; 512]);
    if rank.rank() == 1 {
        let sending = rank.start_send([1u8; 512], 0);
        stop_self();
        _ = sending.wait();
        return side.barrier();
    }
    await_stop(rank);
    catch_stall(rank, |comm| comm.recv(&mut buffer, 1));
    buffer.fill(7);
    kill_process(rank.marks.pid(1), Signal::CONT).unwrap();
    side.barrier()?;
    assert_eq!(*std::hint::black_box(&mut buffer), [7; 512]);
    Ok(())
}

/// The receiver stops once it has sent its clear-to-send.
fn panic_in_a_send(rank: &Rank) -> Result<()> {
    let mut data = vec![0u8; 8 << 20];
    rank.barrier()?;
    if rank.rank() == 1 {
        return rank.recv(&mut data, 0);
    }
    catch_stall(rank, |comm| comm.send(&data, 1));
    Ok(())
}
