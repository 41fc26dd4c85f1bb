//! All-to-all: Bruck's ⌈log₂ n⌉ steps for small parts, and straight to each peer for large ones.

use std::ops::Range;

use super::{Execution, WINDOW};
use crate::backend::{Buffers, Parts};
use crate::base::Result;

/// The most peers with transfers in flight when a rank must reach them all.
pub(super) const BATCH: usize = 8;

/// Parts up to this long are worth forwarding through other ranks.
const FORWARDED_PART: usize = 2 << 10;

/// Where each rank's part is in a buffer. Parts are in rank order, and do not overlap.
pub(super) type Places<'a> = &'a dyn Fn(usize) -> Range<usize>;

impl Execution<'_> {
    /// `longest` is the same on every rank, and no part on any is longer.
    pub(super) fn all_to_all(
        &mut self,
        data: Buffers,
        send: Places,
        recv: Places,
        longest: usize,
    ) -> Result<()> {
        let (rank, size) = (self.rank, self.size);
        if size > 3 && longest <= FORWARDED_PART.min(self.call.chunk_limit).min(WINDOW / size) {
            return self.bruck(data, send, recv, longest);
        }
        let (input, out) = (data.input.unwrap_or_default(), data.output);
        out[recv(rank)].copy_from_slice(&input[send(rank)]);
        let (mut receives, mut rest) = (Vec::with_capacity(size), out);
        for from in (0..size).rev() {
            let (before, part) = rest[..recv(from).end].split_at_mut(recv(from).start);
            receives.push((from, part));
            rest = before;
        }
        // At distance `d` a rank sends to the one `d` ahead, and receives from the one `d` behind.
        receives.rotate_left(size - 1 - rank);
        let sends: Vec<_> =
            (rank + 1..size).chain(0..rank).map(|to| (to, &input[send(to)])).collect();
        let mut batches = sends.chunks(BATCH).zip(receives[1..].chunks_mut(BATCH));
        batches.try_for_each(|(sends, receives)| self.wire.transfer(sends, receives))
    }

    /// Cell `d` holds a part that must travel `d` ranks ahead, which it does one bit of `d` at a time.
    fn bruck(&mut self, data: Buffers, send: Places, recv: Places, longest: usize) -> Result<()> {
        let (input, out) = (data.input.unwrap_or_default(), data.output);
        let (rank, size, cell) = (self.rank, self.size, Parts::Even(longest));
        let (cells, transit) = self.arriving.take(2 * size * longest).split_at_mut(size * longest);
        for distance in 0..size {
            let part = &input[send((rank + distance) % size)];
            cells[cell.range(distance)][..part.len()].copy_from_slice(part);
        }
        for hop in (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
            let moving = (0..size).filter(|distance| distance & hop != 0).enumerate();
            let len = moving.clone().count() * longest;
            let (leaving, coming) = transit[..2 * len].split_at_mut(len);
            for (at, distance) in moving.clone() {
                leaving[cell.range(at)].copy_from_slice(&cells[cell.range(distance)]);
            }
            let (to, from) = ((rank + hop) % size, (rank + size - hop) % size);
            self.wire.transfer(&[(to, leaving)], &mut [(from, &mut *coming)])?;
            for (at, distance) in moving {
                cells[cell.range(distance)].copy_from_slice(&coming[cell.range(at)]);
            }
        }
        for distance in 0..size {
            let part = &mut out[recv((rank + size - distance) % size)];
            part.copy_from_slice(&cells[cell.range(distance)][..part.len()]);
        }
        Ok(())
    }
}
