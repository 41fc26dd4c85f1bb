//! A UCX worker, as a [`Fabric`] for the engine.
//!
//! A call that fails must get its buffers back from UCX before it returns. There are three ways,
//! and each is tried only if the one before has left something:
//!
//! 1. Cancel the receives that have not matched, and give the rest a moment to end.
//! 2. Close the connections to their peers. This rank's other groups then lose those peers too.
//! 3. Destroy the worker. That ends the whole world on this rank.

use std::collections::{BTreeMap, VecDeque};
use std::ptr::NonNull;
use std::task::Waker;
use std::time::Duration;

use comm_core::wait::sleep_until;
use comm_core::{Error, Result};
use comm_engine::{Fabric, MAX_PACKET_BYTES, RequestId, Tag};
use slab::Slab;

use crate::connections::Connections;
use crate::tags::{self, SENDER_MASK, Tags};
use crate::watcher::Watcher;
use crate::worker::{Failure, Operation, Until, Worker};

/// The length of the pieces into which data is cut. The inputs of a whole agreement fit in one.
const PIECE_BYTES: usize = 128 << 10;

/// How long a failed call waits for its buffers after it has cancelled its receives, and again
/// after it has closed connections.
const RELEASE_WAIT: Duration = Duration::from_millis(50);

/// Checking every connection for a failure takes time. So of the probes that find no packet
/// waiting, only one in this many makes that check.
const PROBES_BETWEEN_CHECKS: u32 = 8;

/// A nonblocking send or receive, from `start_send` or `start_recv`.
struct Transfer {
    peer: usize,
    state: TransferState,
}

enum TransferState {
    /// A send that waits for its connection to open.
    Queued(Outgoing),
    /// UCX is working on the transfer.
    Active(Operation),
    Done,
    /// The transfer has failed, and UCX no longer uses its memory.
    Failed,
}

/// The arguments of a send that has not been given to UCX yet.
#[derive(Clone, Copy)]
struct Outgoing {
    bytes: NonNull<[u8]>,
    tag: u64,
    until: Until,
}

// SAFETY: `bytes` stands for the `&[u8]` that was passed to `start_send`, and that type is `Send`.
unsafe impl Send for Outgoing {}

pub struct UcxFabric {
    /// The worker, or `None` once it has been destroyed.
    worker: Option<Worker>,
    rank: usize,
    tags: Tags,
    connections: Connections,
    transfers: Slab<Transfer>,
    /// By peer, the sends that are queued, oldest first.
    queues: BTreeMap<usize, VecDeque<RequestId>>,
    /// Counts the probes that have found no packet, modulo `PROBES_BETWEEN_CHECKS`.
    idle_probes: u32,
    /// Wakes the sleeping threads when the worker has events. It is `None` until `set_waker`.
    watcher: Option<Watcher>,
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
            // The greeting is an empty message with the packet tag. The engine never sends an empty
            // packet, so the two cannot be confused.
            connections: Connections::new(addresses, tags.encode(rank, Tag::Packet)),
            transfers: Slab::new(),
            queues: BTreeMap::new(),
            idle_probes: 0,
            watcher: None,
        }
    }

    /// Queues a send, and starts it at once if the connection to `peer` is open.
    ///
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
        let transfer = Transfer { peer, state: TransferState::Queued(outgoing) };
        let id = RequestId(self.transfers.insert(transfer));
        self.queues.entry(peer).or_default().push_back(id);
        self.send_queued(peer)?;
        Ok(id)
    }

    /// Starts the queued sends to `peer` if its connection is open. If there is no connection yet,
    /// this starts to dial one.
    fn send_queued(&mut self, peer: usize) -> Result<()> {
        let worker = self.worker.as_mut().ok_or_else(destroyed)?;
        let queue = self.queues.entry(peer).or_default();
        // The connection is looked up for each send, because a send that fails breaks it off.
        while let Some(endpoint) = self.connections.open(worker, peer)
            && let Some(id) = queue.pop_front()
        {
            let state = &mut self.transfers[id.0].state;
            let TransferState::Queued(Outgoing { bytes, tag, until }) = *state else { continue };
            // SAFETY: the caller of `queue` keeps the bytes in place and unchanged until the
            // transfer ends or is released.
            let started = unsafe { worker.send(endpoint, tag, bytes, until) };
            *state = state_after(started, worker, &mut self.connections, peer);
        }
        Ok(())
    }

    /// Advances the dials, and starts the queued sends on each connection that has now opened.
    fn advance_dials(&mut self) -> Result<()> {
        let worker = self.worker.as_mut().ok_or_else(destroyed)?;
        for peer in self.connections.advance_dials(worker) {
            self.send_queued(peer)?;
        }
        Ok(())
    }

    /// Returns the sender and the length of the next packet that has arrived. Any greetings (the
    /// empty messages that open a connection) ahead of it are received and answered.
    fn find_packet(&mut self) -> Result<Option<(usize, usize)>> {
        let worker = self.worker.as_mut().ok_or_else(destroyed)?;
        while let Some((tag, len)) = worker.probe(self.tags.packet, !SENDER_MASK) {
            let peer = tags::sender(tag);
            // An empty packet is a greeting. But if its sender's rank is out of range, it is
            // returned like any other packet, so that the engine reports the error.
            let is_greeting = len == 0 && peer < self.connections.size();
            if !is_greeting {
                return Ok(Some((peer, len)));
            }
            // SAFETY: the buffer is empty, so there is no memory to keep alive.
            match unsafe { worker.recv(tag, &mut []) } {
                Ok(Some(request)) => worker.free(request),
                Ok(None) => {}
                Err(failure) => return Err(Error::backend(worker.describe(failure))),
            }
            // Dial back, since UCX reports a peer's failure only on a connection that this rank has
            // opened.
            self.connections.open(worker, peer);
        }
        Ok(None)
    }

    /// Asks UCX whether the transfer has ended, and returns the transfer's new state. If the
    /// transfer has failed, the connection to its peer is broken off.
    fn update(&mut self, id: RequestId) -> Result<&TransferState> {
        let worker = self.worker.as_mut().ok_or_else(destroyed)?;
        let Transfer { peer, state } = &mut self.transfers[id.0];
        if let TransferState::Active(request) = state
            && let Some(outcome) = worker.outcome(request)
        {
            let ended = match outcome {
                Ok(()) => TransferState::Done,
                Err(failure) => {
                    self.connections.fail(worker, *peer, failure);
                    TransferState::Failed
                }
            };
            if let TransferState::Active(request) = std::mem::replace(state, ended) {
                worker.free(request);
            }
        }
        Ok(state)
    }

    /// Waits up to `RELEASE_WAIT` until UCX no longer uses the memory of the transfers in `in_use`.
    /// Removes each transfer for which that is so, and returns the ids of the others.
    fn wait_until_unused(&mut self, mut in_use: Vec<RequestId>) -> Vec<RequestId> {
        sleep_until(Some(RELEASE_WAIT), || {
            // A destroyed worker uses no memory, so there is nothing to wait for.
            let Some(worker) = &mut self.worker else { return true };
            worker.progress_fully();
            // `update` is not used here, because it would treat a cancelled receive as a failure
            // and break off the connection.
            in_use.retain(|&id| !remove_if_unused(&mut self.transfers, worker, id));
            in_use.is_empty()
        });
        in_use
    }

    /// Closes all connections and destroys the worker. Afterwards UCX no longer touches any
    /// transfer's memory.
    fn destroy_worker(&mut self) {
        // Receives into `scratch` may be unfinished until the worker is dropped. So `scratch` is
        // declared before `worker`, which makes it drop after `worker`.
        let mut scratch = Vec::new();
        let Some(mut worker) = self.worker.take() else { return };
        self.watcher = None;
        // End the transfers. Closing the connections fails the sends, but receives must be
        // cancelled.
        self.connections.close_all(&mut worker);
        for (_, transfer) in &self.transfers {
            if let TransferState::Active(request) = &transfer.state {
                worker.cancel(request);
            }
        }
        worker.progress_fully();

        // Receive the packets that are still waiting. Otherwise UCX would print a warning for each.
        while let Some((tag, len)) = worker.probe(self.tags.packet, !SENDER_MASK)
            && len <= MAX_PACKET_BYTES
        {
            scratch.resize(MAX_PACKET_BYTES, 0);
            // SAFETY: the scratch space stays in place until the worker has been dropped, and is
            // never read.
            match unsafe { worker.recv(tag, &mut scratch[..len]) } {
                Ok(Some(request)) => worker.free(request),
                _ => break,
            }
        }

        // Give all requests back to UCX. The worker is destroyed when it is dropped, just below.
        for (_, transfer) in &mut self.transfers {
            if let TransferState::Active(request) =
                std::mem::replace(&mut transfer.state, TransferState::Failed)
            {
                worker.free(request);
            }
        }
    }
}

/// Removes the transfer `id` and returns true, unless UCX is still working on it.
fn remove_if_unused(transfers: &mut Slab<Transfer>, worker: &mut Worker, id: RequestId) -> bool {
    if let TransferState::Active(request) = &transfers[id.0].state
        && worker.outcome(request).is_none()
    {
        return false;
    }
    let ended = transfers.remove(id.0);
    if let TransferState::Active(request) = ended.state {
        worker.free(request);
    }
    true
}

/// Returns the state of a transfer with `peer`, given the `outcome` of starting it. A failure also
/// breaks the connection.
fn state_after(
    outcome: std::result::Result<Option<Operation>, Failure>,
    worker: &mut Worker,
    connections: &mut Connections,
    peer: usize,
) -> TransferState {
    match outcome {
        Ok(Some(request)) => TransferState::Active(request),
        Ok(None) => TransferState::Done,
        Err(failure) => {
            connections.fail(worker, peer, failure);
            TransferState::Failed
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

    fn set_waker(&mut self, waker: Waker) -> Result<bool> {
        let worker = self.worker.as_ref().ok_or_else(destroyed)?;
        self.watcher = Some(Watcher::start(worker.descriptor()?, waker)?);
        Ok(true)
    }

    /// Returns false if there is a broken connection to report, or if the worker has events to
    /// process. Otherwise it arms the worker and the watcher, so that the next event wakes the
    /// sleeper.
    fn prepare_to_sleep(&mut self) -> bool {
        // With no worker or no watcher, there is nothing to arm.
        let Some(worker) = &mut self.worker else { return true };
        let Some(watcher) = &self.watcher else { return true };
        self.connections.find_failures(worker);
        if !self.connections.unreported.is_empty() {
            return false;
        }
        let is_armed = worker.arm();
        if !is_armed {
            return false;
        }
        watcher.arm();
        true
    }

    fn take_progress(&mut self) -> bool {
        self.worker.as_mut().is_some_and(|worker| std::mem::take(&mut worker.has_moved))
    }

    /// Returns a packet that is already waiting, if there is one. Otherwise it lets UCX make
    /// progress, looks after the connections, and checks again if anything has moved.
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
        // SAFETY: the caller keeps `bytes` in place and unchanged until the request ends.
        unsafe { self.queue(peer, tag, bytes, Until::Sent) }
    }

    /// This send ends only when the peer has received it. A connection delivers in order, so all
    /// earlier sends have then arrived too.
    unsafe fn start_last_send(&mut self, peer: usize, bytes: &[u8]) -> Result<RequestId> {
        // SAFETY: the caller keeps `bytes` in place and unchanged until the request ends.
        unsafe { self.queue(peer, Tag::Packet, bytes, Until::Matched) }
    }

    unsafe fn start_recv(&mut self, peer: usize, tag: Tag, buffer: &mut [u8]) -> Result<RequestId> {
        let worker = self.worker.as_mut().ok_or_else(destroyed)?;
        // SAFETY: the caller keeps `buffer` in place and untouched until the request ends.
        let started = unsafe { worker.recv(self.tags.encode(peer, tag), buffer) };
        let state = state_after(started, worker, &mut self.connections, peer);
        Ok(RequestId(self.transfers.insert(Transfer { peer, state })))
    }

    /// Returns true once the transfer has succeeded. A failed transfer stays unfinished for ever,
    /// and `take_broken` reports its peer instead.
    fn test(&mut self, id: RequestId) -> Result<bool> {
        let is_done = matches!(self.update(id)?, TransferState::Done);
        if is_done {
            self.transfers.remove(id.0);
        }
        Ok(is_done)
    }

    /// Makes UCX stop using the buffers of `requests`. It first cancels the transfers, then closes
    /// the connections of any that remain, and as a last resort destroys the worker.
    fn release(&mut self, requests: &[RequestId], error: &Error) -> Result<()> {
        // A destroyed worker no longer uses any buffer.
        let Some(worker) = &mut self.worker else { return Ok(()) };
        // First cancel what can be cancelled.
        for id in requests {
            let Transfer { peer, state } = &self.transfers[id.0];
            match state {
                TransferState::Queued(_) => {
                    self.queues.entry(*peer).or_default().retain(|queued| queued != id)
                }
                TransferState::Active(request) => worker.cancel(request),
                TransferState::Done | TransferState::Failed => {}
            }
        }
        let in_use = self.wait_until_unused(requests.to_vec());

        // Closing a connection ends the transfers on it.
        let worker = self.worker.as_mut().ok_or_else(destroyed)?;
        for id in &in_use {
            let why = format!("their connection was closed when a call failed: {error}");
            self.connections.break_off(worker, self.transfers[id.0].peer, why);
        }
        if self.wait_until_unused(in_use).is_empty() {
            return Ok(());
        }

        // UCX still uses some of the memory, and only the worker's end stops that.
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
        // The buffers may be freed only now that the worker is gone.
        drop(buffers);
    }
}

impl Drop for UcxFabric {
    fn drop(&mut self) {
        self.destroy_worker();
    }
}
