//! The schedules' [`Wire`]. A step ends once the kernel has its data, which then outlives this process.

use std::time::Duration;

use comm_core::schedule::{AGREEMENT_BYTES, Wire};
use comm_core::wait::{Awaited, ExitReason, MissingRank, Progress, Wait};
use comm_core::{Error, Result};

use super::frame::MAX_PAYLOAD_BYTES;
use super::group::Group;
use super::group::Traffic::Collectives;
use super::membership::Membership;
use super::mesh::Mesh;

const _: () = assert!(AGREEMENT_BYTES <= MAX_PAYLOAD_BYTES);

pub struct TcpWire<'a> {
    pub membership: &'a Membership,
    /// The agreement message to send, and the one received.
    pub agreement: &'a mut [Vec<u8>; 2],
    pub chunk_limit: usize,
    pub wait: &'a Wait<'a>,
}

impl Wire for TcpWire<'_> {
    fn agreement_buffers(&mut self) -> (&mut [u8], &[u8]) {
        let [outgoing, incoming] = &mut *self.agreement;
        (outgoing, incoming)
    }

    fn swap_agreement(&mut self, to: Option<usize>, len: usize, from: Option<usize>) -> Result<()> {
        let [outgoing, incoming] = &mut *self.agreement;
        let sends = Vec::from_iter(to.zip(Some(&outgoing[..len])));
        let receives = Vec::from_iter(from.zip(Some(&mut incoming[..])));
        self.wait.until(&mut Step { membership: self.membership, sends, receives, frame: None })
    }

    fn transfer(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> Result<()> {
        let sends = sends.iter().copied().filter(|(_, bytes)| !bytes.is_empty()).collect();
        let receives = receives.iter_mut().map(|(peer, room)| (*peer, &mut **room));
        let receives = receives.filter(|(_, room)| !room.is_empty()).collect();
        let frame = Some(self.chunk_limit.min(MAX_PAYLOAD_BYTES));
        self.wait.until(&mut Step { membership: self.membership, sends, receives, frame })
    }
}

/// The unfinished sends and receives of one step, each with its peer and what is left of it.
struct Step<'a> {
    membership: &'a Membership,
    sends: Vec<(usize, &'a [u8])>,
    receives: Vec<(usize, &'a mut [u8])>,
    /// The longest frame. With `None`, each transfer is one frame, which need not fill its room.
    frame: Option<usize>,
}

impl Step<'_> {
    /// Moves at most one frame of each transfer, so that the lock is soon free again. Those of one peer
    /// go in order.
    fn advance(&mut self, group: &mut Group, mesh: &mut Mesh) -> Result<Progress> {
        let (mut moved, mut busy, mut overrun) = (false, Vec::new(), None);
        self.sends.retain_mut(|(peer, rest)| {
            if busy.contains(peer) {
                return true;
            }
            let (bytes, after) = rest.split_at(rest.len().min(self.frame.unwrap_or(usize::MAX)));
            if !bytes.is_empty() && group.try_send(mesh, *peer, Collectives, [&[], bytes]) {
                (*rest, moved) = (after, true);
            }
            let is_done = rest.is_empty() && group.is_flushed(mesh, *peer, Collectives);
            busy.extend((!is_done).then_some(*peer));
            moved |= is_done;
            !is_done
        });
        busy.clear();
        self.receives.retain_mut(|(peer, rest)| {
            if !busy.contains(peer)
                && let Some(frame) = group.take(*peer, Collectives)
            {
                moved = true;
                group.consume(mesh, &frame, Collectives);
                match rest.split_off_mut(..frame.payload.len()) {
                    Some(room) => room.copy_from_slice(&frame.payload),
                    None => overrun = Some(*peer),
                }
                if rest.is_empty() || self.frame.is_none() {
                    return false;
                }
            }
            busy.push(*peer);
            true
        });
        if let Some(peer) = overrun {
            return Err(Error::backend(format!("rank {peer} sent more than the ranks had agreed")));
        }
        let awaited = self.awaited().next();
        group.status.awaited = awaited.unwrap_or(group.rank);
        Ok(Progress::of(awaited.is_none(), moved))
    }

    fn awaited(&self) -> impl Iterator<Item = usize> {
        self.receives.iter().map(|(peer, _)| *peer).chain(self.sends.iter().map(|(peer, _)| *peer))
    }
}

impl Awaited for Step<'_> {
    fn poll(&mut self) -> Result<Progress> {
        self.membership.with(|group, mesh| self.advance(group, mesh))?
    }

    fn lost(&mut self, stalled: Duration) -> Vec<(usize, ExitReason)> {
        self.membership.lost_to_collective(&self.awaited().collect::<Vec<_>>(), stalled)
    }

    fn rest(&mut self, _stalled: Duration, limit: Duration) -> Result<Progress> {
        let mut progress = Ok(Progress::Blocked);
        self.membership.hub.sleep_unless(limit, &mut || {
            progress = self.poll();
            !matches!(progress, Ok(Progress::Blocked))
        });
        progress
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        self.membership.missing_from_collective(&self.awaited().collect::<Vec<_>>())
    }
}
