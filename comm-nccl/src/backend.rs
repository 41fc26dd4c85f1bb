//! One rank's end of an NCCL group.

use std::sync::Arc;
use std::time::Duration;

use comm_core::backend::{
    Backend, Buffers, Call, DeviceCall, DeviceSupport, Monitor, Pattern, Subgroup, Timestamp,
    Transport, Verdict, gather_records,
};
use comm_core::base::{Settings, hash_bytes};
use comm_core::gpu::{DeviceSpans, DeviceStream, Gpu, WorkLog};
use comm_core::wait::{ExitReason, Wait};
use comm_core::{BackendKind, Device, Result};

use crate::abilities::Abilities;
use crate::host_staging::HostStaging;
use crate::library::{Nccl, ResultCode};
use crate::messages::Messages;
use crate::order::{Order, Slot};
use crate::patterns::Position;
use crate::probe::{Probe, SHARING_ADVICE};
use crate::queuer::Queuer;
use crate::start::Invitation;
use crate::watched::{Group, Watched};
use crate::{consent, route, start, sys};

/// A collective on host memory uses the control link only if no rank's share of the data is longer
/// than this many bytes. A longer collective goes over NCCL.
const CONTROL_BYTES: usize = 64 << 10;

struct NcclBackend {
    nccl: &'static Nccl,
    comm: Arc<Watched>,
    /// The host channel, which carries agreements, the headers of messages, and data in host
    /// memory.
    host: Box<dyn Backend>,
    /// Carries long collectives on host memory over NCCL. It is `Some` only if `host` runs on the
    /// control link.
    staging: Option<HostStaging>,
    position: Position,
    check: bool,
}

/// The settings that a new group inherits from its parent group. A world takes them from the job's
/// settings.
struct Origin {
    nccl: &'static Nccl,
    gpu: &'static Gpu,
    abilities: Abilities,
    check: bool,
    grace: Option<Duration>,
    /// The world's order of launches, or `None` if the new group is the world.
    order: Option<Arc<Order>>,
}

/// What carries a group's agreements, the headers of its messages, and its host memory.
pub struct HostChannel {
    /// The group of the same ranks, on the host.
    pub backend: Box<dyn Backend>,
    /// Whether `backend` runs on the control link, which is not made for long transfers.
    pub is_control_link: bool,
}

/// Joins the group of the ranks of `host`, which were all given `id`.
pub fn connect(
    probe: &Probe,
    id: [u8; 128],
    mut host: HostChannel,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<Box<dyn Backend>> {
    let Probe { nccl, gpu, .. } = *probe;
    let origin = Origin {
        nccl,
        gpu,
        abilities: Abilities::agree(nccl, gpu, &mut *host.backend, wait)?,
        check: settings.check,
        grace: settings.gpu_grace,
        order: None,
    };
    NcclBackend::start(origin, id, host, wait)
}

impl NcclBackend {
    /// Starts an NCCL communicator for the ranks of `host`, which were all given `id`, and puts the
    /// communicator under the watchdog.
    fn start(
        origin: Origin,
        id: [u8; 128],
        host: HostChannel,
        wait: &Wait<'_>,
    ) -> Result<Box<dyn Backend>> {
        let Origin { nccl, gpu, abilities, check, grace, order } = origin;
        let HostChannel { backend: host, is_control_link } = host;
        let position = Position { rank: host.rank(), size: host.size(), abilities };
        let peers = host.monitor();
        let invitation = Invitation { nccl, gpu, id, rank: position.rank, size: position.size };
        let raw = start::join(invitation, &*peers, wait).map_err(|error| {
            // Peers that are still starting NCCL stop waiting early only if a rank is killed, or
            // leaves with `aborts_work` set. So set that flag.
            peers.fail(&ExitReason { aborts_work: true, ..ExitReason::of(&error) });
            match ResultCode::of(&error) {
                // This is the code with which NCCL refuses two ranks on one GPU.
                Some(sys::INVALID_USAGE) => error.with_note(SHARING_ADVICE),
                _ => error,
            }
        })?;
        let group = Group {
            // The id is shortened, so that it fits in one word with a tag when the ranks
            // exchange it to agree on an abort (see `consent`).
            id: hash_bytes(&id) >> consent::TAG_BITS,
            rank: position.rank,
            size: position.size,
            is_world: order.is_none(),
            grace,
        };
        let comm = Watched::new(gpu, raw, peers, order.unwrap_or_else(Order::new), group)?;
        let mut staging = None;
        if is_control_link {
            let made = HostStaging::new(comm.clone(), position);
            staging = Some(made.map_err(|error| comm.abort_with(error))?);
        }
        Ok(Box::new(Self { nccl, comm, host, staging, position, check }))
    }

    /// Compares the ranks' fingerprints of `call`, and moves no data.
    fn agree(&mut self, call: &Call<'_>, wait: &Wait<'_>) -> Result<Verdict> {
        self.host.collective(&Call { pattern: Pattern::Barrier, ..*call }, Buffers::default(), wait)
    }

    /// Waits until it is this collective's turn to be queued, in the order that all ranks share.
    /// Later calls are held back until the returned slot is dropped.
    fn take_turn(&mut self, wait: &Wait<'_>) -> Result<Slot> {
        let order = &self.comm.order;
        let slot = if !self.check {
            // With checks off, the ranks do not agree on a place in the order. The program itself
            // must make its calls in the same order on every rank.
            order.propose()
        } else if self.comm.group.is_world {
            order.of_world()
        } else {
            let mut slot = order.propose();
            if self.position.size > 1 {
                slot.commit(self.latest_proposal(slot.timestamp(), wait)?);
            }
            slot
        };
        if !slot.is_due() {
            self.comm.until(wait, &[], || Ok(slot.is_due()))?;
        }
        Ok(slot)
    }

    /// The latest of the timestamps that the ranks propose.
    fn latest_proposal(&mut self, own: Timestamp, wait: &Wait<'_>) -> Result<Timestamp> {
        let records =
            gather_records(&mut *self.host, own.map(u64::to_le_bytes).as_flattened(), wait)?;
        let (words, _) = records.as_chunks::<8>();
        let (proposals, _) = words.as_chunks::<3>();
        let proposals = proposals.iter().map(|proposal| proposal.map(u64::from_le_bytes));
        Ok(proposals.fold(own, Timestamp::max))
    }
}

/// The length of the largest share of a collective's data that belongs to one rank. All ranks get
/// the same answer, so they choose the same route.
fn longest_part(pattern: Pattern<'_>, buffers: &Buffers<'_>) -> usize {
    match pattern {
        Pattern::AllGather(parts) | Pattern::ReduceScatter(_, parts) => parts.longest(),
        Pattern::AllToAll { longest, .. } => longest,
        Pattern::Scatter { .. } => buffers.output.len(),
        _ => buffers.source().len(),
    }
}

impl Backend for NcclBackend {
    fn kind(&self) -> BackendKind {
        BackendKind::Nccl
    }

    fn rank(&self) -> usize {
        self.position.rank
    }

    fn size(&self) -> usize {
        self.position.size
    }

    fn machine(&self) -> usize {
        self.host.machine()
    }

    fn device(&self) -> Device {
        self.comm.gpu.device()
    }

    /// A collective on host memory. It runs on the host channel, unless that channel is the control
    /// link and the data is long. In that case the data is staged through the GPU.
    fn collective(&mut self, call: &Call, buffers: Buffers, wait: &Wait) -> Result<Verdict> {
        self.comm.check_usable()?;
        let is_long = longest_part(call.pattern, &buffers) > CONTROL_BYTES.min(call.chunk_limit);
        if self.staging.is_none() || !is_long {
            return self.host.collective(call, buffers, wait);
        }
        if self.agree(call, wait)? == Verdict::Differ {
            return Ok(Verdict::Differ);
        }
        let _turn = self.take_turn(wait)?;
        let staging = self.staging.as_mut().expect("it was there above");
        staging.collective(call, buffers, wait)
    }

    fn transport(&mut self) -> Result<Transport> {
        let device = Arc::new(Messages {
            comm: self.comm.clone(),
            is_checked: self.check,
            carries_host_memory: self.staging.is_some(),
        });
        Ok(Transport { device: Some(device), ..self.host.transport()? })
    }

    fn checks(&self) -> bool {
        self.check
    }

    fn device_support(&self, call: &DeviceCall<'_>) -> DeviceSupport {
        route::support(call, self.position)
    }

    fn collective_on_device(
        &mut self,
        calls: &[(DeviceCall<'_>, DeviceSpans<'_>)],
        stream: &DeviceStream,
        wait: &Wait<'_>,
    ) -> Result<Verdict> {
        self.comm.check_usable()?;
        let Some((first, _)) = calls.first() else { return Ok(Verdict::Done) };
        let has_to_agree = self.check && self.position.size > 1;
        if has_to_agree && self.agree(&first.call, wait)? == Verdict::Differ {
            return Ok(Verdict::Differ);
        }
        let _turn = self.take_turn(wait)?;
        Queuer { comm: &self.comm, position: self.position, stream, wait }.queue_all(calls)?;
        Ok(Verdict::Done)
    }

    fn work_log(&self) -> Option<&Arc<WorkLog>> {
        Some(&self.comm.log)
    }

    /// The new group starts from a new NCCL id. `ncclCommSplit` would be quicker, but a split that
    /// hung and had to be abandoned would go on using the parent communicator.
    fn split(&mut self, group: &Subgroup<'_>, wait: &Wait<'_>) -> Result<Option<Box<dyn Backend>>> {
        let host = self.host.split(group, wait)?;
        let is_first_member = group.members.first() == Some(&self.position.rank);
        let own = if is_first_member { self.nccl.unique_id()? } else { [0; 128] };
        let ids = group.gather(&mut *self.host, &own, wait)?;
        // A rank that is not a member has no host channel in the new group.
        let Some(host) = host else { return Ok(None) };
        let Some(&id) = ids.first_chunk() else { return Ok(None) };
        let host = HostChannel { backend: host, is_control_link: self.staging.is_some() };
        let origin = Origin {
            nccl: self.nccl,
            gpu: self.comm.gpu,
            abilities: self.position.abilities,
            check: self.check,
            grace: self.comm.group.grace,
            order: Some(self.comm.order.clone()),
        };
        Self::start(origin, id, host, wait).map(Some)
    }

    fn synchronize(&mut self, wait: &Wait<'_>) -> Result<()> {
        self.comm.until(wait, &[], || Ok(self.comm.is_idle()))?;
        self.comm.verify()
    }

    fn monitor(&self) -> Arc<dyn Monitor> {
        self.comm.clone()
    }
}

impl Drop for NcclBackend {
    fn drop(&mut self) {
        self.comm.close();
    }
}
