//! UCX's 64-bit tags. A receive belongs to no endpoint, so a tag also names its sender.
//!
//! The low 24 bits are the sender's rank, and the top bit is set for a segment. The bits between
//! hold a segment's lane, or for a packet a random number that identifies the world.
//!
//! That number is needed because UCX does not check which worker it has reached at an address.
//! Without it, a rank could greet a later world that has been given the same port.

use comm_engine::Tag;

const SENDER_BITS: u32 = 24;
pub const SENDER_MASK: u64 = (1 << SENDER_BITS) - 1;
/// The bit that distinguishes a segment's tag from a packet's.
const SEGMENT: u64 = 1 << 63;

/// The tags of one world.
#[derive(Clone, Copy)]
pub struct Tags {
    /// A packet's tag, without its sender.
    pub packet: u64,
}

impl Tags {
    /// Makes a world's tags from `nonce`, a random number that all its ranks share.
    pub fn new(nonce: u64) -> Self {
        // Keep only the bits between the sender's rank and the segment bit.
        Self { packet: nonce & !(SEGMENT | SENDER_MASK) }
    }

    /// Returns UCX's tag for a message from `sender`. It leaves out a segment's number, since UCX
    /// never loses a message without breaking the connection for good.
    pub fn encode(self, sender: usize, tag: Tag) -> u64 {
        let kind = match tag {
            Tag::Packet => self.packet,
            Tag::Segment(segment) => SEGMENT | (u64::from(segment.lane) << SENDER_BITS),
        };
        kind | sender as u64
    }
}

/// The rank of the sender of a message with this UCX tag.
pub fn sender(tag: u64) -> usize {
    (tag & SENDER_MASK) as usize
}
