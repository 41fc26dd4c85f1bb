//! How far apart two ranks' cores are: the time that a cache line takes to go there and back.
//!
//! A hypervisor may move a machine's two cores between shared and separate caches at any time, which
//! changes a short call's time severalfold. So each figure is taken between two of these probes, and is
//! compared only with others from the same placement. `peers/plain_mpi.c` has the same probe.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use rustix::mm::{MapFlags, ProtFlags, mmap};

/// A file of [`FILE_BYTES`] zeros, which only a job of two ranks that each have a core gets.
pub const FILE: &str = "probe";
pub const FILE_BYTES: usize = 4096;

const BATCHES: usize = 5;
const TRIPS: u32 = 200;

pub struct Probe {
    words: &'static [AtomicU64; FILE_BYTES / 8],
    rank: usize,
    count: u64,
}

impl Probe {
    pub fn open(folder: &Path, rank: usize) -> Option<Self> {
        let file = std::fs::File::options().read(true).write(true).open(folder.join(FILE)).ok()?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the file is this long, is never unmapped, and both ranks use it only as atomics.
        let words = unsafe {
            let base = mmap(std::ptr::null_mut(), FILE_BYTES, access, MapFlags::SHARED, file, 0);
            &*base.expect("a mapping").cast()
        };
        Some(Self { words, rank, count: 0 })
    }

    /// In seconds, from the fastest batch. Both ranks call it.
    pub fn round_trip(&mut self) -> f64 {
        // The words publish nothing, and are 128 bytes apart.
        let (own, other) = (&self.words[16 * self.rank], &self.words[16 * (1 - self.rank)]);
        let batch = |_| {
            let start = Instant::now();
            for _ in 0..TRIPS {
                self.count += 1;
                while other.load(Relaxed) + 1 < self.count + self.rank as u64 {}
                own.store(self.count, Relaxed);
            }
            start.elapsed().as_secs_f64() / f64::from(TRIPS)
        };
        (0..BATCHES).map(batch).fold(f64::MAX, f64::min)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Placement {
    /// As near as the cores often get in this run.
    Near,
    /// Over twice as far.
    Far,
    /// Under half as far, as two threads of one core are. No table has these figures.
    Joined,
}

impl Placement {
    pub fn of(round_trip: f64, near: f64) -> Self {
        match round_trip / near {
            ..0.5 => Self::Joined,
            0.5..2.0 => Self::Near,
            _ => Self::Far,
        }
    }
}
