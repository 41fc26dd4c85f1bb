//! An MPI that calls `exit` from inside one of our calls, and so runs our exit hooks there.

use std::thread::sleep;

use comm_api::Result;
use comm_api::prelude::*;
use comm_tests::harness::path::Path;
use comm_tests::soak::Shim;

use crate::props::{SETTLE, bad_send, fail_in_a_barrier};
use crate::scenario::{Rank, Scenario, Stage};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("abort_exits_after_an_error", 3, |rank| fail_in_a_barrier(rank, bad_send))
        .on(&[Path::MpiAlone])
        .judged(abort_exits),
    #[cfg(feature = "mpi")]
    crate::wrapped::wrapped("abort_exits_after_a_panic", 3, |rank| {
        fail_in_a_barrier(rank, |comm| {
            // So that it is the exit hook that has to tell the peers.
            std::mem::forget(comm.clone());
            panic!("out of cheese")
        })
    })
    .panicking()
    .judged(abort_exits),
    Scenario::new("a_call_exits", 2, exit_in_a_call).on(&[Path::MpiAlone]).judged(|stage| {
        let shim = Shim::TestExits(stage.marks.0.join("exit"));
        let outcome = shim.preload(stage.job(), &stage.marks.0).run();
        outcome.assert_failure().assert_prints("MPI_Test calls exit");
    }),
];

fn abort_exits(stage: &Stage) {
    let outcome = Shim::AbortExits.preload(stage.job(), &stage.marks.0).run();
    outcome.assert_failure().assert_prints("MPI_Abort calls exit");
    assert!(!outcome.stderr.contains("MPI_Abort has not returned"), "{outcome}");
}

fn exit_in_a_call(rank: &Rank) -> Result<()> {
    rank.meet("start");
    if rank.rank() == 0 {
        rank.marks.set("exit");
        return rank.with_timeout(None).barrier();
    }
    loop {
        sleep(SETTLE);
    }
}
