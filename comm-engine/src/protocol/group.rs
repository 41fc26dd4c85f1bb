//! What a rank knows of one group. Ranks here count within the group.
//!
//! **Queries.** A rank whose wait stalls queries the peers that it needs. They reply at once, and
//! tell it again when they leave.
//!
//! **Exits.** A collective also needs the ranks that this one is not yet waiting for. So a rank
//! that leaves tells its neighbours, and they pass that on if it is the earliest exit that they
//! know of. When all the ranks leave, each sends O(log n) packets.
//!
//! **Facts.** A fact is a number that one rank wants the whole group to learn; the NCCL backend
//! uses them to agree on an abort. A rank passes each new fact on to its neighbours and its
//! watchers, in the order in which it learned them. It goes on doing so after it has left, until it
//! drops the group.

use std::collections::{BTreeMap, BTreeSet};

use comm_core::wait::ExitReason;

use super::channel::{Channel, Frame};
use super::packet::{Checked, Exit, Malformed, MessageCounts, Notice, RollCallId, Status, Traffic};
use super::roll_call::RollCall;
use super::roster::Roster;
use crate::network::Network;

/// The most facts in one packet.
const FACTS_IN_A_PACKET: usize = 512;

/// What this rank knows of another member, once they have exchanged anything.
pub struct PeerState {
    /// One channel for each kind of [`Traffic`].
    channels: [Channel; 2],
    /// True if this rank has queried the peer, which will then send a notice when it leaves.
    is_watched: bool,
    /// True if the peer must be told when this rank leaves.
    is_watcher: bool,
    /// True if the peer has said that it has dropped the group, and so will pass on no more facts.
    pub has_dropped_group: bool,
    /// The peer's reply to the last query.
    pub status: Option<Status>,
    /// How many message frames have been sent to the peer. This count and the next three cover only
    /// messages, not collectives. They are the basis of `MessageCounts`.
    pub frames_sent: u64,
    pub frames_received: u64,
    /// How many segments of messages have been completely sent to the peer.
    pub segments_sent: u64,
    pub segments_received: u64,
}

impl Default for PeerState {
    fn default() -> Self {
        Self {
            channels: [Traffic::Collectives, Traffic::Messages].map(Channel::new),
            is_watched: false,
            is_watcher: false,
            has_dropped_group: false,
            status: None,
            frames_sent: 0,
            frames_received: 0,
            segments_sent: 0,
            segments_received: 0,
        }
    }
}

impl PeerState {
    pub fn channel(&mut self, traffic: Traffic) -> &mut Channel {
        &mut self.channels[traffic as usize]
    }

    /// Counts the frames and segments of messages that this rank has exchanged with the peer.
    fn message_counts(&self) -> MessageCounts {
        let sent = self.frames_sent + self.segments_sent;
        MessageCounts { sent, segments_received: self.segments_received }
    }

    /// Compares `theirs`, the message counts that the peer sent when it left, with this rank's
    /// counts. Returns true if this rank has received all that the peer sent, and has seen the end
    /// of every segment send that the peer received.
    pub fn has_caught_up_with(&self, theirs: MessageCounts) -> bool {
        theirs.sent <= self.frames_received + self.segments_received
            && theirs.segments_received <= self.segments_sent
    }
}

impl Exit {
    /// The lowest [count of collectives](Group::collectives) at which a peer may blame the rank
    /// that has left. A rank that timed out is not blamed for the collective in which it timed out,
    /// because the real cause is the rank that it was waiting for.
    pub fn blamed_from(&self) -> u64 {
        if self.reason.timed_out { self.collectives.saturating_add(1) } else { self.collectives }
    }
}

/// Orders exits from the earliest: first by the collective, and then by how many lost ranks lie
/// between the exit and the first fault.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ExitOrder {
    blamed_from: u64,
    hops: u8,
}

/// This rank's state for one group.
pub struct Group {
    pub roster: Roster,
    /// The "count of collectives". It goes up by one when this rank enters a collective, and by one
    /// more when this rank completes the collective. So it is odd during a collective.
    pub collectives: u64,
    /// The exits of the members that have left, by rank. This rank's own is here too, once it has
    /// left.
    pub exits: BTreeMap<usize, Exit>,
    /// The members from which unread message frames are queued.
    pub senders: BTreeSet<usize>,
    /// The latest search for the ranks that are late for a collective, if there has been one.
    pub roll_call: Option<RollCall>,
    /// This rank's slot for the group, which selects the tags of the segments that this rank
    /// receives (see `slots`).
    pub slot: u32,
    /// For each kind of [`Traffic`], true if peers may have sent segments that this rank will never
    /// receive. The slot must not be reused then.
    pub may_get_stray_segments: [bool; 2],
    /// The group's facts, in the order in which this rank learned them.
    pub facts: Vec<u64>,
    /// The same facts as a set, to find out quickly whether a fact is new.
    distinct_facts: BTreeSet<u64>,
    /// The state of each member with which this rank has exchanged anything.
    peers: BTreeMap<usize, PeerState>,
    /// The earliest exit that this rank has passed on to its neighbours. Later exits are not passed
    /// on.
    earliest_spread: Option<ExitOrder>,
    /// True once this rank has told its neighbours of an exit that aborts work on a GPU.
    has_spread_an_abort: bool,
}

impl Group {
    pub fn new(roster: Roster, slot: u32) -> Self {
        Self {
            roster,
            collectives: 0,
            exits: BTreeMap::new(),
            senders: BTreeSet::new(),
            roll_call: None,
            slot,
            may_get_stray_segments: [false; 2],
            facts: Vec::new(),
            distinct_facts: BTreeSet::new(),
            peers: BTreeMap::new(),
            earliest_spread: None,
            has_spread_an_abort: false,
        }
    }

    /// Returns this rank's state for `peer`, which is created on first use.
    pub fn member(&mut self, peer: usize) -> &mut PeerState {
        self.peers.entry(peer).or_default()
    }

    /// How this rank has left the group, or `None` if it has not left.
    pub fn own_exit(&self) -> Option<&Exit> {
        self.exits.get(&self.roster.rank)
    }

    /// Queues a data packet from `peer`, or drops it if this rank has left. Fails if the peer had
    /// no credit for it.
    pub fn add_frame(&mut self, peer: usize, traffic: Traffic, frame: Frame) -> Checked<()> {
        if self.own_exit().is_some() {
            return Ok(());
        }
        if traffic == Traffic::Messages {
            self.senders.insert(peer);
            self.member(peer).frames_received += 1;
        }
        self.member(peer).channel(traffic).add_frame(frame)
    }

    /// Removes and returns the oldest data packet from `peer`.
    pub fn take_frame(&mut self, peer: usize, traffic: Traffic) -> Option<Frame> {
        let arrived = &mut self.peers.get_mut(&peer)?.channel(traffic).arrived;
        let frame = arrived.pop_front()?;
        if traffic == Traffic::Messages && arrived.is_empty() {
            self.senders.remove(&peer);
        }
        Some(frame)
    }

    /// Undoes [`take_frame`](Self::take_frame) for a message's frame.
    pub fn put_back(&mut self, peer: usize, frame: Frame) {
        self.senders.insert(peer);
        self.member(peer).channel(Traffic::Messages).arrived.push_front(frame);
    }

    /// Asks for `peer`'s status, and forgets its last reply.
    pub fn query(&mut self, network: &mut Network, peer: usize) {
        let member = self.member(peer);
        member.is_watched = true;
        member.status = None;
        self.roster.notify(network, peer, Notice::Query { rank: peer });
        // Also tell the peer when this rank leaves. The peer may need to know later, when this rank
        // has already ended and cannot answer a query.
        self.add_watcher(network, peer);
    }

    /// Makes `peer` a *watcher*: this rank will tell `peer` when it leaves, and send `peer` each
    /// new fact (see the module's comment). A new watcher is first sent the facts so far, so that
    /// it learns all of them in order.
    fn add_watcher(&mut self, network: &mut Network, peer: usize) {
        if !self.member(peer).is_watcher {
            self.member(peer).is_watcher = true;
            self.send_facts(network, peer, &self.facts);
        }
    }

    fn send_facts(&self, network: &mut Network, peer: usize, facts: &[u64]) {
        for part in facts.chunks(FACTS_IN_A_PACKET) {
            self.roster.notify(network, peer, Notice::Facts(part.to_vec()));
        }
    }

    /// The peers that must be told of new facts and of this rank's exit.
    fn watchers(&self) -> impl Iterator<Item = usize> {
        self.peers.iter().filter(|(_, member)| member.is_watcher).map(|(&peer, _)| peer)
    }

    /// Records `facts`, which are numbers that every member is to learn. The facts that were not
    /// known yet are sent on to this rank's watchers and neighbours.
    pub fn add_facts(&mut self, network: &mut Network, facts: &[u64]) {
        let first_new = self.facts.len();
        for &fact in facts {
            if self.distinct_facts.insert(fact) {
                self.facts.push(fact);
            }
        }
        let recipients: BTreeSet<usize> = self.watchers().chain(self.roster.neighbours()).collect();
        for peer in recipients {
            self.send_facts(network, peer, &self.facts[first_new..]);
        }
    }

    /// Tells the peers that watch this rank that it is dropping the group.
    pub fn announce_drop(&self, network: &mut Network) {
        for peer in self.watchers() {
            self.roster.notify(network, peer, Notice::DroppedGroup);
        }
    }

    /// Makes sure that this rank is told when `peer` leaves.
    pub fn watch(&mut self, network: &mut Network, peer: usize) {
        if peer != self.roster.rank && !self.member(peer).is_watched {
            self.query(network, peer);
        }
    }

    /// Makes sure that every member is told directly when this rank leaves.
    pub fn make_everyone_a_watcher(&mut self, network: &mut Network) {
        let own = self.roster.rank;
        for peer in (0..self.roster.members.len()).filter(|&peer| peer != own) {
            self.add_watcher(network, peer);
        }
    }

    /// Begins a search for the ranks that are late for the current collective (see `roll_call`),
    /// unless a recent one will do.
    pub fn start_roll_call(&mut self, network: &mut Network, activity: &str) {
        if let Some(id) = RollCall::next_id(self.roll_call.as_ref(), self.collectives) {
            self.join_roll_call(network, id, activity);
        }
    }

    /// Joins the roll call `id` if it is later than any that this rank knows of. Returns that roll
    /// call's state, or `None` if a later roll call has replaced it.
    fn join_roll_call(
        &mut self,
        network: &mut Network,
        id: RollCallId,
        activity: &str,
    ) -> Option<&mut RollCall> {
        if self.roll_call.as_ref().is_none_or(|latest| latest.id() < id) {
            let own = self.status(activity);
            self.roll_call = Some(RollCall::join(id, &own, &self.roster, network));
        }
        self.roll_call.as_mut().filter(|latest| latest.id() == id)
    }

    /// Reports as absent the neighbours that have not passed the roll call on, except those that
    /// are known to have left.
    pub fn report_silent_neighbours(&mut self, network: &mut Network) {
        let Some(roll_call) = &mut self.roll_call else { return };
        for peer in roll_call.take_silent() {
            if !self.exits.contains_key(&peer) {
                roll_call.add_answer(peer, None, &self.roster, network);
            }
        }
    }

    fn status(&self, activity: &str) -> Status {
        Status { collectives: self.collectives, activity: activity.to_owned() }
    }

    /// Acts on a notice from `sender`. `activity` is what this rank is stalled in, for its replies.
    pub fn read(
        &mut self,
        network: &mut Network,
        sender: usize,
        notice: Notice,
        activity: &str,
    ) -> Checked<()> {
        let own = self.roster.rank;
        match notice {
            Notice::Left { rank, .. } | Notice::Absence { rank, .. }
                if rank >= self.roster.members.len() =>
            {
                return Err(Malformed);
            }
            Notice::Query { .. } => self.answer_query(network, sender, activity),
            Notice::Facts(facts) => self.add_facts(network, &facts),
            Notice::DroppedGroup => self.member(sender).has_dropped_group = true,
            Notice::Reply(status) => self.member(sender).status = Some(status),
            // This rank knows its own exit better than a peer does.
            Notice::Left { rank, .. } if rank == own => {}
            Notice::Left { rank, exit } => self.read_exit(network, sender, rank, exit),
            Notice::RollCall(id) => {
                if let Some(roll_call) = self.join_roll_call(network, id, activity) {
                    roll_call.note_heard(sender);
                }
            }
            Notice::Absence { id, rank, status } => {
                // If a neighbour has reported this rank as silent, its real status replaces that.
                let status = if rank == own { Some(self.status(activity)) } else { status };
                let is_latest = self.join_roll_call(network, id, activity).is_some();
                if is_latest && let Some(roll_call) = &mut self.roll_call {
                    roll_call.add_answer(rank, status, &self.roster, network);
                }
            }
        }
        Ok(())
    }

    /// Answers `sender`'s query with this rank's exit if it has left, and otherwise with its
    /// status. `sender` will also be told of later news.
    fn answer_query(&mut self, network: &mut Network, sender: usize, activity: &str) {
        if self.own_exit().is_some() {
            self.send_own_exit(network, sender);
        } else {
            self.roster.notify(network, sender, Notice::Reply(self.status(activity)));
        }
        self.add_watcher(network, sender);
    }

    /// Records `sender`'s report that `rank` has left, and forwards the report to the neighbours if
    /// they need it.
    fn read_exit(&mut self, network: &mut Network, sender: usize, rank: usize, exit: Exit) {
        // The counts are of the messages between `sender` and this rank, so they mean nothing in a
        // report about a third rank.
        let message_counts = if rank == sender { exit.message_counts } else { None };
        let must_pass_on = self.note_exit(rank, Exit { message_counts, ..exit });
        if must_pass_on {
            self.pass_on(network, rank, sender);
        }
    }

    /// Leaves the group, and tells the neighbours, the watchers and every peer with which this rank
    /// has exchanged messages.
    ///
    /// If the rank has already left, its first reason stands. A second call can only add that it
    /// aborts work on a GPU.
    pub fn leave(&mut self, network: &mut Network, reason: &ExitReason) {
        if let Some(earlier) = self.own_exit() {
            let adds_an_abort = reason.aborts_work && !earlier.reason.aborts_work;
            if !adds_an_abort {
                return;
            }
        }
        let exit =
            Exit { collectives: self.collectives, message_counts: None, reason: reason.clone() };
        let must_tell_neighbours = self.note_exit(self.roster.rank, exit);

        let mut recipients = BTreeSet::new();
        if must_tell_neighbours {
            recipients.extend(self.roster.neighbours());
        }
        for (&peer, member) in &self.peers {
            let has_exchanged_messages = member.message_counts() != MessageCounts::default();
            if member.is_watcher || has_exchanged_messages {
                recipients.insert(peer);
            }
        }
        for peer in recipients {
            self.send_own_exit(network, peer);
        }
    }

    /// Tells `peer` that this rank has left, with the counts of the messages between the two ranks.
    fn send_own_exit(&self, network: &mut Network, peer: usize) {
        let Some(exit) = self.own_exit() else { return };
        // A peer with no entry has exchanged no messages with this rank, so its counts are zero.
        let message_counts =
            self.peers.get(&peer).map(PeerState::message_counts).unwrap_or_default();
        let exit = Exit { message_counts: Some(message_counts), ..exit.clone() };
        self.roster.notify(network, peer, Notice::Left { rank: self.roster.rank, exit });
    }

    /// Records the exit of `rank`. Returns true if the caller must pass the exit on to the
    /// neighbours, because it is the earliest exit so far or the first that aborts GPU work. The
    /// exit then counts as passed on.
    fn note_exit(&mut self, rank: usize, new: Exit) -> bool {
        let message_counts = new.message_counts;
        let aborts_work = new.reason.aborts_work;
        // The first report of an exit stands. A later one can only add message counts or an abort.
        let exit = self.exits.entry(rank).or_insert(new);
        exit.message_counts = exit.message_counts.or(message_counts);
        exit.reason.aborts_work |= aborts_work;

        // Only the earliest exit is needed to assign the blame, so a later exit is not passed on.
        let order = ExitOrder { blamed_from: exit.blamed_from(), hops: exit.reason.hops };
        let is_earliest = self.earliest_spread.is_none_or(|earliest| order < earliest);
        if is_earliest {
            self.earliest_spread = Some(order);
        }
        // The first abort is passed on however late it is, since the peers' GPU work may get stale
        // data.
        let is_first_abort = aborts_work && !self.has_spread_an_abort;
        self.has_spread_an_abort |= aborts_work;
        is_earliest || is_first_abort
    }

    /// Tells the neighbours of `rank`'s exit, which this rank has heard of from `informant`.
    fn pass_on(&self, network: &mut Network, rank: usize, informant: usize) {
        let exit = Exit { message_counts: None, ..self.exits[&rank].clone() };
        for peer in self.roster.neighbours() {
            if peer != rank && peer != informant {
                self.roster.notify(network, peer, Notice::Left { rank, exit: exit.clone() });
            }
        }
    }
}
