//! Finds the ranks that have not entered a collective, with no connection but those to neighbours.
//!
//! If every waiting rank asked every other, a large group would need n² connections. So one rank
//! sends a roll call to its neighbours, and each rank passes it on once. Only the absent answer,
//! and their answers spread in the same way.
//!
//! A rank that is stopped cannot answer. But its neighbours expect it to pass the roll call on to
//! them, and they report it when it does not. If it was only slow, its own answer then replaces
//! that report.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::packet::{Notice, RollCallId, Status};
use super::roster::Roster;
use crate::network::Network;

/// How long a neighbour has to pass a roll call on.
pub const SILENCE: Duration = Duration::from_millis(400);

/// A rank that wants a roll call reuses the latest one if it is younger than this.
const FRESH: Duration = Duration::from_millis(500);

/// A roll call records at most this many absent ranks, because every rank passes each answer on to
/// all its neighbours.
const MAX_ANSWERS: usize = 64;

/// The latest roll call that this rank has heard of.
pub struct RollCall {
    id: RollCallId,
    heard_at: Instant,
    /// When the last answer arrived. Until one does, this is when the roll call itself arrived.
    pub last_news: Instant,
    /// The neighbours that have not passed the roll call on to this rank, and have not yet been
    /// reported silent.
    unheard: BTreeSet<usize>,
    /// The status of each absent rank. It is `None` for a rank that a neighbour has reported
    /// silent.
    answers: BTreeMap<usize, Option<Status>>,
}

impl RollCall {
    /// Returns the id for a new roll call about the collective with the count `collectives`, or
    /// `None` if `latest` can be reused. Ranks that begin a roll call at the same time pick the
    /// same id, and so share it.
    pub fn next_id(latest: Option<&Self>, collectives: u64) -> Option<RollCallId> {
        let Some(latest) = latest else { return Some(RollCallId { number: 1, collectives }) };
        let is_recent = latest.heard_at.elapsed() < FRESH;
        let covers_the_collective = latest.id.collectives >= collectives;
        if is_recent && covers_the_collective {
            return None;
        }
        Some(RollCallId { number: latest.id.number.saturating_add(1), collectives })
    }

    /// Joins the new roll call `id`, and passes it on to the neighbours. `own` is this rank's
    /// status. If `own` shows that this rank has not entered the collective, this rank also answers
    /// as absent.
    pub fn join(id: RollCallId, own: &Status, roster: &Roster, network: &mut Network) -> Self {
        roster.notify_neighbours(network, &Notice::RollCall(id));
        let now = Instant::now();
        let mut roll_call = Self {
            id,
            heard_at: now,
            last_news: now,
            unheard: roster.neighbours().into_iter().collect(),
            answers: BTreeMap::new(),
        };
        if own.collectives < id.collectives {
            roll_call.add_answer(roster.rank, Some(own.clone()), roster, network);
        }
        roll_call
    }

    pub fn id(&self) -> RollCallId {
        self.id
    }

    /// Records that `neighbour` has passed the roll call on to this rank, and so is not silent.
    pub fn note_heard(&mut self, neighbour: usize) {
        self.unheard.remove(&neighbour);
    }

    /// Records that `rank` is absent, and tells the neighbours if that is new information. `status`
    /// is the rank's own answer, or `None` if a neighbour has reported the rank as silent.
    pub fn add_answer(
        &mut self,
        rank: usize,
        status: Option<Status>,
        roster: &Roster,
        network: &mut Network,
    ) {
        let is_news = match self.answers.get(&rank) {
            // This is the first answer about the rank.
            None => self.answers.len() < MAX_ANSWERS,
            // The rank's own answer replaces a report that it is silent.
            Some(None) => status.is_some(),
            // The rank's own answer is already here.
            Some(Some(_)) => false,
        };
        if is_news {
            self.answers.insert(rank, status.clone());
            self.last_news = Instant::now();
            roster.notify_neighbours(network, &Notice::Absence { id: self.id, rank, status });
        }
    }

    /// The neighbours that have not passed the roll call on in time. Each is returned once.
    pub fn take_silent(&mut self) -> BTreeSet<usize> {
        if self.heard_at.elapsed() < SILENCE {
            return BTreeSet::new();
        }
        std::mem::take(&mut self.unheard)
    }

    pub fn is_waiting_for_neighbours(&self) -> bool {
        !self.unheard.is_empty()
    }

    /// Returns the ranks that are late for the collective with the count `collectives`: those whose
    /// own count is lower, and those that were reported silent. A silent rank has `None` for its
    /// status.
    pub fn absent(&self, collectives: u64) -> Vec<(usize, Option<Status>)> {
        let mut absent = Vec::new();
        for (&rank, status) in &self.answers {
            let is_absent = match status {
                Some(status) => status.collectives < collectives,
                None => true,
            };
            if is_absent {
                absent.push((rank, status.clone()));
            }
        }
        absent
    }
}
