//! `split`, `duplicate` and `group`.

use comm_api::prelude::*;
use comm_api::{BackendKind, ErrorKind, Result};

use super::case::Ranks::AtLeast;
use super::cases::Cases;
use super::context::Context;

pub(super) fn add(cases: &mut Cases) {
    let mut add = |name: &str, program| {
        cases.add_program(&format!("groups/{name}"), AtLeast(1), program);
    };
    add("split/even_and_odd", |cx| split(cx, |rank| Some(rank % 2), |rank| rank));
    add("split/pairs", |cx| split(cx, |rank| Some(rank / 2), |rank| rank));
    add("split/reversed", |cx| split(cx, |_| Some(usize::MAX), |rank| usize::MAX - rank));
    add("split/tied_keys", |cx| split(cx, |_| Some(7), |rank| (rank + 1) % 2));
    add("split/each_alone", |cx| split(cx, Some, |_| 0));
    add("split/without_rank_0", |cx| split(cx, |rank| (rank > 0).then_some(0), |_| 0));
    add("split/nobody", |cx| split(cx, |_| None, |_| 0));
    add("split/nested", nested);
    add("split/by_machine", by_machine);
    add("duplicate/same_ranks", |cx| expect_members(cx, &cx.comm.duplicate()?, &everyone(cx)));
    add("duplicate/own_order", own_order);
    add("duplicate/concurrent_threads", concurrent_threads);
    add("duplicate/many", many);
    add("group/reversed", |cx| listed(cx, everyone(cx).into_iter().rev().collect()));
    add("group/each_alone", |cx| listed(cx, vec![cx.comm.rank()]));
    add("group/without_rank_0", |cx| listed(cx, (1..cx.comm.size()).collect()));
    add("group/even_and_odd", |cx| {
        listed(cx, (cx.comm.rank() % 2..cx.comm.size()).step_by(2).collect())
    });
    add("group/own_messages", own_messages);
    add("group/bad_lists", bad_lists);
    cases.add_program("groups/group/every_pair", AtLeast(2), every_pair);
    cases.add_program("groups/group/others_wait_for_it", AtLeast(3), others_wait_for_it);
    cases.add_program("groups/group/lists_differ", AtLeast(2), lists_differ);
    cases.add_program("groups/split/against_barrier", AtLeast(2), against_barrier);
}

fn everyone(cx: &Context) -> Vec<usize> {
    (0..cx.comm.size()).collect()
}

/// The ranks that must share this rank's machine, where the way in which the job runs tells.
fn known_neighbours(cx: &Context) -> Option<Vec<usize>> {
    let (comm, rank, _) = cx.parts();
    match comm.backend() {
        BackendKind::Local => return Some(everyone(cx)),
        BackendKind::Custom => return Some(vec![rank]),
        _ => {}
    }
    let machines = std::env::var("COMM_MPI_MACHINES").ok()?;
    let machine_of = |rank: usize| machines.split(',').nth(comm.world_ranks()[rank]);
    Some(everyone(cx).into_iter().filter(|&other| machine_of(other) == machine_of(rank)).collect())
}

/// The ranks of a communicator in reverse order are split too, and keep that order.
fn by_machine(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let machine = comm.split_by_machine()?;
    let mut leaders = vec![0usize; ranks];
    comm.all_gather_base(&mut leaders, &[machine.world_ranks()[0]])?;
    let mut members: Vec<usize> =
        (0..ranks).filter(|&other| leaders[other] == leaders[rank]).collect();
    expect_members(cx, &machine, &members)?;
    if let Some(known) = known_neighbours(cx) {
        cx.expect_eq(&members, &known);
    }
    let reversed = comm.split(Some(0), ranks - rank)?.expect("every rank has a color");
    members.reverse();
    expect_members(cx, &reversed.split_by_machine()?, &members)
}

/// Checks that `group` is `members` of the case's communicator, in order, and that it works.
fn expect_members(cx: &mut Context, group: &AnyCommunicator, members: &[usize]) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let world_ranks: Vec<_> = members.iter().map(|&member| comm.world_ranks()[member]).collect();
    cx.expect_eq(group.world_ranks().to_vec(), world_ranks);
    cx.expect_eq((group.size(), members.get(group.rank())), (members.len(), Some(&rank)));
    cx.expect_eq((group.backend(), group.device()), (comm.backend(), comm.device()));

    let members: Vec<u64> = members.iter().map(|&member| member as u64).collect();
    let own = cx.tensor(&[rank as u64])?;
    let mut gathered = cx.blank(DType::U64, &[group.size()])?;
    group.all_gather_base(&mut gathered, &own)?;
    cx.expect(&gathered, &members)?;

    let mut out = cx.blank(DType::U64, &[1])?;
    group.all_reduce_into(&mut out, &own, ReduceOp::Sum)?;
    cx.expect(&out, &[members.iter().sum::<u64>()])?;

    let [next, previous] = [1, group.size() - 1].map(|step| (group.rank() + step) % group.size());
    group.send_recv(&mut out, previous, &own, next)?;
    cx.expect(&out, &[members[previous % members.len()]])
}

fn split(
    cx: &mut Context,
    color: fn(usize) -> Option<usize>,
    key: fn(usize) -> usize,
) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let group = comm.split(color(rank), key(rank))?;
    cx.expect_eq(group.is_some(), color(rank).is_some());
    if let Some(group) = group {
        let mut members: Vec<_> = (0..ranks).filter(|&peer| color(peer) == color(rank)).collect();
        members.sort_by_key(|&member| (key(member), member));
        expect_members(cx, &group, &members)?;
    }
    cx.expect_usable()
}

/// A group of a group counts its ranks back to the world, and outlives its parent.
fn nested(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let mut inner = None;
    if let Some(reversed) = comm.split(Some(0), ranks - rank)? {
        inner = reversed.split(Some(rank % 2), 0)?;
    }
    cx.expect_eq(inner.is_some(), true);
    let members: Vec<_> = (0..ranks).rev().filter(|peer| peer % 2 == rank % 2).collect();
    inner.map_or(Ok(()), |inner| expect_members(cx, &inner, &members))
}

/// Messages on a duplicate never meet those on its parent.
fn own_order(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let twin = comm.duplicate()?;
    if rank == 0 && ranks > 1 {
        let first = comm.start_send(cx.tensor(&[1u8])?, 1);
        twin.send(&cx.tensor(&[2u8])?, 1)?;
        first.wait()?;
    } else if rank == 1 {
        let second = twin.start_recv_tensor(0);
        cx.expect(&comm.recv_tensor(0)?, &[1u8])?;
        cx.expect(&second.wait()?, &[2u8])?;
    }
    expect_members(cx, &twin, &everyone(cx))
}

fn concurrent_threads(cx: &mut Context) -> Result<()> {
    const ROUNDS: u64 = 10;
    let (comm, rank, ranks) = cx.parts();
    let mut lanes = Vec::new();
    for lane in 0..3 {
        lanes.push((comm.duplicate()?, cx.tensor(&[lane + rank as u64, 1])?));
    }
    std::thread::scope(|scope| {
        let threads: Vec<_> = (lanes.iter_mut())
            .map(|(comm, data)| {
                scope.spawn(|| (0..ROUNDS).try_for_each(|_| comm.all_reduce(data, ReduceOp::Max)))
            })
            .collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })?;
    (0..)
        .zip(&lanes)
        .try_for_each(|(lane, (_, data))| cx.expect(data, &[lane + ranks as u64 - 1, 1]))
}

/// Groups come and go, and ranks drop them in different orders.
fn many(cx: &mut Context) -> Result<()> {
    let mut twins = (0..4).map(|_| cx.comm.duplicate()).collect::<Result<Vec<_>>>()?;
    twins.iter().try_for_each(|twin| expect_members(cx, twin, &everyone(cx)))?;
    twins.rotate_left(cx.comm.rank() % 4);
    drop(twins);
    expect_members(cx, &cx.comm.duplicate()?, &everyone(cx))
}

fn against_barrier(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let result = if rank == 0 { comm.barrier() } else { comm.split(Some(0), 0).map(drop) };
    cx.expect_error(result, ErrorKind::Mismatch, &["barrier", "split"]);
    cx.expect_usable()
}

fn listed(cx: &mut Context, members: Vec<usize>) -> Result<()> {
    if members.contains(&cx.comm.rank()) {
        expect_members(cx, &cx.comm.group(&members)?, &members)?;
    }
    cx.expect_usable()
}

/// Ranks have made different numbers of groups by the time they meet, and a group has a group in turn.
fn every_pair(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    for peer in (0..ranks).filter(|&peer| peer != rank) {
        let (low, high) = (rank.min(peer), rank.max(peer));
        let pair = comm.group(&[high, low])?;
        expect_members(cx, &pair, &[high, low])?;
        if low == 0 && high == 1 {
            expect_members(cx, &pair.group(&[1, 0])?, &[low, high])?;
        }
    }
    cx.expect_usable()
}

/// Rank 1 is no member, and waits for what the members send only once their group has worked.
fn others_wait_for_it(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let members: Vec<_> = (2..ranks).chain([0]).collect();
    if rank == 1 {
        return members.iter().try_for_each(|&member| comm.recv(&mut 0u8, member));
    }
    expect_members(cx, &comm.group(&members)?, &members)?;
    comm.send(&0u8, 1)
}

/// The parent's pending receive takes neither the messages that make the group, nor those sent on it.
fn own_messages(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let pending = comm.start_recv_tensor_any();
    let group = comm.group(&everyone(cx))?;
    expect_members(cx, &group, &everyone(cx))?;
    comm.send(&cx.tensor(&[rank])?, (rank + 1) % ranks)?;
    let (message, src) = pending.wait()?;
    cx.expect_eq(src, (rank + ranks - 1) % ranks);
    cx.expect(&message, &[src])?;
    comm.barrier()
}

fn bad_lists(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let others: Vec<_> = (0..ranks).filter(|&peer| peer != rank).collect();
    for (list, words) in [
        (&[][..], "not in the list".to_owned()),
        (&others, "not in the list".to_owned()),
        (&[rank, rank], format!("rank {rank} is listed twice")),
        (&[rank, ranks], format!("member {ranks}")),
        (&[usize::MAX, rank], usize::MAX.to_string()),
    ] {
        cx.expect_error(comm.group(list), ErrorKind::InvalidArgument, &[words]);
    }
    listed(cx, everyone(cx))
}

/// The last rank has the same members in another order.
fn lists_differ(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let mut members = everyone(cx);
    members.rotate_left(usize::from(rank == ranks - 1));
    cx.expect_error(comm.group(&members), ErrorKind::Mismatch, &["differs"]);
    listed(cx, everyone(cx))
}
