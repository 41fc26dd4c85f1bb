//! Carries a group's messages.

use std::sync::Arc;

use comm_core::Result;
use comm_core::backend::{Limits, Link, Take};
use comm_core::base::limits::MAX_HEAD_BYTES;

use super::frame::MAX_PAYLOAD_BYTES;
use super::group::Traffic::Messages;
use super::membership::Membership;

const LIMITS: Limits =
    Limits { eager: 64 << 10, frame: 128 << 10, least_frame: 64 << 10, segment: 0 };
const _: () = assert!(MAX_HEAD_BYTES + LIMITS.frame <= MAX_PAYLOAD_BYTES);

pub struct TcpLink {
    pub membership: Arc<Membership>,
    /// The rank whose turn it is, when any will do.
    pub turn: usize,
}

impl Link for TcpLink {
    fn limits(&self, _peer: usize) -> Limits {
        LIMITS
    }

    fn try_send(
        &mut self,
        peer: usize,
        head: &[u8],
        body: &[u8],
        _is_streamed: bool,
    ) -> Result<bool> {
        self.membership.with(|group, mesh| group.try_send(mesh, peer, Messages, [head, body]))
    }

    fn is_flushed(&mut self, peer: usize) -> Result<bool> {
        self.membership.with(|group, mesh| group.is_flushed(mesh, peer, Messages))
    }

    fn try_recv(&mut self, peer: Option<usize>, take: Take<'_>) -> Result<bool> {
        let next = self.membership.with(|group, _| {
            group.take(peer.or_else(|| group.next_sender(self.turn))?, Messages)
        })?;
        let Some(frame) = next else { return Ok(false) };
        let (sender, (head, body)) = (frame.header.rank, frame.parts());
        if peer.is_none() {
            self.turn = sender + 1;
        }
        // It may be slow, or use the link's other parts, so it runs without the lock.
        let is_taken = take(sender, head, body)?;
        self.membership.with(|group, mesh| match is_taken {
            true => group.consume(mesh, &frame, Messages),
            false => group.put_back(frame),
        })?;
        Ok(true)
    }
}
