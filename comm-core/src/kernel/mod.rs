//! The CPU's arithmetic: one left fold, for every dtype and operator.
//!
//! The result's bits depend on neither the instruction set nor an element's place in the buffer. To
//! that end the fold takes its operands in order, holds narrower floats in f32 and rounds once,
//! orders -0 below +0, and writes every NaN as the same bits.
//!
//! - `fold` is the loop, `isa` chooses which compiled copy of it runs, and `reducer` calls that.
//! - `lanes` loads and stores elements, and `operators` combines them.
//! - `copy` and `delivery` only move bytes.

#![allow(unsafe_code)]

mod copy;
mod delivery;
mod fold;
mod identity;
mod isa;
mod lanes;
mod operators;
mod reducer;
#[cfg(test)]
mod tests;

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

pub use copy::{copy, prefers_vectors};
pub use delivery::{LEAST_STREAMED, deliver, stream};
pub use isa::Isa;
use lanes::{E4M3, E5M2};
pub use reducer::{Operand, Reducer};

use crate::base::{DType, ElementType, Error, ReduceOp, Result};

/// Whose elements a rank's result of a scan covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefix {
    /// Those of the ranks before it, and its own.
    Inclusive,
    /// Those of the ranks before it.
    Exclusive,
}

/// An operator, a dtype for which it is defined, and the number of ranks that `Avg` divides by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    dtype: DType,
    op: ReduceOp,
    ranks: usize,
}

#[cold]
fn undefined(dtype: ElementType, op: ReduceOp) -> Error {
    Error::invalid(format!("reduce op {op} is not defined for {dtype}"))
}

impl Reduction {
    /// Fails if `op` is not defined for `dtype`.
    #[inline]
    pub fn new(dtype: impl Into<ElementType>, op: ReduceOp, ranks: usize) -> Result<Self> {
        use ReduceOp::*;
        let element = dtype.into();
        let dtype = element.dtype();
        let is_defined = match op {
            _ if dtype == DType::Struct => false,
            Sum | Prod => true,
            Avg => dtype != DType::Bool,
            Min | Max => !dtype.is_complex(),
            BitAnd | BitOr | BitXor => !dtype.is_float(),
        };
        if is_defined { Ok(Self { dtype, op, ranks }) } else { Err(undefined(element, op)) }
    }

    /// The type of the operands and of the result.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The operator.
    pub fn op(self) -> ReduceOp {
        self.op
    }

    /// The number of ranks, which `Avg` divides by.
    pub fn ranks(self) -> usize {
        self.ranks
    }

    /// The reduction to use on *partial results*, which cover only some of the ranks. `Avg` becomes
    /// `Sum`, since only the final total is divided. Floats narrower than f32 are added and
    /// multiplied as f32, so that they are rounded only once.
    ///
    /// The full sequence is `begin` on each input, folds with this reduction, `divide`, and then
    /// `end`.
    pub fn partial(self) -> Self {
        let rounds = matches!(self.op, ReduceOp::Sum | ReduceOp::Prod | ReduceOp::Avg);
        let widens = rounds && self.dtype.is_float() && self.dtype.size() < size_of::<f32>();
        Self {
            dtype: if widens { DType::F32 } else { self.dtype },
            op: if self.op == ReduceOp::Avg { ReduceOp::Sum } else { self.op },
            ranks: self.ranks,
        }
    }

    /// Turns one rank's `input` into a [partial](Self::partial) result. Both must be aligned.
    pub fn begin(self, partial: &mut [u8], input: &[u8]) {
        match (self.dtype, self.partial().dtype) {
            _ if input.is_empty() => {}
            (DType::F16, DType::F32) => {
                cast_slice::<u8, f16>(input).convert_to_f32_slice(cast_slice_mut(partial));
            }
            (DType::BF16, DType::F32) => {
                cast_slice::<u8, bf16>(input).convert_to_f32_slice(cast_slice_mut(partial));
            }
            (DType::F8E4M3, DType::F32) => E4M3::widen(cast_slice_mut(partial), input),
            (DType::F8E5M2, DType::F32) => E5M2::widen(cast_slice_mut(partial), input),
            _ => partial.copy_from_slice(input),
        }
    }

    /// If this is `Avg`, divides a [partial](Self::partial) result in place. That result must
    /// already cover every rank.
    pub fn divide(self, reducer: &mut Reducer, partial: &mut [u8]) {
        if self.op == ReduceOp::Avg {
            let wide = Self { dtype: self.partial().dtype, ..self };
            // An `Avg` fold of a single operand adds nothing, and only divides by the number of
            // ranks.
            reducer.fold(wide, partial, None, [Operand::Output]);
        }
    }

    /// Turns a [divided](Self::divide) partial result into the final one. Both must be aligned.
    pub fn end(self, out: &mut [u8], partial: &[u8]) {
        match (self.dtype, self.partial().dtype) {
            _ if out.is_empty() => {}
            (DType::F16, DType::F32) => {
                cast_slice_mut::<u8, f16>(out).convert_from_f32_slice(cast_slice(partial));
            }
            (DType::BF16, DType::F32) => {
                cast_slice_mut::<u8, bf16>(out).convert_from_f32_slice(cast_slice(partial));
            }
            (DType::F8E4M3, DType::F32) => E4M3::narrow(out, cast_slice(partial)),
            (DType::F8E5M2, DType::F32) => E5M2::narrow(out, cast_slice(partial)),
            _ => out.copy_from_slice(partial),
        }
    }
}
