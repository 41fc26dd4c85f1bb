//! This rank's MPI tags. It receives on a block of its own in each group, and gives its peers the first.

use std::ffi::c_int;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

/// The failure detector's tag. The blocks follow it.
pub(super) const STATUS_TAG: c_int = 0;

/// A group's tags, as offsets from its first.
#[derive(Clone, Copy)]
pub(super) enum Tag {
    Collective,
    Frame,
    Segment,
}

pub(super) const BLOCK: c_int = 3;

#[derive(Clone, Copy)]
pub(super) struct TagBlock {
    pub first: c_int,
    /// Sends less receives, in all the groups that have had this block.
    pub unmatched: &'static AtomicI64,
}

pub(super) struct TagPool {
    pub capacity: usize,
    all: Vec<TagBlock>,
    pub free: Vec<TagBlock>,
}

impl TagPool {
    pub fn new(max_tag: c_int) -> Self {
        Self { capacity: (max_tag / BLOCK) as usize, all: Vec::new(), free: Vec::new() }
    }

    pub fn take(&mut self) -> Option<TagBlock> {
        if self.free.is_empty() && self.all.len() < self.capacity {
            let first = STATUS_TAG + 1 + self.all.len() as c_int * BLOCK;
            // Leaked, so that a request needs no reference count. Blocks are reused, so this is bounded.
            self.all.push(TagBlock { first, unmatched: Box::leak(Box::default()) });
            return self.all.last().copied();
        }
        self.free.pop()
    }

    pub fn unmatched(&self) -> i64 {
        self.all.iter().map(|block| block.unmatched.load(Relaxed)).sum()
    }
}
