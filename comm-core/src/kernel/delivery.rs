//! Copies to an output that is too long for the cache.
//!
//! Stores that bypass the cache need not fetch each line first, which doubles the speed on some CPUs. On
//! others they are slower, as they are on pages that the kernel has just cleared. So a thread keeps timing a
//! little of its work each way, and does the rest in the faster.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::copy::{copy, copy_past_cache};

/// An output this long is taken to be in main memory.
const LEAST_UNCACHED: usize = 8 << 20;
/// How much is timed each way, and how often.
const PROBE: usize = 512 << 10;
const CYCLE: usize = 32 << 20;

#[derive(Clone, Copy, Default)]
struct Trial {
    /// The bytes copied in this cycle.
    done: usize,
    /// Through the cache, and past it.
    times: [Duration; 2],
}

impl Trial {
    /// `way` copies, past the cache if it is told to, and gives its time if it is told to.
    fn copy(&mut self, mut len: usize, mut way: impl FnMut(usize, bool, bool) -> Duration) {
        while len > 0 {
            let probe = Some(self.done / PROBE).filter(|&probe| probe < 2);
            let piece = len.min(probe.map_or(CYCLE, |probe| (probe + 1) * PROBE) - self.done);
            match probe {
                Some(probe) => self.times[probe] += way(piece, probe == 1, true),
                None => _ = way(piece, self.times[1] < self.times[0], false),
            }
            (len, self.done) = (len - piece, self.done + piece);
            if self.done == CYCLE {
                *self = Self::default();
            }
        }
    }
}

/// Copies `from` to the start of `to`, which is part of an output of `whole` bytes that the call only writes.
#[inline]
pub fn deliver(to: &mut [u8], from: &[u8], whole: usize) {
    if whole < LEAST_UNCACHED { copy(to, from) } else { deliver_uncached(to, from) }
}

#[inline(never)]
fn deliver_uncached(to: &mut [u8], from: &[u8]) {
    thread_local! {
        static TRIAL: Cell<Trial> = const { Cell::new(Trial { done: 0, times: [Duration::ZERO; 2] }) };
    }
    let (mut trial, mut at) = (TRIAL.get(), 0);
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
    TRIAL.set(trial);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cycle_takes_the_way_that_its_probes_found_faster() {
        let mut trial = Trial::default();
        for faster in [true, false, true] {
            let mut bytes = [0; 2];
            for len in [PROBE / 3, CYCLE / 2, CYCLE / 2 - PROBE / 3] {
                trial.copy(len, |len, is_past_cache, _| {
                    bytes[usize::from(is_past_cache == faster)] += len;
                    Duration::from_nanos(len as u64 * if is_past_cache == faster { 1 } else { 2 })
                });
            }
            assert_eq!(bytes, [PROBE, CYCLE - PROBE]);
        }
    }

    #[test]
    fn every_way_copies_the_same_bytes() {
        let from: Vec<u8> = (0..3 * PROBE + 77).map(|at| (at % 251) as u8).collect();
        let mut to = vec![0; from.len() + 2];
        to[1..]
            .chunks_mut(100_003)
            .zip(from.chunks(100_003))
            .for_each(|(to, from)| deliver(to, from, CYCLE));
        assert!(to == [&[0], &from[..], &[0]].concat());
    }
}
