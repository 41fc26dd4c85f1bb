//! Frees what is left of a world that has ended, while a tensor from `alloc` keeps its file open.
//!
//! A rank that is killed frees nothing, and its pages stay in the file until the last process
//! closes the file. So each heap lists its segments in its rank's record, and holds a [`liveness`]
//! lock while it has segments. Once every rank has left the world, the whole file is freed except
//! for the segments of heaps that still hold their lock. The pages cannot be freed earlier, because
//! a rank in a call may still be reading a dead peer's buffer.
//!
//! A process checks each time that it leaves or joins a world, so it also notices ranks that ended
//! after it had left.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, Weak};

use comm_core::base::lock;

use super::arena::Arena;
use super::liveness;
use super::pages::Pages;
use crate::header::{HEAP_AT, HEAP_WORDS, UNUSED_FROM_AT, header_len, record_at};

/// The files of the worlds that this process has left. Only tensors keep them open.
static LEFT: Mutex<Vec<Weak<Arena>>> = Mutex::new(Vec::new());

/// The bits of a word in a heap's list that hold the logarithm of a segment's length. The other
/// bits hold its offset.
const ORDER_BITS: u64 = 63;

/// The most segments in a heap's list. Segments double in length, so the list cannot fill up.
const MOST_SEGMENTS: usize = HEAP_WORDS - 1;

/// The value of a heap's [`lock_flag`] once it has taken its lock. Until then the flag is 0.
const HAS_TAKEN_LOCK: u64 = 1;

/// The word of `local_rank`'s record that says whether its heap has taken its lock.
fn lock_flag(arena: &Arena, local_rank: usize) -> &AtomicU64 {
    arena.header.u64(record_at(local_rank) + HEAP_AT)
}

/// The word that describes the segment `index` of `local_rank`'s heap, or is 0 if there is no such
/// segment. These words follow the [`lock_flag`].
fn segment_word(arena: &Arena, local_rank: usize, index: usize) -> &AtomicU64 {
    let list_at = record_at(local_rank) + HEAP_AT + size_of::<u64>();
    arena.header.u64(list_at + index * size_of::<u64>())
}

/// The byte of the file that `local_rank`'s heap locks. These bytes follow those that the ranks
/// themselves lock.
fn lock_of_heap(arena: &Arena, local_rank: usize) -> usize {
    arena.size + local_rank
}

/// Takes the lock that shows that a heap is alive. It is held until the returned mapping is
/// dropped. If this returns `None`, peers never treat the heap as dead.
pub(crate) fn hold_heap(arena: &Arena, local_rank: usize) -> Option<Pages> {
    match liveness::take(arena.file.as_fd(), lock_of_heap(arena, local_rank)) {
        Ok(Some(held)) => {
            lock_flag(arena, local_rank).store(HAS_TAKEN_LOCK, SeqCst);
            Some(held)
        }
        // Only a record lock could be taken. The process may lose a record lock while the heap is
        // still alive, so peers must not rely on the lock.
        Ok(None) => None,
        Err(_) => None,
    }
}

/// Adds the segment with this `index` to a heap's list.
pub(crate) fn list_segment(arena: &Arena, local_rank: usize, index: usize, segment: &Range<u64>) {
    let order = (segment.end - segment.start).ilog2();
    segment_word(arena, local_rank, index).store(segment.start | u64::from(order), SeqCst);
}

/// Records that this process has left the world that `arena` served.
pub(crate) fn add(arena: &Arc<Arena>) {
    lock(&LEFT).push(Arc::downgrade(arena));
}

/// Frees what can be freed of each world that this process has left.
pub(crate) fn free_all() {
    let mut left = lock(&LEFT);
    left.retain(|arena| arena.strong_count() > 0);
    let arenas: Vec<_> = left.iter().filter_map(Weak::upgrade).collect();
    drop(left);
    for arena in arenas {
        free(&arena);
    }
}

/// If every rank has left `arena`, frees all of it except the live heaps' segments.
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
    // Clear the gap before each kept segment. An empty segment at the end adds the last gap.
    kept.push(end..end);
    let mut start = header_len(arena.size) as u64;
    for segment in kept {
        if start < segment.start {
            // A failure is ignored. It only means that the pages stay allocated until the file is
            // closed.
            _ = arena.clear(start, segment.start - start);
        }
        start = segment.end;
    }
}

/// The segments of `local_rank`'s heap, or none if that heap is known to be dead.
fn live_segments(arena: &Arena, local_rank: usize) -> Vec<Range<u64>> {
    let has_taken_lock = lock_flag(arena, local_rank).load(SeqCst) == HAS_TAKEN_LOCK;
    if has_taken_lock && liveness::is_vacant(arena.file.as_fd(), lock_of_heap(arena, local_rank)) {
        return Vec::new();
    }
    let mut segments = Vec::new();
    for index in 0..MOST_SEGMENTS {
        let word = segment_word(arena, local_rank, index).load(SeqCst);
        if word == 0 {
            break;
        }
        let start = word & !ORDER_BITS;
        let len = 1 << (word & ORDER_BITS);
        segments.push(start..start.saturating_add(len));
    }
    segments
}
