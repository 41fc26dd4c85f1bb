//! One kind of a group's data with one peer: the packets that have come, and the credit each way.
//!
//! A rank takes in every packet at once, so that no group holds up another. Credit is what bounds the
//! memory: a sender may be ahead of what its receiver has consumed by one window, and no more.

use std::collections::VecDeque;

use super::packet::{DATA_HEADER_BYTES, Traffic};
use crate::network::NUMBER_BYTES;

/// What a packet costs beside its body, so that empty ones are bounded too.
const PACKET_COST: u64 = 64;

impl Traffic {
    /// That of messages is more than the core sends unasked. So a short send never waits for this credit.
    fn window(self) -> u64 {
        match self {
            Self::Collectives => 4 << 20,
            Self::Messages => 16 << 20,
        }
    }
}

/// A data packet that has arrived.
pub struct Frame {
    /// The whole packet.
    pub bytes: Vec<u8>,
    pub head_len: usize,
}

impl Frame {
    pub fn head(&self) -> &[u8] {
        &self.bytes[NUMBER_BYTES + DATA_HEADER_BYTES..][..self.head_len]
    }

    pub fn body(&self) -> &[u8] {
        &self.bytes[NUMBER_BYTES + DATA_HEADER_BYTES + self.head_len..]
    }
}

fn cost(body: &[u8]) -> u64 {
    PACKET_COST + body.len() as u64
}

pub struct Channel {
    window: u64,
    /// Oldest first.
    pub arrived: VecDeque<Frame>,
    /// The cost of the packets that have come, and for which no credit has been returned.
    owed: u64,
    /// The part of `owed` that has been consumed.
    consumed: u64,
    /// The cost of the packets that have been sent, and for which no credit has come back.
    outstanding: u64,
    /// The numbers of the next segments to go out and to come in.
    pub next_segment_out: u32,
    pub next_segment_in: u32,
}

impl Channel {
    pub fn new(traffic: Traffic) -> Self {
        Self {
            window: traffic.window(),
            arrived: VecDeque::new(),
            owed: 0,
            consumed: 0,
            outstanding: 0,
            next_segment_out: 0,
            next_segment_in: 0,
        }
    }

    pub fn has_credit_for(&self, body: &[u8]) -> bool {
        self.outstanding + cost(body) <= self.window
    }

    pub fn count_sent(&mut self, body: &[u8]) {
        self.outstanding += cost(body);
    }

    /// `None` means that the peer has returned more than it was sent.
    pub fn add_credit(&mut self, amount: u64) -> Option<()> {
        self.outstanding = self.outstanding.checked_sub(amount)?;
        Some(())
    }

    /// `None` means that the peer had no credit for it.
    pub fn add_frame(&mut self, frame: Frame) -> Option<()> {
        self.owed += cost(frame.body());
        (self.owed <= self.window).then(|| self.arrived.push_back(frame))
    }

    pub fn count_consumed(&mut self, frame: &Frame) {
        self.consumed += cost(frame.body());
    }

    /// The credit to return, once that is enough to be worth a packet.
    pub fn take_due_credit(&mut self) -> Option<u64> {
        if self.consumed < self.window / 8 {
            return None;
        }
        self.owed -= self.consumed;
        Some(std::mem::take(&mut self.consumed))
    }
}
