//! What only a whole coalesced list, an output's room, or a started call's buffers can show.

use comm_api::ErrorKind::{InvalidArgument, Mismatch};
use comm_api::prelude::*;
use comm_api::{Collective, Result};

use super::case::Ranks::AtLeast;
use super::cases::Cases;
use super::context::Context;

pub(super) fn add(cases: &mut Cases) {
    cases.add_program("usage/coalesce/many", AtLeast(1), many);
    cases.add_program("usage/coalesce/mixed_buffers", AtLeast(1), mixed_buffers);
    cases.add_program("usage/coalesce/lists_differ", AtLeast(2), lists_differ);
    cases.add_program("usage/too_little_room", AtLeast(1), too_little_room);
    cases.add_program("usage/scatter_split_off_the_root", AtLeast(1), scatter_split_off_the_root);
    cases.add_program("usage/started_splits", AtLeast(1), started_splits);
}

fn values(rank: usize, entry: usize, len: usize) -> Vec<u32> {
    (0..len).map(|at| (rank * 1000 + entry * 7 + at) as u32).collect()
}

/// More than one shared round holds, with empty and long entries between, and an op that NCCL lacks.
fn many(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let len = |entry: usize| [700, 0, 3, 1500, 9000, 1][entry % 6];
    let op = |entry: usize| if entry % 5 == 3 { ReduceOp::BitXor } else { ReduceOp::Sum };
    let list: Vec<Tensor> =
        (0..14).map(|entry| cx.tensor(&values(rank, entry, len(entry)))).collect::<Result<_>>()?;
    let work = comm.start_coalesce(list, move |list| {
        list.iter_mut().enumerate().map(|(at, data)| Collective::all_reduce(data, op(at))).collect()
    });
    for (entry, found) in work.wait()?.iter().enumerate() {
        let step = |(a, b): (u32, u32)| if op(entry) == ReduceOp::Sum { a + b } else { a ^ b };
        let each = (0..ranks).map(|rank| values(rank, entry, len(entry)));
        let total = each.reduce(|a, b| a.into_iter().zip(b).map(step).collect());
        cx.expect(found, &total.expect("a rank"))?;
    }
    comm.coalesce([])
}

/// Ranks may differ in which entries have a shape, and in which are in host memory.
fn mixed_buffers(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let own = |entry| values(rank, entry, 4);
    let (mut tensor, mut plain) = (cx.tensor(&own(rank % 2))?, own(1 - rank % 2));
    let mut list = [
        Collective::all_reduce(&mut tensor, ReduceOp::Max),
        Collective::all_reduce(&mut plain, ReduceOp::Max),
    ];
    list.rotate_left(rank % 2);
    comm.coalesce(list)?;
    cx.expect_eq(plain, values(ranks - 1, 1 - rank % 2, 4));
    cx.expect(&tensor, &values(ranks - 1, rank % 2, 4))
}

fn lists_differ(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let (is_odd, sum) = (rank == ranks - 1, ReduceOp::Sum);
    let (mut a, mut b) = (cx.blank(DType::I32, &[2, 3])?, cx.blank(DType::I32, &[9000])?);

    let list = [Collective::all_reduce(&mut a, sum), Collective::all_reduce(&mut b, sum)];
    let shorter = comm.coalesce(list.into_iter().take(2 - usize::from(is_odd)));
    cx.expect_error(shorter, Mismatch, &["length", &format!("rank {} has 1", ranks - 1)]);

    let last =
        if is_odd { Collective::broadcast(&mut b, 0) } else { Collective::all_reduce(&mut b, sum) };
    let other = comm.coalesce([Collective::all_reduce(&mut a, sum), last]);
    cx.expect_error(other, Mismatch, &["operation", "broadcast", "all_reduce", "entry 1"]);

    let alone = match is_odd {
        true => comm.all_reduce(&mut a, sum),
        false => comm.coalesce([Collective::all_reduce(&mut a, sum)]),
    };
    cx.expect_error(alone, Mismatch, &["operation", "coalesce", "all_reduce"]);
    cx.expect_blank(&a)?;
    cx.expect_blank(&b)?;
    cx.expect_usable()
}

/// A rank learns only in the call how many rows it gets. A started call hands its buffers back.
fn too_little_room(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let (sent, room) = (values(rank, 0, 2 * ranks), 2 * ranks - usize::from(rank == 0));
    let (out, input) = (cx.blank(DType::U32, &[room])?, cx.tensor(&sent)?);
    let outcome = comm.start_all_to_all_split_into(out, input, &vec![2; ranks]).wait_or_recover();
    let Err((error, Some((sizes, out, input)))) = outcome else {
        cx.fail("the call did not fail and hand back its buffers");
        return Ok(());
    };
    let words = [format!("room for {} rows", 2 * ranks - 1), format!("send {}", 2 * ranks)];
    cx.expect_error::<()>(Err(error), if rank == 0 { InvalidArgument } else { Mismatch }, &words);
    cx.expect_eq(sizes, vec![]);
    cx.expect(&input, &sent)?;
    cx.expect_blank(&out)?;
    cx.expect_usable()
}

fn scatter_split_off_the_root(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let all: Vec<u32> = (0..ranks).flat_map(|rank| values(rank, 0, rank)).collect();
    let piece = match rank {
        0 => comm.scatter_split(&cx.tensor(&all)?, 0, &Vec::from_iter(0..ranks), 0)?,
        _ => comm.scatter_split(&0.5f64, 99, &[usize::MAX], 0)?,
    };
    cx.expect(&piece, &values(rank, 0, rank))
}

fn started_splits(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let (split, twin) =
        (comm.start_split((rank > 0).then_some(0), ranks - rank), comm.start_duplicate());
    let (twin, split) = (twin.wait()?, split.wait()?);
    let mut ranks_in_order = vec![0; ranks];
    twin.all_gather_base(&mut ranks_in_order, &rank)?;
    cx.expect_eq(ranks_in_order, (0..ranks).collect());
    let reversed: Vec<usize> = comm.world_ranks()[1..].iter().rev().copied().collect();
    cx.expect_eq(split.map(|group| group.world_ranks().to_vec()), (rank > 0).then_some(reversed));
    Ok(())
}
