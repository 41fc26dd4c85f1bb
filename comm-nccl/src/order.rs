//! One order, on every rank, for the work that different communicators queue.
//!
//! Threads, and the workers of started calls, reach NCCL in whatever order they happen to. If one rank
//! queues A before B and another B before A, on streams that they share, both wait for ever. So once a
//! call's ranks have all arrived they run Skeen's protocol: each proposes a timestamp later than any that
//! it has seen, the latest proposal becomes the call's timestamp, and a process queues calls by timestamp. A
//! call that is still waiting for a rank has no timestamp, and so holds up no other.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex};

use comm_core::base::{lock, nonce};

/// A big-endian count, then a number that tells processes apart.
pub type Timestamp = [u8; 16];

static PROCESS: LazyLock<u64> = LazyLock::new(nonce);

struct Order {
    /// The latest count that has been proposed or agreed here.
    clock: u64,
    /// By proposal, the earliest timestamp that each waiting call can still have.
    waiting: BTreeMap<Timestamp, Timestamp>,
}

static ORDER: Mutex<Order> = Mutex::new(Order { clock: 0, waiting: BTreeMap::new() });

/// A call's place in this process's order. Dropping it lets later calls go.
pub struct Proposal {
    pub timestamp: Timestamp,
}

impl Proposal {
    pub fn propose() -> Self {
        let mut order = lock(&ORDER);
        order.clock = order.clock.wrapping_add(1);
        let proposal = (u128::from(order.clock) << 64 | u128::from(*PROCESS)).to_be_bytes();
        order.waiting.insert(proposal, proposal);
        Self { timestamp: proposal }
    }

    /// Replaces the proposal with the first of the call's agreed `timestamps`, which ascend. An exchange
    /// has one for each peer.
    pub fn commit(&self, timestamps: &[Timestamp]) {
        let (Some(first), Some(last)) = (timestamps.first(), timestamps.last()) else { return };
        let mut order = lock(&ORDER);
        order.clock = order.clock.max((u128::from_be_bytes(*last) >> 64) as u64);
        order.waiting.insert(self.timestamp, *first);
    }

    /// How many of `timestamps` come before every other call.
    pub fn due(&self, timestamps: &[Timestamp]) -> usize {
        let order = lock(&ORDER);
        let others = order.waiting.iter().filter(|(proposal, _)| **proposal != self.timestamp);
        let next = others.map(|(_, timestamp)| timestamp).min();
        timestamps.partition_point(|timestamp| next.is_none_or(|next| timestamp < next))
    }
}

impl Drop for Proposal {
    fn drop(&mut self) {
        lock(&ORDER).waiting.remove(&self.timestamp);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_go_by_their_agreed_stamps_and_not_by_their_proposals() {
        let (first, second) = (Proposal::propose(), Proposal::propose());
        second.commit(&[second.timestamp]);
        assert_eq!(
            second.due(&[second.timestamp]),
            0,
            "the first may yet get an earlier timestamp"
        );

        let late = (1u128 << 100).to_be_bytes();
        first.commit(&[first.timestamp, late]);
        assert_eq!(first.due(&[first.timestamp, late]), 1);
        first.commit(&[late]);
        assert_eq!((first.due(&[late]), second.due(&[second.timestamp])), (0, 1));
        drop(second);
        assert_eq!(first.due(&[late]), 1);
        assert!(Proposal::propose().timestamp > late);
    }
}
