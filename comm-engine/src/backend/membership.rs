//! A rank's handle on one group, with the questions about peers that may have to wait for an answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use comm_core::Result;
use comm_core::wait::{ExitReason, MissingRank, sleep_until};

use crate::hub::Hub;
use crate::protocol::{GroupView, Loss, Roster, SILENCE, WORLD};

/// After a stall this long, a rank asks the peers that it waits for to tell it if they leave.
pub const WATCH_AFTER: Duration = Duration::from_millis(50);

/// How long an error waits for the replies to its queries.
const REPLY_WAIT: Duration = Duration::from_millis(500);

/// Up to this size, a stalled collective queries every rank, and has its answer as soon as all have
/// replied. A larger group holds a roll call, which needs no further connection but takes longer.
const SMALL_GROUP: usize = 16;

/// A roll call gets this much longer for each doubling of the group, since its news takes one more hop.
const ROLL_CALL_HOP: Duration = Duration::from_millis(60);

/// The longest wait for a roll call whose answers keep coming.
const ROLL_CALL_LIMIT: Duration = Duration::from_secs(10);

/// Dropping it leaves the group, and forgets it. Ranks count within the group.
pub struct Membership {
    pub hub: Arc<Hub>,
    pub rank: usize,
    pub size: usize,
    /// This rank's slot for the group.
    pub slot: u32,
    id: u64,
}

impl Membership {
    /// That of the group which a router starts in. Every rank has the first slot for it.
    pub fn of_world(hub: Arc<Hub>, rank: usize, size: usize) -> Self {
        Self { hub, rank, size, slot: 0, id: WORLD }
    }

    pub fn enter(hub: Arc<Hub>, roster: Roster) -> Result<Self> {
        let Roster { id, rank, .. } = roster;
        let size = roster.members.len();
        let slot = hub.with(|router| router.enter(roster))??;
        Ok(Self { hub, rank, size, slot, id })
    }

    /// Runs `action` under the hub's lock.
    pub fn with<T>(&self, action: impl FnOnce(&mut GroupView<'_>) -> T) -> Result<T> {
        self.hub.with(|router| action(&mut router.view(self.id)))
    }

    /// As [`with`](Self::with), for an action that can fail.
    pub fn try_with<T>(&self, action: impl FnOnce(&mut GroupView<'_>) -> Result<T>) -> Result<T> {
        self.with(action)?
    }

    /// The ranks to blame if the current collective cannot end. It has waited for `stalled`, and for
    /// `awaited` on other machines. `nearby` are the awaited ranks on this one that have left.
    pub fn lost_to_collective(
        &self,
        awaited: &[usize],
        nearby: Vec<Loss>,
        stalled: Duration,
    ) -> Vec<Loss> {
        let ask = |view: &mut GroupView<'_>| {
            view.router.poll();
            if stalled >= WATCH_AFTER {
                for &peer in awaited {
                    view.watch(peer);
                }
            }
            let weigh = |(peer, reason): Loss| Some((peer, view.weigh_nearby(peer, reason)?));
            let nearby = nearby.into_iter().filter_map(weigh).collect();
            view.lost_to_collective(awaited, nearby, stalled)
        };
        self.with(ask).unwrap_or_default()
    }

    /// The ranks that have not entered the current collective, or else the `awaited` ones. Those may
    /// only be waiting for others.
    pub fn missing_from_collective(&self, awaited: &[usize]) -> Vec<MissingRank> {
        let late =
            if self.size <= SMALL_GROUP { self.query_everyone() } else { self.call_the_roll() };
        if late.is_empty() { self.missing(awaited) } else { late }
    }

    fn query_everyone(&self) -> Vec<MissingRank> {
        let mut peers: Vec<usize> = (0..self.size).filter(|&peer| peer != self.rank).collect();
        self.query(&peers);
        let describe_the_late = |view: &mut GroupView<'_>| {
            peers.retain(|&peer| view.is_late(peer));
            peers.iter().map(|&peer| view.describe(peer)).collect()
        };
        self.with(describe_the_late).unwrap_or_default()
    }

    fn call_the_roll(&self) -> Vec<MissingRank> {
        _ = self.with(|view| view.call_the_roll());
        let quiet = SILENCE + ROLL_CALL_HOP * self.size.ilog2();
        let is_over = |view: &mut GroupView<'_>| {
            view.router.poll();
            view.roll_call_news().as_ref().map(Instant::elapsed).is_none_or(|ago| ago >= quiet)
        };
        sleep_until(Some(ROLL_CALL_LIMIT), || self.with(is_over).unwrap_or(true));
        self.with(|view| view.absent()).unwrap_or_default()
    }

    /// What these ranks are doing.
    pub fn missing(&self, peers: &[usize]) -> Vec<MissingRank> {
        let others: Vec<usize> = peers.iter().copied().filter(|&peer| peer != self.rank).collect();
        self.query(&others);
        let describe = |view: &mut GroupView<'_>, peer: usize| {
            if peer == self.rank {
                MissingRank::stalled_in(peer, &view.router.activity)
            } else {
                view.describe(peer)
            }
        };
        self.with(|view| peers.iter().map(|&peer| describe(view, peer)).collect())
            .unwrap_or_default()
    }

    /// Asks `peers` for their status, and waits briefly for the replies.
    fn query(&self, peers: &[usize]) {
        _ = self.with(|view| {
            for &peer in peers {
                view.query(peer);
            }
        });
        let have_answered = |view: &mut GroupView<'_>| {
            view.router.poll();
            peers.iter().all(|&peer| view.has_answered(peer))
        };
        sleep_until(Some(REPLY_WAIT), || self.with(have_answered).unwrap_or(true));
    }

    /// This rank takes no further part.
    pub fn leave(&self, reason: &ExitReason) {
        // Ranks with no thread of their own pass news on only during their calls. So the rank that is at
        // fault tells everyone itself. Exits, timeouts and losses can strike all ranks at once, and
        // would then take n² packets.
        let is_at_fault = !reason.is_orderly && !reason.timed_out && reason.hops == 0;
        _ = self.with(|view| {
            if is_at_fault && !self.hub.has_thread {
                view.tell_everyone();
            }
            view.leave(reason);
        });
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        _ = self.hub.with(|router| router.drop_group(self.id));
    }
}
