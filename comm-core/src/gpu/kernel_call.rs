//! What the library's own GPU kernels can be asked to do. Each kernel gives bit for bit the same
//! result as the CPU.

use super::Span;
use crate::base::DType;
use crate::kernel::{Prefix, Reduction};

/// One launch of a kernel. Every span is aligned for its dtype.
#[derive(Clone, Copy, Debug)]
pub enum KernelCall<'a> {
    /// Writes the left fold of `first` and the operands in `rest` to `out`.
    Fold {
        /// The arithmetic. `Avg` divides by its number of ranks, however many operands there are.
        reduction: Reduction,
        /// The output. It is either the same memory as `first`, or overlaps no operand.
        out: Span<'a>,
        /// The first operand, which has the same length as `out`.
        first: Span<'a>,
        /// The remaining operands, one after another. Each has the same length as `out`.
        rest: Span<'a>,
    },
    /// Replaces each rank's operand with that rank's result of a scan.
    Scan {
        /// The arithmetic.
        reduction: Reduction,
        /// Whether a rank's result covers its own operand.
        prefix: Prefix,
        /// One operand for each rank, in rank order.
        operands: Span<'a>,
    },
    /// Divides f16 values by the number of ranks. The input has one part for each rank, and the
    /// kernel takes an equally long range (a stretch) from each part.
    DivideParts {
        /// The number of ranks.
        ranks: usize,
        /// Receives the divided stretches, one after another.
        out: Span<'a>,
        /// The input, starting at the first rank's stretch.
        input: Span<'a>,
        /// The bytes from the start of one stretch of `input` to the start of the next.
        pitch: usize,
    },
    /// Converts 16-bit floats to f32.
    Widen {
        /// The dtype of `input`, which is f16 or bf16.
        narrow: DType,
        /// The f32s.
        out: Span<'a>,
        /// The 16-bit floats to convert, one for each element of `out`.
        input: Span<'a>,
    },
    /// Rounds f32s to the nearest 16-bit floats.
    Narrow {
        /// The dtype of `out`, which is f16 or bf16.
        narrow: DType,
        /// The 16-bit floats.
        out: Span<'a>,
        /// The f32s to convert, one for each element of `out`.
        input: Span<'a>,
    },
}

impl<'a> KernelCall<'a> {
    /// Folds the operands that lie one after another in `operands`, each as long as `out`.
    pub fn fold_packed(reduction: Reduction, out: Span<'a>, operands: Span<'a>) -> Self {
        let first = operands.slice(0..out.len());
        let rest = operands.slice(out.len()..operands.len());
        Self::Fold { reduction, out, first, rest }
    }
}
