//! The layout of an arena's header, in which each rank of the machine has a record.

use std::sync::atomic::Ordering::Acquire;

use comm_core::{Error, Result};

use crate::mapping::{GRANULE, Mapping};

/// The most ranks that can share one arena.
pub const MAX_RANKS: usize = 1 << 16;

// The header has these words, and then a record for each rank.
pub const MAGIC_AT: usize = 0;
pub const RANKS_AT: usize = 8;
/// The offset from which the file has never been used.
pub const UNUSED_FROM_AT: usize = 16;
/// A bit mask of the CPUs on which at least one rank may run. It is `CPU_WORDS` words long.
pub const CPUS_AT: usize = 64;
pub const CPU_WORDS: usize = 16;
const FIRST_RECORD_AT: usize = CPUS_AT + 8 * CPU_WORDS;

// A rank's record starts with the token of its process, which is 0 until the rank has joined.
/// The offset of the first range that has been given back to the rank, or 0.
pub const FREED_AT: usize = 8;
/// The text of the call that the rank is stalled in.
pub const ACTIVITY_AT: usize = 16;
pub const ACTIVITY_BYTES: usize = 240;
/// The futex on which the rank waits for messages. It starts a new cache line.
pub const BELL_AT: usize = ACTIVITY_AT + ACTIVITY_BYTES;
/// The control group that limits the rank's CPU time, or 0.
pub const QUOTA_AT: usize = BELL_AT + 8;
/// The list of the segments of the rank's heap. The `remains` module maintains the list.
pub const HEAP_AT: usize = BELL_AT + 64;
pub const HEAP_WORDS: usize = 48;
const RECORD_BYTES: usize = HEAP_AT + 8 * HEAP_WORDS;

/// Fails unless an arena can have `size` ranks.
pub fn check_size(size: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(Error::invalid(format!("a machine takes 1 to {MAX_RANKS} ranks, not {size}")));
    }
    Ok(())
}

/// The offset of the record of `local_rank`.
pub fn record_at(local_rank: usize) -> usize {
    FIRST_RECORD_AT + local_rank * RECORD_BYTES
}

/// The group of all the machine's ranks begins at this offset.
pub fn header_len(size: usize) -> usize {
    record_at(size).next_multiple_of(GRANULE)
}

/// The token of the process that has joined as `local_rank`, or 0 if none has. The load pairs with
/// the store in `Node::enter`.
pub fn token(header: &Mapping, local_rank: usize) -> u64 {
    header.u64(record_at(local_rank)).load(Acquire)
}
