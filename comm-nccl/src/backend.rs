//! One rank's end of an NCCL group.

use std::sync::Arc;
use std::time::Duration;

use comm_core::backend::{
    Backend, Buffers, Call, Monitor, Pattern, Subgroup, Timestamp, Transport, Verdict,
    gather_records,
};
use comm_core::base::{Settings, hash_bytes};
use comm_core::gpu::{DeviceSpans, DeviceStream, Gpu, WorkLog};
use comm_core::wait::{ExitReason, Wait};
use comm_core::{BackendKind, Device, Result};

use crate::host_staging::HostStaging;
use crate::library::{Nccl, ResultCode};
use crate::messages::Messages;
use crate::order::{Order, Slot};
use crate::patterns::{self, Position};
use crate::probe::{Probe, SHARING_ADVICE};
use crate::watched::{Group, Watched};
use crate::{consent, start, sys};

/// The longest part of a collective on host memory that goes over the control link, and not over NCCL.
const CONTROL_BYTES: usize = 64 << 10;

struct NcclBackend {
    nccl: &'static Nccl,
    comm: Arc<Watched>,
    /// The host channel: it carries agreements, the headers of messages, and host memory.
    host: Box<dyn Backend>,
    /// Carries long collectives on host memory instead, if that channel is the control link.
    staging: Option<HostStaging>,
    position: Position,
    check: bool,
}

/// What a group is started with, besides its ranks.
struct Origin {
    nccl: &'static Nccl,
    gpu: &'static Gpu,
    id: [u8; 128],
    check: bool,
    grace: Option<Duration>,
    /// Any group but a world is given its world's order.
    order: Option<Arc<Order>>,
}

/// What carries a group's agreements, the headers of its messages, and its host memory.
pub struct HostChannel {
    /// The group of the same ranks, on the host.
    pub backend: Box<dyn Backend>,
    /// Whether it runs on the control link, which is not made for long transfers.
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
    let (nccl, gpu) = (probe.nccl, probe.gpu);
    let rank = host.backend.rank();
    let size = host.backend.size();
    let reduces_fp8 = nccl.version >= sys::FP8_VERSION && gpu.capability()? >= 90;
    let has_fp8 = !gather_records(&mut *host.backend, &[reduces_fp8.into()], wait)?.contains(&0);
    let position = Position { rank, size, newer: nccl.newer.is_some(), has_fp8 };
    let origin =
        Origin { nccl, gpu, id, check: settings.check, grace: settings.gpu_grace, order: None };
    NcclBackend::start(origin, position, host, wait)
}

impl NcclBackend {
    /// Joins a group whose ranks have their host channel.
    fn start(
        origin: Origin,
        position: Position,
        host: HostChannel,
        wait: &Wait<'_>,
    ) -> Result<Box<dyn Backend>> {
        let Origin { nccl, gpu, id, check, grace, order } = origin;
        let HostChannel { backend: host, is_control_link } = host;
        let (peers, place) = (host.monitor(), (id, position.rank, position.size));
        let raw = start::join((nccl, gpu), place, &*peers, wait).map_err(|error| {
            // The peers that are still inside NCCL look only for this kind of exit.
            peers.fail(&ExitReason { aborts_work: true, ..ExitReason::of(&error) });
            match ResultCode::of(&error) {
                // This is the code with which NCCL refuses two ranks on one GPU.
                Some(sys::INVALID_USAGE) => error.with_note(SHARING_ADVICE),
                _ => error,
            }
        })?;
        let group = Group {
            id: hash_bytes(&id) >> consent::TAG_BITS,
            rank: position.rank,
            size: position.size,
            is_world: order.is_none(),
            grace,
        };
        let comm = Watched::new(gpu, raw, peers, order.unwrap_or_else(Order::new), group)?;
        let staging = is_control_link.then(|| HostStaging::new(comm.clone(), position)).transpose();
        let staging = staging.map_err(|error| comm.abort_with(error))?;
        Ok(Box::new(Self { nccl, comm, host, staging, position, check }))
    }

    /// The agreement round alone.
    fn agree(&mut self, call: &Call<'_>, wait: &Wait<'_>) -> Result<Verdict> {
        self.host.collective(&Call { pattern: Pattern::Barrier, ..*call }, Buffers::default(), wait)
    }

    /// Waits for the place of a collective that every rank has entered. Unchecked ranks may not have, and
    /// must keep to one order by themselves.
    fn take_turn(&mut self, wait: &Wait<'_>) -> Result<Slot> {
        let order = &self.comm.order;
        let is_world = self.comm.group.is_world;
        let mut slot = if is_world && self.check { order.of_world() } else { order.propose() };
        if !is_world && self.check && self.position.size > 1 {
            let own = slot.timestamp().map(u64::to_le_bytes);
            let all = gather_records(&mut *self.host, own.as_flattened(), wait)?;
            let proposals = all
                .as_chunks::<8>()
                .0
                .as_chunks()
                .0
                .iter()
                .map(|words| words.map(u64::from_le_bytes));
            slot.commit(proposals.fold(Timestamp::default(), Timestamp::max));
        }
        if !slot.is_due() {
            self.comm.until(wait, &[], || Ok(slot.is_due()))?;
        }
        Ok(slot)
    }
}

/// The length of a collective's longest part, which is the same on every rank.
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

    fn device(&self) -> Device {
        self.comm.gpu.device()
    }

    fn collective(&mut self, call: &Call, buffers: Buffers, wait: &Wait) -> Result<Verdict> {
        self.comm.check_usable()?;
        let is_long = longest_part(call.pattern, &buffers) > CONTROL_BYTES.min(call.chunk_limit);
        if !(self.staging.is_some() && is_long) {
            return self.host.collective(call, buffers, wait);
        } else if self.agree(call, wait)? == Verdict::Differ {
            return Ok(Verdict::Differ);
        }
        let _turn = self.take_turn(wait)?;
        self.staging
            .as_mut()
            .map_or(Ok(Verdict::Done), |staging| staging.collective(call, buffers, wait))
    }

    fn transport(&mut self) -> Result<Transport> {
        let (comm, carries_host_memory) = (self.comm.clone(), self.staging.is_some());
        let device = Arc::new(Messages { comm, is_checked: self.check, carries_host_memory });
        Ok(Transport { device: Some(device), ..self.host.transport()? })
    }

    fn checks(&self) -> bool {
        self.check
    }

    fn supports(&self, call: &Call<'_>) -> bool {
        patterns::is_supported(call, self.position)
    }

    fn collective_on_device(
        &mut self,
        calls: &[(Call<'_>, DeviceSpans<'_>)],
        stream: &DeviceStream,
        wait: &Wait<'_>,
    ) -> Result<Verdict> {
        self.comm.check_usable()?;
        let Some((first, _)) = calls.first() else { return Ok(Verdict::Done) };
        if self.check && self.position.size > 1 && self.agree(first, wait)? == Verdict::Differ {
            return Ok(Verdict::Differ);
        }
        let mut ops = Vec::new();
        for (call, buffers) in calls {
            ops.extend(patterns::ops(call.pattern, *buffers, self.position)?);
        }
        let _turn = self.take_turn(wait)?;
        self.comm.queue(&ops, stream, wait).map(|()| Verdict::Done)
    }

    fn work_log(&self) -> Option<&Arc<WorkLog>> {
        Some(&self.comm.log)
    }

    /// It does without `ncclCommSplit`, which would still be using the parent if it had to be left behind.
    fn split(&mut self, group: &Subgroup<'_>, wait: &Wait<'_>) -> Result<Option<Box<dyn Backend>>> {
        let host = self.host.split(group, wait)?;
        let rank = group.members.iter().position(|&member| member == self.position.rank);
        let own = if rank == Some(0) { self.nccl.unique_id()? } else { [0; 128] };
        let id = group.gather(&mut *self.host, &own, wait)?.first_chunk().copied().unwrap_or(own);
        let (Some(rank), Some(host)) = (rank, host) else { return Ok(None) };
        let position = Position { rank, size: group.members.len(), ..self.position };
        let host = HostChannel { backend: host, is_control_link: self.staging.is_some() };
        let origin = Origin {
            nccl: self.nccl,
            gpu: self.comm.gpu,
            id,
            check: self.check,
            grace: self.comm.group.grace,
            order: Some(self.comm.order.clone()),
        };
        Self::start(origin, position, host, wait).map(Some)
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
