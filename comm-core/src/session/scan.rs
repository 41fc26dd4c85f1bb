//! Prefix reductions. They are left folds in rank order on every backend, so the bits are always
//! the same.
//!
//! A backend that queues work on a GPU may scan a buffer there. Otherwise the CPU does it, as
//! follows.
//!
//! A short buffer is all-gathered. A long buffer is cut into chunks, called *windows*, and each
//! window takes three steps:
//!
//! 1. An all-to-all brings each rank one slice of every rank's window.
//! 2. Each rank computes all ranks' results for its slice.
//! 3. A second all-to-all takes the results back.
//!
//! So a rank sends twice its buffer, and holds two windows, however many ranks there are.

use std::ops::Range;

use super::{SECOND_ROUND, Session};
use crate::backend::{
    Buffers, DeviceCall, Fingerprint, Operands, Parts, Pattern, Scratch, Verdict,
};
use crate::base::{ReduceOp, Result};
use crate::buffer::{Output, Writable};
use crate::gpu::{DeviceBuffer, Pinned};
use crate::kernel::{Operand, Prefix, Reducer, Reduction};
use crate::record::{Signature, Volume};

/// If all ranks' buffers together are at most this long, the scan uses a single all-gather. Saving
/// a round then gains more than dividing the arithmetic among the ranks would.
const ONE_ROUND_BYTES: usize = 32 << 10;

/// The most bytes of a buffer that are scanned at a time.
const WINDOW_BYTES: usize = 1 << 20;

/// The arguments of one scan on the CPU, and its scratch memory.
struct Scan<'a> {
    signature: Signature<'a>,
    reduction: Reduction,
    prefix: Prefix,
    reducer: Reducer,
    /// The same byte range of every rank's buffer, in rank order.
    all: Scratch,
    /// The partial result of the ranks so far.
    total: Scratch,
    /// Scratch space for another partial result.
    spare: Scratch,
}

impl Scan<'_> {
    /// Computes the scan in `self.all`, which holds one operand of `len` bytes for each rank. Each
    /// of the first `ranks` operands is replaced with that rank's result.
    fn fold(&mut self, ranks: usize, len: usize) -> Result<()> {
        let reduction = self.reduction;
        // The running total is a *partial* result: `Avg` is kept as a sum, and narrow floats as
        // f32. So the total may be longer than an operand.
        let partial = reduction.partial();
        let partial_len = len / reduction.dtype().size() * partial.dtype().size();
        let all = self.all.take(ranks * len);
        let total = self.total.take(partial_len);
        let spare = self.spare.take(partial_len);
        // `chunks_exact_mut` panics on a length of 0. With empty operands the loop does not run.
        for (rank, operand) in all.chunks_exact_mut(len.max(1)).enumerate() {
            // Convert `rank`'s operand to a partial result, and add it to the running `total`.
            reduction.begin(spare, operand);
            if rank == 0 {
                self.reducer.fold(partial, total, None, [Operand::Bytes(spare)]);
            } else {
                self.reducer.fold(partial, total, None, [Operand::Output, Operand::Bytes(spare)]);
            }
            // Turn a copy of `total` into `rank`'s result, which replaces its operand. For `Avg`,
            // that means dividing by the number of ranks so far.
            let so_far = Reduction::new(reduction.dtype(), reduction.op(), rank + 1)?;
            spare.copy_from_slice(total);
            so_far.divide(&mut self.reducer, spare);
            so_far.end(operand, spare);
        }
        if self.prefix == Prefix::Exclusive {
            // Each rank gets the inclusive result of the rank before it.
            all.copy_within(..(ranks - 1) * len, len);
            reduction.fill_with_identity(&mut all[..len]);
        }
        Ok(())
    }
}

/// Cuts `len` bytes into windows of `step`. An empty buffer gets one empty window, since the ranks
/// must still agree on the call.
fn windows(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.max(1)).step_by(step).map(move |start| start..len.min(start + step))
}

impl Session<'_> {
    pub fn scan(&mut self, mut data: Output<'_>, op: ReduceOp, prefix: Prefix) -> Result<()> {
        let mut scan = Scan {
            signature: Signature::of(&data.layout),
            reduction: self.checks().reduction(&data.layout, op)?,
            prefix,
            reducer: Reducer::default(),
            all: Scratch::default(),
            total: Scratch::default(),
            spare: Scratch::default(),
        };
        let outcome = match data.memory.bytes() {
            Writable::Host(bytes) => self.scan_host_memory(&mut scan, bytes),
            Writable::Device(buffer) => self.scan_device_memory(&mut scan, buffer),
        };
        // Each round has set the volume to the bytes of one window. Record the length of the whole
        // buffer instead.
        self.volume.bytes = data.layout.bytes();
        outcome
    }

    /// How many bytes of the buffer are scanned at a time.
    fn scan_window_bytes(&self) -> usize {
        // `piece` looks only at the call's chunk limit, so any call will do.
        let any_call = self.call(Pattern::Barrier, Fingerprint::default());
        any_call.piece(WINDOW_BYTES, 1)
    }

    fn scan_host_memory(&mut self, scan: &mut Scan<'_>, bytes: &mut [u8]) -> Result<()> {
        for window in windows(bytes.len(), self.scan_window_bytes()) {
            self.scan_window(scan, &mut bytes[window])?;
        }
        Ok(())
    }

    /// Queues the scan on the GPU if every rank can. Otherwise it scans on the CPU, a window at a
    /// time.
    fn scan_device_memory(&mut self, scan: &mut Scan<'_>, buffer: &DeviceBuffer<'_>) -> Result<()> {
        let signature = scan.signature;
        let fingerprint = signature.fingerprint(self.intent, self.options.label.as_ref());
        let call = self.call(Pattern::AllReduce(scan.reduction), fingerprint);
        let operands = Operands::in_place(Writable::Device(buffer));
        self.volume = Volume { elements: signature.elements(), bytes: operands.bytes() };
        match self.try_to_queue(DeviceCall { call, scan: Some(scan.prefix) }, &operands)? {
            Some(Verdict::Done) => return Ok(()),
            Some(Verdict::Differ) => {
                // `check_alike` fails if the ranks' calls really differ. If they do not, some peer
                // has chosen to scan on the CPU, so this rank goes on to do the same. That peer
                // repeats its first round (see `reconcile`), and so stays in step with this rank.
                self.check_alike(&signature)?;
            }
            // The backend cannot queue this scan.
            None => {}
        }
        self.scan_through_host_memory(scan, buffer)
    }

    /// Scans a GPU buffer on the CPU. Each window is downloaded, scanned and uploaded again.
    fn scan_through_host_memory(
        &mut self,
        scan: &mut Scan<'_>,
        buffer: &DeviceBuffer<'_>,
    ) -> Result<()> {
        self.on_gpu([buffer])?.wait_until_idle(self.wait)?;
        let gpu = buffer.gpu();
        let len = buffer.span().len();
        let step = self.scan_window_bytes();
        let mut pinned = Pinned::new(gpu, len.clamp(1, step))?;
        for window in windows(len, step) {
            let on_host = &mut pinned.bytes()[..window.len()];
            let on_gpu = buffer.span().slice(window);
            gpu.download(on_host, on_gpu)?;
            self.scan_window(scan, on_host)?;
            gpu.upload(on_gpu, on_host)?;
        }
        Ok(())
    }

    fn scan_window(&mut self, scan: &mut Scan<'_>, data: &mut [u8]) -> Result<()> {
        if data.len() * self.size <= ONE_ROUND_BYTES.min(self.shared.settings.chunk_limit) {
            self.scan_in_one_round(scan, data)
        } else {
            self.scan_in_slices(scan, data)
        }
    }

    /// All-gathers `data`, and folds the operands up to this rank's own.
    fn scan_in_one_round(&mut self, scan: &mut Scan<'_>, data: &mut [u8]) -> Result<()> {
        let len = data.len();
        let parts = Parts::Even(len);
        let buffers = Buffers::apart(scan.all.take(len * self.size), data);
        self.round(scan.signature, Pattern::AllGather(parts), buffers)?;
        scan.fold(self.rank + 1, len)?;
        data.copy_from_slice(&scan.all.take(len * self.size)[parts.range(self.rank)]);
        Ok(())
    }

    /// Cuts `data` into a slice for each rank. Each rank collects all ranks' operands for its own
    /// slice, computes every rank's result for that slice, and sends the results back.
    fn scan_in_slices(&mut self, scan: &mut Scan<'_>, data: &mut [u8]) -> Result<()> {
        let size = self.size;
        // Every slice has `longest` bytes, except that the last ones may be short or empty.
        let longest = data.len().div_ceil(size).next_multiple_of(scan.reduction.dtype().size());
        let offsets: Vec<usize> = (0..=size).map(|slice| data.len().min(slice * longest)).collect();
        let slices = Parts::Uneven(&offsets);
        let own_len = slices.range(self.rank).len();
        let pattern = Pattern::AllToAll { send: slices, recv: Parts::Even(own_len), longest };
        self.round(scan.signature, pattern, Buffers::apart(scan.all.take(own_len * size), data))?;

        scan.fold(size, own_len)?;

        // This rank sends parts of equal length, but must describe them as uneven. `Parts::Even`
        // would promise that every rank sends parts of that length, and the ranks' slices may
        // differ.
        let equal: Vec<usize> = (0..=size).map(|part| part * own_len).collect();
        let pattern = Pattern::AllToAll { send: Parts::Uneven(&equal), recv: slices, longest };
        let buffers = Buffers::apart(data, scan.all.take(own_len * size));
        self.round(Signature { step: SECOND_ROUND, ..scan.signature }, pattern, buffers)
    }
}
