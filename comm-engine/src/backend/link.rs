//! Carries a group's messages: through shared memory or over the network, by peer.
//!
//! Over the network a frame is one packet. On a fabric, the data of a long message goes in
//! segments, straight between the user's buffers, once both ranks are known to be ready.

use std::collections::BTreeMap;

use comm_core::backend::{Limits, Link, Medium, Take};
use comm_core::{Error, Result};

use super::directory::Directory;
use crate::network::{MAX_BODY_BYTES, RequestId};
use crate::protocol::{Frame, GroupView, Traffic};

/// The shortest frame length into which a message is cut, unless the chunk limit is lower still. On
/// a fabric this is also the longest frame length.
const LEAST_FRAME_BYTES: usize = 64 << 10;

/// The length of a long message's segments. Over TCP, UCX sends this much with no rendezvous
/// handshake. A handshake would slow an exchange: its answer could wait behind data that is going
/// the other way, so only one direction would move at a time.
const SEGMENT_BYTES: usize = 2 << 20;

/// The [`Link`] of a group that spans machines.
pub struct GroupLink {
    directory: Directory,
    /// The shared-memory link to the members on this machine, if there is one.
    local: Option<Box<dyn Link>>,
    /// For each rank of `local`, its rank in the group.
    nearby_members: Vec<usize>,
    /// The limits for a peer on another machine.
    limits: Limits,
    /// For each peer, the request of the segment that is being sent to it.
    sends: BTreeMap<usize, RequestId>,
    /// For each peer, the request of the segment that is being received from it.
    receives: BTreeMap<usize, RequestId>,
    /// True if this rank may have told a peer to go ahead and send a segment. If this rank then
    /// fails, that segment may arrive with no receive for it.
    may_have_invited_segment: bool,
    /// Whether the latest receive from any rank tried shared memory before the network. It
    /// alternates, so that neither starves the other.
    is_local_first: bool,
    /// The rank at which the next search for a sender on the network begins.
    next_sender: usize,
}

impl GroupLink {
    /// Makes the link, and chooses its limits for peers on other machines. With a fabric, long
    /// messages go in segments, so frames stay short. With only a transport there are no segments,
    /// and a frame may fill a whole packet.
    pub fn new(
        directory: Directory,
        local: Option<Box<dyn Link>>,
        chunk_limit: usize,
    ) -> Result<Self> {
        let medium = Medium::Network;
        let least_frame = LEAST_FRAME_BYTES.min(chunk_limit);
        let limits = if directory.membership.with(|view| view.has_segments())? {
            let segment = SEGMENT_BYTES.min(chunk_limit);
            Limits { medium, frame: least_frame, least_frame, segment }
        } else {
            Limits { medium, frame: MAX_BODY_BYTES.min(chunk_limit), least_frame, segment: 0 }
        };
        Ok(Self {
            nearby_members: directory.nearby_members(),
            directory,
            local,
            limits,
            sends: BTreeMap::new(),
            receives: BTreeMap::new(),
            may_have_invited_segment: false,
            is_local_first: false,
            next_sender: 0,
        })
    }

    /// If `peer` shares memory with this rank, returns the shared-memory link and `peer`'s rank on
    /// that link.
    fn nearby(&self, peer: usize) -> Option<(&dyn Link, usize)> {
        self.local.as_deref().zip(self.directory.nearby[peer])
    }

    fn nearby_mut(&mut self, peer: usize) -> Option<(&mut Box<dyn Link>, usize)> {
        self.local.as_mut().zip(self.directory.nearby[peer])
    }

    /// Offers `take` the next frame in shared memory from `local_rank`, or from any rank if that is
    /// `None`. `take` is given the sender's rank in the group. Returns false if no frame has
    /// arrived.
    fn recv_nearby(&mut self, local_rank: Option<usize>, take: Take<'_>) -> Result<bool> {
        let Some(local) = &mut self.local else { return Ok(false) };
        let members = &self.nearby_members;
        local.try_recv(local_rank, &mut |sender, head, body| take(members[sender], head, body))
    }

    /// Removes the oldest frame that has come over the network from `peer`, or from any rank if
    /// that is `None`. Returns the frame with its sender.
    fn take_frame(&self, view: &mut GroupView<'_>, peer: Option<usize>) -> Option<(usize, Frame)> {
        let sender = match peer {
            Some(peer) => peer,
            None => view.next_sender(self.next_sender)?,
        };
        let frame = view.take_frame(sender, Traffic::Messages)?;
        Some((sender, frame))
    }

    /// Offers `take` the next frame that has come over the network from `peer`, or from any rank if
    /// `peer` is `None`. If `take` declines the frame, the frame goes back to the front of its
    /// queue. Returns true if a frame was offered, whether or not it was taken.
    fn recv_distant(&mut self, peer: Option<usize>, take: Take<'_>) -> Result<bool> {
        let membership = &self.directory.membership;
        // Read the network until a matching frame is queued, or until nothing more has arrived.
        let found = membership.try_with(|view| {
            loop {
                if let Some(found) = self.take_frame(view, peer) {
                    return Ok(Some(found));
                }
                let has_read_a_packet = view.poll_data()?;
                if !has_read_a_packet {
                    return Ok(None);
                }
            }
        })?;
        let Some((sender, frame)) = found else { return Ok(false) };
        if peer.is_none() {
            // Begin the next search after this sender, so that no sender starves the others.
            self.next_sender = sender + 1;
        }
        // A frame with no body may be the announcement of a long message. The core may answer it by
        // telling the sender to go ahead with the message's segments.
        if frame.body().is_empty() {
            self.may_have_invited_segment = true;
        }
        // `take` may copy a long body, so it runs without the membership's lock.
        let is_taken = take(sender, frame.head(), frame.body())?;
        membership.with(|view| {
            if is_taken {
                view.consume(sender, Traffic::Messages, frame);
            } else {
                view.put_back(sender, frame);
            }
        })?;
        Ok(true)
    }

    /// Takes the requests of all the segments that are in flight.
    fn take_requests(&mut self) -> Vec<RequestId> {
        let receives = std::mem::take(&mut self.receives).into_values();
        receives.chain(std::mem::take(&mut self.sends).into_values()).collect()
    }
}

impl Link for GroupLink {
    fn limits(&self, peer: usize) -> Limits {
        match self.nearby(peer) {
            Some((local, local_rank)) => local.limits(local_rank),
            None => self.limits,
        }
    }

    fn widen(&mut self, peer: usize) {
        if let Some((local, local_rank)) = self.nearby_mut(peer) {
            local.widen(local_rank);
        }
    }

    fn try_send(
        &mut self,
        peer: usize,
        head: &[u8],
        body: &[u8],
        is_streamed: bool,
    ) -> Result<bool> {
        if let Some((local, local_rank)) = self.nearby_mut(peer) {
            return local.try_send(local_rank, head, body, is_streamed);
        }
        let membership = &self.directory.membership;
        membership.try_with(|view| view.try_send(peer, Traffic::Messages, [head, body]))
    }

    /// Data in shared memory needs no flush. For a peer on the network, this polls once before it
    /// answers false, since a fabric moves data only while it is polled.
    fn is_flushed(&mut self, peer: usize) -> Result<bool> {
        if self.nearby(peer).is_some() {
            return Ok(true);
        }
        self.directory.membership.try_with(|view| {
            if view.is_flushed(peer)? {
                return Ok(true);
            }
            view.poll_data()?;
            view.is_flushed(peer)
        })
    }

    /// Offers `take` the next frame from `peer`. If `peer` is `None`, any sender will do, and
    /// shared memory and the network are tried first on alternate calls.
    fn try_recv(&mut self, peer: Option<usize>, take: Take<'_>) -> Result<bool> {
        if let Some(peer) = peer {
            return match self.directory.nearby[peer] {
                Some(local_rank) => self.recv_nearby(Some(local_rank), take),
                None => self.recv_distant(Some(peer), take),
            };
        }
        self.is_local_first = !self.is_local_first;
        if self.is_local_first {
            if self.recv_nearby(None, take)? {
                return Ok(true);
            }
            self.recv_distant(None, take)
        } else {
            if self.recv_distant(None, take)? {
                return Ok(true);
            }
            self.recv_nearby(None, take)
        }
    }

    unsafe fn start_send(&mut self, peer: usize, bytes: &[u8]) -> Result<()> {
        let lane = self.directory.lane_to(peer, Traffic::Messages);
        // SAFETY: the caller keeps `bytes` in place and unchanged until the send ends.
        let start = |view: &mut GroupView<'_>| unsafe { view.start_send(lane, bytes) };
        self.sends.insert(peer, self.directory.membership.try_with(start)?);
        Ok(())
    }

    unsafe fn start_recv(&mut self, peer: usize, buffer: &mut [u8]) -> Result<()> {
        let lane = self.directory.lane_from(peer, Traffic::Messages);
        // SAFETY: the caller keeps `buffer` in place and untouched until the receive ends.
        let start = |view: &mut GroupView<'_>| unsafe { view.start_recv(lane, buffer) };
        self.receives.insert(peer, self.directory.membership.try_with(start)?);
        Ok(())
    }

    /// Returns true if `peer` can read `bytes` where they are, with no copy. Only a peer on this
    /// machine can.
    fn can_lend(&self, peer: usize, bytes: &[u8]) -> bool {
        self.nearby(peer).is_some_and(|(local, local_rank)| local.can_lend(local_rank, bytes))
    }

    unsafe fn try_lend(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<bool> {
        let Some((local, local_rank)) = self.nearby_mut(peer) else { return Ok(false) };
        // SAFETY: this is the same method of the same trait, so the caller has met its conditions.
        unsafe { local.try_lend(local_rank, head, body) }
    }

    /// Returns true if the segment that was started for `peer` has been sent, or if there is none.
    /// A finished segment is counted, so that the ranks can tell at an exit whether anything is
    /// still in flight.
    fn has_sent(&mut self, peer: usize) -> Result<bool> {
        if let Some((local, local_rank)) = self.nearby_mut(peer) {
            return local.has_sent(local_rank);
        }
        let Some(&request) = self.sends.get(&peer) else { return Ok(true) };
        self.directory.membership.try_with(|view| {
            let has_ended = view.test(request)?;
            if has_ended {
                self.sends.remove(&peer);
                view.count_segment_sent(peer);
            }
            Ok(has_ended)
        })
    }

    /// As `has_sent`, for the segment that is being received from `peer`.
    fn has_received(&mut self, peer: usize) -> Result<bool> {
        let Some(&request) = self.receives.get(&peer) else { return Ok(true) };
        self.directory.membership.try_with(|view| {
            let has_ended = view.test(request)?;
            if has_ended {
                self.receives.remove(&peer);
                view.count_segment_received(peer);
            }
            Ok(has_ended)
        })
    }

    /// Abandons all transfers in flight because of `error`, so that neither shared memory nor the
    /// fabric uses the callers' buffers any more.
    fn release(&mut self, error: &Error) {
        if let Some(local) = &mut self.local {
            local.release(error);
        }
        let requests = self.take_requests();
        // `with` fails only in a forked child or a re-entrant call, and neither may use the fabric.
        _ = self.directory.membership.with(|view| {
            // A segment may still arrive with no receive. Record that, so that the group's slot is
            // not reused by a group which would take the segment for its own.
            if self.may_have_invited_segment {
                view.expect_segments(Traffic::Messages);
            }
            if !requests.is_empty() {
                view.release(&requests, error);
            }
        });
    }
}

impl Drop for GroupLink {
    fn drop(&mut self) {
        if !self.sends.is_empty() || !self.receives.is_empty() {
            self.release(&Error::backend("a communicator was dropped in the middle of a transfer"));
        }
    }
}
