//! Ranks that leave in good order, each in its own time.

use std::thread::sleep;

use comm_api::Result;
use comm_api::prelude::*;
use comm_tests::harness::path::Path;

use crate::props::{SETTLE, assert_gone, subscribe};
use crate::scenario::{Rank, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("rank_0_works_on_alone", 3, work_on_alone).judged(|stage| {
        stage.job().run().assert_success().assert_prints("rank 0 is done");
    }),
    Scenario::new("groups_are_dropped_in_opposite_orders", 2, drop_in_opposite_orders),
    Scenario::new("a_group_is_dropped_after_the_peer_has_gone", 2, drop_after_the_peer),
    Scenario::new("a_detached_receive_writes_no_freed_memory", 2, |rank| {
        abandon(rank, Work::detach)
    }),
    Scenario::new("a_forgotten_receive_writes_no_freed_memory", 2, |rank| {
        abandon(rank, std::mem::forget)
    }),
    Scenario::new("a_leaver_s_sends_are_delivered", 3, send_and_leave),
    Scenario::new("started_work_is_finished_at_exit", 2, only_rank_0_looks),
    Scenario::new("started_work_outlasts_a_warning_at_exit", 2, stall_at_exit)
        .on(Path::PROCESSES)
        .prepared(subscribe)
        .judged(|stage| {
            _ = stage.run_past_warning("0.1", "barrier \"last\" has waited 0.1 s on rank 1")
        }),
    Scenario::new("started_work_that_fails_at_exit_is_reported", 2, fail_at_exit).judged(|stage| {
        let outcome = stage.job().run();
        let warning =
            "started calls failed, and nothing waited for them; the first: recv from rank 1";
        outcome.assert_success().assert_prints(&format!("{UNSEEN} {warning}"));
        assert_eq!(outcome.stderr.matches("nothing waited").count(), 1, "{outcome}");
    }),
    Scenario::new("an_unloaded_plugin_still_exits_well", 2, |_| Ok(()))
        .on(&[Path::Local])
        .entered(|_, _| join_through_a_plugin()),
];

/// The thread ends first, since its thread-locals would keep the plugin loaded.
fn join_through_a_plugin() -> Result<()> {
    let path = std::env::current_exe().unwrap().with_file_name("libcomm_plugin.so");
    // SAFETY: the plugin is this workspace's, and has this function with this type.
    unsafe {
        let plugin = libloading::Library::new(path).unwrap();
        let count_ranks = *plugin.get::<extern "C" fn() -> u32>("count_ranks").unwrap();
        assert_eq!(std::thread::spawn(move || count_ranks()).join().unwrap(), 2);
        plugin.close().unwrap();
    }
    Ok(())
}

/// Returns once `peer` has returned from its scenario and, where that does not wait for this rank,
/// its process has ended.
fn outlive(rank: &Rank, peer: usize) {
    rank.marks.wait(format!("leaving.{peer}"));
    match rank.path {
        Path::Local => assert_gone(&rank.marks, peer),
        _ => sleep(SETTLE),
    }
}

fn leave(rank: &Rank) -> Result<()> {
    rank.marks.set(format!("leaving.{}", rank.rank()));
    Ok(())
}

fn work_on_alone(rank: &Rank) -> Result<()> {
    let Some(alone) = rank.split((rank.rank() == 0).then_some(0), 0)? else { return leave(rank) };
    (1..rank.size()).for_each(|peer| outlive(rank, peer));
    // Longer than the launchers' own grace periods.
    sleep(SETTLE * 12);
    let mut data = [5u8, 6];
    alone.all_reduce(&mut data, ReduceOp::Sum)?;
    assert_eq!(data, [5, 6]);
    println!("rank 0 is done");
    Ok(())
}

/// Each drop must return before the peer makes its own.
fn drop_in_opposite_orders(rank: &Rank) -> Result<()> {
    let mut groups = vec![rank.duplicate()?, rank.duplicate()?];
    groups.iter().try_for_each(Communicator::barrier)?;
    drop(groups.remove(rank.rank()));
    rank.meet("dropped one");
    drop(groups);
    rank.barrier()
}

fn drop_after_the_peer(rank: &Rank) -> Result<()> {
    let group = rank.duplicate()?;
    group.barrier()?;
    if rank.rank() == 1 {
        return leave(rank);
    }
    outlive(rank, 1);
    drop(group);
    Ok(())
}

/// Had the receive's buffer been freed, one of the canaries would have its memory.
fn abandon(rank: &Rank, let_go: fn(Work<Vec<u8>>)) -> Result<()> {
    for len in [64, 50_000, 1 << 20] {
        if rank.rank() == 1 {
            rank.marks.wait(format!("abandoned.{len}"));
            rank.send(&vec![1u8; len], 0)?;
            rank.send(&vec![2u8; len], 0)?;
            continue;
        }
        let work = rank.start_recv(vec![0u8; len], 1);
        sleep(SETTLE / 4);
        let_go(work);
        let canaries = vec![vec![0xc5u8; len]; 8];
        rank.marks.set(format!("abandoned.{len}"));
        assert!(rank.recv_tensor(1)?.as_slice::<u8>()? == vec![2; len], "the first was not taken");
        assert!(canaries.iter().all(|canary| *canary == vec![0xc5; len]));
    }
    Ok(())
}

fn message(sender: usize, len: usize) -> Vec<u32> {
    (0..len).map(|at| (at * 3 + sender) as u32).collect()
}

/// Rank 1's small sends return at once. Rank 2's last is too long for that, and is only started.
pub fn send_and_leave(rank: &Rank) -> Result<()> {
    let lengths = [[0, 0, 0], [1, 0, 200], [3, 1000, 300_000]];
    match rank.rank() {
        0 => {
            outlive(rank, 1);
            rank.marks.wait("leaving.2");
            for (sender, len) in (1..3).flat_map(|sender| lengths[sender].map(|len| (sender, len)))
            {
                assert!(rank.recv_tensor(sender)?.into_vec::<u32>()? == message(sender, len));
            }
        }
        1 => lengths[1].iter().try_for_each(|&len| rank.send(&message(1, len), 0))?,
        _ => lengths[2].iter().for_each(|&len| drop(rank.start_send(message(2, len), 0))),
    }
    leave(rank)
}

/// Rows `[i, i, i]` are dealt to the ranks, and their running sums reduced. Rank 1 has returned from
/// its program before rank 0 makes its first call.
pub fn only_rank_0_looks(rank: &Rank) -> Result<()> {
    if rank.rank() == 0 {
        rank.marks.wait("leaving.1");
        sleep(SETTLE);
    }
    let sums = (rank.rank() as i32..10).step_by(2).scan(0, |sum, row| {
        *sum += 3 * row;
        Some(rank.start_all_reduce(*sum, ReduceOp::Sum))
    });
    let sums: Vec<Work<i32>> = sums.collect();
    if rank.rank() == 0 {
        let sums: Vec<i32> = sums.into_iter().map(Work::wait).collect::<Result<_>>()?;
        assert_eq!(sums, [3, 18, 45, 84, 135]);
    }
    leave(rank)
}

/// At exit the main thread's thread-locals are gone, and a subscriber that has used them panics.
fn stall_at_exit(rank: &Rank) -> Result<()> {
    let comm = rank.labeled("last");
    if rank.rank() == 1 {
        tracing::info!("leaving");
        (0..2).for_each(|_| drop(comm.start_barrier()));
        return leave(rank);
    }
    rank.marks.wait("leaving.1");
    rank.marks.wait("warned");
    (0..2).try_for_each(|_| comm.barrier())
}

const UNSEEN: usize = 100_000;

fn fail_at_exit(rank: &Rank) -> Result<()> {
    if rank.rank() == 0 {
        (0..UNSEEN).for_each(|_| rank.start_recv([0u8], 1).detach());
        return leave(rank);
    }
    rank.marks.wait("leaving.0");
    sleep(SETTLE);
    Ok(())
}
