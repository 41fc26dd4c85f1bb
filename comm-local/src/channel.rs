//! The queues of frames between two ranks, one each way.
//!
//! A queue is the count of the cells that have been taken, followed by a ring of cells. A cell's
//! header is its sequence number, the lengths of the frame's head and body, and the number of a
//! buffer (4 bytes each). The head follows, and so does a body that fits; a longer one is in the
//! buffer.
//!
//! The two queues share their buffers. A frame hands its buffer to the receiver, which hands one
//! back with the cell, in a word beside the count. It keeps the one that it has just read for its
//! own next frame, since writing lines that are in its cache already costs no traffic between the
//! cores.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use comm_core::base::limits::MAX_HEAD_BYTES;
use comm_core::{Error, Result};

use crate::first_line::{CACHE_LINE, FIELDS};
use crate::mapping::{GRANULE, Mapping, Memory};
use crate::prefetch::prefetch;
use crate::protocol::{Consumer, Producer, Word};

/// Each pair of ranks has a channel for each of these, so that they never mix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Traffic {
    /// The user's sends.
    Messages,
    /// The steps of a collective that spans machines.
    Collectives,
}

/// The length of a buffer. Its pages take memory only once a frame has reached them.
pub(crate) const MAX_BODY: usize = 64 << 10;
/// The longest body where memory matters more than the last few percent of speed.
pub(crate) const WIDE_BODY: usize = 32 << 10;
/// Each buffer has a narrow twin of this length, for short bodies. The twins lie together, so that
/// short frames touch few pages.
pub(crate) const NARROW_BODY: usize = 2 << 10;
const CELLS: u32 = 8;
const HEAD_LEN_AT: usize = 4;
const BODY_LEN_AT: usize = 8;
const BUFFER_AT: usize = 12;
const CELL_BYTES: usize = (FIELDS + MAX_HEAD_BYTES).next_multiple_of(2 * CACHE_LINE);
const RING_BYTES: usize = 2 * CACHE_LINE + CELLS as usize * CELL_BYTES;
const BUFFERS: u32 = 2 * CELLS;
const NARROW_BUFFERS_AT: usize = 2 * RING_BYTES;
const WIDE_BUFFERS_AT: usize = NARROW_BUFFERS_AT + BUFFERS as usize * NARROW_BODY;

pub(crate) const CHANNEL_BYTES: usize =
    (WIDE_BUFFERS_AT + BUFFERS as usize * MAX_BODY).next_multiple_of(GRANULE);

/// The offset of one queue.
#[derive(Clone, Copy)]
struct Ring(usize);

impl Ring {
    fn taken_at(self) -> usize {
        self.0
    }

    fn handed_back_at(self, cell: usize) -> usize {
        self.0 + 4 + 4 * cell
    }

    fn cell_at(self, cell: usize) -> usize {
        self.0 + 2 * CACHE_LINE + cell * CELL_BYTES
    }
}

/// The lengths of a frame's head and body.
#[derive(Clone, Copy)]
pub(crate) struct FrameLen {
    pub head: usize,
    pub body: usize,
}

impl FrameLen {
    /// Whether the body goes in the cell, behind the head.
    #[inline]
    pub fn fits_cell(self) -> bool {
        FIELDS + self.head + self.body <= CELL_BYTES
    }

    /// The offset of the body, for a frame in the cell at `cell_at`. A peer may give any `buffer`.
    #[inline]
    fn body_at(self, cell_at: usize, buffer: u32) -> usize {
        let buffer = (buffer % BUFFERS) as usize;
        if self.fits_cell() {
            cell_at + FIELDS + self.head
        } else if self.body <= NARROW_BODY {
            NARROW_BUFFERS_AT + buffer * NARROW_BODY
        } else {
            WIDE_BUFFERS_AT + buffer * MAX_BODY
        }
    }
}

/// One rank's end.
pub(crate) struct Channel<M = Mapping> {
    memory: Arc<M>,
    outgoing: Ring,
    incoming: Ring,
    producer: Producer<CELLS>,
    consumer: Consumer<CELLS>,
    /// This rank's buffers, one for each cell known to be vacant. The one read last is at the back.
    spare: VecDeque<u32>,
    /// The count of frames sent when [`mark`](Self::mark) was last called.
    mark: u32,
}

impl<M: Memory> Channel<M> {
    /// `higher` tells the pair's two ranks apart.
    pub fn new(memory: Arc<M>, higher: bool) -> Self {
        let outgoing = Ring(usize::from(higher) * RING_BYTES);
        let incoming = Ring(usize::from(!higher) * RING_BYTES);
        let first_buffer = u32::from(higher) * CELLS;
        Self {
            memory,
            outgoing,
            incoming,
            producer: Producer::default(),
            consumer: Consumer::default(),
            spare: (first_buffer..first_buffer + CELLS).collect(),
            mark: 0,
        }
    }

    /// The cell to fill next, if one is vacant. This also collects the buffers that the peer has
    /// handed back, so there is then a spare one.
    #[inline]
    fn vacant(&mut self) -> Option<usize> {
        let Self { memory, outgoing, producer, spare, .. } = self;
        producer.vacant(memory.word(outgoing.taken_at()), |cell| {
            spare.push_front(memory.word(outgoing.handed_back_at(cell)).get(Relaxed));
        })
    }

    /// Sends a frame that `fill` writes, or returns false if the ring is full.
    #[inline(always)]
    pub fn try_send(&mut self, len: FrameLen, fill: impl FnOnce(&mut [u8], &mut [u8])) -> bool {
        let FrameLen { head, body } = len;
        assert!(head <= MAX_HEAD_BYTES && body <= MAX_BODY, "a frame is too long");
        let Some(cell) = self.vacant() else { return false };
        // Every frame hands over a buffer. One that does not use it gives up the coldest.
        let buffer = if len.fits_cell() { self.spare.pop_front() } else { self.spare.pop_back() };
        let Some(buffer) = buffer else { return false };
        let memory = &*self.memory;
        let at = self.outgoing.cell_at(cell);
        // SAFETY: the cell is vacant, so it is this rank's until it is published below.
        let head_room = unsafe { memory.bytes_mut(at + FIELDS, head) };
        // SAFETY: the buffer is this rank's for as long, and the body starts after the head.
        let body_room = unsafe { memory.bytes_mut(len.body_at(at, buffer), body) };
        fill(head_room, body_room);
        // The sequence number publishes these.
        memory.word(at + HEAD_LEN_AT).set(head as u32, Relaxed);
        memory.word(at + BODY_LEN_AT).set(body as u32, Relaxed);
        memory.word(at + BUFFER_AT).set(buffer, Relaxed);
        self.producer.publish(memory.word(at));
        true
    }

    /// Has [`is_caught_up`](Self::is_caught_up) wait for the frames sent so far.
    pub fn mark(&mut self) {
        self.mark = self.producer.sent();
    }

    pub fn is_caught_up(&self) -> bool {
        self.producer.has_delivered(self.mark, self.memory.word(self.outgoing.taken_at()))
    }

    /// Begins to fetch the cell that is read next.
    #[inline(always)]
    pub fn prefetch_incoming(&self) {
        prefetch::<false>(self.memory.word(self.incoming.cell_at(self.consumer.cell())));
    }

    /// Begins to fetch the cell after the one that is read next.
    #[inline(always)]
    pub fn prefetch_following(&self) {
        let cell = (self.consumer.cell() + 1) % CELLS as usize;
        prefetch::<false>(self.memory.word(self.incoming.cell_at(cell)));
    }

    /// Begins to take ownership of the cache lines of the next cell, for a frame like the last one.
    /// The peer is not polling them yet, so that frame can then be published without waiting.
    #[inline(always)]
    pub fn prefetch_outgoing(&mut self, len: FrameLen) {
        let Some(cell) = self.vacant() else { return };
        let at = self.outgoing.cell_at(cell);
        let used = FIELDS + len.head + if len.fits_cell() { len.body } else { 0 };
        for line in (at..at + used).step_by(CACHE_LINE) {
            prefetch::<true>(self.memory.word(line));
        }
    }

    /// Shows the next frame's head and body to `take`, and returns whether it took the frame.
    /// Returns `None` if there is no frame yet.
    #[inline(always)]
    pub fn try_recv(
        &mut self,
        take: impl FnOnce(&[u8], &[u8]) -> Result<bool>,
    ) -> Result<Option<bool>> {
        let cell = self.consumer.cell();
        let memory = &*self.memory;
        let at = self.incoming.cell_at(cell);
        if !self.consumer.is_filled(memory.word(at)) {
            return Ok(None);
        }
        let field = |offset| memory.word(at + offset).get(Relaxed);
        let len = FrameLen { head: field(HEAD_LEN_AT) as usize, body: field(BODY_LEN_AT) as usize };
        let mut buffer = field(BUFFER_AT);
        if len.head > MAX_HEAD_BYTES || len.body > MAX_BODY {
            return Err(Error::backend("a peer wrote a malformed frame to shared memory"));
        }
        // SAFETY: the cell is published, so it is this rank's until it is released below.
        let head = unsafe { memory.bytes(at + FIELDS, len.head) };
        // SAFETY: so is its buffer.
        let body = unsafe { memory.bytes(len.body_at(at, buffer), len.body) };
        if !take(head, body)? {
            return Ok(Some(false));
        }
        // This rank keeps the buffer that is now in its cache, and hands back its coldest instead.
        if !len.fits_cell()
            && self.vacant().is_some()
            && let Some(coldest) = self.spare.pop_front()
        {
            self.spare.push_back(buffer);
            buffer = coldest;
        }
        // The release publishes it.
        self.memory.word(self.incoming.handed_back_at(cell)).set(buffer, Relaxed);
        self.consumer.release(self.memory.word(self.incoming.taken_at()));
        Ok(Some(true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Node;

    fn pair() -> [Channel; 2] {
        let node = Node::for_threads(1).unwrap().remove(0);
        let memory = node.arena().map(node.reserve(2).unwrap(), CHANNEL_BYTES).unwrap();
        [false, true].map(|higher| Channel::new(memory.clone(), higher))
    }

    #[test]
    fn a_frame_with_wild_lengths_is_an_error() {
        let (head_limit, body_limit) = (MAX_HEAD_BYTES as u32, MAX_BODY as u32);
        for (head, body) in [(head_limit + 1, 0), (0, body_limit + 1), (u32::MAX, u32::MAX)] {
            let [_, mut end] = pair();
            let at = end.incoming.cell_at(0);
            end.memory.word(at + HEAD_LEN_AT).set(head, Relaxed);
            end.memory.word(at + BODY_LEN_AT).set(body, Relaxed);
            end.memory.word(at).set(1, Relaxed);
            let received = end.try_recv(|_, _| Ok(true));
            assert!(received.unwrap_err().to_string().contains("malformed"));
        }
    }

    #[test]
    fn traded_buffers_never_hold_two_frames() {
        let (mut ends, mut random) = (pair(), 1u32);
        let (mut sent, mut received) = ([0usize; 2], [0usize; 2]);
        let frame =
            |side: usize, number: usize| vec![(2 * number + side) as u8; number * 397 % 3000];
        for step in 0..50_000 {
            random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            // The odds swing, so that each ring is now full and now empty.
            let (side, sends) = ((random >> 31) as usize, (random >> 16) % 8 < 1 + step / 100 % 7);
            if sends {
                let bytes = frame(side, sent[side]);
                let went =
                    ends[side].try_send(FrameLen { head: 0, body: bytes.len() }, |_, body| {
                        body.copy_from_slice(&bytes);
                    });
                assert_eq!(went, sent[side] - received[1 - side] < CELLS as usize);
                sent[side] += usize::from(went);
            } else {
                let came = ends[side].try_recv(|_, body| {
                    assert_eq!(body, frame(1 - side, received[side]));
                    Ok(true)
                });
                received[side] += usize::from(came.unwrap().is_some());
            }
        }
        assert!(received.iter().all(|&count| count > 1000), "{received:?}");
    }
}
