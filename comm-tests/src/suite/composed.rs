//! The operations that the library composes of others: scans, and the uneven forms that have a root or an
//! output. Also the started and coalesced forms, for the operations whose other cases only block.

use comm_api::{DType, ReduceOp};

use super::case::{Body, Case, Mode, Ranks};
use super::cases::{Cases, call_name};
use super::grid::{Generated, Shaped, add_calls, moves, reductions};
use crate::reference::is_defined;
use crate::reference::operation::Operation;
use crate::reference::values::Values;

pub(super) fn scans(op: ReduceOp, shape: &[usize]) -> Vec<Shaped> {
    [Operation::Scan(op), Operation::ExclusiveScan(op)]
        .map(|scan| (scan, vec![shape.into()]))
        .into()
}

/// The uneven forms, made from the calls of `moves` and `reductions` that cut a tensor in the same way.
pub(super) fn uneven(shape: &[usize], ranks: usize, salt: usize) -> Vec<Shaped> {
    let root = salt % ranks;
    let calls = [moves(shape, ranks, salt), reductions(ReduceOp::Sum, shape, ranks, salt)];
    let twin = |(operation, shapes)| match operation {
        Operation::AllGatherCat { dim } => Some((Operation::GatherCat { dim, root }, shapes)),
        Operation::ReduceScatterSplit { dim, sizes, .. } => {
            Some((Operation::ScatterSplit { dim, sizes, root }, shapes))
        }
        Operation::AllToAllSplit { sizes } => {
            // The output of one rank is just full.
            let received = |dst: usize| sizes.iter().map(|sent| sent[dst]).sum();
            let room = (0..ranks).map(received).max().unwrap_or(0);
            Some((Operation::AllToAllSplitInto { sizes, room }, shapes))
        }
        _ => None,
    };
    calls.into_iter().flatten().filter_map(twin).collect()
}

pub(super) fn add(cases: &mut Cases) {
    let ranks = cases.ranks;
    // A scan's bits are fixed, so any input will do.
    for &dtype in DType::ALL {
        for &op in ReduceOp::ALL.iter().filter(|&&op| is_defined(dtype, op)) {
            let values = match op {
                ReduceOp::Sum | ReduceOp::Avg => Values::Cancelling,
                ReduceOp::Prod => Values::Factors,
                _ => Values::Bits,
            };
            add_calls(cases, "grid", dtype, values, scans(op, &[9]));
        }
    }
    for shape in [&[][..], &[1, 0, 2], &[3, 2, 5]] {
        add_calls(cases, "grid", DType::BF16, Values::Special, scans(ReduceOp::Sum, shape));
    }
    for (at, dtype) in [DType::Bool, DType::F64, DType::Struct].into_iter().enumerate() {
        let shapes = [&[7][..], &[1, 0, 2], &[3, 2, 5]].into_iter().zip(at..);
        let calls = shapes.flat_map(|(shape, salt)| uneven(shape, ranks, salt));
        add_calls(cases, "grid", dtype, Values::Bits, calls);
    }
    lengths(cases);
    forms(cases);
}

/// Around where a scan changes its algorithm or starts a window, and where a part takes another chunk.
fn lengths(cases: &mut Cases) {
    let ranks = cases.ranks;
    let around = |bytes: usize, size: usize| [bytes / size, bytes / size + 1];
    for (family, bytes) in [("length", 128), ("length", (32 << 10) / ranks), ("long", 1 << 20)] {
        for (dtype, op) in [(DType::BF16, ReduceOp::Avg), (DType::ComplexF64, ReduceOp::Sum)] {
            for count in around(bytes, dtype.size()) {
                add_calls(cases, family, dtype, Values::Cancelling, scans(op, &[count]));
            }
        }
    }
    for (family, bytes) in [("length", 128), ("length", 2 << 10), ("long", 4 << 20)] {
        for count in around(bytes / if family == "long" { ranks } else { 1 }, 1) {
            add_calls(cases, family, DType::U8, Values::Bits, uneven(&[count], ranks, count));
        }
    }
}

fn forms(cases: &mut Cases) {
    let (ranks, op, dtype) = (cases.ranks, ReduceOp::Sum, DType::I32);
    // In a list, a short call shares a round with the others, and a long one does not.
    let all = &[Mode::Started, Mode::Dropped, Mode::Coalesced][..];
    for (shape, modes) in [(&[2, 3][..], all), (&[0], &all[2..]), (&[8193], &all[2..])] {
        let calls = [reductions(op, shape, ranks, 1), moves(shape, ranks, 1)];
        let calls = calls.into_iter().chain([scans(op, shape), uneven(shape, ranks, 1)]);
        for (operation, shapes) in calls.flatten() {
            let name = format!("forms/{}", call_name(&operation, dtype, &shapes[0]));
            let is_wanted = |mode: &&Mode| match mode {
                Mode::Coalesced => operation.can_coalesce(),
                _ => operation.can_start() && !operation.is_tried_in_every_mode(),
            };
            let modes: Vec<Mode> = modes.iter().filter(is_wanted).copied().collect();
            let generated = Generated { operation, dtype, values: Values::Bits, shapes };
            cases.add_in_modes(
                Case::new(name, Ranks::AtLeast(1), Body::Generated(generated)),
                &modes,
            );
        }
    }
}
