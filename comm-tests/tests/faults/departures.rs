//! Messages whose other end has left or died, and ranks that leave with messages pending.

use std::thread::sleep;
use std::time::Duration;

use comm_api::ErrorKind::PeerLost;
use comm_api::Result;
use comm_api::prelude::*;
use comm_tests::harness::path::Path;
use rustix::process::{Signal, getpid, kill_process};

use crate::marks::eventually;
use crate::pending::calls;
use crate::props::{SETTLE, assert_gone};
use crate::scenario::{Rank, Scenario, Stage, expect};

pub const SCENARIOS: &[Scenario] = &[
    // An MPI launcher ends the whole job when one rank is killed.
    Scenario::new("a_short_send_to_a_killed_rank_fails", 2, |rank| send_late(rank, die))
        .on(&[Path::Local])
        .judged(rank_0_passes),
    Scenario::new("a_short_send_to_a_rank_that_has_exited_fails", 2, |rank| {
        send_late(rank, |_| Ok(()))
    }),
    Scenario::new("a_receive_from_any_rank_hears_of_a_killed_one", 3, outlive_one_of_any)
        .on(&[Path::Local])
        .judged(rank_0_passes),
    Scenario::new("a_receive_from_any_rank_ends_when_all_have_left", 3, outlive_all),
    Scenario::new("a_receive_whose_sender_has_exited_can_be_cancelled", 3, cancel_late),
    Scenario::new("a_send_outlasts_its_call_s_unmatched_receive_at_exit", 2, leave_half_matched)
        .judged(|stage| {
            let outcome = stage.job().env("COMM_TRACE_DIR", &stage.marks.0).run();
            outcome.assert_success();
            let end = |rank| calls(&stage.marks, rank, "long")[0]["error_kind"].clone();
            assert_eq!([end(0), end(1)], ["PeerLost".into(), serde_json::Value::Null], "{outcome}");
        }),
    Scenario::new("a_cycle_of_unmatched_receives_ends_at_exit", 3, |rank| {
        leave_unmatched(rank, |comm, _| comm.start_recv(0u8, (comm.rank() + 1) % 3).detach())
    })
    .judged(only_the_unmatched_fail),
    Scenario::new("receives_from_any_rank_end_at_exit", 3, |rank| {
        leave_unmatched(rank, |comm, _| comm.start_recv_any(0u8).detach())
    })
    .judged(only_the_unmatched_fail),
    Scenario::new("receives_on_two_communicators_end_at_exit", 3, |rank| {
        leave_unmatched(rank, |comm, twin| {
            [comm, twin, twin][comm.rank()].start_recv(0u8, (comm.rank() + 1) % 3).detach();
        })
    })
    .judged(only_the_unmatched_fail),
];

/// Rank 0 hears that rank 1 is leaving while the long message is still to move.
fn leave_half_matched(rank: &Rank) -> Result<()> {
    let (comm, long) = (rank.labeled("long").with_timeout(None), vec![7u8; 32 << 20]);
    if rank.rank() == 0 {
        rank.marks.wait("leaving");
        sleep(SETTLE);
        comm.start_send_recv(0u8, 1, long, 1).detach();
    } else {
        comm.start_recv(long, 0).detach();
        rank.marks.set("leaving");
    }
    Ok(())
}

fn die(_: &Rank) -> Result<()> {
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!()
}

fn rank_0_passes(stage: &Stage) {
    let outcome = stage.job().run();
    outcome.assert_failure();
    assert!(stage.marks.read("passed.0").is_some(), "{outcome}");
}

/// The send would fit its ring many times over, so it waits for nothing that would tell.
fn send_late(rank: &Rank, leave: fn(&Rank) -> Result<()>) -> Result<()> {
    let (twin, data) = (rank.duplicate()?, [1u8; 1024]);
    if rank.rank() == 1 {
        rank.recv(&mut [0u8; 1024], 0)?;
        rank.marks.set("leaving");
        return leave(rank);
    }
    rank.send(&data, 1)?;
    rank.marks.wait("leaving");
    if rank.path == Path::Local {
        assert_gone(&rank.marks, 1);
    }
    sleep(Duration::from_secs(2));
    expect(rank.send(&data, 1), PeerLost, &[1], &["send to rank 1", "lost rank 1"]);
    expect(twin.start_send(data, 1).wait(), PeerLost, &[1], &["lost rank 1"]);
    rank.marks.set("passed.0");
    Ok(())
}

/// Rank 2 lives and could still send, but the message that rank 0 needs may have been rank 1's.
fn outlive_one_of_any(rank: &Rank) -> Result<()> {
    let (comm, twin) = (rank.with_timeout(None), rank.duplicate()?.with_timeout(None));
    match rank.rank() {
        0 => {
            let started = twin.start_recv_any(0u8);
            assert_eq!(comm.recv_any(&mut 0u8)?, 1);
            expect(comm.recv_any(&mut 0u8), PeerLost, &[1], &["from any rank", "was killed"]);
            expect(started.wait(), PeerLost, &[1], &["was killed"]);
            rank.marks.set("passed.0");
        }
        1 => {
            comm.send(&1u8, 0)?;
            sleep(SETTLE);
            die(rank)?;
        }
        _ => _ = rank.marks.wait("passed.0"),
    }
    Ok(())
}

/// Rank 1's exit does not end the receive, since rank 2 has yet to send.
fn outlive_all(rank: &Rank) -> Result<()> {
    let (comm, twin) = (rank.with_timeout(None), rank.duplicate()?.with_timeout(None));
    match rank.rank() {
        0 => {
            let (started, mut out) = (twin.start_recv_any(0u8), 0u8);
            assert_eq!((comm.recv_any(&mut out)?, out), (2, 7));
            expect(comm.recv_any(&mut out), PeerLost, &[1, 2], &["from any rank"]);
            expect(started.wait(), PeerLost, &[1, 2], &["from any rank"]);
        }
        1 => rank.marks.set("leaving"),
        _ => {
            rank.marks.wait("leaving");
            sleep(SETTLE * 3);
            comm.send(&7u8, 0)?;
        }
    }
    Ok(())
}

/// As a worker's receive of a stop signal that never comes. The communicator goes on without the sender.
fn cancel_late(rank: &Rank) -> Result<()> {
    let comm = rank.with_timeout(None);
    match rank.rank() {
        0 => {
            let work = comm.start_recv([5u8], 1);
            eventually(|| work.is_done().then_some(())).expect("rank 1's exit is noticed");
            assert_eq!(work.cancel().ok(), Some([5]));
            comm.send(&6u8, 2)?;
            comm.synchronize()
        }
        1 => Ok(()),
        _ => comm.start_recv(0u8, 0).wait().map(|received| assert_eq!(received, 6)),
    }
}

/// Nothing has a deadline. Ranks 1 and 2 leave with long messages started, to each other and with rank 0,
/// which makes its own calls only later.
fn leave_unmatched(rank: &Rank, post: fn(&AnyCommunicator, &AnyCommunicator)) -> Result<()> {
    let (world, twin) = (rank.with_timeout(None), rank.duplicate()?.with_timeout(None));
    post(&world.labeled("unmatched"), &twin.labeled("unmatched"));
    let (comm, own) = (world.labeled("matched").tagged(1), rank.rank());
    let long = |sender: usize| vec![sender as u8 + 1; 3 << 20];
    for peer in (0..3).filter(|&peer| peer != own) {
        if own == 0 {
            rank.marks.wait(format!("leaving.{peer}"));
            sleep(SETTLE);
            assert!(comm.recv_tensor(peer)?.as_slice::<u8>()? == long(peer));
            comm.send(&long(own), peer)?;
        } else {
            drop(comm.start_send(long(own), peer));
            comm.start_recv(long(own), peer).detach();
        }
    }
    rank.marks.set(format!("leaving.{own}"));
    Ok(())
}

fn only_the_unmatched_fail(stage: &Stage) {
    let outcome = stage.job().env("COMM_TRACE_DIR", &stage.marks.0).run();
    outcome.assert_success().assert_prints("nothing waited");
    for rank in 0..stage.ranks() {
        let ends = |label| {
            let calls = calls(&stage.marks, rank, label);
            assert!(calls.iter().all(|call| call["end_ns"].is_u64()), "{calls:?}");
            Vec::from_iter(calls.iter().map(|call| call["error_kind"].clone()))
        };
        assert_eq!(ends("unmatched"), ["PeerLost"], "rank {rank}: {outcome}");
        assert_eq!(ends("matched"), vec![serde_json::Value::Null; 4], "rank {rank}: {outcome}");
    }
}
