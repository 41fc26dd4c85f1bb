//! Each rank's record in its machine's shared memory: whether it is alive, and what it is stalled
//! in.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use comm_core::Result;
use comm_core::wait::Pace;

use crate::header::{
    self, ACTIVITY_AT, ACTIVITY_BYTES, BELL_AT, CPU_WORDS, CPUS_AT, QUOTA_AT, record_at,
};
use crate::mapping::Memory;
use crate::os::{self, Arena, Process};
use crate::protocol::MessageBell;
use crate::quota::{FRUGAL, Quota};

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
    /// The state that only a rank in its own process needs, or `None` if the ranks are threads. A
    /// thread needs no liveness lock and no shared heap, because its peers die with it and can
    /// reach all its memory.
    pub(crate) process: Option<Process>,
    quota: Option<Quota>,
}

/// The futex through which this machine's ranks wake one rank when they send it a message.
pub struct NodeBell(pub(crate) Arc<Node>);

impl NodeBell {
    /// The bell itself.
    pub fn get(&self) -> MessageBell<'_> {
        self.0.bell(self.0.local_rank)
    }
}

impl Node {
    /// Makes a new arena, and a node for each of `size` threads.
    pub(crate) fn for_threads(size: usize) -> Result<Vec<Self>> {
        let arena = Arc::new(Arena::create(size)?);
        Ok((0..size).map(|local_rank| Self::enter(arena.clone(), local_rank, None)).collect())
    }

    /// Joins `arena` as `local_rank`, and publishes that in the rank's record.
    pub(crate) fn enter(arena: Arc<Arena>, local_rank: usize, process: Option<Process>) -> Self {
        for cpu in os::allowed_cpus() {
            let index = cpu / 64;
            let bit = cpu % 64;
            if index < CPU_WORDS {
                arena.header.u64(CPUS_AT + 8 * index).fetch_or(1 << bit, Relaxed);
            }
        }
        let quota = os::own_quota();
        let group = quota.map_or(0, |quota| quota.group);
        arena.header.set_u64(record_at(local_rank) + QUOTA_AT, group);
        // Pairs with the load in `header::token`. A peer that sees this rank as joined also sees
        // its CPUs and, if the rank is a process, finds its liveness lock held.
        arena.header.u64(record_at(local_rank)).store(arena.token, Release);
        Self { arena, local_rank, process, quota }
    }

    /// Returns true if the ranks are threads of one process, so that each can reach all the others'
    /// memory.
    #[inline]
    pub(crate) fn is_thread(&self) -> bool {
        self.process.is_none()
    }

    pub(crate) fn has_joined(&self, local_rank: usize) -> bool {
        header::token(&self.arena.header, local_rank) != 0
    }

    /// Returns true if `local_rank` has joined from another process, and that process has since
    /// ended.
    pub(crate) fn is_dead(&self, local_rank: usize) -> bool {
        let Some(process) = &self.process else { return false };
        let token = header::token(&self.arena.header, local_rank);
        let has_joined = token != 0;
        let is_this_process = token == self.arena.token;
        has_joined && !is_this_process && process.has_peer_ended(local_rank)
    }

    /// Chooses how eagerly to wait. If there are more ranks than CPUs, spinning only delays the
    /// awaited rank, so there is no spinning. If a CPU quota is the limit, yielding delays the
    /// awaited rank too, because yielding uses the quota up, so the rank sleeps almost at once.
    pub(crate) fn pace(&self) -> Pace {
        let word = |at| self.arena.header.u64(at).load(Relaxed);
        let cpus: u32 = (0..CPU_WORDS).map(|index| word(CPUS_AT + 8 * index).count_ones()).sum();
        if let Some(quota) = self.quota {
            let is_under_quota = |&rank: &usize| word(record_at(rank) + QUOTA_AT) == quota.group;
            let ranks_under_quota = (0..self.arena.size).filter(is_under_quota).count();
            let usable_cpus = ranks_under_quota.min(cpus as usize) as f64;
            if quota.cpus < usable_cpus {
                return FRUGAL;
            }
        }
        let spins = if (cpus as usize) < self.arena.size { 0 } else { 500 };
        Pace { spins, patience: Duration::from_millis(1) }
    }

    #[inline]
    pub(crate) fn bell(&self, local_rank: usize) -> MessageBell<'_> {
        let at = record_at(local_rank) + BELL_AT;
        MessageBell { armed: self.arena.header.word(at), rung: self.arena.header.word(at + 4) }
    }

    /// Publishes a description of the call that this rank is stalled in, for peers to quote in
    /// their errors.
    pub(crate) fn report(&self, activity: &str) {
        let at = record_at(self.local_rank) + ACTIVITY_AT;
        self.arena.header.write_text(at, ACTIVITY_BYTES, activity);
    }

    pub(crate) fn activity(&self, local_rank: usize) -> String {
        self.arena.header.read_text(record_at(local_rank) + ACTIVITY_AT, ACTIVITY_BYTES)
    }

    /// Reserves a range of zeros for a new group of `size` ranks, and returns its offset. This rank
    /// must be the group's first.
    pub fn reserve(&self, size: usize) -> Result<u64> {
        self.arena.reserve(self.local_rank, size)
    }

    pub(crate) fn arena(&self) -> &Arena {
        &self.arena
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
}
