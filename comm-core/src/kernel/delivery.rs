//! Copies that may bypass the cache: to an output that is too long for it, or one way to a peer.
//!
//! Such stores need not fetch each line first, from main memory or from the peer's cache, which can double the
//! speed. But they are slower on some CPUs, on pages that the kernel has just cleared, and to a peer that shares
//! a cache with this core. So a thread keeps timing a little of its work each way, and does the rest in the faster.

use std::cell::Cell;
use std::thread::LocalKey;
use std::time::{Duration, Instant};

use super::copy::{copy, copy_past_cache, prefers_vectors};

/// One-way transfers this long may [`stream`].
pub const LEAST_STREAMED: usize = 32 << 10;
/// An output this long is taken to be in main memory.
const LEAST_UNCACHED: usize = 8 << 20;
/// How much is timed each way, and how often.
const PROBE: usize = 512 << 10;
const CYCLE: usize = 32 << 20;

#[derive(Clone, Copy)]
struct Trial {
    /// The bytes copied in this cycle.
    done: usize,
    /// Through the cache, and past it.
    times: [Duration; 2],
    /// How many times faster the second must be, to be chosen.
    margin: u32,
}

thread_local! {
    static OUTPUTS: Cell<Trial> = const { Cell::new(Trial::new(1)) };
    /// The writer times only the bytes' way to main memory, and the peer must still fetch them from there.
    static PEERS: Cell<Trial> = const { Cell::new(Trial::new(2)) };
}

impl Trial {
    const fn new(margin: u32) -> Self {
        Self { done: 0, times: [Duration::ZERO; 2], margin }
    }

    /// `way` copies, past the cache if it is told to, and gives its time if it is told to.
    fn copy(&mut self, mut len: usize, mut way: impl FnMut(usize, bool, bool) -> Duration) {
        while len > 0 {
            let probe = Some(self.done / PROBE).filter(|&probe| probe < 2);
            let piece = len.min(probe.map_or(CYCLE, |probe| (probe + 1) * PROBE) - self.done);
            match probe {
                Some(probe) => self.times[probe] += way(piece, probe == 1, true),
                None => _ = way(piece, self.times[1] * self.margin < self.times[0], false),
            }
            (len, self.done) = (len - piece, self.done + piece);
            if self.done == CYCLE {
                *self = Self::new(self.margin);
            }
        }
    }
}

/// Copies `from` to the start of `to`, which is part of an output of `whole` bytes that the call only writes.
#[inline]
pub fn deliver(to: &mut [u8], from: &[u8], whole: usize) {
    if whole < LEAST_UNCACHED { copy(to, from) } else { copy_on_trial(&OUTPUTS, to, from) }
}

/// Copies `from` to the start of `to`, which a peer will read. If `streamed`, that may be past the cache, but
/// not where `memcpy` beats vector stores.
#[inline]
pub fn stream(to: &mut [u8], from: &[u8], streamed: bool) {
    if streamed && prefers_vectors() { copy_on_trial(&PEERS, to, from) } else { copy(to, from) }
}

#[inline(never)]
fn copy_on_trial(kept: &'static LocalKey<Cell<Trial>>, to: &mut [u8], from: &[u8]) {
    let (mut trial, mut at) = (kept.get(), 0);
    trial.copy(from.len(), |len, is_past_cache, is_timed| {
        let (to, from, start) =
            (&mut to[at..][..len], &from[at..][..len], is_timed.then(Instant::now));
        at += len;
        if is_past_cache {
            copy_past_cache(to, from)
        } else {
            copy(to, from)
        }
        start.map(|start| start.elapsed()).unwrap_or_default()
    });
    kept.set(trial);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cycle_takes_the_way_that_its_probes_found_faster_by_the_margin() {
        // Nanoseconds for a byte, through the cache and past it, and whether the second wins.
        for (margin, cycles) in [
            (1, [([3, 2], true), ([2, 3], false), ([3, 2], true)]),
            (2, [([5, 2], true), ([3, 2], false), ([5, 2], true)]),
        ] {
            let mut trial = Trial::new(margin);
            for (costs, chosen) in cycles {
                let mut bytes = [0; 2];
                for len in [PROBE / 3, CYCLE / 2, CYCLE / 2 - PROBE / 3] {
                    trial.copy(len, |len, is_past_cache, _| {
                        bytes[usize::from(is_past_cache == chosen)] += len;
                        Duration::from_nanos(len as u64 * costs[usize::from(is_past_cache)])
                    });
                }
                assert_eq!(bytes, [PROBE, CYCLE - PROBE]);
            }
        }
    }

    #[test]
    fn every_way_copies_the_same_bytes() {
        let from: Vec<u8> = (0..3 * PROBE + 77).map(|at| (at % 251) as u8).collect();
        for is_for_peer in [false, true] {
            let mut to = vec![0; from.len() + 2];
            for (to, from) in to[1..].chunks_mut(100_003).zip(from.chunks(100_003)) {
                if is_for_peer { stream(to, from, true) } else { deliver(to, from, CYCLE) }
            }
            assert!(to == [&[0], &from[..], &[0]].concat());
        }
    }
}
