//! Which ranks share a machine, and the teams that follow from it.
//!
//! With `k` ranks on the smallest machine there are `k` rails. Rail `i` is the `i`th rank of every
//! machine, and carries a `k`th of the data between them. Any further rank of a machine
//! goes through a node leader: the rank there whose rail is its index modulo `k`.

use super::{Team, boundaries};
use crate::base::group_ranks;

/// A group's ranks by machine, as one of them sees it.
pub struct Topology {
    pub(super) rank: usize,
    pub(super) all: Vec<usize>,
    /// The ranks on each machine, ascending. Machines are in the order of their lowest ranks.
    pub(super) machines: Vec<Vec<usize>>,
    pub(super) rails: usize,
    /// Every rank, by rail, then by machine, then ascending. Each team's parts are contiguous in it.
    pub(super) order: Vec<usize>,
    /// For each rail and then machine, where its ranks start in `order`; then the end.
    starts: Vec<usize>,
    /// Every rank, by machine starting with this one and going round, then ascending.
    pub(super) rotated: Vec<usize>,
    /// Each rank's index in `rotated`.
    pub(super) rotated_place: Vec<usize>,
    /// Where each machine starts in `rotated`; then the end.
    pub(super) rotated_starts: Vec<usize>,
    rail: Vec<usize>,
    machine: usize,
    index: usize,
}

impl Topology {
    /// `machine_of` has, for each rank, any number that only the ranks of its machine have.
    pub fn new(machine_of: &[usize], rank: usize) -> Self {
        let groups = group_ranks(machine_of.iter().enumerate());
        let machines: Vec<_> = groups.into_iter().map(|(ranks, _)| ranks).collect();
        let rails = machines.iter().map(Vec::len).min().unwrap_or(1);
        let (mut order, mut starts) = (Vec::new(), vec![0]);
        for rail in 0..rails {
            for ranks in &machines {
                order.extend(ranks.iter().skip(rail).step_by(rails));
                starts.push(order.len());
            }
        }
        let (machine, index) = locate(&machines, rank);
        let rail = machines.iter().map(|ranks| ranks[index % rails]).collect();
        let in_turn = || machines[machine..].iter().chain(&machines[..machine]);
        let rotated: Vec<usize> = in_turn().flatten().copied().collect();
        let (rotated_starts, mut rotated_place) =
            (boundaries(in_turn().map(Vec::len)), rotated.clone());
        rotated.iter().enumerate().for_each(|(place, &rank)| rotated_place[rank] = place);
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

    pub(super) fn everyone(&self) -> Team<'_> {
        Team { ranks: &self.all, me: self.rank }
    }

    /// The ranks on this machine.
    pub(super) fn local(&self) -> Team<'_> {
        Team { ranks: &self.machines[self.machine], me: self.index }
    }

    /// This rank's rail, if it is in one.
    pub(super) fn rail(&self) -> Option<Team<'_>> {
        (self.index < self.rails).then_some(Team { ranks: &self.rail, me: self.machine })
    }

    /// The index of `rank`'s machine, which is also that machine's position in every rail.
    pub(super) fn machine_of(&self, rank: usize) -> usize {
        locate(&self.machines, rank).0
    }

    /// Given the `boundaries` of parts in `order`, those of the local team's parts: a whole rail's for
    /// each rank that is in one.
    pub(super) fn local_parts(&self, boundaries: &[usize]) -> Vec<usize> {
        let start = |index: usize| self.starts[index.min(self.rails) * self.machines.len()];
        (0..=self.local().ranks.len()).map(|index| boundaries[start(index)]).collect()
    }

    /// Likewise for this rank's rail: each member's own part, and those of the ranks that it leads.
    pub(super) fn rail_parts(&self, boundaries: &[usize]) -> Vec<usize> {
        let first = self.index % self.rails * self.machines.len();
        self.starts[first..=first + self.machines.len()].iter().map(|&at| boundaries[at]).collect()
    }

    /// The places in `order` of this rank's node leader, and then of the ranks that it leads.
    pub(super) fn leader_places(&self) -> std::ops::Range<usize> {
        let at = self.index % self.rails * self.machines.len() + self.machine;
        self.starts[at]..self.starts[at + 1]
    }

    /// This rank's place in `order`.
    pub(super) fn place(&self) -> usize {
        self.leader_places().start + self.index / self.rails
    }
}

/// `rank`'s machine, and its index there.
fn locate(machines: &[Vec<usize>], rank: usize) -> (usize, usize) {
    let place = |machine: usize| Some((machine, machines[machine].binary_search(&rank).ok()?));
    (0..machines.len()).find_map(place).unwrap_or((0, 0))
}
