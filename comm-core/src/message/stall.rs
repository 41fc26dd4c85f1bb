//! What a call is waiting for: whether that can still come, and the words for when it has not.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::endpoint::State;
use super::request::{Request, Stage};
use super::{Call, CallId, Endpoint};
use crate::base::{Error, Result};
use crate::record::{Intent, Label, Options};
use crate::wait::ExitReason;

/// How many tags an error lists.
const TAGS_SHOWN: usize = 8;

/// The peers that have left, and whose frames have all been read.
pub(crate) type Departed = BTreeMap<usize, ExitReason>;

/// A call that is not moving.
pub(crate) struct Stalled {
    pub id: CallId,
    pub intent: Intent,
    pub options: Options,
    /// The ranks that could end it.
    pub peers: Vec<usize>,
    pub note: Option<String>,
}

/// What a look at the started calls found.
#[derive(Default)]
pub(crate) struct Survey {
    pub longest: Duration,
    /// The least time that any has left.
    pub time_left: Option<Duration>,
    /// The earliest that has not moved since the last look.
    pub stalled: Option<(CallId, Intent, Option<Label>)>,
    pub overdue: Option<Stalled>,
    /// The first of those that are due for a warning.
    pub slow: Option<Stalled>,
}

impl State {
    fn unfinished(&self, call: &Call) -> impl Iterator<Item = &Request> {
        let all = std::iter::successors(call.last, |&id| self.requests[id].earlier);
        all.map(|id| &self.requests[id]).filter(|request| !matches!(request.stage, Stage::Done))
    }

    fn needs_peer(&self, request: &Request) -> bool {
        match request.stage {
            Stage::Matched(message) => !self.unexpected[message].is_here(),
            Stage::Launching(_) | Stage::Done => false,
            _ => true,
        }
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.pairs.len()).filter(|&peer| peer != self.rank)
    }

    /// Fills `peers`, in order.
    fn peers_of<'a>(&self, requests: impl Iterator<Item = &'a Request>, peers: &mut Vec<usize>) {
        peers.clear();
        for request in requests.filter(|request| self.needs_peer(request)) {
            let Some(peer) = request.peer else {
                peers.clear();
                return peers.extend(self.others());
            };
            peers
                .extend(Some(peer).filter(|peer| *peer != self.rank && peers.last() != Some(peer)));
        }
        peers.sort_unstable();
        peers.dedup();
    }

    /// A number that changes when the messages ahead of this call's move.
    fn mark(&self, call: &Call) -> u64 {
        let mark = |request: &Request| {
            let pair = request.peer.and_then(|peer| self.pairs[peer].as_ref());
            match request.stage {
                Stage::Posted(key) => self.matching.head_of_line(key),
                Stage::Offered(_) => {
                    pair.and_then(|it| it.out.offered.keys().next().copied()).unwrap_or(0)
                }
                _ => pair.map_or(0, |pair| pair.moves),
            }
        };
        self.unfinished(call).map(mark).fold(0, u64::wrapping_add)
    }

    /// Why `peer` will send no more messages, if that is so.
    fn silence(&self, peer: usize, departed: &Departed) -> Option<ExitReason> {
        let is_closing = match &self.pairs[peer] {
            _ if peer == self.rank => self.is_closing,
            pair => pair.as_ref().is_some_and(|pair| pair.into.is_closing),
        };
        departed
            .get(&peer)
            .cloned()
            .or_else(|| is_closing.then(|| ExitReason::orderly("it is exiting")))
    }

    /// A receive from any rank has lost those that have failed, or else all once none is left.
    fn lost_to_wildcards(&self, departed: &Departed) -> Vec<(usize, ExitReason)> {
        let failed = departed.iter().filter(|(_, reason)| !reason.is_orderly);
        let failed: Vec<_> = failed.map(|(peer, reason)| (*peer, reason.clone())).collect();
        let senders = self.others().chain((self.pairs.len() == 1).then_some(self.rank));
        let silent = || senders.map(|peer| Some((peer, self.silence(peer, departed)?))).collect();
        Some(failed).filter(|failed| !failed.is_empty()).or_else(silent).unwrap_or_default()
    }

    /// Why a request with one peer can no longer finish, if that is so.
    fn loss(&self, request: &Request, departed: &Departed) -> Option<(usize, ExitReason)> {
        let peer = request.peer.filter(|_| self.needs_peer(request))?;
        let is_closed = self.pairs[peer].as_ref().is_some_and(|pair| pair.into.is_closed);
        let reason = match request.stage {
            Stage::Posted(_) => self.silence(peer, departed),
            Stage::Offered(_) if is_closed => self.silence(peer, departed),
            _ => departed.get(&peer).cloned(),
        };
        Some((peer, reason?))
    }

    fn lost_to(
        &self,
        call: &Call,
        departed: &Departed,
        any: &[(usize, ExitReason)],
    ) -> Vec<(usize, ExitReason)> {
        let mut lost = Departed::new();
        for request in self.unfinished(call) {
            match request.peer {
                Some(_) => lost.extend(self.loss(request, departed)),
                None => lost.extend(any.iter().cloned()),
            }
        }
        lost.into_iter().collect()
    }

    fn stalled(&self, index: usize) -> Stalled {
        let call = &self.calls[index];
        let mut peers = Vec::new();
        self.peers_of(self.unfinished(call), &mut peers);
        let (id, note) = (CallId { serial: call.serial, index }, self.note(call));
        Stalled { id, intent: call.intent, options: call.options.clone(), peers, note }
    }

    /// The likely cause of a stall.
    fn note(&self, call: &Call) -> Option<String> {
        let posted = self.unfinished(call).filter(|it| matches!(it.stage, Stage::Posted(_)));
        let sources: BTreeSet<_> = posted.map(|request| request.peer).collect();
        let from_them = |&(tag, source): &(u64, usize)| {
            tag <= u32::MAX.into() && (sources.contains(&None) || sources.contains(&Some(source)))
        };
        let tags: BTreeSet<_> =
            self.matching.messages().filter(from_them).map(|(tag, _)| tag).collect();
        let mut shown: Vec<_> = tags.iter().take(TAGS_SHOWN).map(u64::to_string).collect();
        shown.extend(
            (tags.len() > TAGS_SHOWN).then(|| format!("and {} more", tags.len() - TAGS_SHOWN)),
        );
        let waiting = (!tags.is_empty()).then(|| {
            let (wanted, noun) = (call.intent.tag, if tags.len() == 1 { "tag" } else { "tags" });
            format!(
                "this receive has tag {wanted}, and messages are waiting with {noun} {}",
                shown.join(", ")
            )
        });
        let mut sends = self.unfinished(call).filter(|request| request.is_send);
        let advice = sends.next().map(|_| {
            "a send may wait for its receive, so start the receive first, or use one send_recv or exchange"
        });
        let notes: Vec<_> = waiting.as_deref().into_iter().chain(advice).collect();
        (!notes.is_empty()).then(|| notes.join("; "))
    }
}

impl Endpoint {
    pub fn stalled(&mut self, id: CallId) -> Option<Stalled> {
        self.state.call(id).is_some().then(|| self.state.stalled(id.index))
    }

    /// See [`State::mark`].
    pub fn mark(&self, id: CallId) -> u64 {
        self.state.calls.get(id.index).map_or(0, |call| self.state.mark(call))
    }

    /// The ranks that a call is waiting for or, with `None`, that any is.
    pub fn awaited(&mut self, id: Option<CallId>) -> Vec<usize> {
        let (mut peers, state) = (std::mem::take(&mut self.state.spare_peers), &self.state);
        match id.and_then(|id| state.calls.get(id.index)) {
            Some(call) => state.peers_of(state.unfinished(call), &mut peers),
            None => state.peers_of(state.requests.iter().map(|(_, request)| request), &mut peers),
        }
        peers
    }

    /// Takes back what `awaited` gave, so that a wait allocates nothing.
    pub fn recycle(&mut self, peers: Vec<usize>) {
        self.state.spare_peers = peers;
    }

    /// Reads what these peers sent before they left.
    pub fn read_last_frames(&mut self, departed: &Departed) -> Result<()> {
        self.check_usable()?;
        for &peer in departed.keys() {
            self.meet(peer);
            while self.read(Some(peer))? {}
        }
        self.poll().map(drop)
    }

    /// The ranks that a blocking call has lost.
    pub fn lost(&self, id: CallId, departed: &Departed) -> Vec<(usize, ExitReason)> {
        let state = &self.state;
        let any = if state.matching.wildcards > 0 {
            state.lost_to_wildcards(departed)
        } else {
            Vec::new()
        };
        state
            .calls
            .get(id.index)
            .map(|call| state.lost_to(call, departed, &any))
            .unwrap_or_default()
    }

    /// Ends the started calls that have lost a peer, each with the error that `describe` makes.
    ///
    /// A receive whose senders have left in good order may yet be cancelled, those senders may be waiting for
    /// its call's sends, and a rank that is exiting has other messages to finish. So those end alone.
    /// For any other, the error is final.
    pub fn end_stranded(
        &mut self,
        departed: &Departed,
        describe: impl Fn(&Intent, &Options, Vec<(usize, ExitReason)>) -> Error,
    ) -> Result<()> {
        let any = self.state.lost_to_wildcards(departed);
        for id in self.started_calls() {
            let (state, call) = (&self.state, &self.state.calls[id.index]);
            let lost = state.lost_to(call, departed, &any);
            if lost.is_empty() {
                continue;
            }
            let is_unmatched = |&id: &usize| match state.requests[id].stage {
                Stage::Posted(_) => true,
                Stage::Offered(_) | Stage::Queued => state.is_closing,
                _ => false,
            };
            let is_lost = |&id: &usize| match &state.requests[id] {
                Request { peer: None, stage: Stage::Posted(_), .. } => !any.is_empty(),
                request => state.loss(request, departed).is_some(),
            };
            let requests = std::iter::successors(call.last, |&id| state.requests[id].earlier);
            let stranded: Vec<usize> = requests.filter(is_lost).collect();
            let ends_alone = lost.iter().all(|(_, reason)| reason.is_orderly)
                && stranded.iter().all(is_unmatched);
            let error = describe(&call.intent, &call.options, lost);
            if !ends_alone {
                self.state.calls[id.index].outcome.error = Some(error.clone());
                return Err(error);
            } else if self.unmatched_receive(id).is_some() {
                self.withdraw(id, Some(error.clone()));
            } else {
                stranded.into_iter().rev().for_each(|id| self.abandon(id, &error));
            }
            self.state.orphans.insert(id, error);
        }
        Ok(())
    }

    /// Ends a request that has not matched.
    fn abandon(&mut self, id: usize, error: &Error) {
        match self.state.requests[id] {
            Request { peer: Some(peer), stage: Stage::Offered(number), .. } => {
                self.state.pair(peer).out.offered.remove(&number);
            }
            Request { peer: Some(peer), stage: Stage::Queued, .. } => {
                let queued = &mut self.state.pair(peer).out.queued;
                queued.iter().position(|&other| other == id).map(|at| queued.remove(at));
            }
            _ => {}
        }
        self.state.fail(id, error.clone());
    }

    /// Adds `elapsed` to the stall of each started call that has not moved.
    pub fn survey(&mut self, elapsed: Duration) -> Survey {
        let mut survey = Survey::default();
        let mut calls = self.started_calls();
        calls.sort_unstable();
        for id @ CallId { index, .. } in calls {
            let (state, call) = (&self.state, &self.state.calls[index]);
            // The receives ahead of it keep their own deadlines.
            let is_behind = |it: &Request| matches!(it.stage, Stage::Posted(key) if state.matching.head_of_line(key) != key.2);
            let (mark, is_behind) = (state.mark(call), state.unfinished(call).all(is_behind));
            let Call {
                started: Some(started), has_moved, intent, options, unfinished: 1.., ..
            } = &mut self.state.calls[index]
            else {
                continue;
            };
            let has_moved =
                std::mem::take(has_moved) | (std::mem::replace(&mut started.mark, mark) != mark);
            let stalled = started
                .stalled
                .filter(|_| !has_moved && !is_behind)
                .map_or(Duration::ZERO, |it| it + elapsed);
            started.stalled = Some(stalled);
            let left = options.timeout.map(|timeout| timeout.saturating_sub(stalled));
            let is_slow = options.warn_after.is_some_and(|after| stalled >= after);
            let is_newly_slow = !std::mem::replace(&mut started.has_warned, is_slow) && is_slow;
            if !stalled.is_zero() {
                survey.stalled.get_or_insert_with(|| (id, *intent, options.label.clone()));
            }
            survey.longest = survey.longest.max(stalled);
            survey.time_left = survey.time_left.into_iter().chain(left).min();
            if left == Some(Duration::ZERO) {
                survey.overdue.get_or_insert_with(|| self.state.stalled(index));
            } else if is_newly_slow {
                survey.slow.get_or_insert_with(|| self.state.stalled(index));
            }
        }
        survey
    }

    /// Fails with a started call's `error`, unless that call has moved since it was found to be overdue.
    pub fn time_out(&mut self, id: CallId, error: Error) -> Result<()> {
        self.poll()?;
        let call = self.state.call(id).filter(|call| call.unfinished > 0 && !call.has_moved);
        call.map_or(Ok(()), |call| Err(call.outcome.error.insert(error).clone()))
    }

    pub fn is_closing(&self) -> bool {
        self.state.is_closing
    }

    /// This rank is exiting, and will make no more calls. It tells the peers that it waits for, and answers
    /// those that wait for it.
    pub fn close(&mut self) {
        self.state.is_closing = true;
        let is_closing =
            |&peer: &usize| self.state.pairs[peer].as_ref().is_some_and(|it| it.into.is_closing);
        let peers: Vec<_> = self.state.others().filter(is_closing).collect();
        for peer in peers.into_iter().chain(self.awaited(None)) {
            self.meet(peer);
            self.state.close_pair(peer);
        }
    }
}
