//! UCX's 64-bit tags. A receive belongs to no endpoint, so a tag also names its sender.
//!
//! From the lowest bit: the sender's rank in 24 bits, a lane in 32, and one bit that marks a segment.

use comm_engine::Tag;

pub const SENDER_MASK: u64 = (1 << LANE_SHIFT) - 1;
const LANE_SHIFT: u32 = 24;
const SEGMENT: u64 = 1 << (LANE_SHIFT + u32::BITS);

/// What a packet's tag is under [`PACKET_MASK`], from any sender.
pub const ANY_PACKET: u64 = 0;
pub const PACKET_MASK: u64 = !SENDER_MASK;

/// UCX loses no message without breaking its connection for good, so segments need no number.
pub fn encode(sender: usize, tag: Tag) -> u64 {
    match tag {
        Tag::Packet => ANY_PACKET | sender as u64,
        Tag::Segment(segment) => SEGMENT | u64::from(segment.lane) << LANE_SHIFT | sender as u64,
    }
}

pub fn sender(tag: u64) -> usize {
    (tag & SENDER_MASK) as usize
}
