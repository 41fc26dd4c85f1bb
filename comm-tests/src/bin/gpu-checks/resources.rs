//! What the library asks of NCCL and the driver besides its calls. These look into the simulator.

use comm_api::compose::{CopyRange, copy_ranges};
use comm_api::parallel::ShardedParameters;
use comm_api::prelude::*;
use comm_tests::harness::eventually;
use comm_tests::harness::simulator::{count, own_calls};

use crate::failures::{SHORT, connect, connected_group, hold};
use crate::graphs::{capture, untracked_streams};
use crate::{Check, LEN, Rank, Result};

pub const CHECKS: &[Check] = &[
    ("plugin", plugin),
    ("capture-after-a-drop", capture_after_a_drop),
    ("gathers-far-ahead", gathers_far_ahead),
    ("allocation-waits-for-room", allocation_waits_for_room),
    ("many-copies", many_copies),
    ("group-within-a-machine", group_within_a_machine),
    ("endless-hold", endless_hold),
];

/// The trial, the world and a group are all on the network plugin.
fn plugin(rank: &Rank) -> Result {
    connected_group(rank)?;
    assert_eq!(count("on-plugin"), 3);
    Ok(())
}

/// Rank 1 drops the group late, so that rank 0's destroy goes on during its capture.
fn capture_after_a_drop(rank: &Rank) -> Result {
    connect(&rank.comm, rank.device())?;
    let [stream, _] = untracked_streams(rank)?;
    let mut data = stream.clone_htod(&rank.values())?;
    let before = count("communicators");
    let group = connected_group(rank)?;
    let kept = (rank.index == 1).then_some(group);
    let graph = capture(&stream, || {
        rank.comm.barrier()?;
        drop(kept);
        std::thread::sleep(SHORT / 2);
        Ok(rank.comm.all_reduce(&mut data, ReduceOp::Sum)?)
    })?;
    graph.launch()?;
    assert_eq!(stream.clone_dtoh(&data)?, rank.sums(LEN));
    // A destroy that has been put off is made with the next group.
    let _next = rank.comm.duplicate()?;
    eventually("the destroy", || (count("communicators") == before + 1).then_some(()));
    Ok(())
}

/// The GPU runs none of 31 gathers before the host has made and dropped all their outputs.
fn gathers_far_ahead(rank: &Rank) -> Result {
    let parameters = ShardedParameters::from_shard(&rank.comm, &rank.tensor(LEN, rank.device())?)?;
    assert_eq!(parameters.gather()?.to_vec::<i32>()?, rank.gathered(LEN));
    let before = count("pool-bytes");
    let key = hold(&rank.context()?.default_stream())?;
    for _ in 0..30 {
        parameters.gather()?;
    }
    let last = parameters.gather()?;
    drop(key);
    assert_eq!(last.to_vec::<i32>()?, rank.gathered(LEN));
    let outputs = (count("pool-bytes") - before) as usize / (rank.size * LEN * size_of::<i32>());
    assert!(outputs <= 1, "the pool has grown by {outputs} outputs");
    Ok(())
}

/// The pool has room for one tensor, and the free of the last is behind a busy stream.
fn allocation_waits_for_room(rank: &Rank) -> Result {
    let first = rank.tensor(LEN, rank.device())?;
    let key = hold(&rank.context()?.default_stream())?;
    drop(first);
    let tries = count("cuMemAllocFromPoolAsync");
    std::thread::spawn(move || {
        eventually("a first try", || (count("cuMemAllocFromPoolAsync") > tries).then_some(()));
        std::thread::sleep(SHORT / 4);
        drop(key);
    });
    assert_eq!(rank.tensor(LEN, rank.device())?.to_vec::<i32>()?, rank.values());
    assert_eq!(count("cuMemAllocFromPoolAsync"), tries + 2);
    Ok(())
}

fn many_copies(rank: &Rank) -> Result {
    const COPIES: usize = 300;
    let [stream, _] = untracked_streams(rank)?;
    let from = stream.clone_htod(&rank.values())?;
    let mut to = stream.alloc_zeros::<i32>(COPIES)?;
    let key = hold(&stream)?;
    for at in 0..COPIES {
        copy_ranges(None, &mut to, &from, &[CopyRange { to: at, from: at, count: 1 }])?;
    }
    drop(key);
    let queries = own_calls().get("cuEventQuery").copied().unwrap_or(0);
    println!("{COPIES} copies made {queries} queries");
    assert!(queries <= COPIES as i64);
    assert_eq!(stream.clone_dtoh(&to)?, rank.values()[..COPIES]);
    Ok(())
}

/// The segments that TCP has sent from this rank's network namespace.
fn tcp_segments() -> Result<u64> {
    let table = std::fs::read_to_string("/proc/net/snmp")?;
    let rows: Vec<_> = table.lines().filter(|row| row.starts_with("Tcp:")).collect();
    let mut columns = rows[0].split(' ').zip(rows[1].split(' '));
    let (_, count) = columns.find(|(name, _)| *name == "OutSegs").ok_or("no count of segments")?;
    Ok(count.parse()?)
}

/// Four ranks on two machines. A group within one sends nothing over TCP, and a group across them does.
fn group_within_a_machine(rank: &Rank) -> Result {
    const CALLS: u64 = 100;
    let mut data = rank.tensor(LEN, rank.device())?;
    let mut groups = Vec::new();
    for (color, is_within) in [(rank.index / 2, true), (rank.index % 2, false)] {
        let group = rank.comm.split(Some(color as _), 0)?.ok_or("no group")?;
        let before = tcp_segments()?;
        for _ in 0..CALLS {
            group.all_reduce(&mut data, ReduceOp::Max)?;
        }
        group.synchronize()?;
        let sent = tcp_segments()? - before;
        assert_eq!(sent < CALLS, is_within, "{CALLS} calls sent {sent} segments");
        groups.push(group);
        rank.comm.barrier()?;
    }
    Ok(())
}

/// A first send waits for the stream that this holds, so nothing ever lets go of it.
fn endless_hold(rank: &Rank) -> Result {
    let stream = rank.context()?.new_stream()?;
    let input = stream.clone_htod(&rank.values())?;
    let mut out = stream.alloc_zeros::<i32>(LEN)?;
    let _key = hold(&stream)?;
    Ok(rank.comm.send_recv(&mut out, 1 - rank.index, &input, 1 - rank.index)?)
}
