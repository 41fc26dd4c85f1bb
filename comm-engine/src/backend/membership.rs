//! A rank's handle on one group. It also asks the peers what they are doing, and may wait briefly
//! for their answers.

use std::sync::Arc;
use std::time::Duration;

use comm_core::Result;
use comm_core::wait::{ExitReason, MissingRank, sleep_until};

use crate::hub::Hub;
use crate::protocol::{GroupView, Loss, Roster, SILENCE, WORLD};

/// After a stall this long, a rank asks the peers that it waits for to tell it if they leave.
pub const WATCH_AFTER: Duration = Duration::from_millis(50);

/// How long a call that has timed out waits for its peers to say what they are doing.
const REPLY_WAIT: Duration = Duration::from_millis(500);

/// In a group up to this size, a stalled collective queries every rank to find the late ones. A
/// larger group holds a roll call instead, which is slower but opens no new connections.
const SMALL_GROUP: usize = 16;

/// The extra time that a roll call gets for each doubling of the group's size, since each doubling
/// adds one hop to the path of its packets.
const ROLL_CALL_HOP: Duration = Duration::from_millis(60);

/// The longest wait for a roll call whose answers keep coming.
const ROLL_CALL_LIMIT: Duration = Duration::from_secs(10);

/// This rank's membership of one group. Dropping it leaves the group, and frees its state. Ranks
/// here count within the group.
pub struct Membership {
    pub hub: Arc<Hub>,
    pub rank: usize,
    pub size: usize,
    /// This rank's slot for the group, which selects the tags of the segments that this rank
    /// receives.
    pub slot: u32,
    id: u64,
}

impl Membership {
    /// The membership of the group of all ranks. Every router enters that group first, when the
    /// router is made, so the group has slot 0 on every rank.
    pub fn of_world(hub: Arc<Hub>, rank: usize, size: usize) -> Self {
        Self { hub, rank, size, slot: 0, id: WORLD }
    }

    /// Enters a new group. `roster` gives its id, its members and this rank's number in it.
    pub fn enter(hub: Arc<Hub>, roster: Roster) -> Result<Self> {
        let Roster { id, rank, .. } = roster;
        let size = roster.members.len();
        let slot = hub.try_with(|router| router.enter(roster))?;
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

    /// Polls the network, and returns the ranks to blame if the current collective can no longer
    /// complete. The list is empty if the collective may still complete.
    ///
    /// `stalled` is how long the collective has made no progress. `awaited` are the ranks on other
    /// machines that it is waiting for. `nearby` are the awaited ranks on this machine that shared
    /// memory shows to have left.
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
            // Leave out, for now, a nearby rank that left because of some other rank, if the
            // network may soon name that other rank.
            let mut lost_nearby = Vec::new();
            for (peer, reason) in nearby {
                if let Some(reason) = view.nearby_exit_to_report(peer, reason) {
                    lost_nearby.push((peer, reason));
                }
            }
            view.lost_to_collective(awaited, lost_nearby, stalled)
        };
        // `with` fails only in a forked child or a re-entrant call. No rank is blamed then.
        self.with(ask).unwrap_or_default()
    }

    /// Returns the ranks to name in a timeout: those that have not entered the current collective.
    /// If all have entered, it returns the `awaited` ranks, although those may only be waiting for
    /// others.
    pub fn missing_from_collective(&self, awaited: &[usize]) -> Vec<MissingRank> {
        let late = if self.size <= SMALL_GROUP {
            self.find_late_by_queries()
        } else {
            self.find_late_by_roll_call()
        };
        if late.is_empty() { self.missing(awaited) } else { late }
    }

    /// Finds the ranks that are late for the current collective by asking each of them.
    fn find_late_by_queries(&self) -> Vec<MissingRank> {
        let peers: Vec<usize> = (0..self.size).filter(|&peer| peer != self.rank).collect();
        let describe_the_late = |view: &mut GroupView<'_>| {
            let late: Vec<usize> =
                peers.iter().copied().filter(|&peer| view.is_late(peer)).collect();
            late.into_iter().map(|peer| view.describe(peer)).collect()
        };
        self.query(&peers, describe_the_late)
    }

    /// Finds the ranks that are late for the current collective by a roll call. Only absent ranks
    /// answer, so the roll call counts as over once no answer has come for a while.
    fn find_late_by_roll_call(&self) -> Vec<MissingRank> {
        // `with` fails only in a forked child or a re-entrant call. Nothing can be sent then, so
        // the wait below ends at once and the list is empty.
        _ = self.with(|view| view.start_roll_call());
        // An answer can take this long: a neighbour's time to find a rank silent, and then the
        // time for that report to cross the group.
        let longest_gap = SILENCE + ROLL_CALL_HOP * self.size.ilog2();
        let is_over = |view: &mut GroupView<'_>| {
            view.router.poll();
            view.last_roll_call_answer().is_none_or(|last_news| last_news.elapsed() >= longest_gap)
        };
        sleep_until(Some(ROLL_CALL_LIMIT), || self.with(is_over).unwrap_or(true));
        self.with(|view| view.absent()).unwrap_or_default()
    }

    /// Asks `peers` what they are doing, and returns their answers for a timeout's message.
    pub fn missing(&self, peers: &[usize]) -> Vec<MissingRank> {
        let others: Vec<usize> = peers.iter().copied().filter(|&peer| peer != self.rank).collect();
        let describe_all = |view: &mut GroupView<'_>| {
            let mut missing = Vec::with_capacity(peers.len());
            for &peer in peers {
                if peer == self.rank {
                    missing.push(MissingRank::stalled_in(peer, &view.router.activity));
                } else {
                    missing.push(view.describe(peer));
                }
            }
            missing
        };
        self.query(&others, describe_all)
    }

    /// Asks `peers` for their status, waits briefly for the replies, and returns what `describe`
    /// makes of them.
    ///
    /// Another thread's query forgets the replies. So `describe` runs under the same lock that
    /// finds them complete.
    fn query(
        &self,
        peers: &[usize],
        describe: impl Fn(&mut GroupView<'_>) -> Vec<MissingRank>,
    ) -> Vec<MissingRank> {
        let asked = self.with(|view| {
            for &peer in peers {
                view.query(peer);
            }
        });
        // `with` fails only in a forked child or a re-entrant call. The timeout's message then has
        // no details.
        if asked.is_err() {
            return Vec::new();
        }

        let describe_if_answered = |view: &mut GroupView<'_>| {
            view.router.poll();
            let have_all_answered = peers.iter().all(|&peer| view.has_answered(peer));
            have_all_answered.then(|| describe(view))
        };
        let mut described = None;
        sleep_until(Some(REPLY_WAIT), || {
            described = self.with(describe_if_answered).unwrap_or_default();
            described.is_some()
        });
        described.unwrap_or_else(|| self.with(describe).unwrap_or_default())
    }

    /// Leaves the group for `reason`, and tells the peers that need to know.
    pub fn leave(&self, reason: &ExitReason) {
        // A rank normally tells only a few peers, which pass the news on. If there is no background
        // thread, those peers pass it on only during their own calls, which may be much later. So
        // in that case a rank that is at fault tells every member itself. Other kinds of exit do
        // not get this treatment: they can happen on all ranks at once, which would take n²
        // packets.
        let has_lost_a_peer = reason.hops > 0;
        let is_at_fault = !reason.is_orderly && !reason.timed_out && !has_lost_a_peer;
        _ = self.with(|view| {
            if is_at_fault && !self.hub.has_thread {
                view.make_everyone_a_watcher();
            }
            view.leave(reason);
        });
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // `with` fails only in a forked child or a re-entrant call. Neither may touch the router,
        // and a drop cannot report the error.
        _ = self.hub.with(|router| router.drop_group(self.id));
    }
}
