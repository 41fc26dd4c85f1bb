//! How to reach each member of a group. It never changes, and the group's collectives and messages
//! share it.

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
    /// Each member's slot: its own number for this group. A segment is tagged with its receiver's
    /// slot, which keeps it apart from the segments of that rank's other groups.
    pub slots: Arc<[u32]>,
    /// For each member that shares memory with this rank, its rank in that memory.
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

    /// The members that share memory with this rank, in the order of their ranks there.
    pub fn nearby_members(&self) -> Vec<usize> {
        (0..self.nearby.len()).filter(|&peer| self.nearby[peer].is_some()).collect()
    }
}
