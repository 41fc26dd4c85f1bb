//! The endpoint's tables, and how calls and requests enter and leave them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::ballot::Ballots;
use super::call::{CallId, Finished, NewCall, OpenCall, Outcome, Terms};
use super::cursor::Cursor;
use super::flow::Amount;
use super::frame::HeadBytes;
use super::matching::{Line, PostedReceives, WaitingMessages};
use super::pair::Pair;
use super::request::{CallIndex, OfCall, Request, RequestId, Stage};
use super::table::{Id, Small, Table};
use super::unexpected::Unexpected;
use crate::backend::{DeviceLink, Link, Presence, Transport};
use crate::base::limits::MAX_HEAD_BYTES;
use crate::base::{Error, Result, lock};
use crate::buffer::Placement;
use crate::gpu::{Event, IS_BUILT, Stream};
use crate::record::{Intent, Label, Options, Record, Volume};

/// One rank's sends and receives on one communicator. Any error from an endpoint is final, and the
/// caller must then call [`shut`](Self::shut).
pub(crate) struct Endpoint {
    pub(super) link: Box<dyn Link>,
    /// The head of each message is built here.
    pub(super) head: HeadBytes,
    /// All other state. It is a separate struct so that it can be changed while `link` is borrowed,
    /// as happens in the callback that reads a frame.
    pub(super) ledger: Ledger,
}

/// What an endpoint must know of its communicator.
pub(crate) struct EndpointSettings {
    pub rank: usize,
    pub size: usize,
    pub chunk_limit: usize,
    /// Where a received tensor goes if it was sent from a GPU, unless its call has a stream.
    pub placement: Placement,
}

pub(super) struct Ledger {
    pub rank: usize,
    chunk_limit: usize,
    placement: Placement,
    pub device: Option<Arc<dyn DeviceLink>>,
    pub presence: Arc<dyn Presence>,

    /// The state for each peer, indexed by rank. A pair is made when it is first needed.
    pub pairs: Vec<Option<Box<Pair>>>,
    /// The peers whose pairs have something to poll for.
    pub active: Vec<usize>,

    pub calls: Table<OpenCall, OfCall>,
    pub terms: Table<Terms>,
    /// The newest terms that use no stream, which the next call may share. They stay in the table
    /// even while no call uses them.
    latest_terms: Option<Id<Terms>>,
    /// The serial number of the newest call.
    serial: u64,
    /// How many of the calls are nonblocking ones.
    started: usize,
    /// The nonblocking calls that have ended, and have yet to be handed to their tasks.
    finished: Vec<CallIndex>,
    /// Whether a call has ended that another thread may be waiting for.
    has_news: bool,

    pub requests: Table<Request>,
    pub posted: PostedReceives,
    /// The requests that wait for something other than a frame, such as a GPU stream or a launch.
    /// Each poll tries them again.
    pub deferred: Vec<RequestId>,
    pub ballots: Ballots,

    pub unexpected: Table<Unexpected>,
    pub waiting: WaitingMessages,
    /// Counts the messages that have reached this rank.
    arrivals: u64,
    /// The total size of the long messages that this rank has fetched although they did not fit
    /// their receives.
    pub refused_bytes: usize,

    /// Events that mark the ends of copies on a GPU, for `synchronize` to wait for.
    pub copies: Vec<Event>,
    /// The errors of nonblocking calls that ended because a peer left in good order. `synchronize`
    /// reports them, unless the user has cancelled the call.
    pub orphans: BTreeMap<CallId, Error>,
    /// Whether this rank is exiting.
    pub is_closing: bool,
    /// A reusable vector for `awaited_by`, so that a wait allocates nothing.
    pub spare_peers: Vec<usize>,
    /// Set once the endpoint refuses all calls.
    failure: Option<Error>,
}

impl Endpoint {
    pub fn new(settings: EndpointSettings, transport: Transport) -> Self {
        let ledger = Ledger {
            rank: settings.rank,
            chunk_limit: settings.chunk_limit,
            placement: settings.placement,
            device: transport.device,
            presence: transport.presence,
            pairs: (0..settings.size).map(|_| None).collect(),
            active: Vec::new(),
            calls: Table::new(),
            terms: Table::new(),
            latest_terms: None,
            serial: 0,
            started: 0,
            finished: Vec::new(),
            has_news: false,
            requests: Table::new(),
            posted: PostedReceives::default(),
            deferred: Vec::new(),
            ballots: Ballots::default(),
            unexpected: Table::new(),
            waiting: WaitingMessages::default(),
            arrivals: 0,
            refused_bytes: 0,
            copies: Vec::new(),
            orphans: BTreeMap::new(),
            is_closing: false,
            spare_peers: Vec::new(),
            failure: None,
        };
        Self { link: transport.link, head: [0; MAX_HEAD_BYTES], ledger }
    }

    #[inline(always)]
    pub fn check_usable(&self) -> Result<()> {
        match &self.ledger.failure {
            None => Ok(()),
            Some(error) => Err(error.clone()),
        }
    }

    /// Makes sure that `peer` has a pair.
    #[inline(always)]
    pub(super) fn meet(&mut self, peer: usize) {
        if self.ledger.pairs[peer].is_none() {
            self.add_pair(peer);
        }
    }

    #[cold]
    fn add_pair(&mut self, peer: usize) {
        let ledger = &mut self.ledger;
        let window = Amount::window(ledger.pairs.len());
        let pair = Pair::new(self.link.limits(peer), window, ledger.chunk_limit);
        ledger.pairs[peer] = Some(Box::new(pair));
        // Reserve room now, so that a blocking call never allocates later. The first call that has
        // to wait may come long after the program's warm-up.
        ledger.calls.reserve(1);
        ledger.terms.reserve(2);
        ledger.requests.reserve(2);
        ledger.active.reserve(2);
        ledger.deferred.reserve(1);
        ledger.spare_peers.reserve(2);
        ledger.posted.reserve();
    }

    /// Notes that all of a call's transfers have been posted. The call can then end, as soon as its
    /// last request does.
    #[inline]
    pub fn seal(&mut self, id: CallId) {
        self.ledger.count_down(id.index);
    }

    /// Stores the `error` that kept `call` from being posted in full. The call enters the ledger,
    /// if it is not there yet, so that it ends in the usual way.
    #[cold]
    pub fn fail_posting(&mut self, call: &mut NewCall<'_>, error: &Error) {
        let index = self.ledger.enter(call);
        let details = self.ledger.calls[index].details();
        details.error.get_or_insert(error.clone());
        details.has_failed_send |= call.has_sends;
    }

    /// Sets the volume of a nonblocking call with several transfers, some of which may have no
    /// request.
    pub fn set_volume(&mut self, id: CallId, volume: Volume) {
        self.ledger.calls[id.index].details().volume = Some(volume);
    }

    #[inline]
    pub fn has_ended(&self, id: CallId) -> bool {
        self.ledger.call(id).is_none_or(|call| call.unfinished == 0)
    }

    /// Whether a blocking call has moved since the last call of this function. Clears the flag.
    #[inline]
    pub fn has_moved(&mut self, id: CallId) -> bool {
        std::mem::take(&mut self.ledger.calls[id.index].has_moved)
    }

    /// Whether other threads must be woken, or nonblocking calls must be handed to their tasks.
    /// Clears the flag for waking, so the caller must act on the answer.
    #[inline(always)]
    pub fn has_news(&mut self) -> bool {
        std::mem::take(&mut self.ledger.has_news) || !self.ledger.finished.is_empty()
    }

    /// Whether the ledger has no call.
    pub fn is_idle(&self) -> bool {
        self.ledger.calls.is_empty()
    }

    /// Whether this rank has ever sent or received.
    pub fn has_been_used(&self) -> bool {
        self.ledger.pairs.iter().any(Option::is_some)
    }

    /// Removes a blocking call that has ended.
    #[inline]
    pub fn take(&mut self, id: CallId) -> Outcome {
        let call = self.ledger.calls.remove(id.index);
        self.ledger.dismantle(call)
    }

    /// Removes a nonblocking call that has ended, if there is one.
    #[inline]
    pub fn take_finished(&mut self) -> Option<Finished> {
        let ledger = &mut self.ledger;
        let mut call = ledger.calls.remove(ledger.finished.pop()?);
        ledger.started -= 1;
        let intent = call.intent();
        let label = ledger.terms[call.terms].options.label.clone();
        let started = call.started.take()?;
        Some(Finished { started, intent, label, outcome: ledger.dismantle(call) })
    }

    /// How many nonblocking calls the ledger has.
    #[inline]
    pub fn started_count(&self) -> usize {
        self.ledger.started
    }

    pub fn started_calls(&self) -> Vec<CallId> {
        let started = self.ledger.calls.iter().filter(|(_, call)| call.started.is_some());
        started.map(|(index, call)| CallId { serial: call.serial, index }).collect()
    }

    /// Shows `visit` what the flight recorder needs to know of each nonblocking call.
    pub fn visit_started(&self, mut visit: impl FnMut(Record, &Intent, Option<&Label>)) {
        for (_, call) in self.ledger.calls.iter() {
            if let Some(started) = &call.started {
                let label = self.ledger.terms[call.terms].options.label.as_ref();
                visit(started.record, &call.intent(), label);
            }
        }
    }

    /// The id of the call at `index`, if that call belongs to the task at `task_address`. The check
    /// is needed because indices are reused.
    pub fn find_started(&self, task_address: usize, index: CallIndex) -> Option<CallId> {
        let call = self.ledger.calls.get(index)?;
        let is_the_same = Arc::as_ptr(&call.started.as_ref()?.task).addr() == task_address;
        is_the_same.then_some(CallId { serial: call.serial, index })
    }

    /// The arguments and options of a call, unless it has been removed.
    pub fn describe(&self, id: CallId) -> Option<(Intent, &Options)> {
        let call = self.ledger.call(id)?;
        Some((call.intent(), &self.ledger.terms[call.terms].options))
    }

    /// The copies on a GPU that `synchronize` must wait for.
    pub fn take_copies(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.ledger.copies)
    }

    /// Makes every call from now on fail with `error`.
    #[cold]
    pub fn refuse_calls(&mut self, error: &Error) {
        self.ledger.failure.get_or_insert(error.clone());
    }

    /// Ends every request with `error`, and refuses later calls. Nothing touches the requests'
    /// buffers after this returns.
    #[cold]
    pub fn shut(&mut self, error: &Error) {
        self.refuse_calls(error);
        self.link.release(error);
        let ledger = &mut self.ledger;
        let unfinished = ledger.requests.iter().filter(|(_, request)| !request.is_done());
        let unfinished: Vec<RequestId> = unfinished.map(|(id, _)| id).collect();
        for id in unfinished {
            if let Stage::Launching(launch) = &ledger.requests[id].stage {
                // Take the buffers away from the backend's thread. If that thread has begun the
                // launch, it holds the lock, so this waits until it has finished.
                lock(&launch.state).buffers.clear();
            }
            ledger.fail(id, error.clone());
        }
        ledger.ballots = Ballots::default();
        ledger.unexpected.clear();
        ledger.waiting = WaitingMessages::default();
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // A long message that did not fit its receive may still be on its way into our memory.
        if self.ledger.pairs.iter().flatten().any(|pair| !pair.inbound.cleared.is_empty()) {
            let error = Error::backend("a communicator was dropped in the middle of a transfer");
            self.link.release(&error);
        }
    }
}

impl Ledger {
    /// The pair of a peer that has been [met](Endpoint::meet).
    #[inline(always)]
    pub fn pair(&mut self, peer: usize) -> &mut Pair {
        pair_in(&mut self.pairs, peer)
    }

    /// Puts `peer` on the list of peers to poll. It stays there until its pair is idle.
    #[inline(always)]
    pub fn activate(&mut self, peer: usize) {
        let pair = pair_in(&mut self.pairs, peer);
        if !pair.is_active && peer != self.rank {
            pair.is_active = true;
            self.active.push(peer);
        }
    }

    /// All ranks but this one.
    pub fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.pairs.len()).filter(|&peer| peer != self.rank)
    }

    /// The call, unless it has been removed.
    #[inline]
    pub fn call(&self, id: CallId) -> Option<&OpenCall> {
        self.calls.get(id.index).filter(|call| call.serial == id.serial)
    }

    /// The call that a request belongs to.
    #[inline(always)]
    pub fn call_of(&mut self, id: RequestId) -> &mut OpenCall {
        &mut self.calls[self.requests[id].call]
    }

    /// The terms of the call that a request belongs to.
    #[inline(always)]
    pub fn terms_of(&self, id: RequestId) -> &Terms {
        &self.terms[self.calls[self.requests[id].call].terms]
    }

    /// The requests of `call`, newest first.
    pub fn requests_of(&self, call: &OpenCall) -> impl Iterator<Item = RequestId> {
        std::iter::successors(call.last, |&id| self.requests[id].earlier)
    }

    /// The line in which a receive waits while it is posted.
    #[inline(always)]
    pub fn line_of(&self, id: RequestId) -> Line {
        let request = &self.requests[id];
        Line { tag: self.calls[request.call].header.tag(), source: request.peer }
    }

    /// Counts a message that has just arrived, and returns its position in the order of arrival.
    #[inline]
    pub fn next_arrival(&mut self) -> u64 {
        self.arrivals += 1;
        self.arrivals
    }

    /// Whether the host may copy to or from a request's buffer now.
    #[inline(always)]
    pub fn is_ready(&mut self, id: RequestId) -> Result<bool> {
        let request = &self.requests[id];
        if request.cursor.on_device().is_none() || request.cursor.total() == 0 {
            return Ok(true);
        }
        self.terms[self.calls[request.call].terms].is_ready()
    }

    /// Adds a request for the transfer at `position` of `call`. `peer` must have been met.
    #[inline(always)]
    pub fn add_request(
        &mut self,
        call: &mut NewCall<'_>,
        position: usize,
        peer: Option<usize>,
        cursor: Cursor,
    ) -> RequestId {
        let index = self.enter(call);
        if let Some(peer) = peer {
            let pair = self.pair(peer);
            if cursor.is_send() {
                pair.sends += 1;
            } else {
                pair.receives += 1;
            }
            self.activate(peer);
        }
        let call = &mut self.calls[index];
        let id = self.requests.insert(Request {
            call: index,
            position: Small::new(position),
            earlier: call.last,
            peer: peer.map(Small::new),
            stage: Stage::Queued,
            cursor,
        });
        call.last = Some(id);
        call.unfinished += 1;
        id
    }

    /// Puts `call` in the ledger, unless it is there already.
    #[inline]
    fn enter(&mut self, call: &mut NewCall<'_>) -> CallIndex {
        if let Some(id) = call.id {
            return id.index;
        }
        self.serial += 1;
        self.started += usize::from(call.started.is_some());
        let terms = self.terms_for(call);
        if call.header.seeks_group() && !call.header.is_captured() {
            // After failed votes on launching messages as one NCCL group, some calls skip the vote.
            // A call that is being captured into a CUDA graph never skips it.
            let may_seek_group = self.ballots.admit();
            if !may_seek_group {
                call.header.stop_seeking_group();
            }
        }
        let index = self.calls.insert(OpenCall {
            serial: self.serial,
            header: call.header,
            operation: call.intent.operation,
            src: call.intent.src.map(Small::new),
            dst: call.intent.dst.map(Small::new),
            terms,
            has_sends: call.has_sends,
            has_receives: call.has_receives,
            last: None,
            // `seal` subtracts this 1, so the call cannot end while it is being posted.
            unfinished: 1,
            has_moved: false,
            details: None,
            started: call.started.take(),
        });
        call.id = Some(CallId { serial: self.serial, index });
        index
    }

    /// Finds or adds the terms for `call`, and counts the call as one of their users.
    #[inline]
    fn terms_for(&mut self, call: &mut NewCall<'_>) -> Id<Terms> {
        let id = match self.latest_terms {
            Some(latest) if self.terms[latest].suit(call) => latest,
            _ => self.add_terms(call),
        };
        self.terms[id].calls += 1;
        id
    }

    /// Adds new terms with the options of `call`. If they use no stream, later calls may share
    /// them.
    #[inline(never)]
    fn add_terms(&mut self, call: &mut NewCall<'_>) -> Id<Terms> {
        let given_stream = call.options.stream.as_ref();
        let placement = match given_stream {
            // `IS_BUILT` is true if this build of the library supports GPUs.
            Some(stream) if IS_BUILT => Placement::Stream(stream.clone()),
            _ => self.placement.clone(),
        };
        let uses_a_stream = given_stream.is_some() || call.ready.is_some();
        // Another thread may move the message, so the stream must mean the same on every thread.
        let stream = given_stream.map(Stream::for_any_thread);
        let id = self.terms.insert(Terms {
            options: Options { stream, ..call.options.clone() },
            placement,
            may_go_direct: call.may_go_direct,
            keeps_receipts: call.keeps_receipts,
            ready: call.ready.take(),
            calls: 0,
        });
        // Terms that hold a stream or an event must be freed as soon as their call ends, so they
        // never become `latest_terms`.
        if !uses_a_stream {
            let previous = self.latest_terms.replace(id);
            if let Some(previous) = previous {
                self.drop_terms_if_unused(previous);
            }
        }
        id
    }

    #[inline]
    fn drop_terms_if_unused(&mut self, id: Id<Terms>) {
        if self.terms[id].calls == 0 && self.latest_terms != Some(id) {
            self.terms.remove(id);
        }
    }

    /// Ends a request, and releases its buffer. The caller must already have removed the request
    /// from its pair's queues.
    #[inline]
    pub fn complete(&mut self, id: RequestId) {
        if self.requests[id].is_posted() {
            let line = self.line_of(id);
            self.posted.remove(&mut self.requests, line, id);
        }
        let request = &mut self.requests[id];
        request.stage = Stage::Done;
        request.cursor.release();
        if let Some(peer) = request.peer() {
            let pair = pair_in(&mut self.pairs, peer);
            if request.is_send() {
                pair.sends -= 1;
            } else {
                pair.receives -= 1;
            }
        }
        let call = request.call;
        self.count_down(call);
    }

    /// As [`complete`](Self::complete), with an error for the request's call.
    #[cold]
    pub fn fail(&mut self, id: RequestId, error: Error) {
        let is_send = self.requests[id].is_send();
        let details = self.call_of(id).details();
        details.error.get_or_insert(error);
        details.has_failed_send |= is_send;
        self.complete(id);
    }

    /// Subtracts 1 from a call's `unfinished`. If that ends the call, arranges for its task or its
    /// waiting thread to be told.
    #[inline(always)]
    fn count_down(&mut self, index: CallIndex) {
        let call = &mut self.calls[index];
        call.unfinished -= 1;
        call.has_moved = true;
        if call.unfinished > 0 {
            return;
        }
        if call.started.is_some() {
            self.finished.push(index);
        } else if self.calls.len() > 1 {
            // There are other calls, so this poll may be on another call's thread. The thread that
            // waits for this blocking call may be asleep, and must be woken.
            self.has_news = true;
        }
    }

    /// Frees the requests and terms of a call that has been removed, and returns its outcome.
    #[inline(always)]
    fn dismantle(&mut self, call: OpenCall) -> Outcome {
        let mut outcome = Outcome { details: call.details, ..Outcome::default() };
        if let Some(last) = call.last {
            let last = &self.requests[last];
            outcome.volume = last.cursor.volume();
            outcome.source = last.peer();
        }
        if let Some(details) = &outcome.details {
            outcome.volume = details.volume.unwrap_or(outcome.volume);
            if details.error.is_some() {
                outcome.source = None;
            }
        }
        let mut next = call.last;
        while let Some(id) = next {
            next = self.requests.remove(id).earlier;
        }
        self.terms[call.terms].calls -= 1;
        self.drop_terms_if_unused(call.terms);
        outcome
    }
}

/// As [`Ledger::pair`], for a caller that borrows other parts of the ledger too.
#[inline(always)]
pub(super) fn pair_in(pairs: &mut [Option<Box<Pair>>], peer: usize) -> &mut Pair {
    pairs[peer].as_mut().expect("a peer is met before its pair is used")
}
