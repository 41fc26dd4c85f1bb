//! Which ranks share a machine, and the teams that follow from it.
//!
//! If the smallest machine has `k` ranks, there are `k` *rails*. Rail `i` is the team made of the
//! `i`th rank of every machine, and it carries a `k`th of the data between machines.
//!
//! A larger machine also has ranks that are on no rail. Each of those sends and receives through
//! its *node leader*: the rank of that machine on rail `i mod k`, where `i` is its own index there.
//!
//! For example, take the machines `[0, 1, 2]` and `[3, 4]`. The rails are `[0, 3]` and `[1, 4]`.
//! Rank 2 is on no rail, and its node leader is rank 0. The topology's `order` is
//! `[0, 2, 3, 1, 4]`, and its `starts` are `[0, 2, 3, 4, 5]`.

use crate::backend::boundaries;
use crate::base::group_ranks;

/// A group's ranks by machine, as one of them sees it.
pub struct Topology {
    pub(super) rank: usize,
    /// The ranks `0..size`.
    pub(super) all: Vec<usize>,
    /// The ranks on each machine, ascending. Machines are in the order of their lowest ranks.
    pub(super) machines: Vec<Vec<usize>>,
    /// The number of rails.
    pub(super) rails: usize,
    /// All ranks, sorted by rail, then by machine, then by rank. A rank that is on no rail is
    /// sorted with its node leader's rail. When parts are packed in this order, each rail's parts
    /// are contiguous. A rank's index in this list is called its *place*.
    pub(super) order: Vec<usize>,
    /// The index in `order` of each rank that is on a rail. In `order`, such a rank is followed by
    /// the ranks that it leads. The last entry is the length of `order`.
    starts: Vec<usize>,
    /// All ranks, machine by machine. This rank's machine comes first, and the others follow
    /// cyclically.
    pub(super) rotated: Vec<usize>,
    /// Each rank's index in `rotated`.
    pub(super) rotated_place: Vec<usize>,
    /// The index in `rotated` of each machine's first rank. The last entry is the length of
    /// `rotated`.
    pub(super) rotated_starts: Vec<usize>,
    /// The ranks of this rank's rail, or of its node leader's rail if this rank is on no rail.
    rail: Vec<usize>,
    /// The index of this rank's machine in `machines`.
    machine: usize,
    /// This rank's index among its machine's ranks.
    index: usize,
}

impl Topology {
    /// Builds the topology that `rank` sees. Two ranks share a machine if their entries in
    /// `machine_of` are equal.
    pub fn new(machine_of: &[usize], rank: usize) -> Self {
        let groups = group_ranks(machine_of.iter().enumerate());
        let machines: Vec<_> = groups.into_iter().map(|(ranks, _)| ranks).collect();
        let rails = machines.iter().map(Vec::len).min().unwrap_or(1);

        // List the ranks rail by rail.
        let mut order = Vec::new();
        let mut starts = vec![0];
        for rail in 0..rails {
            for ranks in &machines {
                // This machine's rank on the rail, and then the ranks that it leads.
                order.extend(ranks.iter().skip(rail).step_by(rails));
                starts.push(order.len());
            }
        }
        let (machine, index) = locate(&machines, rank);
        let rail = machines.iter().map(|ranks| ranks[index % rails]).collect();

        // List the ranks again, machine by machine, starting with this rank's machine.
        let rotated_machines = || machines[machine..].iter().chain(&machines[..machine]);
        let rotated: Vec<usize> = rotated_machines().flatten().copied().collect();
        let rotated_starts = boundaries(rotated_machines().map(Vec::len));
        let mut rotated_place = vec![0; rotated.len()];
        for (place, &rank) in rotated.iter().enumerate() {
            rotated_place[rank] = place;
        }
        let all = (0..machine_of.len()).collect();
        Self {
            rank,
            all,
            machines,
            rails,
            order,
            starts,
            rotated,
            rotated_place,
            rotated_starts,
            rail,
            machine,
            index,
        }
    }

    pub(super) fn has_one_rank_per_machine(&self) -> bool {
        self.machines.len() == self.all.len()
    }

    pub(super) fn everyone(&self) -> Team<'_> {
        Team { ranks: &self.all, me: self.rank }
    }

    /// The ranks on this machine.
    pub(super) fn local(&self) -> Team<'_> {
        Team { ranks: &self.machines[self.machine], me: self.index }
    }

    /// This rank's rail, or `None` if this rank is on no rail.
    pub(super) fn rail(&self) -> Option<Team<'_>> {
        if self.index >= self.rails {
            return None;
        }
        Some(Team { ranks: &self.rail, me: self.machine })
    }

    /// The index of `rank`'s machine, which is also that machine's position in every rail.
    pub(super) fn machine_of(&self, rank: usize) -> usize {
        let (machine, _index) = locate(&self.machines, rank);
        machine
    }

    /// Divides a packed buffer among this machine's ranks, and returns the new boundaries. The
    /// buffer has a part for every rank of the group, in `order`, at the given `boundaries`.
    ///
    /// A rank that is on a rail gets the parts of its whole rail. Any other rank gets nothing.
    pub(super) fn local_parts(&self, boundaries: &[usize]) -> Vec<usize> {
        let local_size = self.local().ranks.len();
        let mut parts = Vec::with_capacity(local_size + 1);
        for index in 0..=local_size {
            // Every index past the last rail gives the end of all parts.
            let rail = index.min(self.rails);
            let first_place = self.starts[rail * self.machines.len()];
            parts.push(boundaries[first_place]);
        }
        parts
    }

    /// Divides a packed buffer among the ranks of this rank's rail, and returns the new boundaries.
    /// The buffer has a part for every rank of the group, in `order`, at the given `boundaries`.
    ///
    /// Each rank of the rail gets its own part, and the parts of the ranks that it leads.
    pub(super) fn rail_parts(&self, boundaries: &[usize]) -> Vec<usize> {
        self.starts_on_own_rail().iter().map(|&place| boundaries[place]).collect()
    }

    /// The part of `starts` for this rank's rail, or for its node leader's rail. The slice has an
    /// entry for each machine, and a last one for the end of the rail.
    fn starts_on_own_rail(&self) -> &[usize] {
        let rail = self.index % self.rails;
        let machines = self.machines.len();
        &self.starts[rail * machines..=(rail + 1) * machines]
    }

    /// A range of `order` that starts with this rank's node leader, and goes on with the ranks that
    /// it leads. A rank on a rail is its own leader.
    pub(super) fn leader_places(&self) -> std::ops::Range<usize> {
        let starts = self.starts_on_own_rail();
        starts[self.machine]..starts[self.machine + 1]
    }

    /// This rank's place in `order`.
    pub(super) fn place(&self) -> usize {
        // A leader leads every `rails`th rank of its machine, and they follow it in `order`.
        let places_after_leader = self.index / self.rails;
        self.leader_places().start + places_after_leader
    }
}

/// Returns the index of `rank`'s machine, and `rank`'s index among that machine's ranks.
fn locate(machines: &[Vec<usize>], rank: usize) -> (usize, usize) {
    for (machine, ranks) in machines.iter().enumerate() {
        if let Ok(index) = ranks.binary_search(&rank) {
            return (machine, index);
        }
    }
    // Not reached, since every rank of the group is on some machine.
    (0, 0)
}

/// The ranks that run one phase of a collective, and this rank's index among them.
#[derive(Clone, Copy)]
pub(super) struct Team<'a> {
    pub(super) ranks: &'a [usize],
    pub(super) me: usize,
}

impl Team<'_> {
    /// The index of `rank` among the members, if it is one. The team's ranks must be ascending.
    pub(super) fn index_of(self, rank: usize) -> Option<usize> {
        self.ranks.binary_search(&rank).ok()
    }
}
