//! Drives one step of a collective to its end, under the call's deadline.

use std::time::Duration;

use comm_core::wait::{Awaited, MissingRank, Pace, Progress, Wait};
use comm_core::{Error, Result};
use comm_local::Engine;

use super::directory::Directory;
use crate::protocol::{GroupView, Loss, Traffic};

/// Sends and receives that are under way together.
pub trait Step {
    /// Moves whatever can be moved without waiting.
    fn poll(&mut self, peers: &mut Peers<'_, '_>) -> Result<Progress>;

    /// The peers with which a send or a receive is still unfinished.
    fn awaited(&self) -> Vec<usize>;

    /// Returns false if every awaited peer is on this machine, so that polling the network would be
    /// wasted.
    fn needs_network(&self, directory: &Directory) -> bool;
}

/// The two ways in which a collective reaches the other members: the network and shared memory.
pub struct Routes {
    pub directory: Directory,
    /// The engine of the members on this machine, unless this rank is alone there.
    pub engine: Option<Engine>,
}

/// A borrow of [`Routes`] together with the locked router. A step moves its data through this.
pub struct Peers<'a, 'b> {
    pub directory: &'a Directory,
    pub view: &'a mut GroupView<'b>,
    engine: Option<&'a mut Engine>,
}

impl Routes {
    /// Locks the router, and advances `step` without waiting. If the step is blocked on the
    /// network, this reads one packet and tries the step again.
    pub fn poll(&mut self, step: &mut impl Step) -> Result<Progress> {
        let directory = &self.directory;
        directory.membership.try_with(|view| {
            let mut peers = Peers { directory, view, engine: self.engine.as_mut() };
            let progress = step.poll(&mut peers)?;
            // Reading the network may take a system call, so it comes only when there is nothing
            // else to do.
            let is_idle = progress == Progress::Blocked;
            if is_idle && step.needs_network(directory) && peers.view.poll_data()? {
                return step.poll(&mut peers);
            }
            Ok(progress)
        })
    }

    /// Waits until `step` has ended.
    pub fn complete(&mut self, step: &mut impl Step, wait: &Wait<'_>) -> Result<()> {
        wait.until(&mut Unfinished { routes: self, step })
    }
}

impl Peers<'_, '_> {
    /// If `peer` is on this machine, returns the shared-memory engine and `peer`'s rank in it.
    fn nearby(&mut self, peer: usize) -> Option<(&mut Engine, usize)> {
        self.engine.as_deref_mut().zip(self.directory.nearby[peer])
    }

    /// Returns true if a fabric moves long transfers with `peer` straight between the buffers, as
    /// segments. Otherwise they are copied with [`push`](Self::push) and [`pull`](Self::pull).
    pub fn takes_segments(&self, peer: usize) -> bool {
        self.directory.nearby[peer].is_none() && self.view.has_segments()
    }

    /// Sends `peer` a copy of as many leading bytes of `bytes` as fit now. Returns how many were
    /// sent, which is 0 if no more can be sent yet.
    pub fn push(&mut self, peer: usize, bytes: &[u8]) -> Result<usize> {
        if let Some((engine, local_rank)) = self.nearby(peer) {
            return engine.push_bytes(local_rank, bytes);
        }
        let piece = &bytes[..bytes.len().min(self.view.piece_bytes())];
        let no_head = &[];
        let is_sent = self.view.try_send(peer, Traffic::Collectives, [no_head, piece])?;
        Ok(if is_sent { piece.len() } else { 0 })
    }

    /// Copies the next piece that `peer` has pushed into the start of `buffer`. Returns its length,
    /// or 0 if none has arrived.
    pub fn pull(&mut self, peer: usize, buffer: &mut [u8]) -> Result<usize> {
        if let Some((engine, local_rank)) = self.nearby(peer) {
            return engine.pull_bytes(local_rank, buffer);
        }
        let Some(frame) = self.view.take_frame(peer, Traffic::Collectives) else { return Ok(0) };
        let len = frame.body().len();
        if len > buffer.len() {
            return Err(Error::backend(format!("rank {peer} sent more than the ranks had agreed")));
        }
        buffer[..len].copy_from_slice(frame.body());
        self.view.consume(peer, Traffic::Collectives, frame);
        Ok(len)
    }

    /// Whether what was pushed to `peer` will arrive even if this rank does nothing more.
    pub fn is_flushed(&mut self, peer: usize) -> Result<bool> {
        Ok(self.directory.nearby[peer].is_some() || self.view.is_flushed(peer)?)
    }
}

/// A step, in the form that [`Wait`] can wait for.
struct Unfinished<'a, S> {
    routes: &'a mut Routes,
    step: &'a mut S,
}

impl<S: Step> Awaited for Unfinished<'_, S> {
    fn poll(&mut self) -> Result<Progress> {
        self.routes.poll(self.step)
    }

    fn pace(&self) -> Pace {
        self.routes.directory.waiting.pace
    }

    /// Sorts the awaited peers into those on other machines and those on this machine that have
    /// left. The membership then decides which ranks to blame, if any.
    fn lost(&mut self, stalled: Duration) -> Vec<Loss> {
        let Routes { directory, engine } = &*self.routes;
        let mut distant = Vec::new();
        let mut left_nearby = Vec::new();
        for peer in self.step.awaited() {
            let (Some(engine), Some(local_rank)) = (engine, directory.nearby[peer]) else {
                distant.push(peer);
                continue;
            };
            if let Some(reason) = engine.exit_reason(local_rank) {
                left_nearby.push((peer, reason));
            }
        }
        directory.membership.lost_to_collective(&distant, left_nearby, stalled)
    }

    /// Polls the step once more, and sleeps for at most `limit` if it is still blocked. Returns the
    /// result of that poll.
    fn rest(&mut self, stalled: Duration, limit: Duration) -> Result<Progress> {
        // If nothing will wake this thread, it must sleep only briefly and then poll. A peer on
        // this machine always wakes the thread, but not every network can.
        let directory = &self.routes.directory;
        let is_woken = directory.waiting.is_woken || !self.step.needs_network(directory);
        let limit = if is_woken { limit } else { limit.min(Wait::back_off(stalled)) };
        let hub = self.routes.directory.membership.hub.clone();
        let mut progress = Ok(Progress::Blocked);
        hub.sleep_unless(limit, &mut || {
            progress = self.poll();
            !matches!(progress, Ok(Progress::Blocked))
        });
        progress
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        self.routes.directory.membership.missing_from_collective(&self.step.awaited())
    }
}
