//! The frames of messages in a group that spans machines: through shared memory or MPI, by peer.
//!
//! Over MPI a frame is copied behind a prefix, and all arrive through one receive from any rank. The data of a
//! long message goes in segments, straight between the user's buffers, once both ranks are known to be ready.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use comm_core::backend::{Limits, Link, Take};
use comm_core::base::limits::{MAX_HEAD_BYTES, MAX_SEGMENT_BYTES};
use comm_core::{Error, Result};

use super::detector::Membership;
use super::ffi::{Address, BorrowedRequest, OwnedRequest};
use super::peers::Directory;
use super::tags::Tag;

const EAGER_BYTES: usize = 64 << 10;
/// The sender's rank, and the lengths of the head and the body, in 4 bytes each; then 4 zeros.
const PREFIX_BYTES: usize = 16;
const FRAME_BYTES: usize = PREFIX_BYTES + MAX_HEAD_BYTES + EAGER_BYTES;

/// How many buffers for frames are kept when none is in use.
const SPARE_BUFFERS: usize = 8;

/// One frame in this many waits for its receiver. MPI takes in all that it is sent, at some KiB a frame
/// however short, even while the receiver is busy elsewhere.
const UNREAD_FRAMES: u64 = 1024;

#[derive(Default)]
struct Remote {
    frame: Option<OwnedRequest>,
    frames: u64,
    /// The one coming in, and the one going out.
    segments: [BorrowedRequest; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Inbox {
    Empty,
    Posted,
    Full,
}

pub(super) struct MpiLink {
    local: Option<Box<dyn Link>>,
    /// For each rank of `local`, its rank in the group.
    neighbours: Vec<usize>,
    /// Whether `local` is polled first, for a message from any rank.
    is_local_first: bool,
    remotes: Vec<Remote>,
    spares: Vec<OwnedRequest>,
    inbox: (OwnedRequest, Inbox),
    chunk_limit: usize,
    /// Last, since the group may be left only once the receive has been cancelled.
    directory: Directory,
}

impl MpiLink {
    pub fn new(directory: Directory, local: Option<Box<dyn Link>>, chunk_limit: usize) -> Self {
        let ranks = 0..directory.addresses.len();
        Self {
            local,
            neighbours: ranks.clone().filter(|&rank| directory.local[rank].is_some()).collect(),
            is_local_first: false,
            remotes: ranks.map(|_| Remote::default()).collect(),
            spares: Vec::new(),
            inbox: (OwnedRequest::default(), Inbox::Empty),
            chunk_limit,
            directory,
        }
    }

    fn nearby(&mut self, peer: usize) -> Option<(&mut Box<dyn Link>, usize)> {
        self.local.as_mut().zip(self.directory.local[peer])
    }

    fn recv_nearby(&mut self, from: Option<usize>, take: Take<'_>) -> Result<bool> {
        let Self { local: Some(local), neighbours, .. } = self else { return Ok(false) };
        local.try_recv(from, &mut |sender, head, body| take(neighbours[sender], head, body))
    }

    fn recv_remote(&mut self, take: Take<'_>) -> Result<bool> {
        let (request, state) = &mut self.inbox;
        if *state == Inbox::Empty {
            if request.bytes().is_empty() {
                *request = OwnedRequest::new(vec![0; FRAME_BYTES]);
            }
            request
                .recv(0, Address { rank: Address::ANY, ..self.directory.from(0, Tag::Frame) })?;
            *state = Inbox::Posted;
        }
        if *state == Inbox::Posted && !request.test()? {
            return Ok(false);
        }
        *state = Inbox::Full;
        let frame =
            split_frame(request.bytes()).filter(|&(sender, ..)| sender < self.remotes.len());
        let (sender, head, body) =
            frame.ok_or_else(|| Error::backend("a peer sent a malformed frame"))?;
        if take(sender, head, body)? {
            *state = Inbox::Empty;
            count(&self.directory.membership, sender, false);
        }
        Ok(true)
    }
}

fn split_frame(bytes: &[u8]) -> Option<(usize, &[u8], &[u8])> {
    let (prefix, rest) = bytes.split_first_chunk::<PREFIX_BYTES>()?;
    let field = |at: usize| u32::from_le_bytes(prefix.as_chunks().0[at]) as usize;
    let (head, rest) = rest.split_at_checked(field(1))?;
    Some((field(0), head, rest.get(..field(2))?))
}

/// Counts a frame or a segment that has been completed to or from `peer`.
fn count(membership: &Arc<Membership>, peer: usize, is_send: bool) {
    membership.counters.messages[peer][usize::from(!is_send)].fetch_add(1, Relaxed);
}

impl Link for MpiLink {
    fn limits(&self, peer: usize) -> Limits {
        let (eager, segment) =
            (EAGER_BYTES.min(self.chunk_limit), MAX_SEGMENT_BYTES.min(self.chunk_limit));
        match self.local.as_ref().zip(self.directory.local[peer]) {
            Some((local, peer)) => local.limits(peer),
            None => Limits { eager, frame: eager, least_frame: eager, segment },
        }
    }

    fn try_send(
        &mut self,
        peer: usize,
        head: &[u8],
        body: &[u8],
        is_streamed: bool,
    ) -> Result<bool> {
        if let Some((local, peer)) = self.nearby(peer) {
            return local.try_send(peer, head, body, is_streamed);
        } else if !self.is_flushed(peer)? {
            return Ok(false);
        }
        let mut frame =
            self.spares.pop().unwrap_or_else(|| OwnedRequest::new(vec![0; FRAME_BYTES]));
        let prefix = [self.directory.rank, head.len(), body.len(), 0]
            .map(|field| (field as u32).to_le_bytes());
        let mut len = 0;
        for part in [prefix.as_flattened(), head, body] {
            frame.bytes()[len..len + part.len()].copy_from_slice(part);
            len += part.len();
        }
        let (remote, to) = (&mut self.remotes[peer], self.directory.to(peer, Tag::Frame));
        remote.frames += 1;
        match remote.frames.is_multiple_of(UNREAD_FRAMES) {
            true => remote.frame.insert(frame).send_synchronously(0..len, to),
            false => remote.frame.insert(frame).send(0..len, to),
        }
        .map(|()| true)
    }

    fn is_flushed(&mut self, peer: usize) -> Result<bool> {
        let frame = &mut self.remotes[peer].frame;
        if frame.as_mut().map_or(Ok(false), OwnedRequest::test)? {
            self.spares.extend(frame.take().filter(|_| self.spares.len() < SPARE_BUFFERS));
            count(&self.directory.membership, peer, true);
        }
        Ok(frame.is_none())
    }

    fn try_recv(&mut self, peer: Option<usize>, take: Take<'_>) -> Result<bool> {
        if let Some(peer) = peer {
            return match self.nearby(peer) {
                Some((_, from)) => self.recv_nearby(Some(from), take),
                None => self.recv_remote(take),
            };
        }
        self.is_local_first ^= true;
        Ok(self.is_local_first && self.recv_nearby(None, take)?
            || self.recv_remote(take)?
            || !self.is_local_first && self.recv_nearby(None, take)?)
    }

    unsafe fn start_send(&mut self, peer: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.remotes[peer].segments[1].0.send(bytes, self.directory.to(peer, Tag::Segment))
        }
    }

    unsafe fn start_recv(&mut self, peer: usize, room: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.remotes[peer].segments[0].0.recv(room, self.directory.from(peer, Tag::Segment))
        }
    }

    fn widen(&mut self, peer: usize) {
        self.nearby(peer).into_iter().for_each(|(local, peer)| local.widen(peer));
    }

    fn can_lend(&self, peer: usize, bytes: &[u8]) -> bool {
        let nearby = self.local.as_ref().zip(self.directory.local[peer]);
        nearby.is_some_and(|(local, peer)| local.can_lend(peer, bytes))
    }

    unsafe fn try_lend(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<bool> {
        // SAFETY: the caller's promise.
        self.nearby(peer)
            .map_or(Ok(false), |(local, peer)| unsafe { local.try_lend(peer, head, body) })
    }

    fn test(&mut self, peer: usize, is_send: bool) -> Result<bool> {
        if let Some((local, peer)) = self.nearby(peer) {
            return local.test(peer, is_send);
        }
        let has_ended = self.remotes[peer].segments[usize::from(is_send)].0.test()?;
        has_ended.then(|| count(&self.directory.membership, peer, is_send));
        Ok(has_ended)
    }

    fn release(&mut self, error: &Error) {
        self.local.iter_mut().for_each(|local| local.release(error));
        self.inbox.0.cancel();
        let segments = self.remotes.iter_mut().enumerate().flat_map(|(peer, remote)| {
            remote.segments.iter_mut().map(move |segment| (peer, segment))
        });
        self.directory.release(segments, error);
    }
}
