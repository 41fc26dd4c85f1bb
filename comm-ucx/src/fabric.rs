//! A UCX worker, as a [`Fabric`] for the engine.
//!
//! A call that fails must get its buffers back from UCX before it returns. There are three ways, and each
//! is tried only if the one before has left something:
//!
//! 1. Cancel the receives that have not matched, and give the rest a moment to end.
//! 2. Close the connections to their peers. This rank's other groups then lose those peers too.
//! 3. Destroy the worker. That ends the whole world on this rank.

use std::collections::{BTreeMap, VecDeque};
use std::ptr::NonNull;
use std::time::Duration;

use comm_core::wait::sleep_until;
use comm_core::{Error, Result};
use comm_engine::{Fabric, MAX_PACKET_BYTES, RequestId, Tag};
use slab::Slab;

use crate::connections::Connections;
use crate::tags::{self, SENDER_MASK, Tags};
use crate::worker::{Failure, Request, Until, Worker};

/// All of an agreement's message fits in one packet.
const PIECE_BYTES: usize = 128 << 10;

/// How long each of the first two ways gets.
const RELEASE_WAIT: Duration = Duration::from_millis(50);

/// Looking at every connection for a failure takes time, so only one idle probe in this many does.
const PROBES_BETWEEN_CHECKS: u32 = 8;

struct Transfer {
    peer: usize,
    state: State,
}

enum State {
    /// A send that waits for its connection to open.
    Queued(Outgoing),
    Active(Request),
    Done,
    /// It will never end well, and UCX is done with its memory.
    Failed,
}

#[derive(Clone, Copy)]
struct Outgoing {
    bytes: NonNull<[u8]>,
    tag: u64,
    until: Until,
}

// SAFETY: the bytes stand for a `&[u8]`, which the caller of `start_send` has lent.
unsafe impl Send for Outgoing {}

pub struct UcxFabric {
    /// `None` once it has been destroyed.
    worker: Option<Worker>,
    rank: usize,
    tags: Tags,
    connections: Connections,
    transfers: Slab<Transfer>,
    /// By peer, the sends that are queued, oldest first.
    queues: BTreeMap<usize, VecDeque<RequestId>>,
    idle_probes: u32,
}

fn destroyed() -> Error {
    Error::backend("this rank's UCX worker has been destroyed")
}

impl UcxFabric {
    pub fn new(worker: Worker, rank: usize, tags: Tags, addresses: Vec<Vec<u8>>) -> Self {
        Self {
            worker: Some(worker),
            rank,
            tags,
            // The engine sends no empty packet, so one can serve as the greeting.
            connections: Connections::new(addresses, tags.encode(rank, Tag::Packet)),
            transfers: Slab::new(),
            queues: BTreeMap::new(),
            idle_probes: 0,
        }
    }

    /// # Safety
    ///
    /// As for [`Fabric::start_send`].
    unsafe fn queue(
        &mut self,
        peer: usize,
        tag: Tag,
        bytes: &[u8],
        until: Until,
    ) -> Result<RequestId> {
        let outgoing =
            Outgoing { bytes: bytes.into(), tag: self.tags.encode(self.rank, tag), until };
        let id =
            RequestId(self.transfers.insert(Transfer { peer, state: State::Queued(outgoing) }));
        self.queues.entry(peer).or_default().push_back(id);
        self.send_queued(peer)?;
        Ok(id)
    }

    /// Gives UCX the sends to `peer`, if the connection is open.
    fn send_queued(&mut self, peer: usize) -> Result<()> {
        let worker = self.worker.as_mut().ok_or_else(destroyed)?;
        let queue = self.queues.entry(peer).or_default();
        while let Some(endpoint) = self.connections.open(worker, peer)
            && let Some(id) = queue.pop_front()
        {
            let state = &mut self.transfers[id.0].state;
            let State::Queued(Outgoing { bytes, tag, until }) = *state else { continue };
            // SAFETY: the caller of `queue` has lent the bytes until the transfer ends or is released.
            let started = unsafe { worker.send(endpoint, tag, bytes, until) };
            *state = state_after(started, worker, &mut self.connections, peer);
        }
        Ok(())
    }

    fn advance_dials(&mut self) -> Result<()> {
        let worker = self.worker.as_mut().ok_or_else(destroyed)?;
        for peer in self.connections.advance_dials(worker) {
            self.send_queued(peer)?;
        }
        Ok(())
    }

    /// The sender and length of a packet that has come. It answers the greetings that come before it.
    fn find_packet(&mut self) -> Result<Option<(usize, usize)>> {
        let worker = self.worker.as_mut().ok_or_else(destroyed)?;
        while let Some((tag, len)) = worker.probe(self.tags.packet, !SENDER_MASK) {
            let peer = tags::sender(tag);
            // The engine refuses a sender that does not exist.
            if len > 0 || peer >= self.connections.size() {
                return Ok(Some((peer, len)));
            }
            // SAFETY: there is no room to keep.
            match unsafe { worker.recv(tag, &mut []) } {
                Ok(Some(request)) => worker.free(request),
                Ok(None) => {}
                Err(failure) => return Err(Error::backend(worker.describe(failure))),
            }
            // This rank dials back, since it hears of a failure only on a connection of its own.
            self.connections.open(worker, peer);
        }
        Ok(None)
    }

    /// Sees whether an active transfer has ended.
    fn update(&mut self, id: RequestId) -> Result<&State> {
        let worker = self.worker.as_mut().ok_or_else(destroyed)?;
        let Transfer { peer, state } = &mut self.transfers[id.0];
        if let State::Active(request) = state
            && let Some(outcome) = worker.outcome(request)
        {
            let ended = state_after(outcome.map(|()| None), worker, &mut self.connections, *peer);
            if let State::Active(request) = std::mem::replace(state, ended) {
                worker.free(request);
            }
        }
        Ok(state)
    }

    /// Gives these transfers a moment to end, and forgets those that do. Returns the others.
    fn wait_for(&mut self, mut held: Vec<RequestId>) -> Vec<RequestId> {
        sleep_until(Some(RELEASE_WAIT), || {
            let Some(worker) = &mut self.worker else { return true };
            worker.progress_fully();
            // A cancelled receive is no fault of its connection's, so this does not go through `update`.
            held.retain(|id| match &self.transfers[id.0].state {
                State::Active(request) if worker.outcome(request).is_none() => true,
                _ => {
                    if let State::Active(request) = self.transfers.remove(id.0).state {
                        worker.free(request);
                    }
                    false
                }
            });
            held.is_empty()
        });
        held
    }

    /// After this, UCX touches the memory of no transfer.
    fn destroy_worker(&mut self) {
        // It is declared first, so that it outlives the worker.
        let mut scratch = Vec::new();
        let Some(mut worker) = self.worker.take() else { return };
        self.connections.close_all(&mut worker);
        for (_, transfer) in &self.transfers {
            if let State::Active(request) = &transfer.state {
                worker.cancel(request);
            }
        }
        worker.progress_fully();
        // UCX would warn of each packet that was never received.
        while let Some((tag, len)) = worker.probe(self.tags.packet, !SENDER_MASK)
            && len <= MAX_PACKET_BYTES
        {
            scratch.resize(MAX_PACKET_BYTES, 0);
            // SAFETY: the scratch space stays in place until the worker has been dropped, and is never read.
            match unsafe { worker.recv(tag, &mut scratch[..len]) } {
                Ok(Some(request)) => worker.free(request),
                _ => break,
            }
        }
        for (_, transfer) in &mut self.transfers {
            if let State::Active(request) = std::mem::replace(&mut transfer.state, State::Failed) {
                worker.free(request);
            }
        }
    }
}

/// The state of a transfer with `peer`, by what UCX has said of it. A failure breaks the connection.
fn state_after(
    outcome: std::result::Result<Option<Request>, Failure>,
    worker: &mut Worker,
    connections: &mut Connections,
    peer: usize,
) -> State {
    match outcome {
        Ok(Some(request)) => State::Active(request),
        Ok(None) => State::Done,
        Err(failure) => {
            connections.fail(worker, peer, failure);
            State::Failed
        }
    }
}

impl Fabric for UcxFabric {
    fn lanes(&self) -> u32 {
        u32::MAX
    }

    fn piece_bytes(&self) -> usize {
        PIECE_BYTES
    }

    fn probe(&mut self) -> Result<Option<(usize, usize)>> {
        if let Some(found) = self.find_packet()? {
            return Ok(Some(found));
        }
        let worker = self.worker.as_mut().ok_or_else(destroyed)?;
        let has_moved = worker.progress();
        self.idle_probes = (self.idle_probes + 1) % PROBES_BETWEEN_CHECKS;
        if self.idle_probes == 0 {
            self.connections.find_failures(worker);
        }
        self.advance_dials()?;
        if has_moved { self.find_packet() } else { Ok(None) }
    }

    unsafe fn start_send(&mut self, peer: usize, tag: Tag, bytes: &[u8]) -> Result<RequestId> {
        // SAFETY: the caller's promise.
        unsafe { self.queue(peer, tag, bytes, Until::Sent) }
    }

    /// A connection delivers in order, so once this has been matched, all before it has arrived.
    unsafe fn start_last_send(&mut self, peer: usize, bytes: &[u8]) -> Result<RequestId> {
        // SAFETY: the caller's promise.
        unsafe { self.queue(peer, Tag::Packet, bytes, Until::Matched) }
    }

    unsafe fn start_recv(&mut self, peer: usize, tag: Tag, room: &mut [u8]) -> Result<RequestId> {
        let worker = self.worker.as_mut().ok_or_else(destroyed)?;
        // SAFETY: the caller's promise.
        let started = unsafe { worker.recv(self.tags.encode(peer, tag), room) };
        let state = state_after(started, worker, &mut self.connections, peer);
        Ok(RequestId(self.transfers.insert(Transfer { peer, state })))
    }

    fn test(&mut self, id: RequestId) -> Result<bool> {
        let is_done = matches!(self.update(id)?, State::Done);
        if is_done {
            self.transfers.remove(id.0);
        }
        Ok(is_done)
    }

    fn release(&mut self, requests: &[RequestId], error: &Error) -> Result<()> {
        let Some(worker) = &mut self.worker else { return Ok(()) };
        for id in requests {
            let Transfer { peer, state } = &self.transfers[id.0];
            match state {
                State::Queued(_) => self.queues.entry(*peer).or_default().retain(|it| it != id),
                State::Active(request) => worker.cancel(request),
                State::Done | State::Failed => {}
            }
        }
        let held = self.wait_for(requests.to_vec());

        let worker = self.worker.as_mut().ok_or_else(destroyed)?;
        for id in &held {
            let why = format!("their connection was closed when a call failed: {error}");
            self.connections.break_off(worker, self.transfers[id.0].peer, why);
        }
        if self.wait_for(held).is_empty() {
            return Ok(());
        }

        self.destroy_worker();
        let cause =
            format!("this rank has closed all its connections, because a call failed: {error}");
        Err(Error::new(error.kind(), cause).with_hops(error.hops()).with_source(error.clone()))
    }

    fn stop_dialing(&mut self, peer: usize) {
        if let Some(worker) = &mut self.worker {
            self.connections.stop_dialing(worker, peer);
        }
    }

    fn take_broken(&mut self) -> Option<(usize, String)> {
        self.connections.unreported.pop_front()
    }

    fn close(mut self: Box<Self>, buffers: Vec<Vec<u8>>) {
        self.destroy_worker();
        drop(buffers);
    }
}

impl Drop for UcxFabric {
    fn drop(&mut self) {
        self.destroy_worker();
    }
}
