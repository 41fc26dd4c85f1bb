//! Decides who does a collective's arithmetic: NCCL, the library's kernels, or both.
//!
//! The decision depends only on what the ranks have agreed on, so all ranks make the same decision.

use comm_core::backend::{DeviceCall, DeviceSupport, Pattern};
use comm_core::gpu::DeviceSpans;
use comm_core::kernel::Reduction;
use comm_core::{DType, ReduceOp};

use crate::patterns::{self, Position};

/// A long average is split into NCCL's sum and a kernel's division, so that an NVSwitch can do the
/// sum. Below this length, launching that kernel would cost more time than the NVSwitch saves.
const LEAST_SPLIT_AVERAGE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    /// NCCL does all of it.
    Nccl,
    /// NCCL only moves the operands, and the library's kernel reduces them in rank order.
    Fold,
    /// A float average, which NCCL sums and a kernel then divides. An NVSwitch can do that sum, but
    /// not NCCL's own average.
    SumThenDivide(Reduction),
    /// An f16 average, whose sum could overflow. A kernel divides the operands first, and NCCL then
    /// sums them.
    DivideThenSum(Reduction),
}

fn reduction_of(pattern: Pattern<'_>) -> Option<Reduction> {
    match pattern {
        Pattern::AllReduce(reduction)
        | Pattern::Reduce { reduction, .. }
        | Pattern::ReduceScatter(reduction, _) => Some(reduction),
        _ => None,
    }
}

/// Returns true if the library's kernel must do the arithmetic, because NCCL cannot give the right
/// result.
fn needs_fold(queued: &DeviceCall<'_>, position: Position) -> bool {
    let Some(reduction) = reduction_of(queued.call.pattern) else { return false };
    // NCCL does not promise an order of operands. That matters only for floats.
    let needs_rank_order = queued.call.reproducible && reduction.dtype().is_float();
    queued.scan.is_some() || patterns::arithmetic(reduction, position).is_none() || needs_rank_order
}

/// Whether a call can run on the GPU. A call that needs a fold needs the library's kernels, and
/// cannot be captured in a CUDA graph because it uses scratch memory.
pub fn support(queued: &DeviceCall<'_>, position: Position) -> DeviceSupport {
    if !needs_fold(queued, position) {
        DeviceSupport::Full
    } else if position.abilities.has_kernels {
        DeviceSupport::Uncaptured
    } else {
        DeviceSupport::None
    }
}

impl Route {
    /// The route of a call that has [`support`].
    pub fn of(
        queued: &DeviceCall<'_>,
        buffers: DeviceSpans<'_>,
        position: Position,
        is_captured: bool,
    ) -> Self {
        if needs_fold(queued, position) {
            return Self::Fold;
        }
        let call = &queued.call;
        // NCCL reduces on an NVSwitch for these two patterns only, and only with more than two
        // ranks.
        let (reduction, is_scattered) = match call.pattern {
            Pattern::AllReduce(reduction) => (reduction, false),
            Pattern::ReduceScatter(reduction, parts) if patterns::is_even(parts) => {
                (reduction, true)
            }
            _ => return Self::Nccl,
        };
        let abilities = position.abilities;
        let can_use_switch =
            abilities.has_reducing_switch && abilities.has_kernels && position.size > 2;
        let is_float_average = reduction.op() == ReduceOp::Avg && reduction.dtype().is_float();
        let is_long = buffers.source().len() >= LEAST_SPLIT_AVERAGE_BYTES.min(call.chunk_limit);
        if !(can_use_switch && is_float_average && is_long) {
            Self::Nccl
        } else if reduction.dtype() != DType::F16 {
            Self::SumThenDivide(reduction)
        } else if is_scattered && is_captured {
            // Dividing first needs somewhere to put the quotients. A reduce-scatter must not
            // overwrite its input, and a captured graph cannot use scratch memory.
            Self::Nccl
        } else {
            Self::DivideThenSum(reduction)
        }
    }
}
