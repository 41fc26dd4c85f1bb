//! Which of NCCL's calls make up each collective. A collective with no arithmetic moves its data as
//! bytes.

use comm_core::backend::{Parts, Pattern};
use comm_core::gpu::{DeviceSpans, Span};
use comm_core::kernel::Reduction;
use comm_core::{DType, Error, ReduceOp, Result};

use crate::abilities::Abilities;
use crate::op::{Arithmetic, Op};
use crate::sys;

/// A rank's place in its group, and what the ranks can do.
#[derive(Clone, Copy)]
pub struct Position {
    pub rank: usize,
    pub size: usize,
    pub abilities: Abilities,
}

/// How NCCL computes `reduction`, if it can.
pub fn arithmetic(reduction: Reduction, position: Position) -> Option<Arithmetic> {
    use ReduceOp::*;
    // A complex sum or mean treats the real and imaginary parts separately, so it can run on
    // floats.
    let dtype = match reduction.dtype() {
        dtype if dtype.is_complex() && reduction.op() == Prod => return None,
        DType::ComplexF32 => DType::F32,
        DType::ComplexF64 => DType::F64,
        dtype => dtype,
    };
    // NCCL rounds to fp8 at every hop, and makes E5M2's infinities finite. So of the fp8
    // reductions, it gets only the minimum and the maximum of E4M3 right.
    let is_exact_in_fp8 = position.abilities.reduces_fp8 && matches!(reduction.op(), Min | Max);
    let nccl_type = match dtype {
        DType::F8E4M3 if is_exact_in_fp8 => sys::FLOAT8_E4M3,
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
        (Avg, _) if position.size > 1 => sys::AVG,
        // Before 2.29.7, NCCL's average on a single rank can drop the end of the buffer. On a
        // single rank, a sum gives the same result.
        (Sum | Avg, _) => sys::SUM,
        (Prod, _) => sys::PROD,
        _ => return None,
    };
    Some(Arithmetic { dtype: nccl_type, width: dtype.size(), op })
}

/// Returns the NCCL calls that make up `pattern`, to be launched as one NCCL group. Empty transfers
/// are left out, which is safe because sender and receiver both know their length.
pub fn ops<'a>(
    pattern: Pattern<'_>,
    buffers: DeviceSpans<'a>,
    position: Position,
) -> Result<Vec<Op<'a>>> {
    let Position { rank, size, abilities } = position;
    let to = buffers.output;
    let from = buffers.source();
    if to.is_empty() && from.is_empty() {
        return Ok(Vec::new());
    }
    let arithmetic_of = |reduction| {
        arithmetic(reduction, position).ok_or_else(|| Error::backend("NCCL has no such reduction"))
    };
    let mut ops = Vec::new();
    match pattern {
        Pattern::Barrier => {}
        Pattern::AllReduce(reduction) => {
            ops.push(Op::AllReduce { to, from, arithmetic: arithmetic_of(reduction)? });
        }
        Pattern::Reduce { reduction, root } => {
            ops.push(Op::Reduce { to, from, arithmetic: arithmetic_of(reduction)?, root });
        }
        Pattern::Broadcast { root } => ops.push(Op::Broadcast { to, from, root }),
        Pattern::AllGather(parts) => {
            let own = buffers.input.unwrap_or_else(|| to.slice(parts.range(rank)));
            if is_even(parts) {
                ops.push(Op::AllGather { to, from: own });
            } else {
                for (root, part) in filled_parts(to, parts, size) {
                    let from = if root == rank { own } else { part };
                    ops.push(Op::Broadcast { to: part, from, root });
                }
            }
        }
        Pattern::ReduceScatter(reduction, parts) => {
            let arithmetic = arithmetic_of(reduction)?;
            if is_even(parts) {
                ops.push(Op::ReduceScatter { to, from, arithmetic });
            } else {
                for (root, part) in filled_parts(from, parts, size) {
                    ops.push(Op::Reduce { to, from: part, arithmetic, root });
                }
            }
        }
        Pattern::Gather { root } if abilities.has_newer_calls => {
            ops.push(Op::Gather { to, from, root });
        }
        Pattern::Gather { root } => {
            ops.push(Op::Send { from, peer: root });
            if rank == root {
                ops.extend(receives(to, Parts::Even(from.len()), size));
            }
        }
        Pattern::Scatter { root } if abilities.has_newer_calls => {
            ops.push(Op::Scatter { to, from, root });
        }
        Pattern::Scatter { root } => {
            if rank == root {
                ops.extend(sends(from, Parts::Even(to.len()), size));
            }
            ops.push(Op::Recv { to, peer: root });
        }
        // `Parts::Uneven` may happen to be even on this rank but not on other ranks. All ranks must
        // make the same NCCL calls, so `Uneven` never takes this arm.
        Pattern::AllToAll { send: Parts::Even(_), recv: Parts::Even(_), .. }
            if abilities.has_newer_calls =>
        {
            ops.push(Op::AllToAll { to, from });
        }
        Pattern::AllToAll { send, recv, .. } => {
            ops.extend(sends(from, send, size));
            ops.extend(receives(to, recv, size));
        }
    }
    Ok(ops)
}

/// Each rank whose part of `whole` is not empty, with that part.
fn filled_parts<'a>(
    whole: Span<'a>,
    parts: Parts<'_>,
    size: usize,
) -> impl Iterator<Item = (usize, Span<'a>)> {
    let all = (0..size).map(move |rank| (rank, whole.slice(parts.range(rank))));
    all.filter(|(_, part)| !part.is_empty())
}

/// Sends each rank its part of `whole`.
fn sends<'a>(whole: Span<'a>, parts: Parts<'_>, size: usize) -> impl Iterator<Item = Op<'a>> {
    filled_parts(whole, parts, size).map(|(peer, from)| Op::Send { from, peer })
}

/// Receives each rank's part of `whole` from that rank.
pub fn receives<'a>(
    whole: Span<'a>,
    parts: Parts<'_>,
    size: usize,
) -> impl Iterator<Item = Op<'a>> {
    filled_parts(whole, parts, size).map(|(peer, to)| Op::Recv { to, peer })
}

/// Whether all parts have one length.
pub fn is_even(parts: Parts<'_>) -> bool {
    match parts {
        Parts::Even(_) => true,
        // The offsets start at 0, so `offsets[1]` is the length of the first part.
        Parts::Uneven(offsets) => offsets.windows(2).all(|ends| ends[1] - ends[0] == offsets[1]),
    }
}
