//! Launches the messages of one call as a single group, so that they overlap on the GPU.
//!
//! NCCL runs the messages of a group in an order of its own, and connects to all the group's peers
//! together. So a message may be in a group on one rank only if it is in a group on the other rank
//! too, and both groups must have the same place in the order of launches. The second group may
//! have messages with yet more ranks. All the calls that are linked in this way hold a *ballot*:
//!
//! 1. A call *seeks a group* if it has several messages that can go straight from GPU to GPU. When
//!    two such calls match, the receiver answers the offer with `Join`. That message is an *edge*.
//! 2. Once all of a call's messages have matched, it *votes*: it proposes a place. Every vote is
//!    passed on along every edge.
//! 3. A vote has the XOR of the hashes of its call's edges, and each edge is in two votes. So a call
//!    has heard from all linked calls when the votes XOR to 0. It launches at the latest proposal.
//! 4. Each end closes each edge with `LastVote`, after the votes that it has passed on.
//!
//! One message may be unable to match until another message has ended. So a call that cannot vote
//! within a time limit, its *patience*, *withdraws*: it sends `LastVote` at once. A call that reads
//! `LastVote` before it has all the votes withdraws too. Then no call can get all the votes, so no
//! call launches a group. The messages go one by one, as `direct` describes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::ballot::Ballot;
use super::call::DirectAccess;
use super::frame::{Control, Edge, Vote};
use super::ledger::{Endpoint, Ledger, pair_in};
use super::request::{CallIndex, Proposal, Request, RequestId, Stage};
use crate::base::{Result, mix};

/// How long a call holds back its matched messages while it waits for its other messages to match.
const PATIENCE: Duration = Duration::from_millis(100);
/// The patience while a CUDA graph is captured. It is longer, since every replay repeats the
/// outcome.
const CAPTURE_PATIENCE: Duration = Duration::from_secs(2);

/// A hash of the edge between `rank` and `peer`. Both ranks compute the same value.
fn hash(rank: usize, peer: usize, edge: Edge) -> u64 {
    let (sender, receiver) = if edge.is_send { (rank, peer) } else { (peer, rank) };
    mix(mix(mix(1, sender as u64), receiver as u64), edge.number)
}

impl Endpoint {
    /// Whether any call has a ballot. If so, a waiting thread must keep polling, since no frame
    /// arrives to wake it when the call's patience runs out.
    pub fn has_ballots(&self) -> bool {
        !self.ledger.ballots.is_empty()
    }
}

impl Ledger {
    /// Makes the request `id` an edge of its call's ballot.
    pub(super) fn add_edge(&mut self, id: RequestId, peer: usize, edge: Edge) {
        self.requests[id].stage = Stage::Voting { is_closed: false };
        let call = self.requests[id].call;
        self.ballots.by_edge.insert((peer, edge), call);
        let ballot = self.ballots.by_call.entry(call).or_insert_with(|| Ballot {
            opened: Instant::now(),
            edges: BTreeMap::new(),
            votes: Vec::new(),
            passed_on: 0,
            place: None,
            is_carried: false,
        });
        ballot.edges.insert((peer, edge), id);
    }

    /// Handles the `Join` that answers the offer of the send `id`.
    pub(super) fn read_join(&mut self, id: RequestId, peer: usize, number: u64) {
        let edge = Edge { is_send: true, number };
        if self.call_of(id).header.seeks_group() {
            return self.add_edge(id, peer, edge);
        }
        // The call has withdrawn since it made the offer. Put the send back among the offers, and
        // tell the receiver to withdraw too.
        let outbound = &mut self.pair(peer).outbound;
        outbound.offered.insert(number, id);
        outbound.control.push_back(Control::LastVote { edge });
    }

    /// Handles the `LastVote` on an edge. If all the votes are in, it closes the edge. Otherwise
    /// the peer has withdrawn, and so this call withdraws too.
    pub(super) fn read_last_vote(&mut self, peer: usize, edge: Edge) -> Result<()> {
        let Some(&call) = self.ballots.by_edge.get(&(peer, edge)) else { return Ok(()) };
        let ballot = &self.ballots.by_call[&call];
        if !ballot.has_all_votes() || ballot.is_hopeless() {
            // Withdraw now, not at the next poll. The next frame may be a `ClearDirect`, which must
            // find the send back among the offers.
            return self.withdraw_from_ballot(call);
        }
        self.requests[ballot.edges[&(peer, edge)]].stage = Stage::Voting { is_closed: true };
        Ok(())
    }

    /// Takes each ballot as far as it can go. Returns true if any ballot has moved.
    #[inline(never)]
    pub(super) fn advance_ballots(&mut self) -> Result<bool> {
        let calls: Vec<CallIndex> = self.ballots.by_call.keys().copied().collect();
        let mut has_moved = false;
        for call in calls {
            has_moved |= self.advance_ballot(call)?;
        }
        Ok(has_moved)
    }

    /// Takes one ballot through its steps: vote once all the call's messages have matched, pass on
    /// the votes, and launch the group once the peers have closed every edge. Withdraws if the call
    /// cannot vote in time, or the ballot is hopeless. Returns true if anything happened.
    fn advance_ballot(&mut self, call: CallIndex) -> Result<bool> {
        if self.ballots.by_call[&call].place.is_none() {
            if self.has_matched_all(call) {
                self.vote(call)?;
            } else if self.ballots.by_call[&call].opened.elapsed() < self.patience(call) {
                return Ok(false);
            } else {
                return self.withdraw_from_ballot(call).map(|()| true);
            }
        }
        if self.ballots.by_call[&call].is_hopeless() {
            return self.withdraw_from_ballot(call).map(|()| true);
        }
        let has_sent = self.pass_on_votes(call);
        let is_closed =
            |&id: &RequestId| matches!(self.requests[id].stage, Stage::Voting { is_closed: true });
        if !self.ballots.by_call[&call].edges.values().all(is_closed) {
            return Ok(has_sent);
        }
        self.launch_group(call).map(|()| true)
    }

    fn patience(&self, call: CallIndex) -> Duration {
        let call = &self.calls[call];
        let patience = if call.header.is_captured() { CAPTURE_PATIENCE } else { PATIENCE };
        // Other calls are waiting for this call's vote, and must not time out meanwhile.
        match self.terms[call.terms].options.timeout {
            Some(timeout) => patience.min(timeout / 4),
            None => patience,
        }
    }

    /// Whether `call` has been posted in full, and none of its requests can still become an edge.
    fn has_matched_all(&self, call: CallIndex) -> bool {
        let call = &self.calls[call];
        let may_become_edge = |request: &Request| {
            let is_unanswered = matches!(
                request.stage,
                Stage::Queued | Stage::Offered(_) | Stage::Posted(_) | Stage::Matched(_)
            );
            let access = DirectAccess::of(self.device.as_deref(), request.cursor.on_device());
            is_unanswered && access == DirectAccess::Whole && request.peer() != Some(self.rank)
        };
        // Until a call is sealed, its count is one more than its unfinished requests.
        let is_sealed = call.unfinished as usize == self.unfinished(call).count();
        is_sealed && !self.unfinished(call).any(may_become_edge)
    }

    /// Proposes a place for the call's launch, and adds the call's own vote to its ballot.
    fn vote(&mut self, call: CallIndex) -> Result<()> {
        let place = self.device_link()?.propose();
        // The vote covers the present edges only, so the call must gain no more.
        self.calls[call].header.stop_seeking_group();
        let rank = self.rank;
        let Some(ballot) = self.ballots.by_call.get_mut(&call) else { return Ok(()) };
        let edges = ballot.edges.keys().fold(0, |sum, &(peer, edge)| sum ^ hash(rank, peer, edge));
        ballot.votes.push((Vote { rank: rank as u32, timestamp: place.timestamp(), edges }, None));
        ballot.place = Some(place);
        Ok(())
    }

    /// Sends each new vote along every edge but the one that it came on, and closes the edges once
    /// all votes are in. Returns true if there was anything to send.
    fn pass_on_votes(&mut self, call: CallIndex) -> bool {
        let Some(ballot) = self.ballots.by_call.get_mut(&call) else { return false };
        if ballot.is_carried || ballot.passed_on == ballot.votes.len() {
            return false;
        }
        ballot.is_carried = ballot.has_all_votes();
        for &(peer, edge) in ballot.edges.keys() {
            let control = &mut pair_in(&mut self.pairs, peer).outbound.control;
            for &(vote, source) in &ballot.votes[ballot.passed_on..] {
                if source != Some((peer, edge)) {
                    control.push_back(Control::Vote { edge, vote });
                }
            }
            if ballot.is_carried {
                control.push_back(Control::LastVote { edge });
            }
        }
        ballot.passed_on = ballot.votes.len();
        self.calls[call].has_moved = true;
        true
    }

    /// Ends a successful ballot, and launches all its edges at the latest proposed place.
    fn launch_group(&mut self, call: CallIndex) -> Result<()> {
        let Some(mut ballot) = self.ballots.remove(call) else { return Ok(()) };
        let Some(place) = ballot.place.take() else { return Ok(()) };
        self.ballots.note_success();
        // The edges are sorted by number, so both ends list a pair's messages in the same order.
        let requests: Vec<RequestId> = ballot.edges.values().copied().collect();
        self.launch(&requests, Proposal { place, is_whole: true }, ballot.latest_proposal())
    }

    /// Gives up on a group for `call`. Each of its edges becomes an ordinary message again.
    fn withdraw_from_ballot(&mut self, call: CallIndex) -> Result<()> {
        let Some(ballot) = self.ballots.remove(call) else { return Ok(()) };
        self.ballots.note_failure();
        self.calls[call].header.stop_seeking_group();
        self.calls[call].has_moved = true;
        for ((peer, edge), request) in ballot.edges {
            self.pair(peer).outbound.control.push_back(Control::LastVote { edge });
            if edge.is_send {
                self.requests[request].stage = Stage::Offered(edge.number);
                self.pair(peer).outbound.offered.insert(edge.number, request);
            } else {
                self.propose_place(request, edge.number, true)?;
            }
        }
        Ok(())
    }
}
