//! Messages that go from GPU to GPU, once they have matched on the host.
//!
//! Such a transfer blocks its stream, so the sender and the receiver must launch it at the same
//! *place* in their order of launches. The receiver proposes a place with its clear-to-send, and
//! the sender answers with the agreed place. Each rank then hands its buffer to the backend's
//! thread, since a `launch` may wait. The messages of an exchange first try to get one place for
//! all of them, as `grouping` describes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::call::DirectAccess;
use super::frame::{Control, Edge, Route};
use super::launch::LaunchPlan;
use super::ledger::Ledger;
use super::request::{Proposal, RequestId, SharedLaunch, Stage};
use super::unexpected::{MessageId, Unexpected};
use crate::backend::{DeviceLink, Enqueue, Timestamp};
use crate::base::{Error, Result, lock};

impl Ledger {
    /// How a request can use the link between GPUs.
    #[inline]
    pub(super) fn direct_access(&self, id: RequestId) -> DirectAccess {
        let link = self.device.as_deref().filter(|_| self.terms_of(id).may_go_direct);
        DirectAccess::of(link, self.requests[id].cursor.on_device())
    }

    /// If the message can go from GPU to GPU, answers its offer and returns true. The answer is
    /// `Join` if both calls seek a group, and otherwise a proposed place for this message alone.
    pub(super) fn propose_launch(&mut self, id: RequestId, message: MessageId) -> Result<bool> {
        let Unexpected { source, number, route, header, .. } = self.unexpected[message];
        let Route::Direct { is_whole: is_sender_whole } = route else { return Ok(false) };
        let access = self.direct_access(id);
        let can_launch = match access {
            DirectAccess::Whole => true,
            DirectAccess::ThroughScratch => self.is_ready(id)?,
            DirectAccess::Unavailable => false,
        };
        if !can_launch || self.requests[id].cursor.discards() {
            return Ok(false);
        }
        let link = self.device_link()?;
        let is_whole = access == DirectAccess::Whole && is_sender_whole;
        if !is_whole && !link.carries_host_memory() {
            return Ok(false);
        }
        if is_whole && header.seeks_group() && self.call_of(id).header.seeks_group() {
            self.pair(source).outbound.control.push_back(Control::Join { number });
            self.add_edge(id, source, Edge { is_send: false, number });
        } else {
            self.propose_place(id, number, is_whole)?;
        }
        Ok(true)
    }

    /// Proposes a place for launching the receive `id` on its own. `number` is the number of the
    /// message that the receive has matched.
    pub(super) fn propose_place(
        &mut self,
        id: RequestId,
        number: u64,
        is_whole: bool,
    ) -> Result<()> {
        let place = self.device_link()?.propose();
        let timestamp = place.timestamp();
        let pair = self.pair(self.requests[id].peer().unwrap_or(self.rank));
        pair.outbound.control.push_back(Control::ClearDirect { number, is_whole, timestamp });
        pair.inbound.proposed.insert(number, id);
        self.requests[id].stage = Stage::Proposed(Box::new(Proposal { place, is_whole }));
        Ok(())
    }

    /// Launches a send, and returns the agreed place. That is the later of two places: the one that
    /// this rank proposes now, and the one that the receiver has `proposed`.
    pub(super) fn launch_send(
        &mut self,
        id: RequestId,
        is_whole: bool,
        proposed: Timestamp,
    ) -> Result<Timestamp> {
        let place = self.device_link()?.propose();
        let agreed = place.timestamp().max(proposed);
        self.launch(&[id], Proposal { place, is_whole }, agreed)?;
        Ok(agreed)
    }

    /// Launches a receive at the place that its sender has `agreed` to.
    pub(super) fn launch_receive(&mut self, id: RequestId, agreed: Timestamp) -> Result<()> {
        match std::mem::replace(&mut self.requests[id].stage, Stage::Moving) {
            Stage::Proposed(proposal) => self.launch(&[id], *proposal, agreed),
            _ => Err(Error::backend("a receive was given a place that it had not asked for")),
        }
    }

    pub(super) fn device_link(&self) -> Result<Arc<dyn DeviceLink>> {
        self.device.clone().ok_or_else(|| Error::backend("a peer asked for a message from a GPU"))
    }

    /// Hands the buffers of `requests`, which all belong to one call, to the backend's thread. That
    /// thread queues the transfers together when the `agreed` place comes up. The requests stay
    /// deferred until `has_launched` finds the result.
    pub(super) fn launch(
        &mut self,
        requests: &[RequestId],
        proposal: Proposal,
        agreed: Timestamp,
    ) -> Result<()> {
        let link = self.device_link()?;
        let call = self.call_of(requests[0]);
        let plan = LaunchPlan {
            is_captured: call.header.is_captured(),
            intent: call.intent(),
            options: self.terms_of(requests[0]).options.clone(),
            rank: self.rank,
            device: link.device(),
            log: link.work_log(),
            is_whole: proposal.is_whole,
        };
        let shared = Arc::new(SharedLaunch::default());
        for &id in requests {
            let request = &mut self.requests[id];
            let peer = request.peer().unwrap_or(self.rank);
            lock(&shared.state).buffers.push((peer, request.cursor.buffer_mut()?.take()));
            request.stage = Stage::Launching(shared.clone());
            self.deferred.push(id);
        }
        let presence = self.presence.clone();
        // This closure runs on the backend's thread. It holds the lock while it uses the buffers,
        // so that `Endpoint::shut` can wait for it.
        let run = move |enqueue: Enqueue<'_>| {
            let mut state = lock(&shared.state);
            let buffers = std::mem::take(&mut state.buffers);
            let result = plan.run(buffers, &|transfers, stream, wait| {
                shared.queued.fetch_add(1, Relaxed);
                enqueue(transfers, stream, wait)
            });
            state.result = Some(result);
            drop(state);
            presence.ring();
        };
        proposal.place.commit(agreed, Box::new(run))
    }

    /// Whether the request's transfer has been queued on the GPU, and the control frame with the
    /// agreed place is sure to reach the peer. Fails if the launch has failed.
    pub(super) fn has_launched(&mut self, id: RequestId, peer: usize) -> Result<bool> {
        let Stage::Launching(shared) = &self.requests[id].stage else { return Ok(false) };
        let result = match shared.state.try_lock() {
            Ok(state) => state.result.clone(),
            // The backend's thread holds the lock, so it is still launching.
            Err(_) => None,
        };
        match result {
            Some(Ok(())) => Ok(self.pair(peer).has_delivered_controls()),
            Some(Err(error)) => Err(error),
            None => Ok(false),
        }
    }
}
