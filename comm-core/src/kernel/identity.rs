//! The reduction of no operands, which rank 0 of an exclusive scan gets.

use half::{bf16, f16};

use super::Reduction;
use crate::base::{DType, ReduceOp};

impl Reduction {
    /// Fills `out` with the operator's identity. `Avg` uses the identity of `Sum`, which is 0.
    pub(crate) fn fill_with_identity(self, out: &mut [u8]) {
        match self.dtype {
            // E4M3 has no infinity, so its ends are -448 and 448.
            // The fp8 values are given as their bits.
            DType::F8E4M3 => self.fill::<u8>(out, 0x38, 0xfe, 0x7e),
            DType::F8E5M2 => self.fill::<u8>(out, 0x3c, 0xfc, 0x7c),
            DType::F16 => self.fill(out, f16::ONE, f16::NEG_INFINITY, f16::INFINITY),
            DType::BF16 => self.fill(out, bf16::ONE, bf16::NEG_INFINITY, bf16::INFINITY),
            DType::F32 => self.fill(out, 1.0, f32::NEG_INFINITY, f32::INFINITY),
            DType::F64 => self.fill(out, 1.0, f64::NEG_INFINITY, f64::INFINITY),
            DType::I8 => self.fill(out, 1, i8::MIN, i8::MAX),
            DType::I16 => self.fill(out, 1, i16::MIN, i16::MAX),
            DType::I32 => self.fill(out, 1, i32::MIN, i32::MAX),
            DType::I64 => self.fill(out, 1, i64::MIN, i64::MAX),
            DType::U8 => self.fill(out, 1, u8::MIN, u8::MAX),
            DType::U16 => self.fill(out, 1, u16::MIN, u16::MAX),
            DType::U32 => self.fill(out, 1, u32::MIN, u32::MAX),
            DType::U64 => self.fill(out, 1, u64::MIN, u64::MAX),
            DType::Bool => self.fill(out, true, false, true),
            // Complex numbers have no `Min` or `Max`, so their two extremes are unused. Structs
            // cannot be reduced at all.
            DType::ComplexF32 => self.fill(out, [1f32, 0.0], [0.0; 2], [0.0; 2]),
            DType::ComplexF64 => self.fill(out, [1f64, 0.0], [0.0; 2], [0.0; 2]),
            DType::Struct => {}
        }
    }

    /// Fills `out` with the operator's identity. `one`, `least` and `greatest` are the dtype's
    /// number 1, its lowest value and its highest value.
    fn fill<T: bytemuck::NoUninit>(self, out: &mut [u8], one: T, least: T, greatest: T) {
        let value = match self.op {
            ReduceOp::Sum | ReduceOp::Avg | ReduceOp::BitOr | ReduceOp::BitXor => {
                return out.fill(0);
            }
            ReduceOp::BitAnd if self.dtype != DType::Bool => return out.fill(u8::MAX),
            ReduceOp::Prod | ReduceOp::BitAnd => one,
            ReduceOp::Max => least,
            ReduceOp::Min => greatest,
        };
        let bytes = bytemuck::bytes_of(&value);
        for element in out.chunks_exact_mut(bytes.len()) {
            element.copy_from_slice(bytes);
        }
    }
}
