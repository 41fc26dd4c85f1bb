//! One order, on every rank, for the work that different communicators queue.
//!
//! Threads, and the workers of started calls, reach NCCL in whatever order they happen to. If one rank
//! queues A before B and another B before A, on streams that they share, both wait for ever. So once a
//! call's ranks have all arrived they run Skeen's protocol: each proposes a stamp later than any that
//! it has seen, the latest proposal becomes the call's stamp, and a process queues calls by stamp. A
//! call that is still waiting for a rank has no stamp, and so holds up no other.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex};

use comm_core::base::{lock, nonce};

/// A big-endian count, then a number that tells processes apart.
pub type Stamp = [u8; 16];

static PROCESS: LazyLock<u64> = LazyLock::new(nonce);

struct Line {
    /// The latest count that has been proposed or agreed here.
    clock: u64,
    /// By proposal, the earliest stamp that each waiting call can still have.
    waiting: BTreeMap<Stamp, Stamp>,
}

static LINE: Mutex<Line> = Mutex::new(Line { clock: 0, waiting: BTreeMap::new() });

/// A call's place in this process's line. Dropping it lets later calls go.
pub struct Place {
    pub proposal: Stamp,
}

impl Place {
    pub fn propose() -> Self {
        let mut line = lock(&LINE);
        line.clock = line.clock.wrapping_add(1);
        let proposal = (u128::from(line.clock) << 64 | u128::from(*PROCESS)).to_be_bytes();
        line.waiting.insert(proposal, proposal);
        Self { proposal }
    }

    /// Moves back to the first of the call's agreed `stamps`, which ascend. An exchange has one for
    /// each peer.
    pub fn settle(&self, stamps: &[Stamp]) {
        let (Some(first), Some(last)) = (stamps.first(), stamps.last()) else { return };
        let mut line = lock(&LINE);
        line.clock = line.clock.max((u128::from_be_bytes(*last) >> 64) as u64);
        line.waiting.insert(self.proposal, *first);
    }

    /// How many of `stamps` come before every other call.
    pub fn due(&self, stamps: &[Stamp]) -> usize {
        let line = lock(&LINE);
        let others = line.waiting.iter().filter(|(proposal, _)| **proposal != self.proposal);
        let next = others.map(|(_, stamp)| stamp).min();
        stamps.partition_point(|stamp| next.is_none_or(|next| stamp < next))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        lock(&LINE).waiting.remove(&self.proposal);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_go_by_their_agreed_stamps_and_not_by_their_proposals() {
        let (first, second) = (Place::propose(), Place::propose());
        second.settle(&[second.proposal]);
        assert_eq!(second.due(&[second.proposal]), 0, "the first may yet get an earlier stamp");

        let late = (1u128 << 100).to_be_bytes();
        first.settle(&[first.proposal, late]);
        assert_eq!(first.due(&[first.proposal, late]), 1);
        first.settle(&[late]);
        assert_eq!((first.due(&[late]), second.due(&[second.proposal])), (0, 1));
        drop(second);
        assert_eq!(first.due(&[late]), 1);
        assert!(Place::propose().proposal > late);
    }
}
