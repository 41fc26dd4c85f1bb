//! The state of a rank that runs in its own process: its liveness lock and its shared heap.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use comm_core::backend::Allocator;
use comm_core::{Error, ErrorKind, Result};

use super::arena::{Arena, failed};
use super::heap::Heap;
use super::pages::Pages;
use super::{exports, liveness, remains};
use crate::location::Found;
use crate::node::Node;

pub(crate) struct Process {
    arena: Arc<Arena>,
    /// Holds the rank's `liveness` lock, unless the system has only record locks.
    alive: Option<Pages>,
    /// The heap for `alloc`. It is `None` only during the drop.
    heap: Option<Arc<Heap>>,
}

/// Joins `arena` as the process `local_rank`. Fails if another process already has that rank.
pub(super) fn enter(arena: Arena, local_rank: usize) -> Result<Node> {
    let arena = Arc::new(arena);
    let alive = liveness::take(arena.file.as_fd(), local_rank);
    let is_held = alive.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
    let has_joined_before = crate::header::token(&arena.header, local_rank) != 0;
    if is_held || has_joined_before {
        let cause = format!("two processes claim to be rank {local_rank} on this machine");
        return Err(Error::new(ErrorKind::Launch, cause));
    }
    let alive = alive.map_err(|error| failed("lock", error))?;
    let heap = Some(Arc::new(Heap::new(arena.clone(), local_rank)));
    let process = Process { arena: arena.clone(), alive, heap };
    let node = Node::enter(arena, local_rank, Some(process));
    // Joining is also an occasion to free the memory of worlds that this process has left.
    remains::free_all();
    Ok(node)
}

impl Process {
    /// Returns true if it is certain that the process which joined as `local_rank` has ended.
    pub fn has_peer_ended(&self, local_rank: usize) -> bool {
        liveness::is_vacant(self.arena.file.as_fd(), local_rank)
    }

    /// Allocates memory that the peers can map.
    pub fn allocator(&self) -> Option<Allocator> {
        let heap = self.heap.clone()?;
        Some(Box::new(move |len| heap.allocate(len)))
    }

    /// Finds `bytes` in the shared file. Returns `None` unless they are all in one tensor from
    /// `alloc`.
    #[inline]
    pub fn find(&self, bytes: &[u8]) -> Option<Found> {
        exports::find(self.arena.token, bytes)
    }

    /// Puts `pages` out of the peers' reach. `pages` must come from [`Found::own_pages`], for a
    /// buffer that the caller has borrowed exclusively.
    pub fn detach(&self, pages: Range<usize>) {
        exports::detach(pages);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // With only a record lock, this rank cannot show that it has left, so nothing can be freed.
        let Some(liveness_lock) = self.alive.take() else { return };
        // The lock is released before `free_all` checks the other ranks' locks. So of two ranks
        // that leave together, at least one finds the other gone.
        drop(liveness_lock);
        self.heap = None;
        remains::add(&self.arena);
        remains::free_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn a_foreign_file_or_another_size_is_refused() {
        let open = |file, size| enter(Arena::open(file, size)?, 1);
        let refusal = |file, size| open(file, size).err().unwrap().to_string();
        let plain = std::fs::File::open("/dev/null").unwrap().into();
        assert!(refusal(plain, 2).contains("not this job's shared memory"));

        let host = enter(Arena::create(2).unwrap(), 0).unwrap();
        let file = || host.arena().file.try_clone().unwrap().into();
        assert!(refusal(file(), 3).contains("counts 2 ranks on this machine, this rank 3"));
        let _guest = open(file(), 2).unwrap();
        assert!(refusal(file(), 2).contains("two processes claim to be rank 1"));
        host.arena().header.u64(crate::header::MAGIC_AT).store(7, Relaxed);
        assert!(refusal(file(), 2).contains("another version"));
    }
}
