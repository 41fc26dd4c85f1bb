//! UCX's 64-bit tags. A receive belongs to no endpoint, so a tag also names its sender.
//!
//! The low 24 bits are the sender's rank, and the top bit marks a segment. Between them, a segment has its
//! lane, and a packet has a number that is the world's own. UCX does not check which worker it has reached
//! at an address, so that number keeps a rank from greeting a later world that has been given the same port.

use comm_engine::Tag;

const SENDER_BITS: u32 = 24;
pub const SENDER_MASK: u64 = (1 << SENDER_BITS) - 1;
const SEGMENT: u64 = 1 << 63;

/// The tags of one world.
#[derive(Clone, Copy)]
pub struct Tags {
    /// A packet's tag, without its sender.
    pub packet: u64,
}

impl Tags {
    /// `nonce` is random, and the same on all ranks.
    pub fn new(nonce: u64) -> Self {
        Self { packet: nonce & !(SEGMENT | SENDER_MASK) }
    }

    /// UCX loses no message without breaking its connection for good, so segments need no number.
    pub fn encode(self, sender: usize, tag: Tag) -> u64 {
        let kind = match tag {
            Tag::Packet => self.packet,
            Tag::Segment(segment) => SEGMENT | u64::from(segment.lane) << SENDER_BITS,
        };
        kind | sender as u64
    }
}

pub fn sender(tag: u64) -> usize {
    (tag & SENDER_MASK) as usize
}
