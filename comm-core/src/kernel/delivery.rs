//! Copies that may bypass the cache. They are used for an output that is too long to stay in the
//! cache, and for data that goes to a peer which sends nothing back.
//!
//! A store that bypasses the cache does not first fetch the line from main memory or from the
//! peer's cache, which can double the speed. But such stores are slower on some CPUs, on pages that
//! the kernel has just cleared, and if the peer shares a cache with this core.
//!
//! So each thread works in cycles of 32 MiB. The thread copies the first 512 KiB through the cache
//! and the next 512 KiB bypassing the cache, and times both. It copies the rest of the cycle by the
//! faster route.

use std::cell::Cell;
use std::thread::LocalKey;
use std::time::{Duration, Instant};

use super::copy::{copy, copy_past_cache, prefers_vectors};

/// One-way transfers of at least this many bytes may [`stream`].
pub const LEAST_STREAMED: usize = 32 << 10;
/// An output of at least this length is assumed not to be in the cache.
const LEAST_UNCACHED: usize = 8 << 20;
/// How many bytes are timed by each route, at the start of a cycle.
const PROBE: usize = 512 << 10;
/// How many bytes are copied before the routes are timed again.
const CYCLE: usize = 32 << 20;

/// Whether a copy writes through the cache or bypasses it.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    ThroughCache,
    PastCache,
}

/// One thread's measurements in the current cycle.
#[derive(Clone, Copy)]
struct Trial {
    /// The bytes copied in this cycle.
    done: usize,
    through_cache: Duration,
    past_cache: Duration,
    /// How many times faster a copy past the cache must be, to be chosen.
    margin: u32,
}

thread_local! {
    /// The trial for copies into a call's output. The faster route wins, by any margin.
    static OUTPUTS: Cell<Trial> = const { Cell::new(Trial::new(1)) };
    /// The trial for copies that a peer will read. The margin is 2 because the writer times only
    /// its stores, and the peer must then fetch the bytes from main memory.
    static PEERS: Cell<Trial> = const { Cell::new(Trial::new(2)) };
}

impl Trial {
    const fn new(margin: u32) -> Self {
        Self { done: 0, through_cache: Duration::ZERO, past_cache: Duration::ZERO, margin }
    }

    /// Plans the next piece of a copy that has `remaining` bytes left. Returns its length and
    /// route.
    fn next_piece(&self, remaining: usize) -> (usize, Route) {
        let (phase_end, route) = if self.done < PROBE {
            (PROBE, Route::ThroughCache)
        } else if self.done < 2 * PROBE {
            (2 * PROBE, Route::PastCache)
        } else if self.past_cache * self.margin < self.through_cache {
            (CYCLE, Route::PastCache)
        } else {
            (CYCLE, Route::ThroughCache)
        };
        (remaining.min(phase_end - self.done), route)
    }

    /// Returns true if the next piece must be timed.
    fn is_probing(&self) -> bool {
        self.done < 2 * PROBE
    }

    /// Records that a piece of `len` bytes was copied by `route`. `time` is zero if it was not
    /// timed.
    fn record(&mut self, len: usize, route: Route, time: Duration) {
        match route {
            Route::ThroughCache => self.through_cache += time,
            Route::PastCache => self.past_cache += time,
        }
        self.done += len;
        if self.done == CYCLE {
            *self = Self::new(self.margin);
        }
    }
}

/// Copies `from` to the start of `to`. `to` is part of a call's output, which is `whole` bytes long
/// and which the call never reads. If that output is too long for the cache, the copy may bypass
/// the cache.
#[inline]
pub fn deliver(to: &mut [u8], from: &[u8], whole: usize) {
    if whole < LEAST_UNCACHED { copy(to, from) } else { copy_on_trial(&OUTPUTS, to, from) }
}

/// Copies `from` to the start of `to`, which a peer will read. If `may_bypass_cache`, the copy may
/// go past the cache, except on a CPU where `memcpy` beats vector stores.
#[inline]
pub fn stream(to: &mut [u8], from: &[u8], may_bypass_cache: bool) {
    if may_bypass_cache && prefers_vectors() {
        copy_on_trial(&PEERS, to, from)
    } else {
        copy(to, from)
    }
}

/// Copies `from` to the start of `to`, piece by piece. This thread's `Trial`, which is stored in
/// `kept`, chooses the route of each piece and records how long the timed pieces take.
#[inline(never)]
fn copy_on_trial(kept: &'static LocalKey<Cell<Trial>>, to: &mut [u8], from: &[u8]) {
    let mut trial = kept.get();
    let mut at = 0;
    while at < from.len() {
        let (len, route) = trial.next_piece(from.len() - at);
        let piece = at..at + len;
        let start = if trial.is_probing() { Some(Instant::now()) } else { None };
        match route {
            Route::ThroughCache => copy(&mut to[piece.clone()], &from[piece]),
            Route::PastCache => copy_past_cache(&mut to[piece.clone()], &from[piece]),
        }
        trial.record(len, route, start.map_or(Duration::ZERO, |start| start.elapsed()));
        at += len;
    }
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
                for mut remaining in [PROBE / 3, CYCLE / 2, CYCLE / 2 - PROBE / 3] {
                    while remaining > 0 {
                        let (len, route) = trial.next_piece(remaining);
                        let is_past_cache = route == Route::PastCache;
                        bytes[usize::from(is_past_cache == chosen)] += len;
                        let cost =
                            if trial.is_probing() { costs[usize::from(is_past_cache)] } else { 0 };
                        trial.record(len, route, Duration::from_nanos(len as u64 * cost));
                        remaining -= len;
                    }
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
