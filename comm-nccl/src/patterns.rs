//! Which of NCCL's calls make up each collective. What only moves data goes as bytes.

use comm_core::backend::{Call, Parts, Pattern};
use comm_core::gpu::{DeviceSpans, Span};
use comm_core::kernel::Reduction;
use comm_core::{DType, Error, ReduceOp, Result};

use crate::raw::{Arithmetic, Op};
use crate::sys;

/// A rank's place in its group, and what NCCL can do there.
#[derive(Clone, Copy)]
pub struct Position {
    pub rank: usize,
    pub size: usize,
    /// Whether it has gather, scatter and all-to-all.
    pub newer: bool,
    /// Whether it reduces fp8 on every rank of the job.
    pub has_fp8: bool,
}

/// How NCCL computes `reduction`, if it can.
fn arithmetic(reduction: Reduction, position: Position) -> Option<Arithmetic> {
    use ReduceOp::*;
    let Position { size, has_fp8, .. } = position;
    // A complex sum or mean is that of each part.
    let dtype = match reduction.dtype() {
        dtype if dtype.is_complex() && reduction.op() == Prod => return None,
        DType::ComplexF32 => DType::F32,
        DType::ComplexF64 => DType::F64,
        dtype => dtype,
    };
    let kind = match dtype {
        // NCCL rounds to fp8 at every hop, and makes E5M2's infinities finite. So only these are right.
        DType::F8E4M3 if has_fp8 && matches!(reduction.op(), Min | Max) => sys::FLOAT8_E4M3,
        DType::F16 => sys::FLOAT16,
        DType::BF16 => sys::BFLOAT16,
        DType::F32 => sys::FLOAT32,
        DType::F64 => sys::FLOAT64,
        DType::I8 => sys::INT8,
        DType::I32 => sys::INT32,
        DType::I64 => sys::INT64,
        DType::U8 | DType::Bool => sys::UINT8,
        DType::U32 => sys::UINT32,
        DType::U64 => sys::UINT64,
        _ => return None,
    };
    let op = match (reduction.op(), dtype) {
        (Sum | BitOr, DType::Bool) | (Max, _) => sys::MAX,
        (Prod | BitAnd, DType::Bool) | (Min, _) => sys::MIN,
        // Before 2.29.7, a one-rank average can drop the tail.
        (Avg, _) if size > 1 => sys::AVG,
        (Sum | Avg, _) => sys::SUM,
        (Prod, _) => sys::PROD,
        _ => return None,
    };
    Some(Arithmetic(kind, dtype.size(), op))
}

/// Whether NCCL gives the result that `call` asks for. Integers are exact in any order.
pub fn is_supported(call: &Call<'_>, position: Position) -> bool {
    match call.pattern {
        Pattern::AllReduce(reduction)
        | Pattern::Reduce { reduction, .. }
        | Pattern::ReduceScatter(reduction, _) => {
            arithmetic(reduction, position).is_some()
                && !(call.reproducible && reduction.dtype().is_float())
        }
        _ => true,
    }
}

/// The calls of one group. Both ends know which parts are empty, and leave them out.
pub fn ops<'a>(
    pattern: Pattern<'_>,
    buffers: DeviceSpans<'a>,
    position: Position,
) -> Result<Vec<Op<'a>>> {
    let Position { rank, size, newer, .. } = position;
    let (to, from) = (buffers.output, buffers.input.unwrap_or(buffers.output));
    if to.is_empty() && from.is_empty() {
        return Ok(Vec::new());
    }
    let how = |reduction| {
        arithmetic(reduction, position).ok_or_else(|| Error::backend("NCCL has no such reduction"))
    };
    let each = |whole: Span<'a>, parts: Parts<'_>, op: &dyn Fn(Span<'a>, usize) -> Op<'a>| {
        let parts = (0..size).map(|peer| (whole.slice(parts.range(peer)), peer));
        parts.filter(|(part, _)| !part.is_empty()).map(|(part, peer)| op(part, peer)).collect()
    };
    Ok(match pattern {
        Pattern::Barrier => Vec::new(),
        Pattern::AllReduce(reduction) => vec![Op::AllReduce(to, from, how(reduction)?)],
        Pattern::Reduce { reduction, root } => vec![Op::Reduce(to, from, how(reduction)?, root)],
        Pattern::Broadcast { root } => vec![Op::Broadcast(to, from, root)],
        Pattern::AllGather(parts) => {
            let own = buffers.input.unwrap_or_else(|| to.slice(parts.range(rank)));
            match is_even(parts) {
                true => vec![Op::AllGather(to, own)],
                false => each(to, parts, &|part, root| {
                    Op::Broadcast(part, if root == rank { own } else { part }, root)
                }),
            }
        }
        Pattern::ReduceScatter(reduction, parts) => {
            let how = how(reduction)?;
            match is_even(parts) {
                true => vec![Op::ReduceScatter(to, from, how)],
                false => each(from, parts, &|part, root| Op::Reduce(to, part, how, root)),
            }
        }
        Pattern::Gather { root } if newer => vec![Op::Gather(to, from, root)],
        Pattern::Gather { root } if rank != root => vec![Op::Send(from, root)],
        Pattern::Gather { root } => {
            [vec![Op::Send(from, root)], each(to, Parts::Even(from.len()), &Op::Recv)].concat()
        }
        Pattern::Scatter { root } if newer => vec![Op::Scatter(to, from, root)],
        Pattern::Scatter { root } if rank != root => vec![Op::Recv(to, root)],
        Pattern::Scatter { root } => {
            [each(from, Parts::Even(to.len()), &Op::Send), vec![Op::Recv(to, root)]].concat()
        }
        // Parts that are only even on this rank say nothing of the others'.
        Pattern::AllToAll { send: Parts::Even(_), recv: Parts::Even(_), .. } if newer => {
            vec![Op::AllToAll(to, from)]
        }
        Pattern::AllToAll { send, recv, .. } => {
            [each(from, send, &Op::Send), each(to, recv, &Op::Recv)].concat()
        }
    })
}

fn is_even(parts: Parts<'_>) -> bool {
    match parts {
        Parts::Even(_) => true,
        Parts::Uneven(offsets) => offsets.windows(2).all(|ends| ends[1] - ends[0] == offsets[1]),
    }
}
