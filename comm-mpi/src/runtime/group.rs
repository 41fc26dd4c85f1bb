//! The failure detector's protocol for one group. It makes no MPI call: it reads messages, and queues others.
//!
//! **Queries.** A rank whose wait stalls queries the peers that it needs. They reply at once, and again
//! when they leave. A reply counts completed operations, so a peer that has done its part is not lost.
//!
//! **Exits.** A collective also needs the ranks that this one is not yet waiting for. So the earliest
//! exit, by the number of collectives completed, spreads to every rank along a tree.
//!
//! **Release.** Tags can be reused once no message can arrive on them. When all ranks have dropped the
//! group, they sum their sends less their receives up the tree. Nothing is sent after a drop, so a sum
//! of 0 is final. Otherwise they discard what has arrived, and count again. Status messages may still
//! come late, so they name a group by an id that is never reused.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use comm_core::wait::ExitReason;

use super::status::{Counts, Kind, Status, StatusMessage};
use super::tags::TagBlock;

/// A rank that is busy elsewhere forwards messages only once a monitor period, so the tree is shallow.
const FAN_OUT: usize = 16;

/// Messages to send, each with its destination's MPI rank.
pub(super) type Outbox = VecDeque<(usize, StatusMessage)>;

/// This rank's counts. `Relaxed` is enough: the detector's lock orders the reads that decide whether
/// it is lost, and the others only affect an error's text.
pub(super) struct Counters {
    pub collectives: AtomicU64,
    /// By peer: sent, then received.
    pub messages: Vec<[AtomicU64; 2]>,
}

impl Counters {
    pub fn counts(&self, peer: usize) -> Counts {
        let [sent, received] = self.messages[peer].each_ref().map(|count| count.load(Relaxed));
        Counts { collectives: self.collectives.load(Relaxed), sent, received }
    }
}

/// Where this rank is in giving back its tags.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Live,
    /// It has dropped the group, and will count once its children have.
    Dropped,
    /// Likewise, but it must first discard what has arrived.
    Recounting,
    /// It has sent its count.
    Counted,
    Released,
}

pub(super) struct Group {
    id: u64,
    rank: usize,
    /// Each rank's MPI rank.
    members: Vec<usize>,
    pub counters: Arc<Counters>,
    exit_reason: Option<ExitReason>,
    /// The ranks that have sent a query, or been sent one.
    subscribers: HashSet<usize>,
    pub statuses: HashMap<usize, Status>,
    pub first_exit: Option<(usize, Status)>,
    /// The first rank that is known to have aborted work on its GPU.
    pub first_abort: Option<(usize, ExitReason)>,
    pub tags: TagBlock,
    pub phase: Phase,
    /// What `tags` had counted before this group.
    unmatched_before: i64,
    /// How many children have sent a count in this round, and their sum.
    counted: (usize, i64),
}

impl Group {
    pub fn new(id: u64, rank: usize, members: Vec<usize>, tags: TagBlock) -> Self {
        let messages = members.iter().map(|_| Default::default()).collect();
        Self {
            id,
            rank,
            members,
            counters: Arc::new(Counters { collectives: AtomicU64::new(0), messages }),
            exit_reason: None,
            subscribers: HashSet::new(),
            statuses: HashMap::new(),
            first_exit: None,
            first_abort: None,
            tags,
            phase: Phase::Live,
            unmatched_before: tags.unmatched.load(Relaxed),
            counted: (0, 0),
        }
    }

    fn parent(&self) -> Option<usize> {
        self.rank.checked_sub(1).map(|rank| rank / FAN_OUT)
    }

    fn children(&self) -> Range<usize> {
        let first_child = |rank: usize| self.members.len().min(rank * FAN_OUT + 1);
        first_child(self.rank)..first_child(self.rank + 1)
    }

    fn message(&self, kind: Kind, status: Status) -> StatusMessage {
        StatusMessage { kind, group: self.id, rank: self.rank, unmatched: 0, status }
    }

    fn status_for(&self, peer: usize, activity: &str) -> Status {
        let (counts, exit_reason) = (self.counters.counts(peer), self.exit_reason.clone());
        Status { counts, exit_reason, activity: activity.to_owned() }
    }

    fn send_status(&self, kind: Kind, peer: usize, activity: &str, outbox: &mut Outbox) {
        outbox.push_back((self.members[peer], self.message(kind, self.status_for(peer, activity))));
    }

    /// Asks for `peer`'s status. The one before is forgotten, unless it is final. The peer will
    /// hear when this rank leaves, since its own query may come too late for a reply.
    pub fn query(&mut self, peer: usize, activity: &str, outbox: &mut Outbox) {
        if self.statuses.get(&peer).is_none_or(|status| status.exit_reason.is_none()) {
            self.statuses.remove(&peer);
            self.subscribers.insert(peer);
            self.send_status(Kind::Query, peer, activity, outbox);
        }
    }

    /// Leaves the group. A rank that `is_culprit` tells all the others itself, since the tree depends on
    /// ranks that may be stopped, or have no monitor thread.
    pub fn leave(&mut self, exit_reason: &ExitReason, is_culprit: bool, outbox: &mut Outbox) {
        if self.exit_reason.is_some() {
            return;
        }
        self.exit_reason = Some(exit_reason.clone());
        if self.note_exit(self.rank, self.status_for(self.rank, ""), None, outbox) && is_culprit {
            self.subscribers.extend((0..self.members.len()).filter(|&peer| peer != self.rank));
        }
        self.subscribers.iter().for_each(|&peer| self.send_status(Kind::Reply, peer, "", outbox));
    }

    /// If this is the earliest exit so far, or the first to abort work, passes it along the tree, but not
    /// back to MPI rank `source`.
    fn note_exit(
        &mut self,
        rank: usize,
        status: Status,
        source: Option<usize>,
        outbox: &mut Outbox,
    ) -> bool {
        let order = |status: &Status| {
            let reason = status.exit_reason.as_ref()?;
            Some((status.counts.collectives, reason.hops, reason.timed_out))
        };
        let known = self.first_exit.as_ref().and_then(|(_, known)| order(known));
        let is_first = order(&status).is_some_and(|new| known.is_none_or(|known| new < known));
        let abort =
            status.exit_reason.clone().filter(|it| it.aborts_work && self.first_abort.is_none());
        if is_first || abort.is_some() {
            let neighbours = self.children().chain(self.parent()).map(|peer| self.members[peer]);
            let exit = || StatusMessage { rank, ..self.message(Kind::Exit, status.clone()) };
            outbox.extend(neighbours.filter(|&to| Some(to) != source).map(|to| (to, exit())));
        }
        if is_first {
            self.first_exit = Some((rank, status));
        }
        self.first_abort = self.first_abort.take().or(abort.map(|reason| (rank, reason)));
        is_first
    }

    /// Reads a message from MPI rank `source`.
    pub fn receive(
        &mut self,
        source: usize,
        message: StatusMessage,
        activity: &str,
        outbox: &mut Outbox,
    ) {
        let StatusMessage { kind, rank, unmatched, status, .. } = message;
        match kind {
            _ if rank >= self.members.len() => {}
            Kind::Query | Kind::Reply => {
                if self.statuses.get(&rank).is_none_or(|known| known.exit_reason.is_none()) {
                    self.statuses.insert(rank, status.clone());
                }
                self.note_exit(rank, status, Some(source), outbox);
                if kind == Kind::Query {
                    self.subscribers.insert(rank);
                    self.send_status(Kind::Reply, rank, activity, outbox);
                }
            }
            Kind::Exit => _ = self.note_exit(rank, status, Some(source), outbox),
            Kind::Dropped => {
                self.counted = (self.counted.0 + 1, self.counted.1.wrapping_add(unmatched))
            }
            Kind::Recount | Kind::Release => self.end_round(kind, outbox),
        }
    }

    /// Whether this rank's count is due.
    pub fn can_count(&self) -> bool {
        matches!(self.phase, Phase::Dropped | Phase::Recounting)
            && self.counted.0 == self.children().len()
    }

    /// Sends its subtree's count up or, on the root, the outcome down.
    pub fn count(&mut self, outbox: &mut Outbox) {
        let own = self.tags.unmatched.load(Relaxed) - self.unmatched_before;
        let unmatched = own.wrapping_add(std::mem::take(&mut self.counted).1);
        self.phase = Phase::Counted;
        let message = StatusMessage { unmatched, ..self.message(Kind::Dropped, Status::default()) };
        match self.parent() {
            Some(parent) => outbox.push_back((self.members[parent], message)),
            None if unmatched == 0 => self.end_round(Kind::Release, outbox),
            None => self.end_round(Kind::Recount, outbox),
        }
    }

    fn end_round(&mut self, kind: Kind, outbox: &mut Outbox) {
        self.phase = if kind == Kind::Release { Phase::Released } else { Phase::Recounting };
        let message = |child| (self.members[child], self.message(kind, Status::default()));
        outbox.extend(self.children().map(message));
    }
}
