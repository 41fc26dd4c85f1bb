//! What a rank holds, which must not grow however long it runs.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;
use std::{fmt, fs};

use comm_api::prelude::*;
use comm_tests::harness::process::{descriptors_of, is_shared_memory};
use rustix::process::getpid;

use crate::Verdict;

/// Buffers that are kept between calls grow to the largest call so far, so memory may rise this much
/// with no leak. A million operations that each leaked 5 bytes would exceed it.
const SLACK_KIB: u64 = 4 << 10;

/// What a rank holds between two programs, when it has no group but the world.
#[derive(Clone, Copy, Debug)]
pub struct Holdings {
    private_kib: u64,
    shared_kib: u64,
    descriptors: u64,
    threads: u64,
}

impl Holdings {
    /// It pauses first, since workers end a moment after their groups.
    pub fn measure(world: &AnyCommunicator) -> Result<Self, Box<dyn std::error::Error>> {
        world.barrier()?;
        std::thread::sleep(Duration::from_secs(1));
        let (status, descriptors) =
            (fs::read_to_string("/proc/self/status")?, descriptors_of(getpid()));
        let field = |name: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(name));
            let number = value.and_then(|value| value.split_whitespace().next()?.parse().ok());
            number.ok_or_else(|| format!("/proc/self/status has no {name}"))
        };
        // The file's own size in pages counts ranges that no rank maps any more.
        let ours = descriptors.iter().filter(|(_, target)| is_shared_memory(target));
        let blocks = ours.map(|(path, _)| fs::metadata(path).map(|file| file.blocks()));
        let holdings = Self {
            private_kib: field("RssAnon:")?,
            shared_kib: blocks.sum::<Result<u64, _>>()? / 2,
            descriptors: descriptors.len() as u64,
            threads: field("Threads:")?,
        };
        world.barrier()?;
        Ok(holdings)
    }
}

/// What a rank held early on, and at the end.
pub struct Growth(pub Holdings, pub Holdings);

impl Growth {
    pub fn check(&self, rank: usize) -> Verdict {
        let Self(early, late) = self;
        let has_grown = late.private_kib > early.private_kib + SLACK_KIB
            || late.shared_kib > early.shared_kib + SLACK_KIB
            || late.descriptors > early.descriptors
            || late.threads > early.threads;
        if has_grown { Err(format!("rank {rank} has grown: {self}").into()) } else { Ok(()) }
    }
}

impl fmt::Display for Growth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let both = |part: fn(&Holdings) -> u64| format!("{} -> {}", part(&self.0), part(&self.1));
        write!(
            f,
            "private KiB {}, shared KiB {}, descriptors {}, threads {}",
            both(|held| held.private_kib),
            both(|held| held.shared_kib),
            both(|held| held.descriptors),
            both(|held| held.threads),
        )
    }
}
