//! The queue of frames from one rank to another.
//!
//! A channel is the count of cells taken, then a ring of cells. A cell's header is its stamp (4
//! bytes), then the lengths of the frame's head (4) and body (4). The body follows the head in the
//! header's line if both fit, and otherwise starts on a line of its own.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use comm_core::limits::MAX_ENVELOPE_BYTES;
use comm_core::{Error, Result};

use crate::mapping::{GRANULE, Mapping};
use crate::protocol::{Bell, Consumer, Producer};
use crate::region::{FIELDS, LINE};

/// Each pair has a channel for each lane, so that the two kinds of traffic never mix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    /// The user's sends.
    Messages,
    /// The steps of a collective that spans machines.
    Collectives,
}

pub(crate) const MAX_BODY: usize = 32 << 10;
const CELLS: u32 = 8;
const HEAD_LEN_AT: usize = 4;
const BODY_LEN_AT: usize = 8;
const CELL_BYTES: usize = (FIELDS + MAX_ENVELOPE_BYTES).next_multiple_of(2 * LINE) + MAX_BODY;
const FIRST_CELL_AT: usize = 2 * LINE;

pub(crate) const CHANNEL_BYTES: usize = cell_at(CELLS as usize).next_multiple_of(GRANULE);

const fn cell_at(cell: usize) -> usize {
    FIRST_CELL_AT + cell * CELL_BYTES
}

#[inline]
fn body_offset(head: usize, body: usize) -> usize {
    let end = FIELDS + head;
    if end + body <= LINE { end } else { end.next_multiple_of(LINE) }
}

pub(crate) struct Sender {
    memory: Arc<Mapping>,
    producer: Producer<CELLS>,
}

impl Sender {
    pub fn new(memory: Arc<Mapping>) -> Self {
        Self { memory, producer: Producer::default() }
    }

    /// Sends a frame that `fill` writes, or returns false if the ring is full.
    #[inline]
    pub fn try_send(
        &mut self,
        (head, body): (usize, usize),
        receiver: &Bell<'_, AtomicU32>,
        fill: impl FnOnce(&mut [u8], &mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        assert!(head <= MAX_ENVELOPE_BYTES && body <= MAX_BODY, "a frame is too long");
        let memory = &*self.memory;
        let Some(at) = self.producer.vacant(memory.u32(0)).map(cell_at) else { return Ok(false) };
        let (head_at, body_at) = (at + FIELDS, at + body_offset(head, body));
        // SAFETY: the cell is vacant, so the receiver is done with it until the stamp below; and the
        // head ends before the body starts.
        let frame = unsafe { (memory.bytes_mut(head_at, head), memory.bytes_mut(body_at, body)) };
        fill(frame.0, frame.1)?;
        // The stamp publishes these.
        memory.u32(at + HEAD_LEN_AT).store(head as u32, Relaxed);
        memory.u32(at + BODY_LEN_AT).store(body as u32, Relaxed);
        self.producer.publish(memory.u32(at), receiver);
        Ok(true)
    }
}

pub(crate) struct Receiver {
    memory: Arc<Mapping>,
    consumer: Consumer<CELLS>,
}

impl Receiver {
    pub fn new(memory: Arc<Mapping>) -> Self {
        Self { memory, consumer: Consumer::default() }
    }

    /// Gives the next frame's head and body to `drain`, or returns false if there is none yet.
    #[inline]
    pub fn try_recv(
        &mut self,
        sender: &Bell<'_, AtomicU32>,
        drain: impl FnOnce(&[u8], &[u8]) -> Result<()>,
    ) -> Result<bool> {
        let (memory, at) = (&*self.memory, cell_at(self.consumer.cell()));
        if !self.consumer.is_filled(memory.u32(at)) {
            return Ok(false);
        }
        let head = memory.u32(at + HEAD_LEN_AT).load(Relaxed) as usize;
        let body = memory.u32(at + BODY_LEN_AT).load(Relaxed) as usize;
        if head > MAX_ENVELOPE_BYTES || body > MAX_BODY {
            return Err(Error::backend("a peer wrote a malformed frame to shared memory"));
        }
        let (head_at, body_at) = (at + FIELDS, at + body_offset(head, body));
        // SAFETY: the cell is stamped, so the sender leaves it alone until the release below.
        let frame = unsafe { (memory.bytes(head_at, head), memory.bytes(body_at, body)) };
        drain(frame.0, frame.1)?;
        self.consumer.release(memory.u32(0), sender);
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Node;

    #[test]
    fn a_frame_with_wild_lengths_is_an_error() {
        let node = Node::host(1).unwrap();
        let (head_limit, body_limit) = (MAX_ENVELOPE_BYTES as u32, MAX_BODY as u32);
        for (head, body) in [(head_limit + 1, 0), (0, body_limit + 1), (u32::MAX, u32::MAX)] {
            let memory = node.map(node.reserve(2), CHANNEL_BYTES).unwrap();
            memory.u32(cell_at(0) + HEAD_LEN_AT).store(head, Relaxed);
            memory.u32(cell_at(0) + BODY_LEN_AT).store(body, Relaxed);
            memory.u32(cell_at(0)).store(1, Relaxed);
            let received = Receiver::new(memory).try_recv(&Bell(&AtomicU32::new(0)), |_, _| Ok(()));
            assert!(received.unwrap_err().to_string().contains("malformed"));
        }
    }
}
