//! What some real MPIs do, played by a shim over the installed one.

use std::thread::sleep;

use comm_api::ErrorKind::Backend;
use comm_api::Result;
use comm_api::prelude::*;
use comm_tests::harness::job::Outcome;
use comm_tests::harness::path::Path;
use comm_tests::soak::Shim;

use crate::props::SETTLE;
use crate::scenario::{DEADLINE, Rank, Scenario, Stage, expect};

pub const SCENARIOS: &[Scenario] = &[
    on_mpi("an_mpi_for_one_thread_gets_advice_that_works", use_other_threads)
        .judged(|stage| _ = run(stage, Shim::OneThread).assert_success()),
    on_mpi("a_lost_short_message_is_an_error", |rank| lose_a_message(rank, 32 << 10))
        .judged(the_loss_is_seen),
    on_mpi("a_lost_long_message_is_an_error", |rank| lose_a_message(rank, 4 << 20))
        .judged(the_loss_is_seen),
    on_mpi("a_lost_part_of_a_collective_is_an_error", lose_a_sum).judged(the_loss_is_seen),
    on_mpi("a_cancel_that_blocks_keeps_the_deadline", receive_from_a_stopped_rank).judged(
        |stage| {
            let words = ["timed out after 2 s on rank 1: ", "rank 0", "cannot take back"];
            run(stage, Shim::CancelBlocks).assert_failure().assert_prints_all(&words);
        },
    ),
    // On MPICH 5.0, such a receive never ends if its message has come first.
    on_mpi("a_late_receive_names_its_sender", swap_a_byte_late)
        .judged(|stage| _ = run(stage, Shim::NoAnySource).assert_success()),
];

const fn on_mpi(name: &'static str, play: fn(&Rank) -> Result<()>) -> Scenario {
    Scenario::new(name, 2, play).on(&[Path::MpiAlone])
}

fn run(stage: &Stage, shim: Shim) -> Outcome {
    shim.preload(stage.job(), &stage.marks.0).run()
}

fn use_other_threads(rank: &Rank) -> Result<()> {
    rank.barrier()?;
    let outcome = std::thread::scope(|scope| scope.spawn(|| rank.barrier()).join().unwrap());
    let error = expect(outcome, Backend, &[], &["MPI_THREAD_SERIALIZED", "MV2_ENABLE_AFFINITY=0"]);
    assert!(!error.to_string().contains("initialize_with_threading"), "{error}");
    Ok(())
}

fn the_loss_is_seen(stage: &Stage) {
    run(stage, Shim::LosesData).assert_failure().assert_prints("did not arrive whole");
    assert_eq!(stage.marks.read("received"), None);
}

fn lose_a_message(rank: &Rank, len: usize) -> Result<()> {
    let mut bytes = vec![7u8; len];
    if rank.rank() == 0 {
        return rank.send(&bytes, 1);
    }
    rank.recv(&mut bytes, 0)?;
    rank.marks.set("received");
    Ok(())
}

fn lose_a_sum(rank: &Rank) -> Result<()> {
    rank.all_reduce(&mut vec![1f32; 100_000], ReduceOp::Sum)?;
    rank.marks.set("received");
    Ok(())
}

fn receive_from_a_stopped_rank(rank: &Rank) -> Result<()> {
    let mut bytes = vec![7u8; 4 << 20];
    rank.meet("start");
    if rank.rank() == 0 {
        return rank.with_timeout(None).send(&bytes, 1);
    }
    rank.with_timeout(DEADLINE).recv(&mut bytes, 0).map(drop)
}

fn swap_a_byte_late(rank: &Rank) -> Result<()> {
    let peer = 1 - rank.rank();
    if rank.rank() == 1 {
        sleep(SETTLE);
    }
    let mut theirs = [9u8];
    rank.send_recv(&mut theirs, peer, &[rank.rank() as u8], peer)?;
    assert_eq!(theirs, [peer as u8]);
    Ok(())
}
