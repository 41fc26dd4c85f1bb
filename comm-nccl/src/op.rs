//! The calls that NCCL offers, and the steps that make up one piece of queued work.

use comm_core::gpu::{KernelCall, Span};

use crate::sys::{DataType, RedOp};

/// How NCCL reduces.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arithmetic {
    pub dtype: DataType,
    /// The bytes in one element.
    pub width: usize,
    pub op: RedOp,
}

/// One of NCCL's calls. A buffer that only the root uses may be empty on the other ranks.
#[derive(Clone, Copy)]
pub enum Op<'a> {
    AllReduce { to: Span<'a>, from: Span<'a>, arithmetic: Arithmetic },
    Reduce { to: Span<'a>, from: Span<'a>, arithmetic: Arithmetic, root: usize },
    ReduceScatter { to: Span<'a>, from: Span<'a>, arithmetic: Arithmetic },
    Broadcast { to: Span<'a>, from: Span<'a>, root: usize },
    AllGather { to: Span<'a>, from: Span<'a> },
    AllToAll { to: Span<'a>, from: Span<'a> },
    Gather { to: Span<'a>, from: Span<'a>, root: usize },
    Scatter { to: Span<'a>, from: Span<'a>, root: usize },
    Send { from: Span<'a>, peer: usize },
    Recv { to: Span<'a>, peer: usize },
}

/// One launch on a stream.
pub enum Launch<'a> {
    /// NCCL's calls, as one group.
    Group(Vec<Op<'a>>),
    /// One of the library's own kernels.
    Kernel(KernelCall<'a>),
    /// A copy within the GPU.
    Copy { to: Span<'a>, from: Span<'a> },
}

impl Launch<'_> {
    /// Whether there is nothing to queue.
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Group(ops) if ops.is_empty())
    }
}
