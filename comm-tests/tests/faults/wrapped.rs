//! Programs that start and end MPI themselves, and wrap a communicator of theirs or call `init`.

use comm_api::ErrorKind::{Backend, PeerLost, Timeout, Unsupported};
use comm_api::prelude::*;
use comm_api::{Config, MpiCommunicator, Result};
use comm_mpi::mpi::topology::{Color, SimpleCommunicator};
use comm_mpi::mpi::traits::{Communicator as _, Destination, Source};
use comm_mpi::mpi::{Threading, initialize_with_threading};
use comm_tests::harness::path::Path;
use comm_tests::soak::{Shim, in_forked_child};

use crate::endings::{only_rank_0_looks, send_and_leave};
use crate::props::{bad_send, fail_in_a_barrier};
use crate::scenario::{DEADLINE, Play, Rank, Scenario, expect};

pub const fn wrapped(name: &'static str, ranks: usize, play: fn(&Rank) -> Result<()>) -> Scenario {
    let scenario = Scenario::new(name, ranks, play).on(&[Path::Mpi, Path::MpiAlone]);
    scenario.entered(|config, play| wrap(Threading::Multiple, config, play))
}

/// The program calls `mpi::initialize`, so no thread of ours may call MPI, and then `init`.
pub const fn single_threaded(
    name: &'static str,
    ranks: usize,
    play: fn(&Rank) -> Result<()>,
) -> Scenario {
    let paths = &[Path::Mpi, Path::MpiAlone, Path::MpiMachines];
    Scenario::new(name, ranks, play).on(paths).entered(|config, play| {
        let universe = comm_mpi::mpi::initialize().unwrap();
        let world = comm_api::init_with(config)?;
        play(world.clone())?;
        drop(universe);
        assert!(world.barrier().is_err(), "a call was made after MPI_Finalize");
        Ok(())
    })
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
    wrapped("a_rank_that_finalizes_is_lost", 3, finalize_early),
    single_threaded("after_init_a_rank_that_finalizes_is_lost", 3, finalize_early),
    single_threaded("after_init_started_work_is_finished_at_finalize", 2, only_rank_0_looks)
        .on(&[Path::Mpi]),
    single_threaded("an_abort_from_another_thread_is_passed_on", 2, abort_off_the_mpi_thread),
    wrapped("a_forked_child_stays_out_of_mpi", 2, finalize_in_a_child).judged(|stage| {
        Shim::WatchForks.preload(stage.job(), &stage.marks.0).run().assert_success();
    }),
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

fn finalize_early(rank: &Rank) -> Result<()> {
    if rank.rank() != 1 {
        let outcome = rank.with_timeout(DEADLINE * 5).recv(&mut [0u8], 1);
        expect(outcome, PeerLost, &[1], &["it has exited"]);
    }
    Ok(())
}

/// The aborting thread may not call MPI, so the news has to wait for this rank's next call.
fn abort_off_the_mpi_thread(rank: &Rank) -> Result<()> {
    let group = rank.duplicate()?.with_timeout(DEADLINE * 5);
    let side = rank.duplicate()?;
    if rank.rank() == 0 {
        expect(group.recv(&mut [0u8], 1), PeerLost, &[1], &["loss is NaN"]);
        return rank.barrier();
    }
    // A stall elsewhere, in which this rank replies to rank 0's query that all is well.
    expect(side.with_timeout(DEADLINE / 2).recv(&mut [0u8], 0), Timeout, &[0], &[]);
    std::thread::scope(|scope| _ = scope.spawn(|| group.abort("loss is NaN")));
    rank.barrier()
}

/// The child ends as one does that returns from `main` with the `Universe` in scope.
fn finalize_in_a_child(rank: &Rank) -> Result<()> {
    let outcome = in_forked_child(|| {
        let wrapped = MpiCommunicator::wrap(&SimpleCommunicator::world(), Config::new());
        expect(wrapped, Unsupported, &[], &["forked child"]);
        // SAFETY: in a child, the shim's `MPI_Finalize` only runs our callback.
        unsafe { comm_mpi::mpi::ffi::MPI_Finalize() == 0 }
    });
    assert_eq!(outcome, Ok(()));
    let mut ranks = 1u32;
    rank.all_reduce(&mut ranks, ReduceOp::Sum)?;
    assert_eq!(ranks, 2);
    Ok(())
}

fn call_from_another_thread(rank: &Rank) -> Result<()> {
    rank.barrier()?;
    let outcome = std::thread::scope(|scope| scope.spawn(|| rank.barrier()).join().unwrap());
    expect(outcome, Backend, &[], &["Threading::Multiple"]);
    Ok(())
}
