//! The router as one group's calls use it, to move data. Ranks here count within the group.

use comm_core::wait::{ExitReason, peer_lost};
use comm_core::{Error, Result};

use super::channel::Frame;
use super::group::Group;
use super::packet::{DataHeader, Packet, Traffic};
use super::router::Router;
use super::slots;
use crate::network::{MAX_BODY_BYTES, Network, RequestId, SegmentTag, Tag};

/// Identifies one stream of segments between this rank and `peer`.
#[derive(Clone, Copy)]
pub struct Lane {
    pub peer: usize,
    /// The receiver's slot for the group, which selects the segments' tags (see `slots`).
    pub slot: u32,
    pub traffic: Traffic,
}

/// The router, narrowed to one group.
pub struct GroupView<'a> {
    pub router: &'a mut Router,
    id: u64,
}

impl Router {
    /// Returns a view of the group `id`, which this rank must have entered and not dropped.
    pub fn view(&mut self, id: u64) -> GroupView<'_> {
        GroupView { router: self, id }
    }
}

impl GroupView<'_> {
    pub(super) fn group(&self) -> &Group {
        &self.router.groups[&self.id]
    }

    pub(super) fn group_and_network(&mut self) -> (&mut Group, &mut Network) {
        let group = self.router.groups.get_mut(&self.id).expect("a group outlives its views");
        (group, &mut self.router.network)
    }

    pub(super) fn group_mut(&mut self) -> &mut Group {
        self.group_and_network().0
    }

    pub fn world_rank(&self, peer: usize) -> usize {
        self.group().roster.members[peer]
    }

    /// Fails unless the calling thread can move this group's data now.
    pub fn check_usable(&self) -> Result<()> {
        let Err(error) = self.router.check_usable() else { return Ok(()) };
        // The network's error may name ranks by another group's numbers. If members were killed,
        // name those instead.
        let killed = self.killed();
        if self.router.failure.is_some() && !killed.is_empty() {
            return Err(peer_lost(killed));
        }
        Err(error)
    }

    /// Handles one arrival on the carrier that moves data, whichever group it is for. Returns false
    /// if there was none.
    pub fn poll_data(&mut self) -> Result<bool> {
        self.check_usable()?;
        self.router.poll_data()
    }

    /// Whether long transfers can move as segments, which takes a fabric.
    pub fn has_segments(&self) -> bool {
        self.router.network.fabric().is_some()
    }

    /// The best length for the body of a packet, when data is cut into several.
    pub fn piece_bytes(&self) -> usize {
        self.router.network.fabric().map_or(MAX_BODY_BYTES, |fabric| fabric.piece_bytes())
    }

    /// The best length for the segments of a collective's transfer of `total` bytes.
    pub fn segment_bytes(&self, total: usize) -> usize {
        self.router.network.fabric().map_or(total, |fabric| fabric.segment_bytes(total))
    }

    /// Advances the group's [count of collectives](Group::collectives) at the start of a
    /// collective.
    pub fn enter_collective(&mut self) {
        self.group_mut().collectives += 1;
    }

    /// Advances the group's [count of collectives](Group::collectives) at the end of a collective.
    pub fn complete_collective(&mut self) {
        let group = self.group_mut();
        group.collectives += 1;
        // A completed collective has received every segment that was sent to this rank.
        group.may_get_stray_segments[Traffic::Collectives as usize] = false;
    }

    /// Records that peers may now send segments. If this rank fails before it has received them,
    /// the group's slot must not be reused.
    pub fn expect_segments(&mut self, traffic: Traffic) {
        self.group_mut().may_get_stray_segments[traffic as usize] = true;
    }

    /// Sends a data packet, whose `frame` is a head and a body. Returns false if the network cannot
    /// accept the packet yet, or if `peer` has not returned enough flow-control credit.
    ///
    /// If `peer` has left the world in good order, the packet is dropped and this returns true,
    /// because a program may end with a short message that nobody receives. If `peer` has failed,
    /// this returns false, and the caller's wait then finds the failure and reports it.
    pub fn try_send(&mut self, peer: usize, traffic: Traffic, frame: [&[u8]; 2]) -> Result<bool> {
        self.check_usable()?;
        let [head, body] = frame;
        let to = self.world_rank(peer);
        let fates = &self.router.fates;
        let is_reachable = !fates.is_gone(to) && !fates.is_broken(to);
        let has_left_in_order = fates.has_left_in_order(to);

        let (group, network) = self.group_and_network();
        let header = DataHeader { origin: group.roster.origin(), traffic, head_len: head.len() };
        let member = group.member(peer);
        if !member.channel(traffic).has_credit_for(body) {
            // More credit may be waiting to be read, for the caller's next attempt.
            self.poll_data()?;
            return Ok(false);
        }
        let outcome = if is_reachable {
            network.try_send_data(to, [&header.encode(), head, body])
        } else {
            // Nothing is sent. The packet counts as sent only if the peer has left in good order.
            Ok(has_left_in_order)
        };
        if matches!(outcome, Ok(true)) {
            member.channel(traffic).count_sent(body);
            if traffic == Traffic::Messages {
                member.frames_sent += 1;
            }
        }
        self.router.record_failure(outcome)
    }

    /// Returns true if the data sent to `peer` will arrive without any more work by this rank, or
    /// if `peer` has left and does not want it.
    pub fn is_flushed(&mut self, peer: usize) -> Result<bool> {
        self.check_usable()?;
        let to = self.world_rank(peer);
        let network = &mut self.router.network;
        let outcome = network.is_flushed(to, network.data_via());
        let is_flushed = self.router.record_failure(outcome)?;
        Ok(is_flushed || self.router.fates.has_left_in_order(to))
    }

    /// Removes and returns the oldest data packet from `peer`. The caller must then
    /// [consume](Self::consume) the packet or [put it back](Self::put_back).
    pub fn take_frame(&mut self, peer: usize, traffic: Traffic) -> Option<Frame> {
        self.group_mut().take_frame(peer, traffic)
    }

    /// Returns a member whose message frames are waiting to be read. The search begins at rank
    /// `start`, and wraps around.
    pub fn next_sender(&self, start: usize) -> Option<usize> {
        let senders = &self.group().senders;
        senders.range(start..).next().or(senders.first()).copied()
    }

    /// Returns a message's frame to the front of `peer`'s queue, after
    /// [`take_frame`](Self::take_frame).
    pub fn put_back(&mut self, peer: usize, frame: Frame) {
        self.group_mut().put_back(peer, frame);
    }

    /// Frees a frame that has been read, and returns credit to `peer` when enough is due.
    pub fn consume(&mut self, peer: usize, traffic: Traffic, frame: Frame) {
        let (group, network) = self.group_and_network();
        let channel = group.member(peer).channel(traffic);
        channel.count_consumed(&frame);
        network.recycle(frame.bytes);
        if let Some(amount) = channel.take_due_credit() {
            let credit = Packet::Credit { origin: group.roster.origin(), traffic, amount };
            network.queue_status(group.roster.members[peer], credit.encode());
        }
    }

    /// Begins to send a segment.
    ///
    /// # Safety
    ///
    /// `bytes` must stay in place and unchanged until the request has ended or been released.
    pub unsafe fn start_send(&mut self, lane: Lane, bytes: &[u8]) -> Result<RequestId> {
        self.check_usable()?;
        let channel = self.group_mut().member(lane.peer).channel(lane.traffic);
        let tag = next_tag(lane, &mut channel.next_segment_out);
        let to = self.world_rank(lane.peer);
        self.router.network.note_segment(to);
        // SAFETY: the caller keeps `bytes` in place and unchanged for as long as the fabric needs
        // them.
        let outcome = unsafe { self.router.network.fabric_mut()?.start_send(to, tag, bytes) };
        self.router.record_failure(outcome)
    }

    /// Begins to receive a segment.
    ///
    /// # Safety
    ///
    /// `buffer` must stay in place and untouched until the request has ended or been released.
    pub unsafe fn start_recv(&mut self, lane: Lane, buffer: &mut [u8]) -> Result<RequestId> {
        self.check_usable()?;
        let channel = self.group_mut().member(lane.peer).channel(lane.traffic);
        let tag = next_tag(lane, &mut channel.next_segment_in);
        let from = self.world_rank(lane.peer);
        self.router.network.note_segment(from);
        // SAFETY: the caller keeps `buffer` in place and untouched for as long as the fabric needs
        // it.
        let outcome = unsafe { self.router.network.fabric_mut()?.start_recv(from, tag, buffer) };
        self.router.record_failure(outcome)
    }

    /// Returns true if the send or receive of a segment has completed. `request` is then invalid.
    pub fn test(&mut self, request: RequestId) -> Result<bool> {
        self.check_usable()?;
        let outcome = self.router.network.fabric_mut()?.test(request);
        self.router.record_failure(outcome)
    }

    /// Counts a message's segment that has been sent to `peer`. The counts are compared when either
    /// rank leaves, to tell whether anything is still in flight.
    pub fn count_segment_sent(&mut self, peer: usize) {
        self.group_mut().member(peer).segments_sent += 1;
    }

    /// Counts a segment of a message that has come from `peer`.
    pub fn count_segment_received(&mut self, peer: usize) {
        self.group_mut().member(peer).segments_received += 1;
    }

    /// Leaves the group because of `error`, and abandons these segments. When this returns, the
    /// fabric no longer touches their memory.
    pub fn release(&mut self, requests: &[RequestId], error: &Error) {
        // Releasing may break connections, so the peers are told the cause first.
        self.leave(&ExitReason::of(error));
        self.router.send_status();
        // If the fabric has been closed, there is nothing left to release.
        if let Ok(fabric) = self.router.network.fabric_mut() {
            let outcome = fabric.release(requests, error);
            // `record_failure` stores any error as the router's failure, which later calls report.
            _ = self.router.record_failure(outcome);
        }
    }

    /// Leaves the group for `reason`, and tells the peers that need to know.
    pub fn leave(&mut self, reason: &ExitReason) {
        let (group, network) = self.group_and_network();
        group.leave(network, reason);
    }

    /// Makes sure that every member is told directly when this rank leaves.
    pub fn make_everyone_a_watcher(&mut self) {
        let (group, network) = self.group_and_network();
        group.make_everyone_a_watcher(network);
    }

    /// Publishes `facts`, which are numbers that every member is to learn (see `group`). Only the
    /// facts that this rank did not know yet are sent.
    pub fn share(&mut self, facts: &[u64]) {
        let (group, network) = self.group_and_network();
        group.add_facts(network, facts);
    }

    pub fn facts(&self) -> Vec<u64> {
        self.group().facts.clone()
    }

    /// Whether `peer` is known to have dropped the group or left the world. Only a peer that is
    /// [watched](Self::watch) is sure to say when it drops the group.
    pub fn has_dropped_group(&mut self, peer: usize) -> bool {
        self.group_mut().member(peer).has_dropped_group
            || self.router.fates.is_gone(self.world_rank(peer))
    }

    /// Makes sure that this rank is told when `peer` leaves.
    pub fn watch(&mut self, peer: usize) {
        let (group, network) = self.group_and_network();
        group.watch(network, peer);
    }

    /// Asks `peer` for its status, and forgets its last reply.
    pub fn query(&mut self, peer: usize) {
        let (group, network) = self.group_and_network();
        group.query(network, peer);
    }

    /// Begins a search for the ranks that are late for the current collective (see `roll_call`),
    /// unless a recent one can be reused.
    pub fn start_roll_call(&mut self) {
        let activity = self.router.activity.clone();
        let (group, network) = self.group_and_network();
        group.start_roll_call(network, &activity);
        self.router.note_roll_call(self.id);
    }
}

/// Returns the tag for the next segment in `lane`, and advances the lane's `counter`.
fn next_tag(lane: Lane, counter: &mut u32) -> Tag {
    let number = *counter;
    *counter = number.wrapping_add(1);
    Tag::Segment(SegmentTag { lane: slots::lane(lane.slot, lane.traffic), number })
}
