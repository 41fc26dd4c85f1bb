//! What an endpoint knows of its calls' ballots. `grouping` describes a ballot, and runs it.

use std::collections::BTreeMap;
use std::time::Instant;

use super::frame::{Edge, Vote};
use super::request::{CallIndex, RequestId};
use crate::backend::{Place, Timestamp};

/// The most calls in one ballot. The number of frames grows with the square of the number of calls.
const MOST_VOTES: usize = 64;

/// After `n` ballots in a row have failed, the next 2^`n` calls seek no group. This is the largest
/// `n`.
const MOST_FAILURES: u32 = 10;

/// The ballots of one endpoint.
#[derive(Default)]
pub(super) struct Ballots {
    pub by_call: BTreeMap<CallIndex, Ballot>,
    /// The call that each edge belongs to. The key is the peer and the edge.
    pub by_edge: BTreeMap<(usize, Edge), CallIndex>,
    /// How many ballots in a row have been given up.
    failures: u32,
    /// How many more calls are to seek no group, because of those failures.
    pause: u32,
}

/// What one call knows of its ballot.
pub(super) struct Ballot {
    pub opened: Instant,
    /// The request for each edge. The key is the peer and the edge.
    pub edges: BTreeMap<(usize, Edge), RequestId>,
    /// The votes so far, each with the edge on which it came, or `None` for this call's own vote.
    pub votes: Vec<(Vote, Option<(usize, Edge)>)>,
    /// How many of `votes` have been passed on.
    pub passed_on: usize,
    /// This call's proposal, once it has voted.
    pub place: Option<Box<dyn Place>>,
    /// True once this call has all votes, and has closed its edges.
    pub is_carried: bool,
}

impl Ballots {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.by_call.is_empty()
    }

    /// Returns whether a new call may seek a group, and counts the call against any pause. Without
    /// pauses, a program whose ballots keep failing would wait out the patience in every step.
    pub fn admit(&mut self) -> bool {
        if self.pause == 0 {
            return true;
        }
        self.pause -= 1;
        false
    }

    /// Notes that a ballot has ended in the launch of a group.
    pub fn note_success(&mut self) {
        self.failures = 0;
    }

    /// Notes that a call has withdrawn from its ballot, and begins a pause.
    pub fn note_failure(&mut self) {
        self.failures = MOST_FAILURES.min(self.failures + 1);
        self.pause = 1 << self.failures;
    }

    fn of_edge(&mut self, peer: usize, edge: Edge) -> Option<&mut Ballot> {
        self.by_call.get_mut(self.by_edge.get(&(peer, edge))?)
    }

    /// Stores a vote that has come on `edge`. The vote is ignored if it is known already, if the
    /// ballot is full, or if the call has withdrawn.
    pub fn read_vote(&mut self, peer: usize, edge: Edge, vote: Vote) {
        if let Some(ballot) = self.of_edge(peer, edge)
            && ballot.votes.len() <= MOST_VOTES
            && ballot.votes.iter().all(|(known, _)| *known != vote)
        {
            ballot.votes.push((vote, Some((peer, edge))));
        }
    }

    pub fn remove(&mut self, call: CallIndex) -> Option<Ballot> {
        let ballot = self.by_call.remove(&call)?;
        for key in ballot.edges.keys() {
            self.by_edge.remove(key);
        }
        Some(ballot)
    }
}

impl Ballot {
    /// Whether this call has voted, and has the votes of all linked calls. Each edge's hash is in
    /// two votes, so the XOR over all the votes is 0.
    pub fn has_all_votes(&self) -> bool {
        self.place.is_some() && self.votes.iter().fold(0, |sum, (vote, _)| sum ^ vote.edges) == 0
    }

    /// Whether the calls cannot form one launch, whatever votes are still to come. That is so if
    /// there are too many voters, or if one rank has voted twice: its two calls would be two
    /// groups.
    pub fn is_hopeless(&self) -> bool {
        let mut voters: Vec<u32> = self.votes.iter().map(|(vote, _)| vote.rank).collect();
        voters.sort_unstable();
        voters.dedup();
        voters.len() < self.votes.len() || voters.len() > MOST_VOTES
    }

    pub fn latest_proposal(&self) -> Timestamp {
        self.votes.iter().map(|(vote, _)| vote.timestamp).max().unwrap_or_default()
    }
}
