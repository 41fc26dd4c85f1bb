//! How a rank leaves its world without losing what it has sent.
//!
//! 1. It leaves each group, and sends a last packet to each of its contacts on the fabric.
//! 2. Once those have arrived, and with them all its data, it tells its contacts on the transport.
//! 3. Once the transport has passed that on, it closes both.
//!
//! So a peer that hears of the end has all the data that it will ever get from this rank.

use std::time::{Duration, Instant};

use comm_core::Result;
use comm_core::wait::ExitReason;

use super::packet::Packet;
use super::router::{Router, WORLD};
use super::stage::{Farewell, Stage};
use crate::network::Via;

/// How long a rank that has failed goes on trying to tell its peers.
const LINGER_AFTER_FAILURE: Duration = Duration::from_secs(2);

impl Farewell {
    fn is_overdue(&self) -> bool {
        self.limit.is_some_and(|limit| self.since.elapsed() >= limit)
    }
}

impl Router {
    /// Begins to leave the world, and [`poll`](Self::poll) does the rest. Does nothing if the rank
    /// is already leaving.
    ///
    /// After an orderly exit, each stage waits up to `timeout` for the peers to take what this rank
    /// has sent. After a failure, each stage waits up to `LINGER_AFTER_FAILURE`.
    pub fn end(&mut self, reason: &ExitReason, timeout: Option<Duration>) {
        if !matches!(self.stage, Stage::Running) {
            return;
        }
        self.leave_all_groups(reason);
        // If the rank has already left the group of all ranks with a failure, that is the real
        // reason.
        let reason = match self.reason_for_leaving_world_group() {
            Some(earlier) if !earlier.is_orderly => earlier,
            _ => reason,
        };
        let limit = if reason.is_orderly { timeout } else { Some(LINGER_AFTER_FAILURE) };
        // An abort of GPU work concerns one group, and that group's own exit notice reports it.
        let packet = Packet::Ended(ExitReason { aborts_work: false, ..reason.clone() }).encode();

        self.send_last_on_fabric(&packet);
        self.stage = Stage::Delivering(Farewell { packet, since: Instant::now(), limit });
        self.poll();
    }

    /// Sends `packet` as the last packet to each reachable contact on the fabric. Does nothing if
    /// there is no fabric, or if this thread cannot use it.
    fn send_last_on_fabric(&mut self, packet: &[u8]) {
        if self.check_usable().is_err() || self.network.fabric().is_none() {
            return;
        }
        for peer in self.reachable_on(Via::Fabric) {
            let sent = self.network.send_last(peer, packet);
            // `record_failure` stores any error in `self.failure`, so it need not be returned here.
            _ = self.record_failure(sent);
        }
    }

    /// Why this rank has left the group of all ranks, whether or not it has dropped that group.
    fn reason_for_leaving_world_group(&self) -> Option<&ExitReason> {
        if let Some(world) = self.groups.get(&WORLD)
            && let Some(exit) = world.own_exit()
        {
            return Some(&exit.reason);
        }
        self.world_exit.as_ref()
    }

    /// Closes the network at once, and tells no peer.
    pub fn close(&mut self) {
        self.stage = Stage::Closed;
        self.network.close();
    }

    pub fn is_running(&self) -> bool {
        matches!(self.stage, Stage::Running)
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.stage, Stage::Closed)
    }

    /// Moves on to the next [`Stage`], if the current one is complete or has run out of time.
    pub(super) fn advance_ending(&mut self) {
        self.announce_once_delivered();
        self.close_once_announced();
    }

    /// In the stage `Delivering`, checks whether this rank's data on the fabric has arrived. If it
    /// has, or if time is up, this tells the contacts on the transport that the rank has ended, and
    /// begins the stage `Announcing`.
    fn announce_once_delivered(&mut self) {
        let Stage::Delivering(farewell) = &self.stage else { return };
        let farewell = farewell.clone();
        // There is nothing to wait for if the network has failed, if it has no fabric, or if the
        // check of the fabric fails.
        let is_delivered = self.failure.is_some()
            || self.network.fabric().is_none()
            || self.is_flushed_on(Via::Fabric).unwrap_or(true);
        if !is_delivered && !farewell.is_overdue() {
            return;
        }
        for peer in self.network.contacts(Via::Transport) {
            self.network.queue_status(peer, farewell.packet.clone());
        }
        self.send_status();
        self.stage = Stage::Announcing(Farewell { since: Instant::now(), ..farewell });
    }

    /// In the stage `Announcing`, closes the network once the transport has flushed or time is up.
    fn close_once_announced(&mut self) {
        let Stage::Announcing(farewell) = &self.stage else { return };
        // If the flush check fails, the transport is unusable and there is nothing to wait for.
        if farewell.is_overdue() || self.is_flushed_on(Via::Transport).unwrap_or(true) {
            self.close();
        }
    }

    /// The peers to which this rank has sent anything on the carrier `via`, leaving out those that
    /// have gone or that `via` can no longer reach.
    fn reachable_on(&self, via: Via) -> Vec<usize> {
        let mut peers = self.network.contacts(via);
        peers.retain(|&peer| !self.fates.is_gone(peer));
        if via == Via::Fabric {
            peers.retain(|&peer| !self.fates.is_broken(peer));
        }
        peers
    }

    /// Returns true if all that was sent on the carrier `via` will arrive without any more work by
    /// this rank.
    fn is_flushed_on(&mut self, via: Via) -> Result<bool> {
        for peer in self.reachable_on(via) {
            let has_backlog = via == self.network.status_via() && self.network.backlog(peer) > 0;
            if has_backlog || !self.network.is_flushed(peer, via)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
