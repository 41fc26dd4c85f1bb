//! Each rank's record in its machine's shared memory: whether it is alive, and what it is stalled
//! in.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use comm_core::base::lock;
use comm_core::wait::Pace;
use comm_core::{Error, ErrorKind, Result};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::arena::{
    ACTIVITY_AT, ACTIVITY_BYTES, Arena, BELL_AT, CPU_WORDS, CPUS_AT, FREED_AT, QUOTA_AT,
    UNUSED_FROM_AT, failed, record_at,
};
use crate::direct::Heap;
use crate::mapping::{Mapping, Memory};
use crate::protocol::MessageBell;
use crate::quota::{FRUGAL, Quota};
use crate::region::Geometry;
use crate::{liveness, remains};

// A range that has been given back starts with two words: the offset of the next such range, and
// the size of the group that used it.
const NEXT_AT: usize = 0;
const SIZE_AT: usize = 8;

/// One rank's handle on its machine's shared memory. It cannot be cloned, since two engines that
/// acted as the same rank would write the same slots:
///
/// ```compile_fail,E0599
/// # fn f(node: comm_local::Node) {
/// comm_local::Engine::whole(node.clone());
/// # }
/// ```
pub struct Node {
    arena: Arc<Arena>,
    /// This rank's index among the job's ranks on this machine.
    pub(crate) local_rank: usize,
    /// Holds this rank's `liveness` lock. A thread takes no lock, since its peers die with it.
    alive: Option<Mapping>,
    /// The offsets of the ranges that this rank may use again, by their groups' size.
    spare: Mutex<HashMap<usize, Vec<u64>>>,
    /// The heap for `alloc`. A thread has none, since its peers can reach all its memory.
    pub(crate) heap: Option<Arc<Heap>>,
    quota: Option<Quota>,
}

/// What the ranks that share a file are.
#[derive(Clone, Copy, PartialEq)]
enum Ranks {
    Threads,
    Processes,
}
/// The bell that this machine's ranks ring when they send one rank a message.
pub struct NodeBell(pub(crate) Arc<Node>);

impl NodeBell {
    /// The bell itself.
    pub fn get(&self) -> MessageBell<'_> {
        self.0.bell(self.0.local_rank)
    }
}

impl Node {
    /// Makes a new file, and a node for each of `size` threads.
    pub(crate) fn for_threads(size: usize) -> Result<Vec<Self>> {
        let arena = Arc::new(Arena::create(size)?);
        (0..size).map(|local_rank| Self::enter(arena.clone(), local_rank, Ranks::Threads)).collect()
    }

    /// Makes the file, and joins it as the first rank.
    pub(crate) fn create(size: usize) -> Result<Self> {
        Self::enter(Arc::new(Arena::create(size)?), 0, Ranks::Processes)
    }

    /// Joins the file that the first rank has made.
    pub(crate) fn open(file: OwnedFd, local_rank: usize, size: usize) -> Result<Self> {
        Self::enter(Arc::new(Arena::open(file, size)?), local_rank, Ranks::Processes)
    }

    /// Joins `arena` as `local_rank`, and publishes that in the rank's record.
    fn enter(arena: Arc<Arena>, local_rank: usize, ranks: Ranks) -> Result<Self> {
        let quota = Quota::of_this_process();
        let mut node =
            Self { arena, local_rank, alive: None, spare: Mutex::default(), heap: None, quota };
        let mut alive = Ok(None);
        if ranks == Ranks::Processes {
            node.heap = Some(Arc::new(Heap::new(node.arena.clone(), local_rank)));
            alive = liveness::take(node.file(), local_rank);
        }
        let is_held =
            alive.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock);
        if is_held || node.has_joined(local_rank) {
            let cause = format!("two processes claim to be rank {local_rank} on this machine");
            return Err(Error::new(ErrorKind::Launch, cause));
        }
        node.alive = alive.map_err(|error| failed("lock", error))?;

        let cpus = sched_getaffinity(None).unwrap_or_default();
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| cpus.is_set(cpu)) {
            node.arena.header.u64(CPUS_AT + cpu / 64 * 8).fetch_or(1 << (cpu % 64), Relaxed);
        }
        let group = quota.map_or(0, |quota| quota.group);
        node.arena.header.set_u64(record_at(local_rank) + QUOTA_AT, group);
        // Pairs with the load in `token`. A peer that sees this rank as joined also sees its CPUs,
        // and finds its lock held.
        node.arena.header.u64(record_at(local_rank)).store(node.arena.token, Release);
        if ranks == Ranks::Processes {
            remains::free_all();
        }
        Ok(node)
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.arena.file.as_fd()
    }

    fn token(&self, local_rank: usize) -> u64 {
        self.arena.header.u64(record_at(local_rank)).load(Acquire)
    }

    pub(crate) fn has_joined(&self, local_rank: usize) -> bool {
        self.token(local_rank) != 0
    }

    /// Returns true if `local_rank` has joined from another process, and that process has since
    /// ended.
    pub(crate) fn is_dead(&self, local_rank: usize) -> bool {
        let token = self.token(local_rank);
        token != 0 && token != self.arena.token && liveness::is_vacant(self.file(), local_rank)
    }

    /// Chooses how eagerly to wait. If there are more ranks than CPUs, spinning only delays the
    /// awaited rank. If a CPU quota is the limit, so does yielding, because it uses the quota up.
    pub(crate) fn pace(&self) -> Pace {
        let word = |at| self.arena.header.u64(at).load(Relaxed);
        let cpus: u32 = (0..CPU_WORDS).map(|index| word(CPUS_AT + 8 * index).count_ones()).sum();
        let is_throttled = self.quota.is_some_and(|Quota { group, cpus: allowed }| {
            let sharing =
                (0..self.arena.size).filter(|&it| word(record_at(it) + QUOTA_AT) == group);
            allowed < sharing.count().min(cpus as usize) as f64
        });
        if is_throttled {
            return FRUGAL;
        }
        let spins = if (cpus as usize) < self.arena.size { 0 } else { 500 };
        Pace { spins, patience: Duration::from_millis(1) }
    }

    #[inline]
    pub(crate) fn bell(&self, local_rank: usize) -> MessageBell<'_> {
        let at = record_at(local_rank) + BELL_AT;
        MessageBell { armed: self.arena.header.word(at), rung: self.arena.header.word(at + 4) }
    }

    pub(crate) fn report(&self, activity: &str) {
        let at = record_at(self.local_rank) + ACTIVITY_AT;
        self.arena.header.write_text(at, ACTIVITY_BYTES, activity);
    }

    pub(crate) fn activity(&self, local_rank: usize) -> String {
        self.arena.header.read_text(record_at(local_rank) + ACTIVITY_AT, ACTIVITY_BYTES)
    }

    /// Reserves a range of zeros for a new group of `size` ranks, and returns its offset. This rank
    /// must be the group's first, since the range is later given back to that rank.
    pub fn reserve(&self, size: usize) -> Result<u64> {
        let mut spare = lock(&self.spare);
        // Pairs with `recycle`. Taking the whole list at once leaves no room for an ABA race.
        let mut offset = self.freed(self.local_rank).swap(0, Acquire);
        while offset != 0 {
            let range = self.arena.peek(offset)?;
            let [next, size] = [NEXT_AT, SIZE_AT].map(|at| range.u64(at).swap(0, Relaxed));
            spare.entry(size as usize).or_default().push(offset);
            offset = next;
        }
        if let Some(offset) = spare.get_mut(&size).and_then(Vec::pop) {
            return Ok(offset);
        }
        // Relaxed ordering is enough, since all that matters is that no two ranks get the same
        // range.
        Ok(self.arena.header.u64(UNUSED_FROM_AT).fetch_add(Geometry::of(size).span(), Relaxed))
    }

    /// Zeroes a range that every rank has left, and gives it back to `local_rank`, which reserved
    /// it. A range that cannot be zeroed is never used again.
    pub(crate) fn recycle(&self, offset: u64, geometry: Geometry, local_rank: usize) {
        let cleared = self.arena.clear(offset, geometry.span());
        let cleared = cleared.or_else(|_| self.overwrite(offset, geometry));
        let Ok(range) = cleared.and_then(|()| self.arena.peek(offset)) else { return };
        range.set_u64(SIZE_AT, geometry.size as u64);
        _ = self.freed(local_rank).fetch_update(Release, Relaxed, |next| {
            range.set_u64(NEXT_AT, next);
            Some(offset)
        });
    }

    /// Zeroes a group's range on a kernel that cannot punch holes in the file, such as gVisor. The
    /// pages stay allocated for the next group.
    fn overwrite(&self, offset: u64, geometry: Geometry) -> Result<()> {
        let memory = self.arena.map_apart(offset, geometry.channels_at())?;
        for (at, len) in geometry.used_parts(&memory) {
            self.arena.overwrite(offset + at, len).map_err(|error| failed("zero", error))?;
        }
        Ok(())
    }

    /// The head of the list of ranges that have been given back to `local_rank`. Each range holds
    /// the offset of the next.
    fn freed(&self, local_rank: usize) -> &AtomicU64 {
        self.arena.header.u64(record_at(local_rank) + FREED_AT)
    }

    pub(crate) fn arena(&self) -> &Arena {
        &self.arena
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // The lock is released before this rank looks for others. So of two ranks that leave
        // together, at least one finds the other gone.
        if self.alive.take().is_some() {
            self.heap = None;
            remains::add(&self.arena);
            remains::free_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_exceed_the_quota_which_they_share_sleep_soon() {
        let patience = |groups: [u64; 2], cpus| {
            let mut node = Node::for_threads(2).unwrap().remove(0);
            node.arena.header.set_u64(CPUS_AT, 0b11);
            (0..2).for_each(|it| node.arena.header.set_u64(record_at(it) + QUOTA_AT, groups[it]));
            node.quota = Some(Quota { group: groups[0], cpus });
            node.pace().patience
        };
        assert!(patience([1, 1], 1.5) < patience([1, 1], 2.0));
        assert_eq!(patience([1, 3], 1.5), patience([1, 1], 2.0));
    }

    #[test]
    fn a_foreign_file_or_another_size_is_refused() {
        let refusal = |file, size| Node::open(file, 1, size).err().unwrap().to_string();
        let plain = std::fs::File::open("/dev/null").unwrap().into();
        assert!(refusal(plain, 2).contains("not this job's shared memory"));

        let host = Node::create(2).unwrap();
        let file = || host.file().try_clone_to_owned().unwrap();
        assert!(refusal(file(), 3).contains("counts 2 ranks on this machine, this rank 3"));
        let _guest = Node::open(file(), 1, 2).unwrap();
        assert!(refusal(file(), 2).contains("two processes claim to be rank 1"));
        host.arena.header.u64(crate::arena::MAGIC_AT).store(7, Relaxed);
        assert!(refusal(file(), 2).contains("another version"));
    }
}
