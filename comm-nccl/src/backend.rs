//! One rank's end of an NCCL group.

use std::sync::Arc;

use comm_core::backend::{
    Backend, Buffers, Call, Incoming, Monitor, Outgoing, Pattern, Verdict, gather_records,
    swap_records,
};
use comm_core::base::{Settings, env_switch};
use comm_core::gpu::{DeviceSpans, DeviceStream, Gpu};
use comm_core::wait::Wait;
use comm_core::{BackendKind, Device, Error, Result};

use crate::host_staging::HostStaging;
use crate::library::{Nccl, ResultCode};
use crate::order::{Proposal, Timestamp};
use crate::patterns::{self, Position};
use crate::probe::{Probe, SHARING_ADVICE};
use crate::raw::{Op, Raw};
use crate::sys;
use crate::watched::Watched;

pub(crate) struct NcclBackend {
    pub comm: Arc<Watched>,
    pub host_path: HostPath,
    pub position: Position,
    pub chunk_limit: usize,
    check: bool,
    /// Whether calls take a place in `order`. Until the world is split there is nothing to order them
    /// against, and unchecked calls do not wait for each other.
    pub ordered: bool,
}

/// What carries agreements, headers and host memory.
pub(crate) enum HostPath {
    Host(Box<dyn Backend>),
    Nccl(Box<HostStaging>),
}

/// Joins the group of `size` ranks that were given `id`. `host` is a backend of the same ranks, if
/// there is one: it makes agreement cheap, and tells which ranks are late or dead. It goes unused
/// if any rank has `COMM_NCCL_HOST_CHANNEL=0`.
pub fn connect(
    probe: &Probe,
    id: [u8; 128],
    rank: usize,
    size: usize,
    mut host: Option<Box<dyn Backend>>,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<Box<dyn Backend>> {
    let (nccl, gpu) = (Nccl::get()?, Gpu::get(probe.device)?);
    let wanted = env_switch("COMM_NCCL_HOST_CHANNEL")?;
    if let Some(channel) = host.as_deref_mut()
        && gather_records(channel, &[wanted.into()], wait)?.contains(&0)
    {
        host = None;
    }
    // This is the code with which NCCL refuses two ranks on one GPU.
    let advise = |error: Error| match ResultCode::of(&error) {
        Some(sys::INVALID_USAGE) => error.with_note(SHARING_ADVICE),
        _ => error,
    };
    gpu.bind()?;
    let raw = Raw::init(nccl, id, rank, size).map_err(advise)?;
    let position = Position { rank, size, newer: nccl.newer.is_some() };
    let backend =
        NcclBackend::new(gpu, raw, position, host, (settings.check, settings.chunk_limit))?;
    let others: Vec<usize> = (0..size).filter(|&other| other != rank).collect();
    backend
        .comm
        .until(wait, &others, Ok)
        .map_err(|error| advise(backend.comm.abort_with(error)))?;
    Ok(Box::new(backend))
}

impl NcclBackend {
    fn new(
        gpu: &'static Gpu,
        raw: Raw,
        position: Position,
        host: Option<Box<dyn Backend>>,
        (check, chunk_limit): (bool, usize),
    ) -> Result<Self> {
        let comm = Watched::new(gpu, raw, host.as_ref().map(|host| host.monitor()))?;
        let staging =
            || HostStaging::new(comm.clone(), position).map_err(|error| comm.abort_with(error));
        let host_path = match host {
            Some(host) => HostPath::Host(host),
            None => HostPath::Nccl(Box::new(staging()?)),
        };
        Ok(Self { comm, host_path, position, chunk_limit, check, ordered: false })
    }

    /// Swaps equal parts of `records` with `peers`.
    pub fn swap(&mut self, peers: &[usize], records: &[u8], wait: &Wait<'_>) -> Result<Vec<u8>> {
        match &mut self.host_path {
            HostPath::Host(host) => swap_records(&mut **host, peers, records, wait),
            HostPath::Nccl(staging) => {
                let pieces: Vec<_> =
                    peers.iter().map(|&p| (p, records.len() / peers.len())).collect();
                staging.swap((&pieces, records), &pieces, wait)
            }
        }
    }

    /// Queues `ops`, each when its timestamp is due, and together where no other call comes between.
    pub fn queue_in_order(
        &self,
        proposal: &Proposal,
        mut ops: Vec<(Timestamp, Op<'_>)>,
        stream: &DeviceStream,
        wait: &Wait<'_>,
    ) -> Result<()> {
        ops.sort_by_key(|(timestamp, _)| *timestamp);
        let (mut timestamps, mut ops): (Vec<_>, Vec<_>) = ops.into_iter().unzip();
        while !ops.is_empty() {
            proposal.commit(&timestamps);
            let mut due = 0;
            self.comm.until(wait, &[], |_| {
                due = proposal.due(&timestamps);
                Ok(due > 0)
            })?;
            self.comm.queue(&ops[..due], stream, wait)?;
            timestamps.drain(..due);
            ops.drain(..due);
        }
        Ok(())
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
        match &mut self.host_path {
            HostPath::Host(host) => host.collective(call, buffers, wait),
            HostPath::Nccl(staging) => staging.collective(call, buffers, wait),
        }
    }

    fn checks(&self) -> bool {
        self.check
    }

    fn supports(&self, call: &Call<'_>) -> bool {
        patterns::is_supported(call, self.position.size)
    }

    fn collective_on_device(
        &mut self,
        calls: &[(Call<'_>, DeviceSpans<'_>)],
        stream: &DeviceStream,
        wait: &Wait<'_>,
    ) -> Result<Verdict> {
        self.comm.check_usable()?;
        let Some((first, _)) = calls.first() else { return Ok(Verdict::Done) };
        let agreement = Call { pattern: Pattern::Barrier, ..*first };
        if self.check
            && self.position.size > 1
            && self.collective(&agreement, Buffers::default(), wait)? == Verdict::Differ
        {
            return Ok(Verdict::Differ);
        }
        let mut ops = Vec::new();
        for (call, buffers) in calls {
            ops.extend(patterns::ops(call.pattern, *buffers, self.position)?);
        }
        if !self.ordered || self.position.size == 1 {
            return self.comm.queue(&ops, stream, wait).map(|()| Verdict::Done);
        }
        let proposal = Proposal::propose();
        let proposals = match &mut self.host_path {
            HostPath::Host(host) => gather_records(&mut **host, &proposal.timestamp, wait)?,
            HostPath::Nccl(staging) => staging.gather(&proposal.timestamp, wait)?,
        };
        let timestamp =
            proposals.as_chunks().0.iter().copied().fold(proposal.timestamp, Timestamp::max);
        let ops = ops.into_iter().map(|op| (timestamp, op)).collect();
        self.queue_in_order(&proposal, ops, stream, wait).map(|()| Verdict::Done)
    }

    fn exchange(
        &mut self,
        sends: &mut [Outgoing<'_>],
        receives: &mut [Incoming<'_>],
        wait: &Wait<'_>,
    ) -> Result<()> {
        self.transfer(sends, receives, None, wait)
    }

    fn exchange_on_device(
        &mut self,
        sends: &mut [Outgoing<'_>],
        receives: &mut [Incoming<'_>],
        stream: &DeviceStream,
        wait: &Wait<'_>,
    ) -> Result<()> {
        self.transfer(sends, receives, Some(stream), wait)
    }

    fn split(&mut self, members: &[usize], wait: &Wait<'_>) -> Result<Option<Box<dyn Backend>>> {
        // NCCL allows no split while a communicator has work outstanding.
        self.synchronize(wait)?;
        self.ordered = self.check;
        let host = match &mut self.host_path {
            HostPath::Host(host) => host.split(members, wait)?,
            HostPath::Nccl(_) => None,
        };
        let (comm, size) = (&self.comm, members.len());
        let rank = members.iter().position(|&member| member == self.position.rank);
        let child = comm.with_raw(|raw| raw.split(members.first().copied(), rank.unwrap_or(0)))?;
        comm.until(wait, &[], |ready| Ok(ready && (rank.is_none() || child.is_ready())))?;
        let Some(rank) = rank else { return Ok(None) };
        let raw = comm.with_raw(|raw| raw.adopt(child, rank, size))?;
        let position = Position { rank, size, ..self.position };
        let mut backend = Self::new(comm.gpu, raw, position, host, (self.check, self.chunk_limit))?;
        backend.ordered = self.ordered;
        backend.comm.until(wait, &[], Ok).map_err(|error| backend.comm.abort_with(error))?;
        Ok(Some(Box::new(backend)))
    }

    fn synchronize(&mut self, wait: &Wait<'_>) -> Result<()> {
        self.comm.until(wait, &[], |_| Ok(self.comm.is_idle()))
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
