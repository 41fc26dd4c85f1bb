//! What has become of the world's other ranks, whatever groups they are in.
//!
//! A rank that ends sends a notice to every peer that it has sent anything to. So if this rank has
//! heard from a peer, and the peer's connection closes without that notice, the peer was killed. A
//! rank that detects a kill tells all its contacts, and they tell theirs.
//!
//! A peer that this rank has never heard from owes it no notice. If the connection to such a peer
//! closes, the peer counts as having left in good order. The exceptions are a neighbour whose
//! greeting never came, and a peer that another rank reports as killed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use comm_core::wait::ExitReason;

/// How long to wait before reporting a closed or broken connection. A packet that explains the loss
/// may still be on its way.
const NEWS_WAIT: Duration = Duration::from_millis(300);

/// Why a peer has gone or become unreachable, and when this rank heard of that.
pub struct Departure {
    pub reason: ExitReason,
    pub heard_at: Instant,
}

impl Departure {
    fn now(reason: ExitReason) -> Self {
        Self { reason, heard_at: Instant::now() }
    }
}

/// What this rank knows of each peer's end. One peer may be in several of these lists.
#[derive(Default)]
pub struct Fates {
    /// The peers from which a packet has come on the transport.
    heard: BTreeSet<usize>,
    /// The peers that have said that they have ended.
    ended: BTreeMap<usize, Departure>,
    /// The peers that have gone without announcing their exit.
    killed: BTreeMap<usize, Departure>,
    /// The peers that the transport has lost, or that have sent nonsense. Nothing more is sent to
    /// them.
    closed: BTreeMap<usize, Departure>,
    /// The peers that the fabric can no longer reach.
    broken: BTreeMap<usize, Departure>,
}

impl Fates {
    pub fn note_heard(&mut self, peer: usize) {
        self.heard.insert(peer);
    }

    pub fn was_heard(&self, peer: usize) -> bool {
        self.heard.contains(&peer)
    }

    /// Records that `peer` has announced its exit, unless it is already known to have ended or been
    /// killed.
    pub fn note_ended(&mut self, peer: usize, reason: ExitReason) {
        if !self.has_ended(peer) {
            self.ended.insert(peer, Departure::now(reason));
        }
    }

    /// Records that `peer` was killed. Returns false if it was already known to have ended.
    pub fn note_killed(&mut self, peer: usize, reason: ExitReason) -> bool {
        let is_news = !self.has_ended(peer);
        if is_news {
            self.killed.insert(peer, Departure::now(reason));
        }
        is_news
    }

    /// Records that the connection to `peer` is closed. If that was already known, the first reason
    /// stands.
    pub fn note_closed(&mut self, peer: usize, reason: ExitReason) {
        self.closed.entry(peer).or_insert_with(|| Departure::now(reason));
    }

    /// Records that the fabric cannot reach `peer`. Returns false if it was already known to be
    /// gone or unreachable.
    pub fn note_broken(&mut self, peer: usize, reason: ExitReason) -> bool {
        let is_news = !self.is_gone(peer) && !self.is_broken(peer);
        if is_news {
            self.broken.insert(peer, Departure::now(reason));
        }
        is_news
    }

    fn has_ended(&self, peer: usize) -> bool {
        self.ended.contains_key(&peer) || self.killed.contains_key(&peer)
    }

    pub fn is_killed(&self, peer: usize) -> bool {
        self.killed.contains_key(&peer)
    }

    pub fn is_closed(&self, peer: usize) -> bool {
        self.closed.contains_key(&peer)
    }

    pub fn is_broken(&self, peer: usize) -> bool {
        self.broken.contains_key(&peer)
    }

    /// Whether the peer has left the world, for any reason.
    pub fn is_gone(&self, peer: usize) -> bool {
        self.has_ended(peer) || self.is_closed(peer)
    }

    /// Returns true if there is no point in sending `peer` status packets. It returns false for a
    /// peer whose death is known only from other ranks' reports, since that peer may still be
    /// alive.
    pub fn has_stopped_listening(&self, peer: usize) -> bool {
        self.is_closed(peer) || self.ended.contains_key(&peer)
    }

    /// Whether the peer has left the world in good order, so that it wants no more data.
    pub fn has_left_in_order(&self, peer: usize) -> bool {
        self.is_gone(peer) && self.departure(peer).is_some_and(|news| news.reason.is_orderly)
    }

    /// Returns the reason why no more data will come from `peer`, or `None` if more may come.
    pub fn departure(&self, peer: usize) -> Option<&Departure> {
        if let Some(certain) = self.ended.get(&peer).or_else(|| self.killed.get(&peer)) {
            return Some(certain);
        }
        // A lost connection is reported only after a better explanation has had time to arrive.
        let unexplained = self.broken.get(&peer).or_else(|| self.closed.get(&peer))?;
        if unexplained.heard_at.elapsed() >= NEWS_WAIT { Some(unexplained) } else { None }
    }

    pub fn killed(&self) -> impl Iterator<Item = (usize, &Departure)> {
        self.killed.iter().map(|(&peer, news)| (peer, news))
    }
}
