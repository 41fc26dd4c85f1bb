//! The numbers that keep the segments of a rank's groups apart.
//!
//! A rank takes a slot for each group, and tells the other members. A slot has one lane for each
//! kind of traffic, and a segment carries its receiver's lane in its tag.
//!
//! A slot is used again once its group has been dropped, unless a peer may have sent a segment that
//! was never received. That happens only when a long transfer fails.

use comm_core::{Error, Result};

use super::packet::Traffic;

const LANES_IN_A_SLOT: u32 = 2;

/// The lane number that goes in the tag of a segment. Slot `s` has the lanes `2s` for collectives
/// and `2s + 1` for messages.
pub fn lane(slot: u32, traffic: Traffic) -> u32 {
    slot * LANES_IN_A_SLOT + traffic as u32
}

/// How many slots a fabric with this many lanes has.
pub fn count(lanes: u32) -> u32 {
    lanes / LANES_IN_A_SLOT
}

/// Allocates a rank's slots.
#[derive(Default)]
pub struct Slots {
    /// The lowest slot that has never been taken.
    next: u32,
    /// The slots that have been given back.
    free: Vec<u32>,
}

impl Slots {
    /// Returns an unused slot below `count`, and prefers a slot that has been given back. Fails if
    /// all are in use.
    pub fn take(&mut self, count: u32) -> Result<u32> {
        if let Some(slot) = self.free.pop() {
            return Ok(slot);
        }
        if self.next >= count {
            let cause = format!("this network has tags for only {count} communicators at a time");
            return Err(Error::backend(cause).with_note(
                "dropping a communicator frees its tags, unless it has failed in a long transfer",
            ));
        }
        self.next += 1;
        Ok(self.next - 1)
    }

    pub fn give_back(&mut self, slot: u32) {
        self.free.push(slot);
    }
}
