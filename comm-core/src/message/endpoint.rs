//! One rank's messages on one communicator: how calls come and go, and one round of progress.

use std::collections::BTreeMap;
use std::sync::Arc;

use slab::Slab;

use super::borrowed::Borrowed;
use super::call::Started;
use super::matching::Matching;
use super::pair::{Amount, Pair};
use super::request::{Request, Stage, Unexpected};
use super::{Call, CallId, Finish, Lent, Outcome, Owned};
use crate::backend::{DeviceLink, Link, Presence, Transport};
use crate::base::{Error, Result};
use crate::buffer::Tensor;
use crate::gpu::Event;

/// How many frames a poll moves each way for one peer, before the next has its turn.
const FRAMES_IN_A_ROW: usize = 8;

/// Any error from it is final, and must be followed by [`shut`](Self::shut).
pub(crate) struct Endpoint {
    pub(super) link: Box<dyn Link>,
    pub(super) state: State,
}

/// All but the link, which is busy while it shows a frame.
pub(super) struct State {
    pub rank: usize,
    pub window: Amount,
    pub device: Option<Arc<dyn DeviceLink>>,
    pub presence: Arc<dyn Presence>,
    pub pairs: Vec<Option<Box<Pair>>>,
    /// The peers that have something to poll for.
    pub active: Vec<usize>,
    pub calls: Slab<Call>,
    pub requests: Slab<Request>,
    pub unexpected: Slab<Unexpected>,
    pub matching: Matching,
    /// The requests that wait for something other than a frame of their own.
    pub deferred: Vec<usize>,
    /// The bytes of long messages that are here because they did not fit a receive.
    pub refused_bytes: usize,
    /// The ends of copies on a GPU, for `synchronize` to wait for.
    pub copies: Vec<Event>,
    /// The errors of receives that were withdrawn for want of a sender, until they are cancelled.
    pub orphans: BTreeMap<CallId, Error>,
    pub is_closing: bool,
    pub spare_peers: Vec<usize>,
    serial: u64,
    /// How many started calls have yet to be taken from `finished`.
    started: usize,
    finished: Vec<usize>,
    has_news: bool,
    failure: Option<Error>,
}

impl Endpoint {
    pub fn new(
        (rank, size): (usize, usize),
        Transport { link, presence, device }: Transport,
    ) -> Self {
        let (active, calls, requests, unexpected, matching, deferred, copies) = Default::default();
        let (refused_bytes, orphans, is_closing, serial, started, finished, has_news, failure) =
            Default::default();
        let state = State {
            rank,
            window: Amount::window(size),
            device,
            presence,
            pairs: (0..size).map(|_| None).collect(),
            active,
            calls,
            requests,
            unexpected,
            matching,
            deferred,
            refused_bytes,
            copies,
            orphans,
            is_closing,
            spare_peers: Vec::new(),
            serial,
            started,
            finished,
            has_news,
            failure,
        };
        Self { link, state }
    }

    #[inline]
    pub fn check_usable(&self) -> Result<()> {
        self.state.failure.clone().map_or(Ok(()), Err)
    }

    /// Adds a call. One that has a `finish` is given out by [`take_finished`](Self::take_finished), and
    /// any other by [`take`](Self::take). The call is added even with an error.
    ///
    /// # Safety
    ///
    /// `transfers` stay in place, and are not used, until the call has been given out.
    pub unsafe fn post(
        &mut self,
        mut call: Call,
        transfers: *mut [Lent<'_>],
        finish: Option<Finish>,
    ) -> (CallId, Result<()>) {
        let state = &mut self.state;
        state.serial += 1;
        state.started += usize::from(finish.is_some());
        let started = |finish| Started { finish, stalled: None, mark: 0, has_warned: false };
        // The one keeps the call from ending before all its requests have been added.
        (call.serial, call.started, call.unfinished) = (state.serial, finish.map(started), 1);
        let index = state.calls.insert(call);
        let (id, mut posted) = (CallId { serial: state.serial, index }, self.check_usable());
        for at in 0..transfers.len() {
            // SAFETY: the caller's promise, and `at` is in range. A request lets go before its call ends.
            let transfer = unsafe { Borrowed::new(transfers.cast::<Lent>().add(at)) };
            posted = posted.and_then(|()| self.add(index, at, transfer));
        }
        if let Err(error) = &posted {
            let call = &mut self.state.calls[index];
            call.outcome.error.get_or_insert(error.clone());
            call.outcome.has_failed_send |= call.has_sends;
        }
        self.state.count_down(index);
        (id, posted)
    }

    fn add(&mut self, call: usize, position: usize, transfer: Borrowed) -> Result<()> {
        let request = Request::new(call, position, self.state.calls[call].last, transfer);
        let (peer, is_send) = (request.peer, request.is_send);
        let id = self.state.requests.insert(request);
        self.state.calls[call].last = Some(id);
        self.state.calls[call].unfinished += 1;
        if let Some(peer) = peer {
            self.meet(peer);
            self.state.attach(peer, is_send);
        }
        match peer {
            _ if self.state.take_over(id) => Ok(()),
            Some(peer) if is_send => self.post_send(id, peer),
            _ => self.state.post_receive(id),
        }
    }

    /// Makes sure that `peer` has a pair.
    #[inline]
    pub(super) fn meet(&mut self, peer: usize) {
        if self.state.pairs[peer].is_none() {
            self.add_pair(peer);
        }
    }

    /// It makes room for a blocking call too, which may first need any long after its first use.
    #[cold]
    fn add_pair(&mut self, peer: usize) {
        let state = &mut self.state;
        state.pairs[peer] = Some(Box::new(Pair::new(self.link.limits(peer), state.window)));
        state.calls.reserve(1);
        state.requests.reserve(2);
        state.active.reserve(2);
        state.deferred.reserve(1);
        state.spare_peers.reserve(2);
        state.matching.reserve();
    }

    /// Does what can be done without waiting, at most a few frames for each peer. Says whether anything moved.
    pub fn poll(&mut self) -> Result<bool> {
        self.check_usable()?;
        let from_any = self.state.matching.wildcards > 0 || self.state.is_closing;
        let (mut moved, mut at) = (from_any && self.read(None)?, 0);
        while let Some(&peer) = self.state.active.get(at) {
            for _ in 0..FRAMES_IN_A_ROW {
                let pair = self.state.pair(peer);
                let has_read = pair.sends + pair.receives > 0 && self.read(Some(peer))?;
                let has_moved = has_read | self.write(peer)? | self.receive_segment(peer)?;
                moved |= has_moved;
                if !has_moved || self.state.pair(peer).is_idle() {
                    break;
                }
            }
            let pair = self.state.pair(peer);
            pair.is_active = !pair.is_idle();
            if pair.is_active { at += 1 } else { _ = self.state.active.swap_remove(at) }
        }
        Ok(moved | (!self.state.deferred.is_empty() && self.state.resume()?))
    }

    #[inline]
    pub fn has_ended(&mut self, id: CallId) -> bool {
        self.state.call(id).is_none_or(|call| call.unfinished == 0)
    }

    /// Whether a call has moved since this was last asked.
    #[inline]
    pub fn has_moved(&mut self, id: CallId) -> bool {
        self.state.call(id).is_some_and(|call| std::mem::take(&mut call.has_moved))
    }

    /// Whether a call has ended since this was last asked, or has yet to be given out.
    #[inline]
    pub fn has_news(&mut self) -> bool {
        std::mem::take(&mut self.state.has_news) || !self.state.finished.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.state.calls.is_empty()
    }

    /// Makes every call from now on fail with `error`.
    #[cold]
    pub fn refuse_calls(&mut self, error: &Error) {
        self.state.failure.get_or_insert(error.clone());
    }

    /// Gives out a call that has ended.
    pub fn take(&mut self, id: CallId) -> Outcome {
        self.state.remove(id.index).outcome
    }

    /// Gives out a started call that has ended.
    #[inline]
    pub fn take_finished(&mut self) -> Option<(Finish, Outcome)> {
        let index = self.state.finished.pop()?;
        let Call { started, outcome, .. } = self.state.remove(index);
        self.state.started -= 1;
        Some((started?.finish, outcome))
    }

    /// How many started calls have yet to be given out.
    pub fn started(&self) -> usize {
        self.state.started
    }

    /// Whether this rank has ever sent or received.
    pub fn has_been_used(&self) -> bool {
        self.state.pairs.iter().any(Option::is_some)
    }

    /// The started calls that have yet to be given out.
    pub fn started_calls(&self) -> Vec<CallId> {
        let started = self.state.calls.iter().filter(|(_, call)| call.started.is_some());
        started.map(|(index, call)| CallId { serial: call.serial, index }).collect()
    }

    /// Ends a call's receives that have not matched, with `error` if one is given.
    pub fn withdraw(&mut self, id: CallId, error: Option<Error>) {
        let state = &mut self.state;
        state.orphans.remove(&id);
        let Some(call) = state.call(id).filter(|call| call.unfinished > 0) else { return };
        let mut next = call.last;
        while let Some(index) = next {
            let Request { earlier, ref stage, .. } = state.requests[index];
            if let Stage::Posted(_) = stage {
                let call = &mut state.calls[id.index];
                call.outcome.is_withdrawn = call.last == Some(index) && earlier.is_none();
                call.outcome.is_cancelled = error.is_none() && call.outcome.is_withdrawn;
                let cancelled = || Error::invalid("a receive was cancelled");
                state.fail(index, error.clone().unwrap_or_else(cancelled));
            }
            next = earlier;
        }
    }

    /// Whether a call is one receive that has not matched, and if so its source.
    pub fn unmatched_receive(&mut self, id: CallId) -> Option<Option<usize>> {
        let last = self.state.call(id)?.last?;
        let Request { earlier, stage, peer, .. } = &self.state.requests[last];
        matches!((earlier, stage), (None, Stage::Posted(_))).then_some(*peer)
    }

    /// What `synchronize` has left to look at, once the calls have ended.
    pub fn take_leftovers(&mut self) -> (Vec<Event>, Option<Error>) {
        (std::mem::take(&mut self.state.copies), self.state.orphans.values().next().cloned())
    }

    /// Ends every call with `error`, and refuses later ones. Nothing touches their buffers after this.
    #[cold]
    pub fn shut(&mut self, error: &Error) {
        self.refuse_calls(error);
        self.link.release(error);
        let ids: Vec<usize> = self.state.requests.iter().map(|(id, _)| id).collect();
        for id in ids {
            match &self.state.requests[id].stage {
                Stage::Done => continue,
                Stage::Launching(job) => job.cancel(),
                _ => {}
            }
            self.state.fail(id, error.clone());
        }
        self.state.unexpected.clear();
        self.state.matching = Matching::default();
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // A long message that did not fit its receive may still be on its way.
        let awaits_data = |pair: &Pair| !pair.into.cleared.is_empty();
        if self.state.pairs.iter().flatten().any(|pair| awaits_data(pair)) {
            let error = Error::backend("a communicator was dropped in the middle of a transfer");
            self.link.release(&error);
        }
    }
}

impl State {
    /// The pair of a peer that has been [met](Endpoint::meet).
    #[inline]
    pub fn pair(&mut self, peer: usize) -> &mut Pair {
        self.pairs[peer].as_mut().expect("a peer is met before its pair is used")
    }

    #[inline]
    pub fn call(&mut self, id: CallId) -> Option<&mut Call> {
        self.calls.get_mut(id.index).filter(|call| call.serial == id.serial)
    }

    /// Has `peer` polled until it is idle.
    #[inline]
    pub fn activate(&mut self, peer: usize) {
        if peer != self.rank && !std::mem::replace(&mut self.pair(peer).is_active, true) {
            self.active.push(peer);
        }
    }

    /// Counts a request as one of `peer`'s.
    pub fn attach(&mut self, peer: usize, is_send: bool) {
        let pair = self.pair(peer);
        *(if is_send { &mut pair.sends } else { &mut pair.receives }) += 1;
        self.activate(peer);
    }

    /// Whether the host may copy to or from a request's buffer.
    #[inline]
    pub fn is_ready(&mut self, id: usize) -> Result<bool> {
        let request = &self.requests[id];
        Ok(request.total == 0 || !request.is_on_device() || self.calls[request.call].is_ready()?)
    }

    /// Gives a receive of a tensor its room.
    pub fn receive_into(&mut self, id: usize, tensor: Tensor) -> Result<()> {
        // A second would free the first while its request still points to it.
        if self.calls[self.requests[id].call].outcome.tensor.is_some() {
            return Err(Error::invalid("a call can receive only one tensor"));
        }
        let room = Owned::new(tensor, |tensor| Ok(vec![Lent::recv(tensor, None)?]));
        let request = &mut self.requests[id];
        let room =
            self.calls[request.call].outcome.tensor.insert(room.map_err(|(error, _)| error)?);
        // SAFETY: the transfer is on the heap, in the outcome, which is given out after the request has ended.
        let transfer = unsafe { Borrowed::new(room.transfers().cast()) };
        request.total = transfer.get().layout().map_or(0, |layout| layout.bytes());
        request.transfer = Some(transfer);
        Ok(())
    }

    /// Ends a request that is in none of its pair's queues.
    pub fn complete(&mut self, id: usize) {
        let request = &mut self.requests[id];
        if let Stage::Posted(key) = std::mem::replace(&mut request.stage, Stage::Done) {
            self.matching.remove_receive(key);
        }
        request.transfer = None;
        let Request { call, peer, is_send, .. } = *request;
        if let Some(pair) = peer.map(|peer| self.pair(peer)) {
            *(if is_send { &mut pair.sends } else { &mut pair.receives }) -= 1;
        }
        self.count_down(call);
    }

    pub fn fail(&mut self, id: usize, error: Error) {
        let request = &self.requests[id];
        let outcome = &mut self.calls[request.call].outcome;
        outcome.error.get_or_insert(error);
        outcome.has_failed_send |= request.is_send;
        self.complete(id);
    }

    fn count_down(&mut self, index: usize) {
        let call = &mut self.calls[index];
        (call.unfinished, call.has_moved) = (call.unfinished - 1, true);
        if call.unfinished == 0 {
            let is_started = call.started.is_some();
            self.finished.extend(is_started.then_some(index));
            self.has_news |= is_started || self.calls.len() > 1;
        }
    }

    fn remove(&mut self, index: usize) -> Call {
        let call = self.calls.remove(index);
        let mut next = call.last;
        while let Some(id) = next {
            next = self.requests.remove(id).earlier;
        }
        call
    }

    /// Goes on with the deferred requests, in order. None of them defers another.
    fn resume(&mut self) -> Result<bool> {
        let (mut moved, mut kept) = (false, 0);
        for at in 0..self.deferred.len() {
            let id = self.deferred[at];
            let peer = self.requests[id].peer.unwrap_or(self.rank);
            let is_filling = self.pair(peer).into.filling > 0;
            let goes_on = match self.requests[id].stage {
                Stage::Matched(message) => self.deliver(id, message)?,
                Stage::Refused if is_filling => false,
                Stage::Launching(_) => self.end_launch(id, peer)?,
                _ => {
                    self.complete(id);
                    true
                }
            };
            moved |= goes_on;
            self.deferred[kept] = id;
            kept += usize::from(!goes_on);
        }
        self.deferred.truncate(kept);
        Ok(moved)
    }
}
