//! Which ranks a call is waiting for, and what happens to the call when one of those ranks leaves.

use std::collections::BTreeMap;

use super::call::{CallId, OpenCall};
use super::ledger::{Endpoint, Ledger};
use super::request::{Request, RequestId, Stage};
use crate::base::{Error, Result};
use crate::record::Subject;
use crate::wait::ExitReason;

/// Ranks that have left, each with its reason.
pub(crate) type Departed = BTreeMap<usize, ExitReason>;

impl Endpoint {
    /// The other ranks that a call is waiting for, in order. Give the list to
    /// [`recycle`](Self::recycle) afterwards.
    pub fn awaited_by(&mut self, id: CallId) -> Vec<usize> {
        let mut peers = std::mem::take(&mut self.ledger.spare_peers);
        peers.clear();
        if let Some(call) = self.ledger.call(id) {
            self.ledger.list_awaited(call, &mut peers);
        }
        peers
    }

    /// Takes back the list from `awaited_by`, so that a wait allocates nothing.
    pub fn recycle(&mut self, peers: Vec<usize>) {
        self.ledger.spare_peers = peers;
    }

    /// The other ranks that some unfinished request sends to or may receive from.
    pub fn awaited_by_any(&self) -> Vec<usize> {
        let ledger = &self.ledger;
        let has_requests = |peer: usize| {
            ledger.pairs[peer].as_ref().is_some_and(|pair| pair.sends + pair.receives > 0)
        };
        ledger
            .others()
            .filter(|&peer| ledger.posted.has_wildcards() || has_requests(peer))
            .collect()
    }

    /// Reads the frames that these peers sent before they left. A call must not fail for a lost
    /// peer before this, since those frames may complete the call.
    pub fn read_last_frames(&mut self, departed: &Departed) -> Result<()> {
        self.check_usable()?;
        for &peer in departed.keys() {
            self.meet(peer);
            while self.read(Some(peer))? {}
        }
        self.poll()?;
        Ok(())
    }

    /// The departed ranks without which a blocking call can never end.
    pub fn lost_by(&self, id: CallId, departed: &Departed) -> Departed {
        let Some(call) = self.ledger.call(id) else { return Departed::new() };
        self.ledger.lost_by(call, departed, &self.ledger.lost_by_wildcards(departed))
    }

    /// Ends the nonblocking calls that have lost a peer. `describe` makes the error for each call.
    ///
    /// Usually the error is also returned, and so ends the communicator. But if the peers have left
    /// in good order and the affected requests have not matched, only those requests fail. The
    /// communicator goes on because the user may still cancel such a receive, and because an
    /// exiting rank has other messages to finish.
    pub fn end_stranded(
        &mut self,
        departed: &Departed,
        describe: impl Fn(Subject<'_>, Departed) -> Error,
    ) -> Result<()> {
        let is_any_exiting = (0..self.ledger.pairs.len()).any(|peer| self.ledger.is_exiting(peer));
        if departed.is_empty() && !is_any_exiting {
            return Ok(());
        }
        let lost_by_wildcards = self.ledger.lost_by_wildcards(departed);
        for id in self.started_calls() {
            let ledger = &self.ledger;
            let call = &ledger.calls[id.index];
            let lost = ledger.lost_by(call, departed, &lost_by_wildcards);
            if lost.is_empty() {
                continue;
            }
            let is_stranded = |&id: &RequestId| match &ledger.requests[id] {
                request if request.peer.is_some() => ledger.loss(request, departed).is_some(),
                request => request.is_posted() && !lost_by_wildcards.is_empty(),
            };
            let stranded: Vec<RequestId> = ledger.requests_of(call).filter(is_stranded).collect();
            let ends_alone = lost.values().all(|reason| reason.is_orderly)
                && stranded.iter().all(|&request| ledger.can_be_abandoned(request));
            let label = ledger.terms[call.terms].options.label.as_ref();
            let error = describe(Subject(&call.intent(), label), lost);
            if !ends_alone {
                self.ledger.calls[id.index].details().error = Some(error.clone());
                return Err(error);
            }
            self.ledger.orphan(id, &stranded, error);
        }
        Ok(())
    }

    /// The error of the earliest *orphan*: a call that failed because its peer left in good order,
    /// and that the user has not cancelled.
    pub fn first_orphan(&self) -> Option<Error> {
        self.ledger.orphans.values().next().cloned()
    }

    /// The user has cancelled or dropped this call, so `synchronize` is not to report its error.
    pub fn forget_orphan(&mut self, id: CallId) {
        self.ledger.orphans.remove(&id);
    }
}

impl Ledger {
    /// The requests of `call` that have not ended, newest first.
    pub(super) fn unfinished(&self, call: &OpenCall) -> impl Iterator<Item = &Request> {
        let requests = self.requests_of(call).map(|id| &self.requests[id]);
        requests.filter(|request| !request.is_done())
    }

    /// Whether a request cannot end unless its peer does something more.
    fn needs_peer(&self, request: &Request) -> bool {
        match request.stage {
            Stage::Matched(message) => !self.unexpected[message].is_here(),
            Stage::Launching(_) => {
                let pair = request.peer().and_then(|peer| self.pairs[peer].as_ref());
                pair.is_some_and(|pair| !pair.has_delivered_controls())
            }
            Stage::Voting { is_closed: true } | Stage::Done => false,
            _ => true,
        }
    }

    /// Fills the empty list `peers` with the other ranks that `call` is waiting for, in order.
    pub(super) fn list_awaited(&self, call: &OpenCall, peers: &mut Vec<usize>) {
        for request in self.unfinished(call).filter(|request| self.needs_peer(request)) {
            let Some(peer) = request.peer() else {
                peers.clear();
                peers.extend(self.others());
                return;
            };
            if peer != self.rank && peers.last() != Some(&peer) {
                peers.push(peer);
            }
        }
        peers.sort_unstable();
        peers.dedup();
    }

    /// The reason why `peer` will send no more messages, or `None` if it still may.
    fn silence(&self, peer: usize, departed: &Departed) -> Option<ExitReason> {
        match departed.get(&peer) {
            Some(reason) => Some(reason.clone()),
            None => self.is_exiting(peer).then(|| ExitReason::orderly("it is exiting")),
        }
    }

    /// The lost ranks, for a receive from any rank. If some ranks have failed, these are the lost
    /// ranks. Otherwise no rank is lost until every possible sender has left or is exiting, and
    /// then all the senders are.
    fn lost_by_wildcards(&self, departed: &Departed) -> Departed {
        if !self.posted.has_wildcards() {
            return Departed::new();
        }
        let mut failed = departed.clone();
        failed.retain(|_, reason| !reason.is_orderly);
        if !failed.is_empty() {
            return failed;
        }
        let is_alone = self.pairs.len() == 1;
        let senders = (0..self.pairs.len()).filter(|&peer| peer != self.rank || is_alone);
        let all_silent: Option<Departed> =
            senders.map(|peer| Some((peer, self.silence(peer, departed)?))).collect();
        // `None` means that some rank may still send, so no rank is lost.
        all_silent.unwrap_or_default()
    }

    /// The reason why a request with a known peer can never end, or `None` if it still can.
    fn loss(&self, request: &Request, departed: &Departed) -> Option<ExitReason> {
        let peer = request.peer().filter(|_| self.needs_peer(request))?;
        match request.stage {
            Stage::Posted(_) => self.silence(peer, departed),
            Stage::Offered(_) if self.has_closed(peer) => self.silence(peer, departed),
            _ => departed.get(&peer).cloned(),
        }
    }

    /// The ranks without which `call` can never end. `lost_by_wildcards` is the result of the
    /// function of that name, which the caller computes once for all calls.
    fn lost_by(
        &self,
        call: &OpenCall,
        departed: &Departed,
        lost_by_wildcards: &Departed,
    ) -> Departed {
        let mut lost = Departed::new();
        for request in self.unfinished(call) {
            let Some(peer) = request.peer() else {
                lost.extend(lost_by_wildcards.clone());
                continue;
            };
            if let Some(reason) = self.loss(request, departed) {
                lost.insert(peer, reason);
            }
        }
        lost
    }

    /// Whether a request can fail while the communicator goes on.
    fn can_be_abandoned(&self, id: RequestId) -> bool {
        match self.requests[id].stage {
            Stage::Posted(_) => true,
            Stage::Offered(_) | Stage::Queued => self.is_closing,
            _ => false,
        }
    }

    /// Fails a call's `stranded` requests, and keeps the error for `synchronize`.
    fn orphan(&mut self, id: CallId, stranded: &[RequestId], error: Error) {
        let is_withdrawn = self.lone_posted_receive(id).is_some();
        let details = self.calls[id.index].details();
        details.is_withdrawn = is_withdrawn;
        details.orphan = Some(id);
        for &request in stranded.iter().rev() {
            self.abandon(request, error.clone());
        }
        self.orphans.insert(id, error);
    }

    /// Fails a request that has not matched.
    fn abandon(&mut self, id: RequestId, error: Error) {
        let request = &self.requests[id];
        match (request.peer(), &request.stage) {
            (Some(peer), &Stage::Offered(number)) => {
                self.pair(peer).outbound.offered.remove(&number);
            }
            (Some(peer), Stage::Queued) => {
                let queued = &mut self.pair(peer).outbound.queued;
                if let Some(position) = queued.iter().position(|&other| other == id) {
                    queued.remove(position);
                }
            }
            _ => {}
        }
        self.fail(id, error);
    }
}
