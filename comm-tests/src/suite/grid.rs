//! Every operation, dtype, reduce op and kind of shape, against the reference.

use std::collections::HashMap;

use comm_api::prelude::*;

use super::case::{Body, Case, Ranks};
use super::cases::{Cases, call_name};
use super::context::Context;
use crate::reference::array::Array;
use crate::reference::operation::Operation;
use crate::reference::values::{Values, mix};
use crate::reference::{self, Expected, PERIOD, is_defined};

/// Shapes and started calls are handled alike for every dtype. So to save time these get only blocking
/// calls, on one shape, and the other kinds of input only in an all-reduce.
pub(super) const IN_BRIEF: [DType; 5] =
    [DType::U16, DType::F8E4M3, DType::F8E5M2, DType::ComplexF32, DType::ComplexF64];

/// A call on seeded inputs.
pub(super) struct Generated {
    pub operation: Operation,
    pub dtype: DType,
    pub values: Values,
    /// One for each rank, or one for all.
    pub shapes: Vec<Vec<usize>>,
}

/// One period of every rank's input, and of their reductions, kept between cases.
#[derive(Default)]
pub(super) struct Tiles {
    inputs: HashMap<(DType, Values), Vec<Array>>,
    totals: HashMap<(DType, Values, ReduceOp), Expected>,
}

impl Generated {
    /// This rank's input, and what it should get. Each seed starts elsewhere in the period, so
    /// that data left over from the case before is wrong.
    pub fn prepare(&self, cx: &mut Context, seed: u64) -> (Array, Expected) {
        let Self { operation, dtype, values, shapes } = self;
        let (rank, ranks, start) = (cx.comm.rank(), cx.comm.size(), seed as usize % PERIOD);
        let tiles = cx.tiles.inputs.entry((*dtype, *values)).or_insert_with(|| {
            (0..ranks).map(|rank| values.generate(*dtype, &[PERIOD], ranks, rank as u64)).collect()
        });
        let input_of = |rank: usize| tiles[rank].cycled(start, &shapes[rank % shapes.len()]);
        let input = input_of(rank);

        let expected = match operation.op() {
            Some(_) if operation.name().ends_with("scan") => {
                let period = [input.count().clamp(1, PERIOD)];
                let inputs: Vec<_> = tiles.iter().map(|tile| tile.cycled(start, &period)).collect();
                let prefix = reference::expected(operation, &inputs, rank, cx.rounding);
                prefix.map(|prefix| prefix.cycled(0, &input.shape))
            }
            Some(op) if !operation.name().starts_with("jittor") => {
                let total = (cx.tiles.totals.entry((*dtype, *values, op)))
                    .or_insert_with(|| reference::reduce(tiles, op, cx.rounding))
                    .map(|tile| tile.cycled(start, &input.shape));
                reference::share_of(operation, total, &input, rank, ranks)
            }
            _ => {
                let inputs: Vec<_> = (0..ranks).map(input_of).collect();
                reference::expected(operation, &inputs, rank, cx.rounding)
            }
        };
        (input, expected)
    }
}

/// An operation and its inputs' shapes: one for each rank, or one for all.
pub(super) type Shaped = (Operation, Vec<Vec<usize>>);

/// Adds `family/...` cases for each of `calls`.
pub(super) fn add_calls(
    cases: &mut Cases,
    family: &str,
    dtype: DType,
    values: Values,
    calls: impl IntoIterator<Item = Shaped>,
) {
    let kind = format!("{values:?}").to_lowercase();
    for (operation, shapes) in calls {
        let name = format!("{family}/{}/{kind}", call_name(&operation, dtype, &shapes[0]));
        let body = Body::Generated(Generated { operation, dtype, values, shapes });
        match IN_BRIEF.contains(&dtype) {
            true => cases.add(Case::new(name + "/blocking", Ranks::AtLeast(1), body)),
            false => cases.add_in_every_mode(Case::new(name, Ranks::AtLeast(1), body)),
        }
    }
}

/// `shape` with `rows` as its first dimension.
fn with_rows(shape: &[usize], rows: usize) -> Vec<usize> {
    [rows].iter().chain(shape.iter().skip(1)).copied().collect()
}

/// Lengths for each rank, one in three of them 0. Rank 0 has `length`.
fn uneven(length: usize, ranks: usize) -> Vec<usize> {
    (0..ranks).map(|rank| [length, 0, length + rank][rank % 3]).collect()
}

/// Every reduction, with `shape` as the whole input, or as one rank's part where it is scattered.
pub(super) fn reductions(op: ReduceOp, shape: &[usize], ranks: usize, salt: usize) -> Vec<Shaped> {
    let whole = [
        Operation::AllReduce(op),
        Operation::AllReduceInto(op),
        Operation::Reduce { op, root: salt % ranks },
    ];
    let mut calls: Vec<Shaped> = whole.map(|operation| (operation, vec![shape.to_vec()])).into();
    if let Some(rows) = shape.first() {
        calls.push((Operation::ReduceScatterBase(op), vec![with_rows(shape, rows * ranks)]));
        let (dim, mut shape) = (salt % shape.len(), shape.to_vec());
        let sizes = uneven(shape[dim], ranks);
        shape[dim] = sizes.iter().sum();
        calls.push((Operation::ReduceScatterSplit { op, dim, sizes }, vec![shape]));
    }
    calls
}

/// Every operation that only moves data, with `shape` as what one rank sends to another.
pub(super) fn moves(shape: &[usize], ranks: usize, salt: usize) -> Vec<Shaped> {
    let root = salt % ranks;
    let whole = [
        Operation::Broadcast { root },
        Operation::BroadcastTensor { root },
        Operation::BroadcastVec { root },
        Operation::AllGatherBase,
        Operation::AllGatherInPlace,
        Operation::Gather { root },
        Operation::Send,
        Operation::RecvTensor,
        Operation::SendRecv { shift: salt % ranks },
    ];
    let mut calls: Vec<Shaped> = whole.map(|operation| (operation, vec![shape.to_vec()])).into();
    let Some(&rows) = shape.first() else { return calls };

    let scattered = [Operation::Scatter { root }, Operation::AllToAll, Operation::Exchange];
    calls.extend(scattered.map(|operation| (operation, vec![with_rows(shape, rows * ranks)])));

    let dim = salt % shape.len();
    let along_dim = |length| [&shape[..dim], &[length], &shape[dim + 1..]].concat();
    let shapes = uneven(shape[dim], ranks).into_iter().map(along_dim).collect();
    calls.push((Operation::AllGatherCat { dim }, shapes));

    let mut sizes = vec![uneven(rows, ranks); ranks];
    sizes.iter_mut().enumerate().for_each(|(src, sent)| sent.rotate_left(2 * src % ranks));
    let shapes = sizes.iter().map(|sent| with_rows(shape, sent.iter().sum())).collect();
    calls.push((Operation::AllToAllSplit { sizes }, shapes));
    calls
}

/// The inputs on which `op` is tried. Every shape gets the first kind, and one shape the others.
fn kinds(dtype: DType, op: ReduceOp, reproducible: bool) -> Vec<Values> {
    use Values::*;
    let mut kinds = match op {
        _ if dtype == DType::Bool => return vec![Bits],
        // Whether a part of such a product is infinite or NaN depends on the order.
        ReduceOp::Prod if dtype.is_complex() && !reproducible => vec![Factors],
        ReduceOp::Prod => vec![Factors, Special],
        ReduceOp::Sum | ReduceOp::Avg if dtype.is_float() => {
            vec![Whole, Factors, Cancelling, Special]
        }
        _ => return vec![Bits, Special],
    };
    if reproducible {
        kinds.push(Bits);
    }
    kinds
}

pub(super) fn add(cases: &mut Cases) {
    // 67 is past one block of the widest vector loop, and leaves it a tail.
    const SHAPES: [&[usize]; 4] = [&[67], &[], &[1, 0, 2], &[3, 2, 5]];
    let ranks = cases.ranks;
    // Picks roots and dimensions, so that over the grid each gets its turn.
    let mut salts = (0..).map(|count| mix(count) as usize);
    let mut salt = || salts.next().unwrap_or_default();

    add_calls(cases, "grid", DType::U8, Values::Bits, [(Operation::Barrier, vec![vec![]])]);
    for &dtype in DType::ALL.iter().chain(&[DType::Struct]) {
        let in_brief = IN_BRIEF.contains(&dtype);
        let shapes = if in_brief { &SHAPES[..1] } else { &SHAPES };
        for shape in shapes {
            let mut calls = moves(shape, ranks, salt());
            calls.push((Operation::JittorBroadcast { root: salt() % ranks }, vec![shape.to_vec()]));
            add_calls(cases, "grid", dtype, Values::Bits, calls);
        }
        for &op in ReduceOp::ALL.iter().filter(|&&op| is_defined(dtype, op)) {
            let kinds = kinds(dtype, op, cases.reproducible);
            for shape in shapes {
                add_calls(cases, "grid", dtype, kinds[0], reductions(op, shape, ranks, salt()));
            }
            for &values in &kinds[1..] {
                let calls = reductions(op, &[PERIOD], ranks, salt()).into_iter();
                add_calls(
                    cases,
                    "grid",
                    dtype,
                    values,
                    calls.take(if in_brief { 1 } else { usize::MAX }),
                );
            }
            if in_brief && op != ReduceOp::Avg {
                continue;
            }
            let root = salt() % ranks;
            let jittor = [Operation::JittorAllReduce(op), Operation::JittorReduce { op, root }];
            add_calls(cases, "grid", dtype, kinds[0], jittor.map(|call| (call, vec![vec![2, 3]])));
        }
    }
}
