//! Prefix reductions. The CPU folds them in rank order on every backend, so the bits are always the same.
//!
//! A short buffer is all-gathered. A long one goes a window at a time: an all-to-all brings each rank one
//! slice of every rank's window, it works out all the prefixes of that slice, and a second all-to-all
//! takes them back. So a rank sends twice its buffer, and holds two windows, however many ranks there are.

use super::Session;
use crate::backend::{Buffers, Fingerprint, Parts, Pattern, Scratch};
use crate::base::{ReduceOp, Result};
use crate::buffer::{Output, Writable};
use crate::gpu::Pinned;
use crate::kernel::{Operand, Reducer, Reduction};
use crate::record::Signature;

/// While all ranks' buffers together are this small, one round is worth more than sharing out the work.
const ONE_ROUND_BYTES: usize = 32 << 10;

const WINDOW_BYTES: usize = 1 << 20;

/// Whose elements a rank's result covers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Prefix {
    /// Those of the ranks before it, and its own.
    Inclusive,
    /// Those of the ranks before it.
    Exclusive,
}

struct Scan<'a> {
    signature: Signature<'a>,
    reduction: Reduction,
    prefix: Prefix,
    reducer: Reducer,
    /// One stretch of every rank's buffer, in rank order.
    all: Scratch,
    /// The partial result so far, and room for another.
    partials: [Scratch; 2],
}

impl Scan<'_> {
    /// Replaces each of the first `ranks` stretches of `len` bytes in `all` with that rank's result.
    fn fold(&mut self, ranks: usize, len: usize) -> Result<()> {
        let Self { reduction, prefix, reducer, all, partials: [total, next], .. } = self;
        let (partial, all) = (reduction.partial(), all.take(ranks * len));
        let wide = len / reduction.dtype().size() * partial.dtype().size();
        let (total, next) = (total.take(wide), next.take(wide));
        for (before, stretch) in all.chunks_exact_mut(len.max(1)).enumerate() {
            reduction.begin(next, stretch);
            let operands = [Operand::Output, Operand::Bytes(next)];
            reducer.fold(partial, total, None, operands.into_iter().skip(usize::from(before == 0)));
            // `Avg` divides by the number of ranks so far.
            let so_far = Reduction::new(reduction.dtype(), reduction.op(), before + 1)?;
            next.copy_from_slice(total);
            so_far.divide(reducer, next);
            so_far.end(stretch, next);
        }
        if *prefix == Prefix::Exclusive {
            all.copy_within(..(ranks - 1) * len, len);
            reduction.fill_with_identity(&mut all[..len]);
        }
        Ok(())
    }
}

impl Session<'_> {
    pub fn scan(&mut self, mut data: Output<'_>, op: ReduceOp, prefix: Prefix) -> Result<()> {
        let (reduction, len) = (self.checks().reduction(&data.layout, op)?, data.layout.bytes());
        let (signature, (reducer, all, partials)) = (Signature::of(&data.layout), <_>::default());
        let mut scan = Scan { signature, reduction, prefix, reducer, all, partials };
        let step = self.call(Pattern::Barrier, Fingerprint::default()).piece(WINDOW_BYTES, 1);
        let mut windows = (0..len.max(1)).step_by(step).map(|start| start..len.min(start + step));
        let outcome = match data.memory.bytes() {
            Writable::Host(bytes) => {
                windows.try_for_each(|window| self.scan_window(&mut scan, &mut bytes[window]))
            }
            Writable::Device(buffer) => {
                self.on_gpu([buffer])?.wait_until_idle(self.wait)?;
                let (gpu, span) = (buffer.gpu(), buffer.span());
                let mut pinned = Pinned::new(gpu, len.clamp(1, step))?;
                windows.try_for_each(|window| {
                    let (host, span) = (&mut pinned.bytes()[..window.len()], span.slice(window));
                    gpu.download(host, span)?;
                    self.scan_window(&mut scan, host)?;
                    gpu.upload(span, host)
                })
            }
        };
        self.volume.bytes = len;
        outcome
    }

    fn scan_window(&mut self, scan: &mut Scan<'_>, data: &mut [u8]) -> Result<()> {
        let (rank, size, len, signature) = (self.rank, self.size, data.len(), scan.signature);
        if len * size <= ONE_ROUND_BYTES.min(self.shared.settings.chunk_limit) {
            let buffers = Buffers::apart(scan.all.take(len * size), data);
            self.round(signature, Pattern::AllGather(Parts::Even(len)), buffers)?;
            scan.fold(rank + 1, len)?;
            data.copy_from_slice(&scan.all.take(len * size)[Parts::Even(len).range(rank)]);
            return Ok(());
        }
        let longest = len.div_ceil(size).next_multiple_of(scan.reduction.dtype().size());
        let offsets: Vec<usize> = (0..=size).map(|slice| len.min(slice * longest)).collect();
        let slices = Parts::Uneven(&offsets);
        let own = slices.range(rank).len();
        let pattern = Pattern::AllToAll { send: slices, recv: Parts::Even(own), longest };
        self.round(signature, pattern, Buffers::apart(scan.all.take(own * size), data))?;
        scan.fold(size, own)?;
        // These parts are equal only on this rank.
        let equal: Vec<usize> = (0..=size).map(|part| part * own).collect();
        let pattern = Pattern::AllToAll { send: Parts::Uneven(&equal), recv: slices, longest };
        let buffers = Buffers::apart(data, scan.all.take(own * size));
        self.round(Signature { step: 1, ..signature }, pattern, buffers)
    }
}
