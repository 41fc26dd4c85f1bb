//! One round of progress: reads and writes a few frames for each active peer, and then goes on with
//! the deferred requests.

use super::frame::{Control, Frame};
use super::ledger::{Endpoint, Ledger};
use super::request::{RequestId, Stage};
use crate::base::{Error, Result};

/// The most frames that one poll moves each way for one peer, before it goes on to the next peer.
pub(super) const FRAMES_IN_A_ROW: usize = 8;

/// How many frames [`Endpoint::drain`] reads at most.
const MOST_DRAINED_FRAMES: usize = 4096;

#[cold]
pub(super) fn malformed(peer: usize, what: &str) -> Error {
    Error::backend(format!("rank {peer} sent {what}")).with_ranks([peer])
}

impl Endpoint {
    /// Does what can be done without waiting. Returns true if anything moved.
    pub fn poll(&mut self) -> Result<bool> {
        self.check_usable()?;
        let mut has_moved = false;
        if self.ledger.posted.has_wildcards() || self.ledger.is_closing {
            // Any rank may send a matching message or a `Closing`, even if it is not active.
            has_moved |= self.read(None)?;
        }
        let mut position = 0;
        while let Some(&peer) = self.ledger.active.get(position) {
            has_moved |= self.poll_peer(peer)?;
            let pair = self.ledger.pair(peer);
            if pair.is_idle() {
                pair.is_active = false;
                self.ledger.active.swap_remove(position);
            } else {
                position += 1;
            }
        }
        if !self.ledger.ballots.is_empty() {
            has_moved |= self.ledger.advance_ballots()?;
        }
        if !self.ledger.deferred.is_empty() {
            has_moved |= self.ledger.resume_deferred()?;
        }
        Ok(has_moved)
    }

    /// Reads from and writes to `peer` in turn, until nothing moves or `FRAMES_IN_A_ROW` rounds are
    /// done. Returns true if anything moved.
    #[inline(always)]
    fn poll_peer(&mut self, peer: usize) -> Result<bool> {
        let mut has_moved = false;
        for _ in 0..FRAMES_IN_A_ROW {
            let pair = self.ledger.pair(peer);
            let has_segments = pair.limits.segment > 0;
            let has_read = pair.sends + pair.receives > 0 && self.read(Some(peer))?;
            let has_written = self.write(peer)?;
            let has_segment_moved = has_segments && self.receive_segment(peer)?;
            if !(has_read || has_written || has_segment_moved) {
                break;
            }
            has_moved = true;
            if self.ledger.pair(peer).is_idle() {
                break;
            }
        }
        Ok(has_moved)
    }

    /// Reads the frames that have come from `peer`, even if no receive is waiting for them, and
    /// then polls. A `peer` of `None` means any rank. Returns true if anything moved.
    pub fn drain(&mut self, peer: Option<usize>) -> Result<bool> {
        self.check_usable()?;
        if let Some(peer) = peer {
            self.meet(peer);
        }
        let mut frames = 0;
        if peer != Some(self.ledger.rank) {
            while frames < MOST_DRAINED_FRAMES && self.read(peer)? {
                frames += 1;
            }
        }
        Ok(self.poll()? || frames > 0)
    }

    /// Reads and handles the next frame from `peer`, where `None` means any rank. Returns false if
    /// no frame has come.
    #[inline]
    pub(super) fn read(&mut self, peer: Option<usize>) -> Result<bool> {
        let ledger = &mut self.ledger;
        let mut stranger = None;
        let has_found = self.link.try_recv(peer, &mut |sender, head, body| {
            if sender >= ledger.pairs.len() || sender == ledger.rank {
                return Err(Error::backend("a message came from no rank of the group"));
            }
            if ledger.pairs[sender].is_none() {
                // This is the sender's first frame. Making its pair needs the link, which is
                // borrowed now. So leave the frame on the link, and read it again below.
                stranger = Some(sender);
                return Ok(false);
            }
            ledger.read_frame(sender, head, body)?;
            Ok(true)
        })?;
        if let Some(stranger) = stranger {
            self.meet(stranger);
            return self.read(Some(stranger));
        }
        Ok(has_found)
    }
}

impl Ledger {
    #[inline]
    fn read_frame(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<()> {
        match Frame::decode(head) {
            Some(Frame::Message(announcement)) => self.read_announcement(peer, announcement, body),
            Some(Frame::More) => self.read_more(peer, body),
            Some(Frame::Data) => self.read_data(peer, body),
            Some(Frame::Control(control)) => self.read_control(peer, control),
            None => Err(malformed(peer, "a malformed frame")),
        }
    }

    fn read_control(&mut self, peer: usize, control: Control) -> Result<()> {
        let unasked = || malformed(peer, "a malformed answer to a message");
        let pair = self.pair(peer);
        match control {
            Control::Clear { number } => {
                let id = pair.outbound.offered.remove(&number).ok_or_else(unasked)?;
                self.clear_send(id, peer);
            }
            Control::ClearDirect { number, is_whole, timestamp } => {
                let id = pair.outbound.offered.remove(&number).ok_or_else(unasked)?;
                let agreed = self.launch_send(id, is_whole, timestamp)?;
                let commit = Control::Commit { number, timestamp: agreed };
                self.pair(peer).outbound.control.push_back(commit);
            }
            Control::Commit { number, timestamp } => {
                let id = pair.inbound.proposed.remove(&number).ok_or_else(unasked)?;
                self.launch_receive(id, timestamp)?;
            }
            Control::Join { number } => {
                let id = pair.outbound.offered.remove(&number).ok_or_else(unasked)?;
                self.read_join(id, peer, number);
            }
            Control::Vote { edge, vote } => self.ballots.read_vote(peer, edge.reversed(), vote),
            Control::LastVote { edge } => self.read_last_vote(peer, edge.reversed())?,
            Control::Credit(total) => {
                if !pair.outbound.window.accept_credit(total) {
                    return Err(unasked());
                }
                pair.moves += 1;
            }
            Control::SegmentCredit(total) => {
                if !pair.outbound.segment_window.accept_credit(total) {
                    return Err(unasked());
                }
                pair.moves += 1;
            }
            Control::Closing => self.note_peer_closing(peer),
            Control::Closed => pair.inbound.is_closed = true,
        }
        Ok(())
    }

    /// Tries each deferred request again, in order, and removes those that need not wait any more.
    /// Returns true if any was removed. Resuming a request never adds to the list.
    fn resume_deferred(&mut self) -> Result<bool> {
        let count = self.deferred.len();
        let mut kept = 0;
        for position in 0..count {
            let id = self.deferred[position];
            if !self.resume(id)? {
                self.deferred[kept] = id;
                kept += 1;
            }
        }
        self.deferred.truncate(kept);
        Ok(kept < count)
    }

    /// Takes a deferred request one step on. Returns false if it must stay deferred.
    fn resume(&mut self, id: RequestId) -> Result<bool> {
        let peer = self.requests[id].peer().unwrap_or(self.rank);
        let has_ended = match self.requests[id].stage {
            Stage::Matched(message) => return self.deliver(id, message),
            Stage::Refused => self.pair(peer).inbound.filling == 0,
            Stage::Confirming => self.pair(peer).has_delivered_controls(),
            Stage::Launching(_) => self.has_launched(id, peer)?,
            _ => unreachable!("a request in another stage is never deferred"),
        };
        if has_ended {
            self.complete(id);
        }
        Ok(has_ended)
    }
}
