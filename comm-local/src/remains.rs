//! Frees what is left of a world that has ended, while a tensor from `alloc` keeps its file open.
//!
//! A rank that is killed frees nothing, and the file has its pages until the last process closes it. So each heap
//! lists its segments in its rank's record, and holds a [`liveness`] lock for as long as it has any. Once no rank is
//! left in the world, everything is freed but the segments of the heaps that still live. It is not done earlier,
//! because a rank that is in a call may still be reading a dead peer's buffer.
//!
//! A process looks each time that it leaves or joins a world, so it also finds the ranks that ended after it left.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, Weak};

use comm_core::base::lock;

use crate::arena::{Arena, HEAP_AT, HEAP_WORDS, UNUSED_FROM_AT, header_len, record_at};
use crate::liveness;
use crate::mapping::Mapping;

/// The files of the worlds that this process has left. Only tensors keep them open.
static LEFT: Mutex<Vec<Weak<Arena>>> = Mutex::new(Vec::new());

/// The first word of a heap's list is 1 if its lock can be trusted. Each later one is a segment's offset plus the
/// logarithm of its length, or 0. Segments double, so the list cannot fill up.
const ORDER_BITS: u64 = 63;

fn word(arena: &Arena, local_rank: usize, index: usize) -> &AtomicU64 {
    arena.header.u64(record_at(local_rank) + HEAP_AT + 8 * index)
}

/// The bytes after those of the ranks' own locks are their heaps'.
fn lock_of_heap(arena: &Arena, local_rank: usize) -> usize {
    arena.size + local_rank
}

/// Tells the peers that a heap lives, until the result is dropped. With `None`, they never take it for dead.
pub(crate) fn hold_heap(arena: &Arena, local_rank: usize) -> Option<Mapping> {
    let held = liveness::take(arena.file.as_fd(), lock_of_heap(arena, local_rank)).ok()??;
    word(arena, local_rank, 0).store(1, SeqCst);
    Some(held)
}

/// Adds the segment with this `index` to a heap's list.
pub(crate) fn list_segment(arena: &Arena, local_rank: usize, index: usize, segment: &Range<u64>) {
    let order = (segment.end - segment.start).ilog2();
    word(arena, local_rank, 1 + index).store(segment.start | u64::from(order), SeqCst);
}

/// This process has left the world that `arena` served.
pub(crate) fn add(arena: &Arc<Arena>) {
    lock(&LEFT).push(Arc::downgrade(arena));
}

pub(crate) fn free_all() {
    let mut left = lock(&LEFT);
    left.retain(|arena| arena.strong_count() > 0);
    let arenas: Vec<_> = left.iter().filter_map(Weak::upgrade).collect();
    drop(left);
    for arena in arenas {
        free(&arena);
    }
}

fn free(arena: &Arena) {
    let has_left = |local_rank| {
        let has_joined = arena.header.u64(record_at(local_rank)).load(SeqCst) != 0;
        has_joined && liveness::is_vacant(arena.file.as_fd(), local_rank)
    };
    if !(0..arena.size).all(has_left) {
        return;
    }
    let mut kept: Vec<_> = (0..arena.size).flat_map(|rank| live_segments(arena, rank)).collect();
    kept.sort_unstable_by_key(|segment| segment.start);
    let end = arena.header.u64(UNUSED_FROM_AT).load(Relaxed);
    kept.push(end..end);
    let mut start = header_len(arena.size) as u64;
    for segment in kept {
        if start < segment.start {
            // Where holes cannot be punched, `alloc` gives ordinary memory, so no tensor keeps the file.
            _ = arena.clear(start, segment.start - start);
        }
        start = segment.end;
    }
}

fn live_segments(arena: &Arena, local_rank: usize) -> Vec<Range<u64>> {
    let has_lock = word(arena, local_rank, 0).load(SeqCst) == 1;
    if has_lock && liveness::is_vacant(arena.file.as_fd(), lock_of_heap(arena, local_rank)) {
        return Vec::new();
    }
    let words = (1..HEAP_WORDS).map(|index| word(arena, local_rank, index).load(SeqCst));
    let segment = |word: u64| {
        let start = word & !ORDER_BITS;
        start..start.saturating_add(1 << (word & ORDER_BITS))
    };
    words.take_while(|&word| word != 0).map(segment).collect()
}
