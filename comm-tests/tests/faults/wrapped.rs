//! Programs that start and end MPI themselves, and wrap a communicator of theirs.

use comm_api::ErrorKind::Backend;
use comm_api::prelude::*;
use comm_api::{Config, MpiCommunicator, Result};
use comm_mpi::mpi::topology::{Color, SimpleCommunicator};
use comm_mpi::mpi::traits::{Communicator as _, Destination, Source};
use comm_mpi::mpi::{Threading, initialize_with_threading};
use comm_tests::harness::path::Path;

use crate::endings::{only_rank_0_looks, send_and_leave};
use crate::props::{bad_send, fail_in_a_barrier};
use crate::scenario::{Play, Rank, Scenario, expect};

const fn wrapped(name: &'static str, ranks: usize, play: fn(&Rank) -> Result<()>) -> Scenario {
    let scenario = Scenario::new(name, ranks, play).on(&[Path::Mpi, Path::MpiAlone]);
    scenario.entered(|config, play| wrap(Threading::Multiple, config, play))
}

pub const SCENARIOS: &[Scenario] = &[
    wrapped("a_split_of_the_program_s_own_is_wrapped", 3, wrap_a_split),
    wrapped("started_work_is_finished_at_finalize", 2, only_rank_0_looks),
    wrapped("sends_outlive_finalize", 3, send_and_leave),
    wrapped("a_panic_does_not_wait_in_finalize", 3, |rank| {
        fail_in_a_barrier(rank, |_| panic!("out of cheese"))
    })
    .panicking()
    .judged(|stage| _ = stage.job().run().assert_failure().assert_prints("out of cheese")),
    wrapped("an_error_ends_the_job", 3, |rank| match rank.rank() {
        // `main` would print it only after `MPI_Finalize`, when the launcher may have ended this rank.
        1 => bad_send(rank).inspect_err(|error| eprintln!("{error}")),
        _ => rank.with_timeout(None).barrier(),
    })
    .judged(|stage| _ = stage.job().run().assert_failure().assert_prints("dst 9 is out of")),
    wrapped("other_threads_need_threading_multiple", 2, call_from_another_thread)
        .on(&[Path::MpiAlone])
        .entered(|config, play| wrap(Threading::Serialized, config, play)),
];

fn wrap(threading: Threading, config: Config, play: Play<'_>) -> Result<()> {
    let (universe, _) = initialize_with_threading(threading).unwrap();
    let world = MpiCommunicator::wrap(&universe.world(), config)?;
    play(world.to_any())?;
    drop(universe);
    assert!(world.barrier().is_err(), "a call was made after MPI_Finalize");
    Ok(())
}

/// Ranks 2 and 0, in that order, while a message of the program's with our own tags is on its way.
fn wrap_a_split(rank: &Rank) -> Result<()> {
    let (color, key) = (Color::with_value(rank.rank() as i32 % 2), -(rank.rank() as i32));
    let theirs = SimpleCommunicator::world().split_by_color_with_key(color, key).unwrap();
    let ours = MpiCommunicator::wrap(&theirs, Config::new())?;
    let (next, tags) = (theirs.process_at_rank((theirs.rank() + 1) % theirs.size()), 0..4);
    if ours.size() > 1 {
        tags.clone().for_each(|tag| next.send_with_tag(&tag, tag));
    }
    let (gathered, _) = ours.all_gather_cat(&[rank.rank() as u8], 0)?;
    assert_eq!(gathered.as_slice::<u8>()?, [&[2, 0][..], &[1]][rank.rank() % 2]);
    for tag in tags.filter(|_| ours.size() > 1) {
        assert_eq!(next.receive_with_tag::<i32>(tag).0, tag);
    }
    drop(theirs);
    ours.barrier()
}

fn call_from_another_thread(rank: &Rank) -> Result<()> {
    rank.barrier()?;
    let outcome = std::thread::scope(|scope| scope.spawn(|| rank.barrier()).join().unwrap());
    expect(outcome, Backend, &[], &["Threading::Multiple"]);
    Ok(())
}
