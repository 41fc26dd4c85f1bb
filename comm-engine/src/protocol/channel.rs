//! The data of one kind that a group exchanges with one peer: the packets that have arrived, and
//! the credit in each direction.
//!
//! A rank takes in every packet at once, so that no group holds up another. Credit is what bounds
//! the memory: a sender may be ahead of what its receiver has consumed by one window, and no more.

use std::collections::VecDeque;

use super::packet::{Checked, DATA_HEADER_BYTES, Malformed, Traffic};
use crate::network::NUMBER_BYTES;

/// Each packet uses this much credit on top of its body's length, so that the number of empty
/// packets is bounded too.
const PACKET_COST: u64 = 64;

/// A receiver returns credit in batches of at least the window divided by this.
const CREDIT_BATCHES_IN_A_WINDOW: u64 = 8;

impl Traffic {
    /// How much credit a sender starts with. For messages this is more than the core's own limit on
    /// eager data, so a short send never has to wait for credit here.
    fn window(self) -> u64 {
        match self {
            Self::Collectives => 4 << 20,
            Self::Messages => 16 << 20,
        }
    }
}

/// A data packet that has arrived.
pub struct Frame {
    /// The whole packet: its sequence number, its `DataHeader`, the head and the body.
    pub bytes: Vec<u8>,
    /// The length of the head, which is the core's own header for a message's frame.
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

/// The credit that a packet with this `body` uses.
fn cost(body: &[u8]) -> u64 {
    PACKET_COST + body.len() as u64
}

/// The queue and the flow control for one kind of [`Traffic`] with one peer.
pub struct Channel {
    /// The most credit that either side may have in use.
    window: u64,
    /// The packets that have arrived and have not been consumed, oldest first.
    pub arrived: VecDeque<Frame>,
    /// The total cost of the packets that have arrived, less the credit returned to the peer.
    owed: u64,
    /// The part of `owed` that is for consumed packets, and so can be returned to the peer.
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

    /// Takes back credit that the peer has returned. Fails if that is more than this rank has used.
    pub fn add_credit(&mut self, amount: u64) -> Checked<()> {
        self.outstanding = self.outstanding.checked_sub(amount).ok_or(Malformed)?;
        Ok(())
    }

    /// Queues a packet that has arrived. Fails if the peer had no credit for it.
    pub fn add_frame(&mut self, frame: Frame) -> Checked<()> {
        self.owed += cost(frame.body());
        if self.owed > self.window {
            return Err(Malformed);
        }
        self.arrived.push_back(frame);
        Ok(())
    }

    pub fn count_consumed(&mut self, frame: &Frame) {
        self.consumed += cost(frame.body());
    }

    /// Returns the credit to send back to the peer, and counts it as returned. Returns `None` while
    /// the amount is too small to be worth a packet.
    pub fn take_due_credit(&mut self) -> Option<u64> {
        if self.consumed < self.window / CREDIT_BATCHES_IN_A_WINDOW {
            return None;
        }
        self.owed -= self.consumed;
        Some(std::mem::take(&mut self.consumed))
    }
}
