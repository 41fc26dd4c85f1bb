//! Queues collectives on GPU memory, each by its [`Route`].
//!
//! One call of the library may contain several collectives. The NCCL operations of those
//! collectives are launched as one NCCL group. Collectives that need scratch memory are the
//! exception: they follow one by one, in pieces that are called windows.
//!
//! A *fold* is a reduction whose arithmetic is done by the library's own kernel. NCCL brings every
//! rank's operand for a stretch of the buffer to one rank, where the kernel combines the operands
//! in rank order. So the result has the same bits as on the CPU, and a rank sends no more bytes
//! than it would in a ring algorithm.

use std::ops::Range;

use comm_core::backend::{Call, DeviceCall, Parts, Pattern};
use comm_core::gpu::{DeviceScratch, DeviceSpans, DeviceStream, KernelCall, Span};
use comm_core::kernel::{Prefix, Reduction};
use comm_core::wait::Wait;
use comm_core::{Error, ReduceOp, Result};

use crate::op::{Launch, Op};
use crate::patterns::{self, Position};
use crate::route::Route;
use crate::watched::Watched;

/// The most operand bytes that a rank holds in scratch memory. The limit is large, so that a
/// window's launches take little time compared with its transfers.
const WINDOW_BYTES: usize = 32 << 20;

/// If all ranks' operands together have at most this many bytes, a fold takes one exchange instead
/// of two.
const ONE_EXCHANGE_BYTES: usize = 1 << 20;

/// A rank's slice of a window is a multiple of this, which keeps every slice aligned.
const SLICE_UNIT: usize = 64;

/// Queues the collectives of one call. The caller must hold the call's turn in the launch order.
pub struct Queuer<'a> {
    pub comm: &'a Watched,
    pub position: Position,
    pub stream: &'a DeviceStream,
    pub wait: &'a Wait<'a>,
}

/// A range of the buffer that is reduced in one go.
struct Window {
    range: Range<usize>,
    /// If true, each rank folds an equal slice of the window. If false, each rank that needs the
    /// result folds the whole window.
    is_sliced: bool,
}

/// The sum with the dtype and ranks of an average.
fn sum_of(average: Reduction) -> Result<Reduction> {
    Reduction::new(average.dtype(), ReduceOp::Sum, average.ranks())
}

/// `pattern`, which is an average, as a sum.
fn as_sum(pattern: Pattern<'_>, average: Reduction) -> Result<Pattern<'_>> {
    Ok(match pattern {
        Pattern::ReduceScatter(_, parts) => Pattern::ReduceScatter(sum_of(average)?, parts),
        _ => Pattern::AllReduce(sum_of(average)?),
    })
}

/// The kernel launch that divides `from` by the number of ranks, into `to`. The division is
/// expressed as an average's fold over a single operand.
fn divide<'a>(average: Reduction, to: Span<'a>, from: Span<'a>) -> Launch<'a> {
    Launch::Kernel(KernelCall::fold_packed(average, to, from))
}

impl Queuer<'_> {
    /// Queues `calls`: first the kernels that must come before NCCL's group, then that group, then
    /// the kernels that follow it, and last the collectives that need scratch memory.
    pub fn queue_all(&self, calls: &[(DeviceCall<'_>, DeviceSpans<'_>)]) -> Result<()> {
        let mut before = Vec::new();
        let mut group = Vec::new();
        let mut after = Vec::new();
        let mut with_scratch = Vec::new();
        for (queued, buffers) in calls {
            let pattern = queued.call.pattern;
            let output = buffers.output;
            match Route::of(queued, *buffers, self.position, self.stream.is_capturing()) {
                Route::Nccl => group.extend(patterns::ops(pattern, *buffers, self.position)?),
                Route::SumThenDivide(average) => {
                    let sum = as_sum(pattern, average)?;
                    group.extend(patterns::ops(sum, *buffers, self.position)?);
                    after.push(divide(average, output, output));
                }
                Route::DivideThenSum(average) if matches!(pattern, Pattern::AllReduce(_)) => {
                    before.push(divide(average, output, buffers.source()));
                    let in_place = DeviceSpans { input: None, output };
                    let sum = as_sum(pattern, average)?;
                    group.extend(patterns::ops(sum, in_place, self.position)?);
                }
                route => with_scratch.push((route, queued, *buffers)),
            }
        }
        let mut launches = before;
        launches.push(Launch::Group(group));
        launches.append(&mut after);
        self.queue(&launches)?;

        for (route, queued, buffers) in with_scratch {
            match route {
                Route::DivideThenSum(average) => {
                    self.scatter_average(&queued.call, average, buffers)?
                }
                _ => self.fold(queued, buffers)?,
            }
        }
        Ok(())
    }

    fn queue(&self, launches: &[Launch<'_>]) -> Result<()> {
        self.comm.queue(launches, self.stream, self.wait)
    }

    /// NCCL's calls for `pattern`, out of place.
    fn group<'a>(&self, pattern: Pattern<'_>, to: Span<'a>, from: Span<'a>) -> Result<Launch<'a>> {
        let buffers = DeviceSpans { input: Some(from), output: to };
        patterns::ops(pattern, buffers, self.position).map(Launch::Group)
    }

    /// Sends slice `j` of each rank's `from` to rank `j`.
    fn all_to_all<'a>(&self, to: Span<'a>, from: Span<'a>) -> Result<Launch<'a>> {
        let longest = from.len() / self.position.size;
        let slices = Parts::Even(longest);
        self.group(Pattern::AllToAll { send: slices, recv: slices, longest }, to, from)
    }

    /// Queues a reduction or a scan whose arithmetic the library's kernels do, one window at a
    /// time.
    fn fold(&self, queued: &DeviceCall<'_>, buffers: DeviceSpans<'_>) -> Result<()> {
        let call = &queued.call;
        let (reduction, root) = match call.pattern {
            Pattern::AllReduce(reduction) => (reduction, None),
            Pattern::Reduce { reduction, root } => (reduction, Some(root)),
            Pattern::ReduceScatter(reduction, parts) => {
                return self.fold_and_scatter(call, reduction, parts, buffers);
            }
            _ => return Err(Error::backend("only a reduction can be folded")),
        };
        for window in self.windows(call, buffers.output.len()) {
            let to = buffers.output.slice(window.range.clone());
            let from = buffers.source().slice(window.range);
            match queued.scan {
                Some(prefix) if window.is_sliced => self.scan_in_slices(reduction, prefix, to)?,
                Some(prefix) => self.scan_whole(reduction, prefix, to)?,
                None if window.is_sliced => self.fold_in_slices(reduction, root, to, from)?,
                None => self.fold_whole(reduction, root, to, from)?,
            }
        }
        Ok(())
    }

    /// Cuts `len` bytes into windows that divide into equal, aligned slices. A short remainder
    /// becomes a last window that is not sliced.
    fn windows(&self, call: &Call<'_>, len: usize) -> Vec<Window> {
        let size = self.position.size;
        let mut windows = Vec::new();
        let mut start = 0;
        while start < len {
            let left = len - start;
            let share = left / size;
            let aligned_share = share - share % SLICE_UNIT;
            let slice = aligned_share.min(call.piece(WINDOW_BYTES, size));
            let fits_one_exchange = left * size <= ONE_EXCHANGE_BYTES.min(call.chunk_limit);
            if slice == 0 || fits_one_exchange {
                windows.push(Window { range: start..len, is_sliced: false });
                break;
            }
            windows.push(Window { range: start..start + slice * size, is_sliced: true });
            start += slice * size;
        }
        windows
    }

    /// Gathers each rank's `from` on `root` or, with no root, on every rank.
    fn gather<'a>(&self, root: Option<usize>, to: Span<'a>, from: Span<'a>) -> Result<Launch<'a>> {
        match root {
            Some(root) => self.group(Pattern::Gather { root }, to, from),
            None => self.group(Pattern::AllGather(Parts::Even(from.len())), to, from),
        }
    }

    /// Each rank that gets the result gathers all the operands, and folds them.
    fn fold_whole(
        &self,
        reduction: Reduction,
        root: Option<usize>,
        to: Span,
        from: Span,
    ) -> Result<()> {
        let gets_result = root.is_none_or(|root| root == self.position.rank);
        if !gets_result {
            return self.queue(&[self.gather(root, Span::default(), from)?]);
        }
        let operands = DeviceScratch::new(self.stream, from.len() * self.position.size)?;
        self.queue(&[
            self.gather(root, operands.span(), from)?,
            Launch::Kernel(KernelCall::fold_packed(reduction, to, operands.span())),
        ])
    }

    /// Each rank folds one slice, and the ranks that get the result then gather the slices.
    fn fold_in_slices(
        &self,
        reduction: Reduction,
        root: Option<usize>,
        to: Span,
        from: Span,
    ) -> Result<()> {
        let operands = DeviceScratch::new(self.stream, from.len())?;
        // The result takes the place of the first operand.
        let folded = operands.span().slice(0..from.len() / self.position.size);
        self.queue(&[
            self.all_to_all(operands.span(), from)?,
            Launch::Kernel(KernelCall::fold_packed(reduction, folded, operands.span())),
            self.gather(root, to, folded)?,
        ])
    }

    /// Every rank gathers all the operands, scans them, and keeps its own result.
    fn scan_whole(&self, reduction: Reduction, prefix: Prefix, data: Span<'_>) -> Result<()> {
        let scratch = DeviceScratch::new(self.stream, data.len() * self.position.size)?;
        let operands = scratch.span();
        let own = Parts::Even(data.len()).range(self.position.rank);
        self.queue(&[
            self.gather(None, operands, data)?,
            Launch::Kernel(KernelCall::Scan { reduction, prefix, operands }),
            Launch::Copy { to: data, from: operands.slice(own) },
        ])
    }

    /// Each rank scans one slice, and sends every rank its result for that slice.
    fn scan_in_slices(&self, reduction: Reduction, prefix: Prefix, data: Span<'_>) -> Result<()> {
        let scratch = DeviceScratch::new(self.stream, data.len())?;
        let operands = scratch.span();
        self.queue(&[
            self.all_to_all(operands, data)?,
            Launch::Kernel(KernelCall::Scan { reduction, prefix, operands }),
            self.all_to_all(data, operands)?,
        ])
    }

    /// A reduce-scatter, in which each rank folds its own part.
    fn fold_and_scatter(
        &self,
        call: &Call<'_>,
        reduction: Reduction,
        parts: Parts<'_>,
        buffers: DeviceSpans<'_>,
    ) -> Result<()> {
        let Position { rank, size, .. } = self.position;
        let step = call.piece(WINDOW_BYTES, size);
        let own_start = parts.range(rank).start;
        for skip in (0..parts.longest()).step_by(step) {
            let own = parts.window(rank, skip, step);
            let to = buffers.output.slice(own.start - own_start..own.end - own_start);
            let operands = DeviceScratch::new(self.stream, to.len() * size)?;
            let mut ops = Vec::new();
            for peer in 0..size {
                let from = buffers.source().slice(parts.window(peer, skip, step));
                if !from.is_empty() {
                    ops.push(Op::Send { from, peer });
                }
            }
            ops.extend(patterns::receives(operands.span(), Parts::Even(to.len()), size));
            self.queue(&[
                Launch::Group(ops),
                Launch::Kernel(KernelCall::fold_packed(reduction, to, operands.span())),
            ])?;
        }
        Ok(())
    }

    /// An averaging reduce-scatter of f16 with even parts. For each window, a kernel divides the
    /// input by the number of ranks into scratch memory, and NCCL then sums the quotients. Dividing
    /// first keeps the sum from overflowing.
    fn scatter_average(
        &self,
        call: &Call<'_>,
        average: Reduction,
        buffers: DeviceSpans,
    ) -> Result<()> {
        let ranks = self.position.size;
        let part = buffers.output.len();
        let step = call.piece(WINDOW_BYTES, ranks);
        for skip in (0..part).step_by(step) {
            let to = buffers.output.slice(skip..part.min(skip + step));
            let input = buffers.source().slice(skip..part * ranks);
            let scratch = DeviceScratch::new(self.stream, to.len() * ranks)?;
            let divided = scratch.span();
            let sum = Pattern::ReduceScatter(sum_of(average)?, Parts::Even(to.len()));
            self.queue(&[
                Launch::Kernel(KernelCall::DivideParts { ranks, out: divided, input, pitch: part }),
                self.group(sum, to, divided)?,
            ])?;
        }
        Ok(())
    }
}
