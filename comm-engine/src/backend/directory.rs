//! How to reach each member of a group. The directory does not change once the group is formed, and
//! both collectives and messages use it.

use std::sync::Arc;

use comm_core::wait::Pace;

use super::membership::Membership;
use crate::protocol::{Lane, Traffic};

/// How the ranks of a world wait for its network.
#[derive(Clone, Copy)]
pub struct Waiting {
    pub pace: Pace,
    /// True if the network wakes a sleeping thread when a packet arrives. Otherwise the thread must
    /// keep waking up to poll.
    pub is_woken: bool,
}

/// How to reach each member of a group.
#[derive(Clone)]
pub struct Directory {
    pub membership: Arc<Membership>,
    /// Each member's slot, which is the number that the member has chosen for this group. A segment
    /// is tagged with its receiver's slot, so the receiver cannot mistake it for a segment of
    /// another group.
    pub slots: Arc<[u32]>,
    /// Indexed by rank in the group. For a member that shares memory with this rank, the entry is
    /// that member's rank in the shared-memory engine. For other members it is `None`.
    pub nearby: Arc<[Option<usize>]>,
    pub waiting: Waiting,
}

impl Directory {
    /// The lane for the segments that this rank sends to `peer`.
    pub fn lane_to(&self, peer: usize, traffic: Traffic) -> Lane {
        Lane { peer, slot: self.slots[peer], traffic }
    }

    /// The lane for the segments that this rank receives from `peer`.
    pub fn lane_from(&self, peer: usize, traffic: Traffic) -> Lane {
        Lane { peer, slot: self.membership.slot, traffic }
    }

    /// The group ranks of the members that share memory with this rank, indexed by their ranks in
    /// the shared-memory engine.
    pub fn nearby_members(&self) -> Vec<usize> {
        (0..self.nearby.len()).filter(|&peer| self.nearby[peer].is_some()).collect()
    }
}
