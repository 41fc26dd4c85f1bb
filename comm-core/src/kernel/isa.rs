//! Chooses the compiled copy of the fold: by instruction set, dtype and operator.

use std::fmt;

use num_complex::Complex;

use super::Reduction;
use super::fold::{Job, run};
#[cfg(target_arch = "aarch64")]
use super::lanes::HalfNeon;
#[cfg(target_arch = "x86_64")]
use super::lanes::HalfX86;
use super::lanes::{Bf16, Bool, E4M3, E5M2, Half, Lanes, Native};
use super::operators::{Add, And, Greatest, Least, Mean, Mul, Operator, Or, Xor};
use crate::base::{DType, ReduceOp};

type Kernel = unsafe fn(&Job<'_>);

/// A set of vector instructions that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    name: &'static str,
    select: fn(Reduction) -> Kernel,
}

impl Isa {
    const PORTABLE: Self = Self { name: "portable", select: select::<Portable> };

    /// The sets that the kernels can use on this CPU, slowest first.
    pub fn available() -> Vec<Self> {
        let mut sets = Vec::with_capacity(3);
        sets.push(Self::PORTABLE);
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            sets.push(Self { name: "AVX2", select: select::<Avx2> });
            if is_x86_feature_detected!("avx512f")
                && is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512dq")
                && is_x86_feature_detected!("avx512vl")
            {
                sets.push(Self { name: "AVX-512", select: select::<Avx512> });
            }
        }
        #[cfg(target_arch = "aarch64")]
        if std::arch::is_aarch64_feature_detected!("neon") {
            sets.push(Self { name: "NEON", select: select::<Neon> });
        }
        sets
    }

    /// The set that reductions use.
    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self::PORTABLE)
    }

    #[inline]
    pub(super) fn kernel(self, reduction: Reduction) -> Kernel {
        (self.select)(reduction)
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

/// An instruction set, for which the fold's loop is compiled.
trait InstructionSet {
    /// How this instruction set converts f16.
    type Half: Lanes<32, Held = f32>;

    /// # Safety
    ///
    /// `job`'s pointers must be valid as [`Job`] describes, and the CPU must have this instruction
    /// set.
    unsafe fn fold<L: Lanes<N>, O: Operator<L::Held>, const N: usize>(job: &Job<'_>);
}

macro_rules! target {
    ($name:ident, $half:ty $(, $features:literal)?) => {
        struct $name;

        impl InstructionSet for $name {
            type Half = $half;

            $(#[target_feature(enable = $features)])?
            unsafe fn fold<L: Lanes<N>, O: Operator<L::Held>, const N: usize>(job: &Job<'_>) {
                // SAFETY: the caller's promise is the one that `run` needs.
                unsafe { run::<L, O, N>(job) }
            }
        }
    };
}

target!(Portable, Half);
#[cfg(target_arch = "aarch64")]
target!(Neon, HalfNeon, "neon");
#[cfg(target_arch = "x86_64")]
target!(Avx2, HalfX86<false>, "avx2,f16c");
#[cfg(target_arch = "x86_64")]
target!(Avx512, HalfX86<true>, "avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl");

/// Returns the kernel for a dtype and an operator. The last generic argument in each arm is the
/// number of elements in a block. Those numbers were found by measuring: with longer blocks the
/// compiler stops vectorising, which the `kernels` benchmark shows at once.
fn select<T: InstructionSet>(reduction: Reduction) -> Kernel {
    use ReduceOp::*;
    match (reduction.dtype, reduction.op) {
        (DType::Bool, Sum | Avg | Max | BitOr) => T::fold::<Bool, Or, 32>,
        (DType::Bool, Prod | Min | BitAnd) => T::fold::<Bool, And, 32>,
        (DType::Bool, BitXor) => T::fold::<Bool, Xor, 32>,
        (_, BitAnd) => T::fold::<Native<u8>, And, 32>,
        (_, BitOr) => T::fold::<Native<u8>, Or, 32>,
        (_, BitXor) => T::fold::<Native<u8>, Xor, 32>,
        (DType::F16, op) => arithmetic::<T, T::Half, 32>(op),
        (DType::BF16, op) => arithmetic::<T, Bf16, 32>(op),
        (DType::F8E4M3, op) => arithmetic::<T, E4M3, 32>(op),
        (DType::F8E5M2, op) => arithmetic::<T, E5M2, 32>(op),
        (DType::ComplexF32, Prod) => T::fold::<Native<Complex<f32>>, Mul, 8>,
        (DType::ComplexF64, Prod) => T::fold::<Native<Complex<f64>>, Mul, 8>,
        // A complex sum or mean treats the real and imaginary parts as separate floats.
        (DType::F32 | DType::ComplexF32, op) => arithmetic::<T, Native<f32>, 16>(op),
        (DType::F64 | DType::ComplexF64, op) => arithmetic::<T, Native<f64>, 16>(op),
        (DType::I8, op) => arithmetic::<T, Native<i8>, 32>(op),
        (DType::I16, op) => arithmetic::<T, Native<i16>, 32>(op),
        (DType::I32, op) => arithmetic::<T, Native<i32>, 32>(op),
        (DType::I64, op) => arithmetic::<T, Native<i64>, 16>(op),
        // `Reduction::new` refuses structs, so that case never occurs.
        (DType::U8 | DType::Struct, op) => arithmetic::<T, Native<u8>, 32>(op),
        (DType::U16, op) => arithmetic::<T, Native<u16>, 32>(op),
        (DType::U32, op) => arithmetic::<T, Native<u32>, 32>(op),
        (DType::U64, op) => arithmetic::<T, Native<u64>, 16>(op),
    }
}

/// Returns the kernel for an arithmetic operator on the lanes `L`.
fn arithmetic<T: InstructionSet, L: Lanes<N>, const N: usize>(op: ReduceOp) -> Kernel
where
    Add: Operator<L::Held>,
    Mul: Operator<L::Held>,
    Least: Operator<L::Held>,
    Greatest: Operator<L::Held>,
{
    match op {
        ReduceOp::Prod => T::fold::<L, Mul, N>,
        ReduceOp::Min => T::fold::<L, Least, N>,
        ReduceOp::Max => T::fold::<L, Greatest, N>,
        ReduceOp::Avg => T::fold::<L, Mean, N>,
        _ => T::fold::<L, Add, N>,
    }
}
