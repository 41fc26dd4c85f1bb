//! Who is in a group, and how to send its members a notice.

use std::collections::BTreeSet;

use super::packet::{Notice, Origin, Packet};
use crate::network::Network;

/// Returns the neighbours of `rank`: about 2 log₂ `size` ranks to which `rank` passes all news. In
/// a group with one rank on each machine, these are also the peers with which `rank` runs the
/// agreement, so connections to them usually exist already.
pub fn neighbours(rank: usize, size: usize) -> Vec<usize> {
    let mut ranks = BTreeSet::new();
    let steps = size.next_power_of_two().ilog2();
    for step in 0..steps {
        // The distances are size / 2, size / 4 and so on down to 1, rounded up.
        let distance = size.div_ceil(2 << step);
        ranks.insert((rank + distance) % size);
        ranks.insert((rank + size - distance) % size);
    }
    ranks.into_iter().collect()
}

/// A group's id and members, and this rank's place among them.
pub struct Roster {
    /// The group's id. It is the same on all members, and no other group of the world ever has it.
    pub id: u64,
    /// This rank, within the group.
    pub rank: usize,
    /// Each member's rank in the world.
    pub members: Vec<usize>,
}

impl Roster {
    /// What this rank's packets carry to name their group and their sender.
    pub fn origin(&self) -> Origin {
        Origin { group: self.id, sender: self.rank }
    }

    pub fn neighbours(&self) -> Vec<usize> {
        neighbours(self.rank, self.members.len())
    }

    /// Queues `notice` for `peer`, which is a rank within the group.
    pub fn notify(&self, network: &mut Network, peer: usize, notice: Notice) {
        network.queue_status(self.members[peer], Packet::Notice(self.origin(), notice).encode());
    }

    pub fn notify_neighbours(&self, network: &mut Network, notice: &Notice) {
        for peer in self.neighbours() {
            self.notify(network, peer, notice.clone());
        }
    }
}
