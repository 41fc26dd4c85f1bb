//! All-to-all. Small parts take the ⌈log₂ n⌉ steps of Bruck's algorithm, and large ones go straight
//! to each peer.

use std::ops::Range;

use super::{Execution, WINDOW};
use crate::backend::{Buffers, Parts};
use crate::base::Result;

/// When a rank exchanges data with every peer, it serves at most this many peers at a time.
pub(super) const BATCH: usize = 8;

/// The longest part for Bruck's algorithm, which saves steps by forwarding parts through other
/// ranks, and so sends more bytes.
const FORWARDED_PART: usize = 2 << 10;

/// Gives the range of a rank's part within a buffer. Parts are in rank order, and do not overlap.
pub(super) type Places<'a> = &'a dyn Fn(usize) -> Range<usize>;

impl Execution<'_> {
    /// Sends each rank `r` the range `send(r)` of the input, and receives the range `recv(r)` of
    /// the output from that rank. `longest` is the length of the longest part on any rank.
    pub(super) fn all_to_all(
        &mut self,
        data: Buffers,
        send: Places,
        recv: Places,
        longest: usize,
    ) -> Result<()> {
        let rank = self.rank;
        let size = self.size;
        let forwarding_limit = FORWARDED_PART.min(self.call.chunk_limit).min(WINDOW / size);
        // With up to three ranks, Bruck's algorithm would save no messages.
        if size > 3 && longest <= forwarding_limit {
            return self.bruck(data, send, recv, longest);
        }
        // An all-to-all never runs in place, so there is always an input.
        let input = data.input.unwrap_or_default();
        data.output[recv(rank)].copy_from_slice(&input[send(rank)]);

        // Cut the output into one slice for each sender, from the last to the first.
        let mut receives = Vec::with_capacity(size);
        let mut uncut = data.output;
        for from in (0..size).rev() {
            let range = recv(from);
            let (before, part) = uncut[..range.end].split_at_mut(range.start);
            receives.push((from, part));
            uncut = before;
        }

        // Order both lists by distance. At distance `d` a rank sends to the rank `d` ahead of it,
        // and receives from the rank `d` behind it. Distance 0 was the copy above.
        // `receives` is in descending rank order, so rotating this rank to the front is enough.
        receives.rotate_left(size - 1 - rank);
        let receives = &mut receives[1..];
        let ranks_ahead = (rank + 1..size).chain(0..rank);
        let sends: Vec<_> = ranks_ahead.map(|to| (to, &input[send(to)])).collect();
        for (sends, receives) in sends.chunks(BATCH).zip(receives.chunks_mut(BATCH)) {
            self.wire.transfer(sends, receives)?;
        }
        Ok(())
    }

    /// Bruck's algorithm. Each rank has `size` cells of `longest` bytes, and cell `d` holds a part
    /// that must travel `d` ranks ahead. In step `k`, every cell whose number has bit `k` set moves
    /// 2^k ranks ahead.
    fn bruck(&mut self, data: Buffers, send: Places, recv: Places, longest: usize) -> Result<()> {
        // An all-to-all never runs in place, so there is always an input.
        let input = data.input.unwrap_or_default();
        let out = data.output;
        let rank = self.rank;
        let size = self.size;
        let cell = Parts::Even(longest);
        // Half of the scratch memory holds the cells. The other half holds one step's messages.
        let (cells, transit) = self.arriving.take(2 * size * longest).split_at_mut(size * longest);
        for distance in 0..size {
            let part = &input[send((rank + distance) % size)];
            cells[cell.range(distance)][..part.len()].copy_from_slice(part);
        }

        // Each step packs the cells that move, swaps them, and unpacks into the same cells.
        for bit in 0..size.next_power_of_two().ilog2() {
            let hop = 1 << bit;
            let moving = (0..size).filter(|distance| distance & hop != 0);
            let len = moving.clone().count() * longest;
            let (leaving, coming) = transit[..2 * len].split_at_mut(len);
            for (index, distance) in moving.clone().enumerate() {
                leaving[cell.range(index)].copy_from_slice(&cells[cell.range(distance)]);
            }
            let to = (rank + hop) % size;
            let from = (rank + size - hop) % size;
            self.wire.transfer(&[(to, leaving)], &mut [(from, &mut *coming)])?;
            for (index, distance) in moving.enumerate() {
                cells[cell.range(distance)].copy_from_slice(&coming[cell.range(index)]);
            }
        }

        // Cell `d` now holds the part from the rank `d` behind this one.
        for distance in 0..size {
            let part = &mut out[recv((rank + size - distance) % size)];
            part.copy_from_slice(&cells[cell.range(distance)][..part.len()]);
        }
        Ok(())
    }
}
