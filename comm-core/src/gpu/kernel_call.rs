//! What the library's own GPU kernels can be asked to do. Each gives the bits that the CPU would.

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
        /// Either `first` itself, or apart from all operands.
        out: Span<'a>,
        /// As long as `out`.
        first: Span<'a>,
        /// Any number of operands of that length, one after another.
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
    /// Divides a stretch of each rank's part of some f16s by the number of ranks.
    DivideParts {
        /// The number of ranks.
        ranks: usize,
        /// Gets the stretches, one after another.
        out: Span<'a>,
        /// Begins with the first rank's stretch.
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
        /// As many 16-bit floats.
        input: Span<'a>,
    },
    /// Rounds f32s to the nearest 16-bit floats.
    Narrow {
        /// The dtype of `out`, which is f16 or bf16.
        narrow: DType,
        /// The 16-bit floats.
        out: Span<'a>,
        /// As many f32s.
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
