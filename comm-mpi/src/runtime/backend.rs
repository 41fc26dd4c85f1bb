//! The backend of a group that spans machines. One on a single machine is just `comm-local`'s engine.

use std::sync::Arc;

use comm_core::backend::{
    Allocator, Backend, Buffers, Call, Monitor, Subgroup, Transport, Verdict,
};
use comm_core::schedule::{Scheduler, Topology};
use comm_core::wait::Wait;
use comm_core::{BackendKind, Error, Result};
use comm_local::Engine;

use super::agreement::AgreementBuffers;
use super::detector::Membership;
use super::link::MpiLink;
use super::peers::{Directory, Peers};
use super::presence::MpiPresence;
use super::progress::Machine;
use super::tags::BLOCK;
use super::wire::MpiWire;

pub(super) struct Spanning {
    peers: Peers,
    machine_of: Vec<usize>,
    scheduler: Scheduler,
    agreement: AgreementBuffers,
    chunk_limit: usize,
}

impl Spanning {
    /// A group in which no two ranks share memory.
    pub fn new(peers: Peers, chunk_limit: usize) -> Self {
        let machine_of: Vec<usize> = (0..peers.addresses.len()).collect();
        let scheduler = Scheduler::new(Topology::new(&machine_of, peers.rank));
        Self { peers, machine_of, scheduler, agreement: AgreementBuffers::default(), chunk_limit }
    }

    /// The same group, where `engine` joins the ranks on this machine, in rank order.
    pub fn laid_out(mut self, machine_of: Vec<usize>, engine: Option<Engine>) -> Self {
        let own = machine_of[self.peers.rank];
        let here = (0..machine_of.len()).filter(|&peer| machine_of[peer] == own);
        let mut local = vec![None; machine_of.len()];
        here.clone().enumerate().for_each(|(index, peer)| local[peer] = Some(index));
        self.peers.directory.local = local.into();
        self.peers.engine = engine.map(|engine| {
            engine
                .within(Machine { ranks: here.collect(), directory: self.peers.directory.clone() })
        });
        self.scheduler = Scheduler::new(Topology::new(&machine_of, self.peers.rank));
        Self { machine_of, ..self }
    }

    /// Enters a new group of some of this one's ranks.
    fn enter(&self, rank: usize, group: &Subgroup<'_>) -> Result<Membership> {
        let Directory { membership: parent, addresses, .. } = &self.peers.directory;
        let mpi_ranks = group.members.iter().map(|&member| addresses[member].rank).collect();
        Membership::new(&parent.detector, group.id, rank, mpi_ranks)
    }
}

impl Backend for Spanning {
    fn kind(&self) -> BackendKind {
        BackendKind::Mpi
    }

    fn rank(&self) -> usize {
        self.peers.rank
    }

    fn size(&self) -> usize {
        self.machine_of.len()
    }

    fn collective(&mut self, call: &Call, buffers: Buffers, wait: &Wait) -> Result<Verdict> {
        let Self { peers, agreement, scheduler, .. } = self;
        peers.count_collective();
        let mut wire = MpiWire { peers, agreement, chunk_limit: call.chunk_limit, wait };
        scheduler.run(&mut wire, call, buffers).inspect(|_| self.peers.count_collective())
    }

    fn allocator(&self) -> Option<Allocator> {
        self.peers.engine.as_ref()?.allocator()
    }

    fn transport(&mut self) -> Result<Transport> {
        let local = self.peers.engine.as_mut().map(Engine::transport).transpose()?;
        let (link, local) = local.map(|local| (local.link, local.presence)).unzip();
        let link = Box::new(MpiLink::new(self.peers.directory.clone(), link, self.chunk_limit));
        let presence = Arc::new(MpiPresence { directory: self.peers.directory.clone(), local });
        Ok(Transport { link, presence, device: None })
    }

    /// Each rank picks tags for its new group, and the first on each machine picks shared memory for it.
    /// MPI is not told: splitting and freeing its communicators would block with no deadline.
    fn split(&mut self, group: &Subgroup<'_>, wait: &Wait<'_>) -> Result<Option<Box<dyn Backend>>> {
        let (own, members) = (self.rank(), group.members);
        let here: Vec<usize> =
            members.iter().copied().filter(|&m| self.peers.local[m].is_some()).collect();
        let is_local = here.len() == members.len() && self.peers.engine.is_some();
        let rank = members.iter().position(|&member| member == own).filter(|_| !is_local);
        let membership = rank.map(|rank| self.enter(rank, group)).transpose()?;
        let engine = self.peers.engine.as_ref().filter(|_| here.first() == Some(&own));
        let offset = engine.map_or(Ok(0), |engine| engine.node().reserve(here.len()))?;
        let record = [membership.as_ref().map_or(0, |it| it.tags.first as u64), offset]
            .map(u64::to_le_bytes);
        let records = group.gather(self, record.as_flattened(), wait)?;
        let word =
            |index: usize, at: usize| u64::from_le_bytes(records.as_chunks().0[2 * index + at]);
        let leader = members.iter().position(|member| Some(member) == here.first());

        let engine = match (&self.peers.engine, leader) {
            (Some(engine), Some(leader)) => {
                let local: Vec<usize> =
                    here.iter().flat_map(|&member| self.peers.local[member]).collect();
                engine.subgroup(&local, word(leader, 1))?
            }
            _ => None,
        };
        let Some(membership) = membership else {
            return Ok(engine.map(|engine| Box::new(engine.serving(BackendKind::Mpi)) as _));
        };
        let address = |(index, &member): (usize, &usize)| match i32::try_from(word(index, 0)) {
            Ok(tag) if tag <= i32::MAX - (BLOCK - 1) => {
                Ok(membership.address(self.peers.addresses[member].rank, tag))
            }
            _ => Err(Error::backend(format!("rank {member} sent a malformed tag"))),
        };
        let addresses = members.iter().enumerate().map(address).collect::<Result<_>>()?;
        let peers = Peers::new(membership, addresses);
        let machine_of = members.iter().map(|&member| self.machine_of[member]).collect();
        Ok(Some(Box::new(Self::new(peers, self.chunk_limit).laid_out(machine_of, engine))))
    }

    fn monitor(&self) -> Arc<dyn Monitor> {
        self.peers.monitor()
    }
}
