//! Reductions by the user's function.

use comm_api::ErrorKind::{InvalidArgument, Mismatch};
use comm_api::Result;
use comm_api::prelude::*;

use super::case::Ranks::AtLeast;
use super::cases::Cases;
use super::context::Context;
use crate::reference::array::Array;
use crate::reference::number::Record;

pub(super) fn add(cases: &mut Cases) {
    cases.add_program("usage/reduce_with/in_rank_order", AtLeast(1), |cx| {
        // The last two are on both sides of the length that takes one round.
        let most = (4 << 10) / size_of::<Record>() / cx.comm.size();
        [0, 1, most, most + 1].into_iter().try_for_each(|len| in_rank_order(cx, len))
    });
    cases.add_program("long/reduce_with/in_rank_order", AtLeast(1), |cx| {
        in_rank_order(cx, (1 << 20) / size_of::<Record>() + 1)
    });
    cases.add_program("usage/reduce_with/arg_max", AtLeast(1), arg_max);
    cases.add_program("refuse/reduce_with/arguments", AtLeast(2), arguments);
}

/// Neither commutative nor associative. It marks a result for which it was given padding, or elements
/// from different places.
fn step([a, at, rank]: Record, [b, place, next]: Record) -> Record {
    let is_in_line = at == place && rank + 1 == next;
    [a.wrapping_mul(31).wrapping_sub(b), if is_in_line { at } else { u32::MAX }, next]
}

fn in_rank_order(cx: &mut Context, len: usize) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let element = |rank: usize, at: u32| [at * 13 + rank as u32 * 7 + 1, at, rank as u32];
    let records = |each: &dyn Fn(u32) -> Record| {
        Array::of_dtype(DType::Struct, &(0..len as u32).map(each).collect::<Vec<_>>())
    };
    let (input, empty, root) = (records(&|at| element(rank, at)), [9, 8, 7], ranks / 2);
    let fold = |ranks: usize| {
        records(&|at| (0..ranks).map(|rank| element(rank, at)).reduce(step).unwrap_or(empty))
    };
    for form in 0..4 {
        let mut data = input.to_tensor(cx.device)?;
        let expected = match form {
            0 => comm.all_reduce_with(&mut data, step).map(|()| fold(ranks)),
            1 => (comm.reduce_with(&mut data, step, root))
                .map(|()| if rank == root { fold(ranks) } else { input.clone() }),
            2 => comm.scan_with(&mut data, step).map(|()| fold(rank + 1)),
            _ => comm.exclusive_scan_with(&mut data, empty, step).map(|()| fold(rank)),
        }?;
        cx.expect_array(&data, expected)?;
    }
    Ok(())
}

/// Of the ranks that tie, the first wins.
fn arg_max(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let mut best = [[rank.min(2) as f64, rank as f64], [-(rank as f64), rank as f64]];
    comm.all_reduce_with(&mut best, |a: [f64; 2], b| if b[0] > a[0] { b } else { a })?;
    cx.expect_eq(best, [[(ranks - 1).min(2) as f64; 2], [0.0; 2]]);
    Ok(())
}

fn arguments(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let (is_odd, add) = (rank == ranks - 1, u32::wrapping_add);
    let invalid = if is_odd { InvalidArgument } else { Mismatch };
    // Long enough that the lengths would differ only in a later window.
    let mut long = cx.blank(DType::U32, &[(1 << 18) + 9 + usize::from(is_odd)])?;
    cx.expect_error(comm.scan_with(&mut long, add), Mismatch, &["scan_with", "length", "262154"]);
    cx.expect_blank(&long)?;

    let mut data = cx.blank(DType::U32, &[3])?;
    let roots = comm.reduce_with(&mut data, add, usize::from(is_odd));
    cx.expect_error(roots, Mismatch, &["root"]);
    let no_root = comm.reduce_with(&mut data, add, if is_odd { ranks } else { 0 });
    cx.expect_error(no_root, invalid, &[format!("root {ranks}")]);
    let (forms, function) = match is_odd {
        true => (comm.scan_with(&mut data, add), comm.scan_with(&mut data, f32::max)),
        false => (comm.all_reduce_with(&mut data, add), comm.scan_with(&mut data, add)),
    };
    cx.expect_error(forms, Mismatch, &["operation", "scan_with", "all_reduce_with"]);
    cx.expect_error(function, invalid, &["3 u32", "takes f32"]);
    let types = match is_odd {
        true => comm.scan_with(&mut [0i32; 3], i32::max),
        false => comm.scan_with(&mut data, add),
    };
    cx.expect_error(types, Mismatch, &["dtype", "i32", "u32"]);
    cx.expect_blank(&data)?;
    cx.expect_usable()
}
