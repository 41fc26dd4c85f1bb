//! Carries host memory over NCCL, for a group whose host channel is the control link: up to scratch memory on the
//! GPU, across, and down again. The CPU's kernels do the arithmetic, as one fold in rank order.

use std::sync::Arc;

use comm_core::Result;
use comm_core::backend::{Buffers, Call, Parts, Pattern, Scratch, Verdict, in_windows};
use comm_core::gpu::{DeviceMemory, DeviceSpans, DeviceStream, Span};
use comm_core::kernel::{Reducer, Reduction};
use comm_core::wait::Wait;

use crate::patterns::{self, Position};
use crate::raw::Op;
use crate::watched::Watched;

/// Up to this many bytes from all ranks together, a reduction takes one round and not two.
const ONE_ROUND_BYTES: usize = 1 << 20;

pub struct HostStaging {
    comm: Arc<Watched>,
    position: Position,
    others: Vec<usize>,
    stream: DeviceStream,
    /// The send buffer and the receive buffer. They grow to the longest so far.
    scratch: [DeviceMemory; 2],
    reducer: Reducer,
}

impl HostStaging {
    pub fn new(comm: Arc<Watched>, position: Position) -> Result<Self> {
        let stream = comm.gpu.new_stream()?;
        let scratch = [DeviceMemory::new(&stream, 4096)?, DeviceMemory::new(&stream, 4096)?];
        let others = (0..position.size).filter(|&rank| rank != position.rank).collect();
        Ok(Self { comm, position, others, stream, scratch, reducer: Reducer::default() })
    }

    /// Runs the `ops` that are made for scratch buffers of these lengths, and waits for them. `given`
    /// and `got` may be shorter than those.
    fn carry(
        &mut self,
        (given, given_len): (&[u8], usize),
        (got, got_len): (&mut [u8], usize),
        wait: &Wait<'_>,
        ops: impl for<'a> FnOnce(Span<'a>, Span<'a>) -> Result<Vec<Op<'a>>>,
    ) -> Result<()> {
        let lens = [given_len, got_len];
        for (memory, len) in self.scratch.iter_mut().zip(lens) {
            if memory.span().len() < len {
                *memory = DeviceMemory::new(&self.stream, len.next_power_of_two())?;
            }
        }
        let [from, to] = [0, 1].map(|side| self.scratch[side].span().slice(0..lens[side]));
        let (ops, suspects) = (ops(to, from)?, &self.others);
        if ops.is_empty() {
            return Ok(());
        }
        self.comm.gpu.upload(from, given)?;
        self.comm.queue(&ops, &self.stream, wait)?;
        // This call has its place in the order, so nothing is queued behind it.
        self.comm.until(wait, suspects, || Ok(self.comm.is_idle()))?;
        self.comm.gpu.download(got, to)
    }

    /// Runs a pattern that does no arithmetic.
    fn relay(
        &mut self,
        pattern: Pattern<'_>,
        given: (&[u8], usize),
        got: (&mut [u8], usize),
        wait: &Wait<'_>,
    ) -> Result<()> {
        let position = self.position;
        self.carry(given, got, wait, |output, input| {
            patterns::ops(pattern, DeviceSpans { input: Some(input), output }, position)
        })
    }

    /// Runs a collective that the ranks have agreed on, in its place in the order.
    pub fn collective(&mut self, call: &Call, buffers: Buffers, wait: &Wait) -> Result<Verdict> {
        let place = (self.position.rank, self.position.size, self.comm.gpu);
        in_windows(call, buffers, place, &mut |call, buffers| {
            self.window(call, buffers, wait).map(|()| Verdict::Done)
        })
    }

    fn window(&mut self, call: &Call, buffers: Buffers, wait: &Wait) -> Result<()> {
        let Position { rank, size, .. } = self.position;
        let Buffers { input, output } = buffers;
        let (input, len) = (input.unwrap_or_default(), output.len());
        match call.pattern {
            Pattern::Broadcast { root } if rank == root => {
                self.relay(call.pattern, (output, len), (&mut [], len), wait)
            }
            // A `Reduce` is in place on a copy, which only the root keeps.
            Pattern::AllReduce(reduction) | Pattern::Reduce { reduction, .. } => {
                let mut room = Scratch::default();
                if len * size <= ONE_ROUND_BYTES.min(call.chunk_limit) {
                    let (all, pattern) =
                        (room.take(len * size), Pattern::AllGather(Parts::Even(len)));
                    self.relay(pattern, (output, len), (all, len * size), wait)?;
                    self.reducer.fold_packed(reduction, output, all);
                    return Ok(());
                }
                // Padded to even parts, which NCCL moves fastest.
                let longest = len.div_ceil(size).next_multiple_of(reduction.dtype().size().max(8));
                let (own, parts) = (room.take(longest), Parts::Even(longest));
                self.reduce_scatter(reduction, parts, (output, longest * size), own, wait)?;
                self.relay(
                    Pattern::AllGather(parts),
                    (own, longest),
                    (output, longest * size),
                    wait,
                )
            }
            Pattern::ReduceScatter(reduction, parts) => {
                self.reduce_scatter(reduction, parts, (input, input.len()), output, wait)
            }
            pattern => self.relay(pattern, (input, input.len()), (output, len), wait),
        }
    }

    fn reduce_scatter(
        &mut self,
        reduction: Reduction,
        send: Parts<'_>,
        given: (&[u8], usize),
        own: &mut [u8],
        wait: &Wait<'_>,
    ) -> Result<()> {
        let (mut room, len) = (Scratch::default(), own.len() * self.position.size);
        let all = room.take(len);
        let (recv, longest) = (Parts::Even(own.len()), send.longest());
        self.relay(Pattern::AllToAll { send, recv, longest }, given, (all, len), wait)?;
        self.reducer.fold_packed(reduction, own, all);
        Ok(())
    }
}
