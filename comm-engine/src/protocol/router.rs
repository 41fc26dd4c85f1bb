//! The router holds a rank's state in one world. It reads each packet that arrives, and hands the
//! packet to the group that it is for. Rank numbers in this file are world ranks.
//!
//! Every member enters a group before any sends to it. So a packet for an unknown group is for one
//! that this rank has dropped.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use comm_core::base::limits::MAX_HEAD_BYTES;
use comm_core::wait::ExitReason;
use comm_core::{Error, Result};

use super::channel::Frame;
use super::fates::Fates;
use super::group::Group;
use super::packet::{Checked, DataHeader, Exit, Malformed, MessageCounts, Notice, Origin, Packet};
use super::roster::{Roster, neighbours};
use super::slots::{self, Slots};
use super::stage::Stage;
use crate::network::{Arrival, NUMBER_BYTES, Network, Via, closed};

/// The id of the group of all ranks.
pub const WORLD: u64 = 0;

/// How many dropped groups a rank remembers its exit reason for. If a peer asks about an older
/// group, the rank gives the generic reason `dropped`.
const REMEMBERED_GROUPS: usize = 256;

/// The most arrivals that one poll reads from each carrier. Other threads cannot use the router
/// during a poll, so it must not take long.
const ARRIVALS_IN_A_POLL: usize = 1024;

/// While this many status packets are queued for a peer, that peer's queries and roll call packets
/// are ignored.
const MAX_BACKLOG: usize = 4096;

const MALFORMED: &str = "its packets are malformed or out of order: do all ranks run the same \
                         build, on a network that loses nothing?";

/// All that a rank knows of one world: its network, its groups, and which peers have gone.
pub struct Router {
    pub rank: usize,
    pub size: usize,
    pub network: Network,
    pub fates: Fates,
    /// The call that this rank is stalled in, or an empty text.
    pub activity: String,
    /// The neighbours whose greeting has not come yet.
    pub ungreeted: BTreeSet<usize>,
    pub(super) groups: BTreeMap<u64, Group>,
    pub(super) stage: Stage,
    /// The error that has made the network unusable for data, if one has.
    pub(super) failure: Option<Error>,
    /// Why this rank has left the group of all ranks. It is set when that group is dropped.
    pub(super) world_exit: Option<ExitReason>,
    slots: Slots,
    /// This rank's exits from the groups that it has dropped, oldest first.
    dropped: VecDeque<(u64, Exit)>,
    /// The groups whose search for late ranks (see `roll_call`) is waiting for a neighbour.
    roll_calls: BTreeSet<u64>,
    /// Whether anything has arrived since sleepers were last woken.
    has_news: bool,
}

impl Router {
    /// Enters the group of all ranks, and greets the neighbours.
    pub fn new(rank: usize, size: usize, network: Network) -> Result<Self> {
        let mut router = Self {
            rank,
            size,
            network,
            fates: Fates::default(),
            activity: String::new(),
            ungreeted: neighbours(rank, size).into_iter().collect(),
            groups: BTreeMap::new(),
            stage: Stage::Running,
            failure: None,
            world_exit: None,
            slots: Slots::default(),
            dropped: VecDeque::new(),
            roll_calls: BTreeSet::new(),
            has_news: false,
        };
        router.enter(Roster { id: WORLD, rank, members: (0..size).collect() })?;
        for peer in neighbours(rank, size) {
            router.network.queue_status(peer, Packet::Greeting { size }.encode());
        }
        Ok(router)
    }

    /// How many groups a rank can be in at once. Each group needs a slot, which gives it tags of
    /// its own on the fabric (see `slots`).
    pub fn slot_count(&self) -> u32 {
        let lanes = match self.network.fabric() {
            Some(fabric) => fabric.lanes(),
            // A transport has no tags to run out of.
            None => u32::MAX,
        };
        slots::count(lanes)
    }

    /// Makes the state of a new group, and returns this rank's slot for the group (see `slots`).
    pub fn enter(&mut self, roster: Roster) -> Result<u32> {
        if self.groups.contains_key(&roster.id) {
            return Err(Error::backend("two groups have the same id"));
        }
        let slot = self.slots.take(self.slot_count())?;
        self.groups.insert(roster.id, Group::new(roster, slot));
        Ok(slot)
    }

    /// Leaves a group and frees its state. Only this rank's own exit is remembered, to answer peers
    /// that query it later.
    pub fn drop_group(&mut self, id: u64) {
        let Some(mut group) = self.groups.remove(&id) else { return };
        group.leave(&mut self.network, &ExitReason::dropped());
        group.announce_drop(&mut self.network);
        // After a failed transfer, a segment may still arrive with no receive for it. The slot is
        // then never reused, because the next group with the same tags would receive that segment
        // as its own data.
        let may_get_strays =
            group.may_get_stray_segments.contains(&true) && self.network.fabric().is_some();
        if !may_get_strays {
            self.slots.give_back(group.slot);
        }
        // `leave` above has recorded this rank's exit.
        if let Some(exit) = group.own_exit() {
            self.remember_exit(id, exit);
        }
    }

    /// Remembers this rank's `exit` from the dropped group `id`. If the list is full, the oldest
    /// exit is forgotten.
    fn remember_exit(&mut self, id: u64, exit: &Exit) {
        if id == WORLD {
            self.world_exit = Some(exit.reason.clone());
        }
        if self.dropped.len() == REMEMBERED_GROUPS {
            self.dropped.pop_front();
        }
        self.dropped.push_back((id, exit.clone()));
    }

    pub(super) fn leave_all_groups(&mut self, reason: &ExitReason) {
        for group in self.groups.values_mut() {
            group.leave(&mut self.network, reason);
        }
    }

    /// Fails unless the calling thread can send and receive data now.
    pub fn check_usable(&self) -> Result<()> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        if !matches!(self.stage, Stage::Running) {
            return Err(closed());
        }
        self.network.check_access()
    }

    /// Passes through `outcome`, the result of a call to the network. If `outcome` is the network's
    /// first error, this also records the failure and makes this rank leave all its groups.
    pub fn record_failure<T>(&mut self, outcome: Result<T>) -> Result<T> {
        if let Err(error) = &outcome
            && self.failure.is_none()
        {
            self.failure = Some(error.clone());
            self.leave_all_groups(&ExitReason::of(error));
            self.has_news = true;
        }
        outcome
    }

    /// Returns true if sleeping threads must be woken, because something has arrived or failed
    /// since the last call of this function.
    pub fn take_news(&mut self) -> bool {
        let has_moved = self.network.take_progress();
        std::mem::take(&mut self.has_news) || has_moved
    }

    /// Handles one arrival on the carrier that moves data. Returns false if there was none.
    pub fn poll_data(&mut self) -> Result<bool> {
        self.check_usable()?;
        self.receive(self.network.data_via())
    }

    /// Reads what has arrived and sends what is queued, without waiting. It also advances roll
    /// calls and this rank's exit. If the network fails, the error is stored, and `check_usable`
    /// returns it.
    pub fn poll(&mut self) {
        if matches!(self.stage, Stage::Closed) || self.network.check_access().is_err() {
            return;
        }
        if self.network.has_transport() {
            self.receive_all(Via::Transport);
        }
        if self.network.fabric().is_some() && self.failure.is_none() {
            self.receive_all(Via::Fabric);
            let finished = self.network.finish_sends();
            // `record_failure` stores any error in `self.failure`, so it need not be returned here.
            _ = self.record_failure(finished);
        }
        self.advance_roll_calls();
        self.send_status();
        self.advance_ending();
    }

    /// Advances each roll call (a search for the ranks that are late for a collective). A neighbour
    /// that has not forwarded the roll call in time is reported as absent. Once a roll call waits
    /// for no neighbour, its group is no longer checked.
    fn advance_roll_calls(&mut self) {
        self.roll_calls.retain(|id| {
            let Some(group) = self.groups.get_mut(id) else { return false };
            group.report_silent_neighbours(&mut self.network);
            group.roll_call.as_ref().is_some_and(|roll_call| roll_call.is_waiting_for_neighbours())
        });
    }

    /// Returns false if a thread that has just polled must not sleep yet. See
    /// [`Fabric::prepare_to_sleep`](crate::Fabric::prepare_to_sleep).
    pub fn prepare_to_sleep(&mut self) -> bool {
        // After a failure the fabric is no longer polled, so its pending events would never be
        // cleared and would prevent every sleep. It is not asked then.
        self.failure.is_some() || self.network.prepare_to_sleep()
    }

    /// Sends the queued status packets that the network can accept now. Does nothing if the calling
    /// thread may not use the network.
    pub fn send_status(&mut self) {
        if self.network.has_backlog() && self.network.check_access().is_ok() {
            let flushed = self.network.flush_outbox(|peer| self.fates.has_stopped_listening(peer));
            // `record_failure` stores any error in `self.failure`, so it need not be returned here.
            _ = self.record_failure(flushed);
        }
    }

    /// Makes `poll` check the roll call of the group `id` for silent neighbours.
    pub(super) fn note_roll_call(&mut self, id: u64) {
        self.roll_calls.insert(id);
    }

    /// Handles the arrivals on one carrier, until there are no more or the limit for one poll is
    /// reached.
    fn receive_all(&mut self, via: Via) {
        // Open MPI's probe checks for a message before it makes progress. So a fabric is asked
        // twice before it counts as empty.
        let mut may_ask_again = via == Via::Fabric;
        for _ in 0..ARRIVALS_IN_A_POLL {
            match self.receive(via) {
                Ok(true) => {}
                Ok(false) if may_ask_again => may_ask_again = false,
                // `receive` has stored any error in `self.failure`.
                Ok(false) | Err(_) => return,
            }
        }
    }

    /// Takes one arrival from the carrier `via`, and acts on it. Returns false if there was none. A
    /// malformed packet is not an error for this rank: its sender is treated as killed.
    fn receive(&mut self, via: Via) -> Result<bool> {
        let arrival = self.network.try_recv(via);
        let Some((peer, arrival)) = self.record_failure(arrival)? else { return Ok(false) };
        if peer == self.rank {
            return self
                .record_failure(Err(Error::backend("the network has named this rank as a peer")));
        }
        self.has_news = true;
        if !self.is_ignored(peer, via) {
            self.handle_arrival(peer, arrival);
        }
        Ok(true)
    }

    /// Returns true if arrivals from `peer` on the carrier `via` must be discarded, because the
    /// transport has lost `peer`. The fabric's arrivals still count unless `peer` was killed, since
    /// the last data of a peer that has ended may still be on its way.
    fn is_ignored(&self, peer: usize, via: Via) -> bool {
        self.fates.is_closed(peer) && (via == Via::Transport || self.fates.is_killed(peer))
    }

    /// Acts on a packet from `peer`, or on the news that a carrier has lost `peer`.
    fn handle_arrival(&mut self, peer: usize, arrival: Arrival) {
        match arrival {
            Arrival::Packet(via, bytes) => {
                if via == Via::Transport {
                    self.fates.note_heard(peer);
                }
                if self.read(peer, bytes).is_err() {
                    self.give_up_on(peer, ExitReason::new(MALFORMED));
                }
            }
            Arrival::Garbled => self.give_up_on(peer, ExitReason::new(MALFORMED)),
            Arrival::Closed(why) => self.note_closed(peer, why),
            Arrival::Broken(why) => {
                let reason = ExitReason::new(why);
                let is_news = self.fates.note_broken(peer, reason.clone());
                // The peer may not have noticed the broken connection, so it is told.
                if is_news {
                    self.network.queue_status(peer, Packet::Broken(reason).encode());
                }
            }
        }
    }

    /// Handles the news that the transport has lost `peer`. `why` is the transport's reason, if it
    /// has one. See `fates` for the rules that decide whether `peer` counts as killed.
    fn note_closed(&mut self, peer: usize, why: Option<String>) {
        if let Ok(fabric) = self.network.fabric_mut() {
            fabric.stop_dialing(peer);
        }
        // A peer that has been heard from announces its exit before it closes. If that notice has
        // come, `give_up_on` leaves it in force. Otherwise the peer was killed.
        if self.fates.was_heard(peer) {
            self.give_up_on(peer, ExitReason::new(why.as_deref().unwrap_or(ExitReason::KILLED)));
            return;
        }
        let why = why.as_deref().unwrap_or("it has ended");
        // A neighbour sends its greeting before anything else. If that never came, the neighbour
        // has not ended well.
        if self.ungreeted.contains(&peer) {
            self.give_up_on(peer, ExitReason::new(why));
        } else {
            self.fates.note_closed(peer, ExitReason::orderly(why));
        }
    }

    /// Stops talking to `peer`, because this rank has itself seen `peer` die or break the protocol.
    /// `peer` is recorded as killed, unless it is already known to have ended.
    pub fn give_up_on(&mut self, peer: usize, reason: ExitReason) {
        self.fates.note_closed(peer, reason.clone());
        self.note_killed(peer, reason);
    }

    /// Records that `rank` was killed, and tells this rank's contacts if that is news.
    fn note_killed(&mut self, rank: usize, reason: ExitReason) {
        // While this rank is leaving, its peers close their connections to it. That does not mean
        // that they have died, so it is not announced.
        let is_news = self.fates.note_killed(rank, reason.clone());
        if is_news && self.is_running() {
            // An announcement is sent before any later status packet. So each peer hears of the
            // kill before it hears that this rank has left as a result.
            self.network.announce(Packet::Killed { rank, reason }.encode());
        }
    }

    /// Decodes a packet from `peer`, and acts on it.
    fn read(&mut self, peer: usize, bytes: Vec<u8>) -> Checked<()> {
        match Packet::decode(&bytes[NUMBER_BYTES..]).ok_or(Malformed)? {
            Packet::Data(header) => return self.read_data(peer, header, bytes),
            Packet::Greeting { size } if size == self.size => {
                self.ungreeted.remove(&peer);
            }
            Packet::Greeting { size } => {
                let why = format!("its world has {size} ranks, and this rank's has {}", self.size);
                self.give_up_on(peer, ExitReason::new(why));
            }
            Packet::Ended(reason) => self.fates.note_ended(peer, reason),
            Packet::Killed { rank, .. } if rank >= self.size => return Err(Malformed),
            // Ignore a report that this rank itself was killed. Also ignore any report from a peer
            // that has been reported killed: that peer may be alive but cut off, and believe that
            // all the others have died.
            Packet::Killed { rank, .. } if rank == self.rank || self.fates.is_killed(peer) => {}
            Packet::Killed { rank, reason } => self.note_killed(rank, reason),
            Packet::Broken(reason) => {
                self.fates.note_broken(peer, reason);
            }
            Packet::Credit { origin, traffic, amount } => {
                if let Some(group) = group_of(&mut self.groups, origin, peer)? {
                    group.member(origin.sender).channel(traffic).add_credit(amount)?;
                }
            }
            Packet::Notice(origin, notice) => self.read_notice(peer, origin, notice)?,
        }
        self.network.recycle(bytes);
        Ok(())
    }

    /// Queues a data packet from `peer` in its group. `bytes` is the whole packet. The packet is
    /// discarded if this rank has dropped that group.
    fn read_data(&mut self, peer: usize, header: DataHeader, bytes: Vec<u8>) -> Checked<()> {
        let DataHeader { origin, traffic, head_len } = header;
        if head_len > MAX_HEAD_BYTES {
            return Err(Malformed);
        }
        match group_of(&mut self.groups, origin, peer)? {
            Some(group) => group.add_frame(origin.sender, traffic, Frame { bytes, head_len }),
            None => Ok(()),
        }
    }

    /// Passes a notice from `peer` to the group that it is for. If this rank has dropped that
    /// group, it answers a query itself and ignores any other notice.
    fn read_notice(&mut self, peer: usize, origin: Origin, notice: Notice) -> Checked<()> {
        // Answering a peer that reads nothing would make its queue grow without bound.
        let may_need_answer =
            matches!(notice, Notice::Query { .. } | Notice::RollCall(_) | Notice::Absence { .. });
        if may_need_answer && self.network.backlog(peer) >= MAX_BACKLOG {
            return Ok(());
        }
        let Some(group) = group_of(&mut self.groups, origin, peer)? else {
            if let Notice::Query { rank } = notice {
                self.answer_for_dropped_group(peer, Origin { sender: rank, ..origin });
            }
            return Ok(());
        };
        // Either notice can make the group join a roll call, which `poll` must then advance.
        if matches!(notice, Notice::RollCall(_) | Notice::Absence { .. }) {
            self.roll_calls.insert(origin.group);
        }
        group.read(&mut self.network, origin.sender, notice, &self.activity)
    }

    /// Answers `peer`'s query about a group that this rank has dropped. `own` names that group, and
    /// this rank's number in it.
    fn answer_for_dropped_group(&mut self, peer: usize, own: Origin) {
        // Send message counts of zero, which say that no messages were exchanged. If this
        // rank did exchange messages with the peer, it sent the real counts when it left, and the
        // peer keeps the first counts that it gets.
        let message_counts = Some(MessageCounts::default());
        let entry = self.dropped.iter().rev().find(|(id, _)| *id == own.group);
        let exit = match entry {
            Some((_, remembered)) => Exit { message_counts, ..remembered.clone() },
            // The exit is too old to be remembered. Report the highest count of collectives, so
            // that this rank is not blamed for a collective that it has completed.
            None => Exit { collectives: u64::MAX, message_counts, reason: ExitReason::dropped() },
        };
        let notice = Notice::Left { rank: own.sender, exit };
        self.network.queue_status(peer, Packet::Notice(own, notice).encode());
        self.network.queue_status(peer, Packet::Notice(own, Notice::DroppedGroup).encode());
    }
}

/// Returns the group that a packet from `peer` is for, or `None` if this rank has dropped it. Fails
/// if `peer` is not the member that the packet names as its sender.
fn group_of(
    groups: &mut BTreeMap<u64, Group>,
    origin: Origin,
    peer: usize,
) -> Checked<Option<&mut Group>> {
    let Some(group) = groups.get_mut(&origin.group) else { return Ok(None) };
    if group.roster.members.get(origin.sender) != Some(&peer) {
        return Err(Malformed);
    }
    Ok(Some(group))
}
