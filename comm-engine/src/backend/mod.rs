//! Implements the core's traits for a group that spans machines. A group within one machine uses
//! `comm-local`'s engine directly.
//!
//! - `membership` is a rank's handle on its group's state, and `directory` says how to reach each
//!   member.
//! - A collective runs on a `wire`. Its `agreement` and its `flows` are each a `step` to wait for.
//! - Messages have a `link`.
//! - `observers` answer questions about the members.

mod agreement;
mod directory;
#[allow(unsafe_code)]
mod flows;
#[allow(unsafe_code)]
mod link;
mod membership;
mod observers;
mod step;
mod wire;

use std::sync::Arc;

use comm_core::backend::{
    Allocator, Backend, Buffers, Call, Monitor, Subgroup, Transport, Verdict,
};
use comm_core::schedule::{Scheduler, Topology};
use comm_core::wait::{ExitReason, Wait};
use comm_core::{BackendKind, Error, Result};
use comm_local::Engine;

use crate::protocol::Roster;
use agreement::AgreementBuffers;
pub use directory::{Directory, Waiting};
use link::GroupLink;
pub use membership::Membership;
use observers::{GroupMonitor, GroupPresence, WholeGroup};
use step::Routes;
use wire::GroupWire;

/// One rank's end of a group that spans machines.
pub struct Spanning {
    kind: BackendKind,
    routes: Routes,
    /// For each member, a number that identifies its machine.
    machine_of: Vec<usize>,
    scheduler: Scheduler,
    agreement: AgreementBuffers,
    chunk_limit: usize,
}

/// What each member of a new group tells the others.
struct Entry {
    /// The member's slot for the new group, which selects the tags of the segments sent to that
    /// member.
    slot: u64,
    /// The group's offset in this machine's shared memory. Only the first member on each machine
    /// fills it in.
    offset: u64,
}

impl Entry {
    fn encode(&self) -> [[u8; 8]; 2] {
        [self.slot, self.offset].map(u64::to_le_bytes)
    }

    /// Reads the entries of all members, which `bytes` holds one after another as `encode` wrote
    /// them.
    fn decode_all(bytes: &[u8]) -> Vec<Self> {
        let (words, _) = bytes.as_chunks::<8>();
        let (records, _) = words.as_chunks::<2>();
        let mut entries = Vec::new();
        for record in records {
            let [slot, offset] = record.map(u64::from_le_bytes);
            entries.push(Self { slot, offset });
        }
        entries
    }
}

impl Spanning {
    /// Makes the backend of a group in which no two ranks share memory. [`Self::lay_out`] can
    /// change that.
    pub fn new(kind: BackendKind, directory: Directory, chunk_limit: usize) -> Self {
        let machine_of: Vec<usize> = (0..directory.membership.size).collect();
        Self {
            kind,
            scheduler: Scheduler::new(Topology::new(&machine_of, directory.membership.rank)),
            routes: Routes { directory, engine: None },
            machine_of,
            agreement: AgreementBuffers::default(),
            chunk_limit,
        }
    }

    pub fn directory(&mut self) -> &mut Directory {
        &mut self.routes.directory
    }

    /// Records which members share a machine: those whose entries in `machine_of` are equal.
    /// `engine` connects the members on this machine, in the order of their ranks.
    pub fn lay_out(&mut self, machine_of: Vec<usize>, engine: Option<Engine>) {
        let rank = self.rank();
        if let Some(engine) = engine {
            let is_nearby = |peer: &usize| machine_of[*peer] == machine_of[rank];
            let nearby_members: Vec<usize> = (0..machine_of.len()).filter(is_nearby).collect();
            // `nearby` is the inverse of `nearby_members`: it maps a rank in the group to its rank
            // in `engine`.
            let mut nearby = vec![None; machine_of.len()];
            for (local_rank, &member) in nearby_members.iter().enumerate() {
                nearby[member] = Some(local_rank);
            }
            self.routes.directory.nearby = nearby.into();
            // The engine is told of the whole group, so that its errors can name ranks on other
            // machines.
            let directory = self.routes.directory.clone();
            self.routes.engine = Some(engine.within(WholeGroup { directory, nearby_members }));
        }
        self.scheduler = Scheduler::new(Topology::new(&machine_of, rank));
        self.machine_of = machine_of;
    }

    /// Enters `group`, a new subgroup in which this rank has the number `rank`.
    fn enter(&self, group: &Subgroup<'_>, rank: usize) -> Result<Membership> {
        let parent = &self.routes.directory.membership;
        // `group` names its members by their ranks in the parent, but a roster needs world ranks.
        let members = parent
            .with(|view| group.members.iter().map(|&member| view.world_rank(member)).collect())?;
        Membership::enter(parent.hub.clone(), Roster { id: group.id, rank, members })
    }

    /// Makes the backend of a new subgroup that spans machines. `members` are its ranks in this
    /// group, and `entries` holds the `Entry` that each of them has sent, in the same order.
    fn child(
        &self,
        members: &[usize],
        membership: Membership,
        entries: &[Entry],
        engine: Option<Engine>,
    ) -> Result<Self> {
        let slot_count = membership.hub.with(|router| router.slot_count())?;
        let mut slots = Vec::with_capacity(members.len());
        for (entry, member) in entries.iter().zip(members) {
            if entry.slot >= u64::from(slot_count) {
                return Err(Error::backend(format!("rank {member} sent a malformed tag")));
            }
            slots.push(entry.slot as u32);
        }
        let directory = Directory {
            membership: Arc::new(membership),
            slots: slots.into(),
            nearby: vec![None; members.len()].into(),
            waiting: self.routes.directory.waiting,
        };
        let mut child = Self::new(self.kind, directory, self.chunk_limit);
        child.lay_out(members.iter().map(|&member| self.machine_of[member]).collect(), engine);
        Ok(child)
    }
}

impl Backend for Spanning {
    fn kind(&self) -> BackendKind {
        self.kind
    }

    fn rank(&self) -> usize {
        self.routes.directory.membership.rank
    }

    fn size(&self) -> usize {
        self.routes.directory.membership.size
    }

    fn machine(&self) -> usize {
        self.machine_of[self.rank()]
    }

    /// Runs the collective's schedule. The group's count of collectives is advanced before and
    /// after, so that a peer which asks can tell whether this rank has entered the call, and
    /// whether it has completed it.
    fn collective(&mut self, call: &Call, buffers: Buffers, wait: &Wait) -> Result<Verdict> {
        let Self { routes, agreement, scheduler, .. } = self;
        routes.directory.membership.with(|view| view.enter_collective())?;
        let mut wire = GroupWire { routes, agreement, chunk_limit: call.chunk_limit, wait };
        let verdict = scheduler.run(&mut wire, call, buffers)?;
        routes.directory.membership.with(|view| view.complete_collective())?;
        Ok(verdict)
    }

    fn allocator(&self) -> Option<Allocator> {
        self.routes.engine.as_ref()?.allocator()
    }

    /// Makes the link for the group's messages, and the object that reports lost peers. Both use
    /// shared memory for the members on this machine, and the network for the others.
    fn transport(&mut self) -> Result<Transport> {
        let Routes { directory, engine } = &mut self.routes;
        let mut local_link = None;
        let mut local_presence = None;
        if let Some(engine) = engine {
            let local = engine.transport()?;
            local_link = Some(local.link);
            local_presence = Some(local.presence);
        }
        let link = GroupLink::new(directory.clone(), local_link, self.chunk_limit)?;
        let presence = GroupPresence { directory: directory.clone(), local: local_presence };
        Ok(Transport { link: Box::new(link), presence: Arc::new(presence), device: None })
    }

    /// Makes this rank's backend for the subgroup `group`, or returns `None` if this rank is not a
    /// member. The members enter the subgroup, and then exchange their slots and the offsets of its
    /// shared memory. A subgroup within one machine gets only a shared-memory engine.
    ///
    /// Each member enters the subgroup before that exchange, so no packet can arrive for a group
    /// that this rank has not entered yet. The router relies on this: it takes a packet for an
    /// unknown group to be for a group that it has dropped.
    fn split(&mut self, group: &Subgroup<'_>, wait: &Wait<'_>) -> Result<Option<Box<dyn Backend>>> {
        let members = group.members;
        let nearby = self.routes.directory.nearby.clone();
        // The new group's members on this machine, by their ranks in this group's shared-memory
        // engine.
        let local_ranks: Vec<usize> = members.iter().filter_map(|&member| nearby[member]).collect();
        // These two are ranks in the new group. `rank` is `None` if this rank is not a member.
        let first_nearby = members.iter().position(|&member| nearby[member].is_some());
        let rank = members.iter().position(|&member| member == self.rank());
        let spans_machines = local_ranks.len() < members.len();

        // Only a group that spans machines needs any state in the router.
        let membership = match rank {
            Some(rank) if spans_machines => Some(self.enter(group, rank)?),
            _ => None,
        };
        // The first member on each machine reserves the group's shared memory there.
        let is_first_on_machine = rank.is_some() && first_nearby == rank;
        let offset = match &self.routes.engine {
            Some(engine) if is_first_on_machine => engine.node().reserve(local_ranks.len())?,
            _ => 0,
        };
        // A rank that has not entered the group has no slot, and nobody uses the 0 that it sends.
        let slot = membership.as_ref().map_or(0, |membership| membership.slot);
        let own = Entry { slot: slot.into(), offset };
        let gathered = group.gather(self, own.encode().as_flattened(), wait)?;
        let entries = Entry::decode_all(&gathered);

        // The members on this machine attach to the memory that the first of them has reserved.
        let engine = match (&self.routes.engine, first_nearby) {
            (Some(engine), Some(first)) => engine.subgroup(&local_ranks, entries[first].offset)?,
            _ => None,
        };

        if let Some(membership) = membership {
            let child = self.child(members, membership, &entries, engine)?;
            Ok(Some(Box::new(child)))
        } else if let Some(engine) = engine {
            // All members are on this machine, so shared memory is enough.
            Ok(Some(Box::new(engine.serving(self.kind))))
        } else {
            // This rank is not a member.
            Ok(None)
        }
    }

    fn monitor(&self) -> Arc<dyn Monitor> {
        Arc::new(GroupMonitor {
            membership: self.routes.directory.membership.clone(),
            local: self.routes.engine.as_ref().map(Engine::monitor),
            nearby_members: self.routes.directory.nearby_members(),
        })
    }
}

/// The rank leaves the group here, without waiting for the `Membership` to be dropped, because a
/// monitor may keep the `Membership` alive for longer.
impl Drop for Spanning {
    fn drop(&mut self) {
        self.routes.directory.membership.leave(&ExitReason::dropped());
    }
}
