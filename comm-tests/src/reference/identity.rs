//! The reduction of no ranks, which rank 0 of an exclusive scan gets.

use comm_api::ReduceOp;

use super::array::Array;
use super::number::{Number, component_size};

/// The identity of `op`, in the dtype and shape of `like`.
pub(super) fn of(op: ReduceOp, like: &Array) -> Array {
    use ReduceOp::*;
    let top = 1u64 << (8 * component_size(like.dtype) - 1);
    let bits = match (Number::of(like.dtype), op) {
        (_, Sum | Avg | BitOr | BitXor) => 0,
        (Number::Bool, op) => u64::from(op != Max),
        (Number::Float(format), Prod) => format.encode(1.0),
        (Number::Float(format), Min) => format.encode(f64::INFINITY),
        (Number::Float(format), _) => format.encode(f64::NEG_INFINITY),
        (Number::Integer(_), Prod) => 1,
        (Number::Integer(format), Min) if format.decode(top) < 0 => top - 1,
        (Number::Integer(format), Max) => {
            if format.decode(top) < 0 {
                top
            } else {
                0
            }
        }
        (Number::Integer(_), _) => u64::MAX,
    };
    // An imaginary part is 0.
    let parts = like.components() / like.count().max(1);
    let components = (0..like.components()).map(|at| if at % parts == 0 { bits } else { 0 });
    Array::from_bits(like.dtype, &like.shape, components)
}
