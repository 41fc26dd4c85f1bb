//! One rank's end of a group on the control link.

use std::sync::Arc;

use comm_core::backend::{Backend, Buffers, Call, Monitor, Subgroup, Transport, Verdict};
use comm_core::schedule::{AGREEMENT_BYTES, Scheduler, Topology};
use comm_core::wait::{ExitReason, Wait};
use comm_core::{BackendKind, Result};

use super::link::TcpLink;
use super::membership::Membership;
use super::wire::TcpWire;

pub struct Control {
    pub membership: Arc<Membership>,
    scheduler: Scheduler,
    agreement: [Vec<u8>; 2],
}

impl Control {
    pub fn new(membership: Arc<Membership>) -> Self {
        // Ranks of one machine are no nearer here, and two levels would take more connections.
        let machine_of: Vec<usize> = (0..membership.size).collect();
        let scheduler = Scheduler::new(Topology::new(&machine_of, membership.rank));
        Self { membership, scheduler, agreement: [(); 2].map(|()| vec![0; AGREEMENT_BYTES]) }
    }

    /// This rank's end of a new group, which it may use once all members have made theirs.
    pub fn subgroup(&self, group: &Subgroup<'_>) -> Result<Option<Self>> {
        let rank = group.members.iter().position(|&member| member == self.rank());
        let Some(rank) = rank else { return Ok(None) };
        let members = self.membership.with(|parent, _| {
            group.members.iter().map(|&member| parent.members[member]).collect()
        })?;
        Ok(Some(Self::new(Membership::enter(
            self.membership.hub.clone(),
            group.id,
            rank,
            members,
        )?)))
    }
}

impl Backend for Control {
    fn kind(&self) -> BackendKind {
        BackendKind::Nccl
    }

    fn rank(&self) -> usize {
        self.membership.rank
    }

    fn size(&self) -> usize {
        self.membership.size
    }

    fn collective(&mut self, call: &Call, buffers: Buffers, wait: &Wait) -> Result<Verdict> {
        let Self { membership, scheduler, agreement } = self;
        let count = || membership.with(|group, _| group.status.collectives += 1);
        count()?;
        let mut wire = TcpWire { membership, agreement, chunk_limit: call.chunk_limit, wait };
        let verdict = scheduler.run(&mut wire, call, buffers)?;
        count().map(|()| verdict)
    }

    fn transport(&mut self) -> Result<Transport> {
        let link = Box::new(TcpLink { membership: self.membership.clone(), turn: 0 });
        Ok(Transport { link, presence: self.membership.clone(), device: None })
    }

    /// The members meet once they have all entered the group. So no frame comes before its group, and a
    /// rank need not remember the groups that it has dropped, to tell them from those to come.
    fn split(&mut self, group: &Subgroup<'_>, wait: &Wait<'_>) -> Result<Option<Box<dyn Backend>>> {
        let subgroup = self.subgroup(group);
        group.gather(self, &[0], wait)?;
        Ok(subgroup?.map(|subgroup| Box::new(subgroup) as _))
    }

    fn monitor(&self) -> Arc<dyn Monitor> {
        self.membership.clone()
    }
}

/// Its monitor may be kept for longer.
impl Drop for Control {
    fn drop(&mut self) {
        self.membership.fail(&ExitReason::dropped());
    }
}
