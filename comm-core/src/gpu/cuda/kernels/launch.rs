//! Turns a [`KernelCall`] into a kernel's arguments, and queues the kernel.

use std::ffi::c_void;

use cudarc::driver::result;

use super::{Family, Kernels};
use crate::base::{DType, Error, ReduceOp, Result};
use crate::gpu::driver::error::Doing;
use crate::gpu::{DeviceStream, KernelCall, Span};
use crate::kernel::Prefix;

const THREADS_IN_A_BLOCK: usize = 256;

/// `PACK` in `kernels.cu`: how many elements a thread takes at a time.
const ELEMENTS_IN_A_PACK: usize = 4;

/// This many blocks fill the largest GPU several times over. If a buffer would need more blocks,
/// each thread loops over several packs instead.
const MOST_BLOCKS: usize = 4096;

// These structs are those of `kernels.cu`. Addresses are device pointers, and `count` is the number
// of elements in one operand.

#[repr(C)]
struct FoldArguments {
    out: u64,
    first: u64,
    rest: u64,
    count: u64,
    /// How many operands `rest` has.
    in_rest: u32,
    ranks: u32,
    op: u32,
}

#[repr(C)]
struct ScanArguments {
    operands: u64,
    count: u64,
    /// Begins with the element that rank 0 gets from an exclusive scan.
    identity: [u64; 2],
    ranks: u32,
    is_exclusive: u32,
    op: u32,
}

#[repr(C)]
struct DivideArguments {
    out: u64,
    input: u64,
    count: u64,
    pitch: u64,
    ranks: u32,
}

#[repr(C)]
struct ConvertArguments {
    out: u64,
    input: u64,
    count: u64,
}

/// The value of `Op` in `kernels.cu`.
fn op_code(op: ReduceOp) -> u32 {
    match op {
        ReduceOp::Sum => 0,
        ReduceOp::Prod => 1,
        ReduceOp::Min => 2,
        ReduceOp::Max => 3,
        ReduceOp::Avg => 4,
        ReduceOp::BitAnd => 5,
        ReduceOp::BitOr => 6,
        ReduceOp::BitXor => 7,
    }
}

/// The address of `span`. Panics unless `span` has at least the `len` bytes that a kernel will
/// touch.
fn address(span: Span<'_>, len: usize) -> u64 {
    span.slice(0..len).address()
}

/// A kernel to launch, and how many elements its threads share out.
struct Grid {
    family: Family,
    dtype: DType,
    count: usize,
}

impl Kernels {
    /// Queues `call` on `stream`, which must be on the GPU that these kernels were loaded on.
    pub fn launch(&self, call: KernelCall<'_>, stream: &DeviceStream) -> Result<()> {
        match call {
            KernelCall::Fold { reduction, out, first, rest } => {
                let dtype = reduction.dtype();
                let count = out.len() / dtype.size();
                let arguments = FoldArguments {
                    out: out.address(),
                    first: address(first, out.len()),
                    rest: rest.address(),
                    count: count as u64,
                    in_rest: rest.len().checked_div(out.len()).unwrap_or(0) as u32,
                    ranks: reduction.ranks() as u32,
                    op: op_code(reduction.op()),
                };
                self.queue(Grid { family: Family::Fold, dtype, count }, arguments, stream)
            }
            KernelCall::Scan { reduction, prefix, operands } => {
                let dtype = reduction.dtype();
                let count = operands.len() / reduction.ranks() / dtype.size();
                let mut identity = [0u64; 2];
                reduction.fill_with_identity(bytemuck::cast_slice_mut(&mut identity));
                let arguments = ScanArguments {
                    operands: operands.address(),
                    count: count as u64,
                    identity,
                    ranks: reduction.ranks() as u32,
                    is_exclusive: u32::from(prefix == Prefix::Exclusive),
                    op: op_code(reduction.op()),
                };
                self.queue(Grid { family: Family::Scan, dtype, count }, arguments, stream)
            }
            KernelCall::DivideParts { ranks, out, input, pitch } => {
                let dtype = DType::F16;
                let stretch = out.len() / ranks;
                let count = stretch / dtype.size();
                let arguments = DivideArguments {
                    out: out.address(),
                    input: address(input, (ranks - 1) * pitch + stretch),
                    count: count as u64,
                    pitch: pitch as u64,
                    ranks: ranks as u32,
                };
                self.queue(Grid { family: Family::DivideParts, dtype, count }, arguments, stream)
            }
            KernelCall::Widen { narrow, out, input } => {
                let count = input.len() / narrow.size();
                let out = address(out, count * size_of::<f32>());
                let arguments =
                    ConvertArguments { out, input: input.address(), count: count as u64 };
                self.queue(Grid { family: Family::Widen, dtype: narrow, count }, arguments, stream)
            }
            KernelCall::Narrow { narrow, out, input } => {
                let count = out.len() / narrow.size();
                let input = address(input, count * size_of::<f32>());
                let arguments = ConvertArguments { out: out.address(), input, count: count as u64 };
                self.queue(Grid { family: Family::Narrow, dtype: narrow, count }, arguments, stream)
            }
        }
    }

    /// Queues the kernel that `grid` names, with enough threads for its elements.
    /// `arguments` is the struct that the kernels of the grid's family take.
    fn queue<A>(&self, grid: Grid, mut arguments: A, stream: &DeviceStream) -> Result<()> {
        let Grid { family, dtype, count } = grid;
        if count == 0 {
            return Ok(());
        }
        let Some(&function) = self.functions.get(&(family, dtype)) else {
            return Err(Error::backend(format!(
                "there is no kernel {}",
                family.entry_point(dtype)
            )));
        };
        let blocks = count.div_ceil(THREADS_IN_A_BLOCK * ELEMENTS_IN_A_PACK).min(MOST_BLOCKS);
        let mut parameters = [(&raw mut arguments).cast::<c_void>()];
        stream.gpu.bind()?;
        // SAFETY: the kernel takes this one struct, which the driver copies before it returns.
        // `launch` has checked that the spans have every byte that the kernel touches, and spans
        // outlast their work.
        let launched = unsafe {
            result::launch_kernel(
                function,
                (blocks as u32, 1, 1),
                (THREADS_IN_A_BLOCK as u32, 1, 1),
                0,
                stream.inner.cu_stream(),
                &mut parameters,
            )
        };
        launched.doing("launch a kernel")
    }
}
