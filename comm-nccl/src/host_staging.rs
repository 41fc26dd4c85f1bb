//! Carries host memory over NCCL, for a group whose host channel is the control link. The data is
//! uploaded to scratch memory on the GPU, moved between the ranks by NCCL, and downloaded again.
//! Reductions are computed on the CPU, in rank order.

use std::sync::Arc;

use comm_core::Result;
use comm_core::backend::{Buffers, Call, Parts, Pattern, Scratch, Stager, Verdict};
use comm_core::gpu::{DeviceMemory, DeviceSpans, DeviceStream};
use comm_core::kernel::{Reducer, Reduction};
use comm_core::wait::Wait;

use crate::op::Launch;
use crate::patterns::{self, Position};
use crate::watched::Watched;

/// If all ranks' buffers together have at most this many bytes, an all-reduce takes one round
/// instead of two.
const ONE_ROUND_BYTES: usize = 1 << 20;

pub struct HostStaging {
    comm: Arc<Watched>,
    position: Position,
    /// The other ranks, which a timeout blames.
    others: Vec<usize>,
    stream: DeviceStream,
    /// The GPU buffers that NCCL sends from and receives into. Each grows to the longest length
    /// needed so far.
    outgoing: DeviceMemory,
    incoming: DeviceMemory,
    reducer: Reducer,
}

/// The host input and output of one NCCL operation. Their copies on the GPU may be padded, so that
/// the copies divide evenly among the ranks. The padding may have any content.
struct Relayed<'a> {
    input: &'a [u8],
    padded_input_len: usize,
    output: &'a mut [u8],
    padded_output_len: usize,
}

impl<'a> Relayed<'a> {
    fn unpadded(output: &'a mut [u8], input: &'a [u8]) -> Self {
        Self { padded_input_len: input.len(), input, padded_output_len: output.len(), output }
    }
}

/// Makes sure that `memory` has at least `len` bytes.
fn reserve(memory: &mut DeviceMemory, len: usize, stream: &DeviceStream) -> Result<()> {
    if memory.span().len() < len {
        *memory = DeviceMemory::new(stream, len.next_power_of_two())?;
    }
    Ok(())
}

impl HostStaging {
    pub fn new(comm: Arc<Watched>, position: Position) -> Result<Self> {
        let stream = comm.gpu.new_stream()?;
        Ok(Self {
            others: (0..position.size).filter(|&rank| rank != position.rank).collect(),
            outgoing: DeviceMemory::new(&stream, 4096)?,
            incoming: DeviceMemory::new(&stream, 4096)?,
            reducer: Reducer::default(),
            comm,
            position,
            stream,
        })
    }

    /// Runs a collective that the ranks have agreed on. The caller must hold the collective's turn
    /// in the launch order.
    pub fn collective(&mut self, call: &Call, buffers: Buffers, wait: &Wait) -> Result<Verdict> {
        let Position { rank, size, .. } = self.position;
        let stager = Stager { rank, size, gpu: Some(self.comm.gpu) };
        stager.run_on_host(call, buffers, &mut |call, buffers| {
            self.window(call, buffers, wait)?;
            Ok(Verdict::Done)
        })
    }

    /// Runs the collective on one window, which is a piece of the buffers short enough to copy to
    /// the GPU.
    fn window(&mut self, call: &Call, buffers: Buffers, wait: &Wait) -> Result<()> {
        let input = buffers.input.unwrap_or_default();
        let output = buffers.output;
        match call.pattern {
            Pattern::Broadcast { root } if self.position.rank == root => {
                // The root's output is the same as its input, so the root downloads nothing.
                let relayed = Relayed {
                    padded_output_len: output.len(),
                    ..Relayed::unpadded(&mut [], output)
                };
                self.relay(call.pattern, relayed, wait)
            }
            // A `Reduce` can run as an all-reduce, since `output` is a copy that only the root
            // keeps.
            Pattern::AllReduce(reduction) | Pattern::Reduce { reduction, .. } => {
                self.all_reduce(reduction, output, call.chunk_limit, wait)
            }
            Pattern::ReduceScatter(reduction, parts) => {
                self.reduce_scatter(reduction, parts, Buffers::apart(output, input), wait)
            }
            pattern => self.relay(pattern, Relayed::unpadded(output, input), wait),
        }
    }

    /// Reduces `data` in place. For a short buffer, every rank gathers all the operands and folds
    /// them. A longer buffer takes a reduce-scatter and then an all-gather.
    fn all_reduce(
        &mut self,
        reduction: Reduction,
        data: &mut [u8],
        chunk_limit: usize,
        wait: &Wait<'_>,
    ) -> Result<()> {
        let size = self.position.size;
        let mut scratch = Scratch::default();
        if data.len() * size <= ONE_ROUND_BYTES.min(chunk_limit) {
            let all = scratch.take(data.len() * size);
            let pattern = Pattern::AllGather(Parts::Even(data.len()));
            self.relay(pattern, Relayed::unpadded(all, data), wait)?;
            self.reducer.fold_packed(reduction, data, all);
            return Ok(());
        }
        // The buffer is padded to even parts, which NCCL moves fastest.
        let part = data.len().div_ceil(size).next_multiple_of(reduction.dtype().size().max(8));
        let own = scratch.take(part);
        self.reduce_scatter(reduction, Parts::Even(part), Buffers::apart(own, data), wait)?;
        let relayed = Relayed { padded_output_len: part * size, ..Relayed::unpadded(data, own) };
        self.relay(Pattern::AllGather(Parts::Even(part)), relayed, wait)
    }

    /// Sends each rank its part of the input, and folds the parts that this rank gets. The input
    /// may end before the last of `parts` does, and is then padded.
    fn reduce_scatter(
        &mut self,
        reduction: Reduction,
        parts: Parts<'_>,
        buffers: Buffers<'_>,
        wait: &Wait<'_>,
    ) -> Result<()> {
        let size = self.position.size;
        let own_len = buffers.output.len();
        let mut scratch = Scratch::default();
        let all = scratch.take(own_len * size);
        let pattern =
            Pattern::AllToAll { send: parts, recv: Parts::Even(own_len), longest: parts.longest() };
        let padded_input_len = parts.range(size - 1).end;
        self.relay(
            pattern,
            Relayed { padded_input_len, ..Relayed::unpadded(all, buffers.source()) },
            wait,
        )?;
        self.reducer.fold_packed(reduction, buffers.output, all);
        Ok(())
    }

    /// Runs a pattern that does no arithmetic: uploads the input, queues NCCL's calls, waits for
    /// them, and downloads the output.
    fn relay(&mut self, pattern: Pattern<'_>, relayed: Relayed<'_>, wait: &Wait<'_>) -> Result<()> {
        reserve(&mut self.outgoing, relayed.padded_input_len, &self.stream)?;
        reserve(&mut self.incoming, relayed.padded_output_len, &self.stream)?;
        let from = self.outgoing.span().slice(0..relayed.padded_input_len);
        let to = self.incoming.span().slice(0..relayed.padded_output_len);
        let ops =
            patterns::ops(pattern, DeviceSpans { input: Some(from), output: to }, self.position)?;
        if ops.is_empty() {
            return Ok(());
        }
        self.comm.gpu.upload(from, relayed.input)?;
        self.comm.queue(&[Launch::Group(ops)], &self.stream, wait)?;
        // This call still holds its turn in the order, so no later work can be queued. An idle
        // communicator therefore means that this call has finished.
        self.comm.until(wait, &self.others, || Ok(self.comm.is_idle()))?;
        self.comm.gpu.download(relayed.output, to)
    }
}
