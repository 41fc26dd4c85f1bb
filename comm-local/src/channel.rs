//! The queues of frames between two ranks, one each way.
//!
//! A queue is a count of the cells that the receiver has taken, followed by a ring of cells. A
//! cell's header has four fields of 4 bytes: the sequence number, the length of the frame's head,
//! the length of the frame's body, and the number of a buffer. The frame's head follows the header.
//! The body follows the head if it fits in the cell, and is in the numbered buffer otherwise.
//!
//! The two queues share one pool of buffers. Every frame passes a buffer to the receiver. When the
//! receiver frees the cell, it passes a buffer back, by writing the buffer's number next to the
//! count of taken cells. Where possible, the receiver keeps the buffer that it has just read and
//! passes back a different buffer. The kept buffer is already in the receiver's cache, so writing
//! the next outgoing frame into it costs no traffic between the cores.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use comm_core::base::limits::MAX_HEAD_BYTES;
use comm_core::{Error, Result};

use crate::first_line::{CACHE_LINE, FIELDS};
use crate::mapping::{GRANULE, Mapping, Memory};
use crate::prefetch::prefetch;
use crate::protocol::{Consumer, Producer, Word};

/// The two kinds of traffic. Each pair of ranks has a separate channel for each kind, so that the
/// kinds never mix.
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
/// Each buffer number also names a small buffer of this length, which is used for short bodies. The
/// small buffers are adjacent in memory, so that short frames touch few pages.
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

    /// The offset of the body, for a frame in the cell at `cell_at`. `buffer` may come from the
    /// peer, so it is wrapped into range rather than trusted.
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

/// One rank's end of a channel.
pub(crate) struct Channel<M = Mapping> {
    memory: Arc<M>,
    outgoing: Ring,
    incoming: Ring,
    producer: Producer<CELLS>,
    consumer: Consumer<CELLS>,
    /// The numbers of the buffers that this rank owns, one for each outgoing cell that is known to
    /// be vacant. The most recently read buffer is at the back, and the buffer least likely to be
    /// cached is at the front.
    spare: VecDeque<u32>,
    /// The count of frames sent when [`mark`](Self::mark) was last called.
    mark: u32,
}

impl<M: Memory> Channel<M> {
    /// `higher` is true on the higher rank of the pair. It selects the queue that this rank sends
    /// on, and the half of the buffers that this rank starts with.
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

    /// Returns the cell to fill next, or `None` if the ring is full. This also moves the buffers
    /// that the peer has handed back into `spare`, so a vacant cell always has a spare buffer.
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
        // Every frame hands over a buffer. A frame that fits in its cell does not use the buffer,
        // so it gives up the buffer that is least likely to be cached.
        let buffer = if len.fits_cell() { self.spare.pop_front() } else { self.spare.pop_back() };
        let Some(buffer) = buffer else { return false };
        let memory = &*self.memory;
        let at = self.outgoing.cell_at(cell);
        // SAFETY: the cell is vacant, so only this rank touches it until it is published below.
        let head_room = unsafe { memory.bytes_mut(at + FIELDS, head) };
        // SAFETY: only this rank touches the buffer until the cell is published. A body that is
        // stored in the cell starts after the head, so the two borrows do not overlap.
        let body_room = unsafe { memory.bytes_mut(len.body_at(at, buffer), body) };
        fill(head_room, body_room);
        // Relaxed stores are enough, because `publish` then stores the sequence number with release
        // ordering.
        memory.word(at + HEAD_LEN_AT).set(head as u32, Relaxed);
        memory.word(at + BODY_LEN_AT).set(body as u32, Relaxed);
        memory.word(at + BUFFER_AT).set(buffer, Relaxed);
        self.producer.publish(memory.word(at));
        true
    }

    /// Remembers how many frames have been sent so far, for [`is_caught_up`](Self::is_caught_up).
    pub fn mark(&mut self) {
        self.mark = self.producer.sent();
    }

    /// Whether the peer has taken every frame that was sent before the last call of `mark`.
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

    /// Starts to fetch the next outgoing cell for writing, on the guess that the next frame will
    /// also have the length `len`. The peer is not polling that cell yet, so the next frame can be
    /// published without waiting for the cache lines.
    #[inline(always)]
    pub fn prefetch_outgoing(&mut self, len: FrameLen) {
        let Some(cell) = self.vacant() else { return };
        let at = self.outgoing.cell_at(cell);
        let used = FIELDS + len.head + if len.fits_cell() { len.body } else { 0 };
        for line in (at..at + used).step_by(CACHE_LINE) {
            prefetch::<true>(self.memory.word(line));
        }
    }

    /// Passes the next frame's head and body to `take`. Returns `Some(true)` if `take` consumed the
    /// frame, `Some(false)` if `take` left the frame in the queue, and `None` if no frame has
    /// arrived.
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
        // SAFETY: the peer has published the cell, and does not write to the cell again until this
        // rank releases it below.
        let head = unsafe { memory.bytes(at + FIELDS, len.head) };
        // SAFETY: the peer gave up the buffer with the cell, so the peer does not write to the
        // buffer either.
        let body = unsafe { memory.bytes(len.body_at(at, buffer), len.body) };
        if !take(head, body)? {
            return Ok(Some(false));
        }
        // Keep the buffer that was just read, since it is now in this core's cache, and hand back
        // the least recently used spare instead. `vacant` is called to refill `spare`.
        if !len.fits_cell()
            && self.vacant().is_some()
            && let Some(coldest) = self.spare.pop_front()
        {
            self.spare.push_back(buffer);
            buffer = coldest;
        }
        // The release store in `release` makes the buffer's number visible to the peer.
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
