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

use crate::courier::Courier;
use crate::library::Nccl;
use crate::link::Link;
use crate::order::{Place, Stamp};
use crate::patterns::{self, Seat};
use crate::probe::{Probe, SHARING_ADVICE};
use crate::raw::{Op, Raw};

pub(crate) struct NcclBackend {
    pub link: Arc<Link>,
    pub channel: Channel,
    pub seat: Seat,
    pub chunk_limit: usize,
    check: bool,
    /// Whether calls take a place in `order`. Until the world is split there is nothing to order them
    /// against, and unchecked calls do not wait for each other.
    pub ordered: bool,
}

/// What carries agreements, notices and host memory.
pub(crate) enum Channel {
    Host(Box<dyn Backend>),
    Nccl(Box<Courier>),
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
    let advise = |error: Error| match error.to_string().contains("Duplicate GPU") {
        true => error.with_note(SHARING_ADVICE),
        false => error,
    };
    gpu.bind()?;
    let raw = Raw::init(nccl, id, rank, size).map_err(advise)?;
    let seat = Seat { rank, size, newer: nccl.newer.is_some() };
    let backend = NcclBackend::new(gpu, raw, seat, host, (settings.check, settings.chunk_limit))?;
    let others: Vec<usize> = (0..size).filter(|&other| other != rank).collect();
    backend.link.until(wait, &others, Ok).map_err(|error| advise(backend.link.give_up(error)))?;
    Ok(Box::new(backend))
}

impl NcclBackend {
    fn new(
        gpu: &'static Gpu,
        raw: Raw,
        seat: Seat,
        host: Option<Box<dyn Backend>>,
        (check, chunk_limit): (bool, usize),
    ) -> Result<Self> {
        let link = Link::new(gpu, raw, host.as_ref().map(|host| host.monitor()))?;
        let courier = || Courier::new(link.clone(), seat).map_err(|error| link.give_up(error));
        let channel = host.map_or_else(
            || courier().map(|c| Channel::Nccl(Box::new(c))),
            |h| Ok(Channel::Host(h)),
        )?;
        Ok(Self { link, channel, seat, chunk_limit, check, ordered: false })
    }

    /// Swaps equal parts of `records` with `peers`.
    pub fn swap(&mut self, peers: &[usize], records: &[u8], wait: &Wait<'_>) -> Result<Vec<u8>> {
        match &mut self.channel {
            Channel::Host(host) => swap_records(&mut **host, peers, records, wait),
            Channel::Nccl(courier) => {
                let pieces: Vec<_> =
                    peers.iter().map(|&p| (p, records.len() / peers.len())).collect();
                courier.swap((&pieces, records), &pieces, wait)
            }
        }
    }

    /// Queues `ops`, each when its stamp is due, and together where no other call comes between.
    pub fn queue_in_order(
        &self,
        place: &Place,
        mut ops: Vec<(Stamp, Op<'_>)>,
        stream: &DeviceStream,
        wait: &Wait<'_>,
    ) -> Result<()> {
        ops.sort_by_key(|(stamp, _)| *stamp);
        let (mut stamps, mut ops): (Vec<_>, Vec<_>) = ops.into_iter().unzip();
        while !ops.is_empty() {
            place.settle(&stamps);
            let mut due = 0;
            self.link.until(wait, &[], |_| {
                due = place.due(&stamps);
                Ok(due > 0)
            })?;
            self.link.queue(&ops[..due], stream, wait)?;
            stamps.drain(..due);
            ops.drain(..due);
        }
        Ok(())
    }

    fn agree(&mut self, call: &Call<'_>, wait: &Wait<'_>) -> Result<Verdict> {
        match &mut self.channel {
            Channel::Host(host) => host.collective(
                &Call { pattern: Pattern::Barrier, ..*call },
                Buffers::default(),
                wait,
            ),
            Channel::Nccl(courier) => courier.agree(call.fingerprint, wait),
        }
    }
}

impl Backend for NcclBackend {
    fn kind(&self) -> BackendKind {
        BackendKind::Nccl
    }

    fn rank(&self) -> usize {
        self.seat.rank
    }

    fn size(&self) -> usize {
        self.seat.size
    }

    fn device(&self) -> Device {
        self.link.gpu.device()
    }

    fn collective(&mut self, call: &Call, buffers: Buffers, wait: &Wait) -> Result<Verdict> {
        self.link.check_usable()?;
        match &mut self.channel {
            Channel::Host(host) => host.collective(call, buffers, wait),
            Channel::Nccl(courier) => courier.collective(call, buffers, wait),
        }
    }

    fn checks(&self) -> bool {
        self.check
    }

    fn supports(&self, call: &Call<'_>) -> bool {
        patterns::is_supported(call, self.seat.size)
    }

    fn collective_on_device(
        &mut self,
        call: &Call<'_>,
        buffers: DeviceSpans<'_>,
        stream: &DeviceStream,
        wait: &Wait<'_>,
    ) -> Result<Verdict> {
        self.link.check_usable()?;
        if self.check && self.seat.size > 1 && self.agree(call, wait)? == Verdict::Differ {
            return Ok(Verdict::Differ);
        }
        let ops = patterns::ops(call.pattern, buffers, self.seat)?;
        if !self.ordered || self.seat.size == 1 {
            return self.link.queue(&ops, stream, wait).map(|()| Verdict::Done);
        }
        let place = Place::propose();
        let proposals = match &mut self.channel {
            Channel::Host(host) => gather_records(&mut **host, &place.proposal, wait)?,
            Channel::Nccl(courier) => courier.gather(&place.proposal, wait)?,
        };
        let stamp = proposals.as_chunks().0.iter().copied().fold(place.proposal, Stamp::max);
        let ops = ops.into_iter().map(|op| (stamp, op)).collect();
        self.queue_in_order(&place, ops, stream, wait).map(|()| Verdict::Done)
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
        let host = match &mut self.channel {
            Channel::Host(host) => host.split(members, wait)?,
            Channel::Nccl(_) => None,
        };
        let (link, size) = (&self.link, members.len());
        let rank = members.iter().position(|&member| member == self.seat.rank);
        let child = link.with_raw(|raw| raw.split(members.first().copied(), rank.unwrap_or(0)))?;
        link.until(wait, &[], |ready| Ok(ready && (rank.is_none() || child.has_come())))?;
        let Some(rank) = rank else { return Ok(None) };
        let raw = link.with_raw(|raw| raw.adopt(child, rank, size))?;
        let seat = Seat { rank, size, ..self.seat };
        let mut backend = Self::new(link.gpu, raw, seat, host, (self.check, self.chunk_limit))?;
        backend.ordered = self.ordered;
        backend.link.until(wait, &[], Ok).map_err(|error| backend.link.give_up(error))?;
        Ok(Some(Box::new(backend)))
    }

    fn synchronize(&mut self, wait: &Wait<'_>) -> Result<()> {
        self.link.until(wait, &[], |_| Ok(self.link.is_idle()))
    }

    fn monitor(&self) -> Arc<dyn Monitor> {
        self.link.clone()
    }
}

impl Drop for NcclBackend {
    fn drop(&mut self) {
        self.link.close();
    }
}
