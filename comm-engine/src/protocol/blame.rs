//! Decides which ranks a stalled call has lost, and what the late ones are doing. Ranks here count
//! within the group.
//!
//! One failure soon causes others, since a rank that has lost a peer leaves in turn. Every survivor
//! should name the first failure. So once a member has been killed, every later exit is blamed on
//! that kill. If none was killed, the exits with the fewest hops from the first fault are blamed.

use std::time::{Duration, Instant};

use comm_core::wait::{ExitReason, MissingRank, retain_fewest_hops};

use super::Loss;
use super::packet::Status;
use super::view::GroupView;

/// How long to wait after the news of a kill before reporting it. The ranks of a machine often die
/// together, and this lets the news of all of them arrive, along with their last data.
const KILL_SETTLES: Duration = Duration::from_millis(20);

/// A rank may be killed after it has done its part of a collective, which can then still complete.
/// If no awaited rank is lost, a kill fails the collective only once it has stalled for this long.
const REST_OF_COLLECTIVE: Duration = Duration::from_millis(500);

/// After a peer has failed, how long to wait for the messages that it had already sent.
const LAST_MESSAGES: Duration = Duration::from_millis(200);

/// Shared memory shows at once that a rank has left because it lost a peer, but does not show which
/// peer was lost. This is how long to wait for the network to name that peer.
const CAUSE_FOLLOWS: Duration = Duration::from_millis(200);

/// The time since the exit that `reason` describes.
fn age(reason: &ExitReason) -> Duration {
    // `elapsed` fails if the clock has been set back. Treat the exit as old then, so that nothing
    // waits for the clock to catch up.
    reason.at.elapsed().unwrap_or(Duration::MAX)
}

impl GroupView<'_> {
    /// The members that were killed: they have gone without saying that they were leaving.
    pub fn killed(&self) -> Vec<Loss> {
        let group = self.group();
        let mut killed = Vec::new();
        for (world_rank, news) in self.router.fates.killed() {
            let rank = group.roster.members.iter().position(|&member| member == world_rank);
            if let Some(rank) = rank
                && !group.exits.contains_key(&rank)
            {
                killed.push((rank, news.reason.clone()));
            }
        }
        killed
    }

    /// The members that have left and aborted work on their GPUs.
    pub fn aborted(&self) -> Vec<Loss> {
        let mut aborted = Vec::new();
        for (&rank, exit) in &self.group().exits {
            if exit.reason.aborts_work {
                aborted.push((rank, exit.reason.clone()));
            }
        }
        aborted
    }

    /// Returns why `peer` has left the group or become unreachable, or `None` if it is still there.
    /// Data that it sent may still be on its way.
    pub fn departure(&self, peer: usize) -> Option<ExitReason> {
        if let Some(exit) = self.group().exits.get(&peer) {
            return Some(exit.reason.clone());
        }
        let news = self.router.fates.departure(self.world_rank(peer))?;
        Some(news.reason.clone())
    }

    /// Decides whether to report the exit of `peer`, a rank on this machine that shared memory
    /// shows to have left for `reason`. Returns `Some(reason)` to report the exit now. Returns
    /// `None` if `peer` left because it lost another rank, and the network may still name that
    /// rank.
    ///
    /// If `peer` was killed, this also announces the kill to this rank's contacts.
    pub fn nearby_exit_to_report(&mut self, peer: usize, reason: ExitReason) -> Option<ExitReason> {
        if reason == ExitReason::new(ExitReason::KILLED) {
            // Announce the kill now, so that other machines hear of the kill before they hear that
            // this rank has left as a result.
            self.router.give_up_on(self.world_rank(peer), reason.clone());
        }
        let has_lost_a_peer = reason.hops > 0;
        // The network has nothing more to tell once it has brought `peer`'s own exit notice, or the
        // news of a kill.
        let cause_may_follow = has_lost_a_peer
            && age(&reason) < CAUSE_FOLLOWS
            && !self.group().exits.contains_key(&peer)
            && self.killed().is_empty();
        if cause_may_follow { None } else { Some(reason) }
    }

    /// As [`departure`](Self::departure), but returns `None` while messages from `peer` may still
    /// arrive.
    pub fn departure_once_drained(&mut self, peer: usize) -> Option<ExitReason> {
        let reason = self.departure(peer)?;
        let is_drained = if let Some(news) = self.router.fates.departure(self.world_rank(peer)) {
            // The peer has left the whole world. Its last data gets a moment to arrive.
            news.heard_at.elapsed() >= KILL_SETTLES
        } else {
            // The peer has left only this group. If it failed, its last messages may never
            // complete, so they get a limited time.
            let is_given_up = !reason.is_orderly && age(&reason) >= LAST_MESSAGES;
            self.has_finished_messages_with(peer) || is_given_up
        };
        if is_drained { Some(reason) } else { None }
    }

    /// Returns true if `peer` has left the group, and no message is still on its way between the
    /// two ranks. The notice of its exit says how much it had sent and received.
    fn has_finished_messages_with(&mut self, peer: usize) -> bool {
        let Some(exit) = self.group().exits.get(&peer) else { return false };
        let Some(message_counts) = exit.message_counts else { return false };
        // `is_flushed` fails if this rank can no longer use the network. Waiting would not help
        // then, so the sends count as finished.
        self.group_mut().member(peer).has_caught_up_with(message_counts)
            && self.is_flushed(peer).unwrap_or(true)
    }

    /// Returns `reason`, the reason why `peer` has left. If `peer` was killed, or may have left
    /// because of a kill, the killed members are added to `reason` as its culprits.
    pub fn with_culprits(&self, peer: usize, reason: ExitReason) -> ExitReason {
        let killed = self.killed();
        let is_killed_too = killed.iter().any(|(rank, _)| *rank == peer);
        if is_killed_too || may_result_from_kill(&reason, &killed) {
            return ExitReason { culprits: killed, ..reason };
        }
        reason
    }

    /// Whether a member is known to have left without completing the current collective.
    pub fn collective_cannot_complete(&self) -> bool {
        let group = self.group();
        group.exits.values().any(|exit| exit.collectives <= group.collectives)
    }

    /// Returns the ranks to blame if the current collective cannot complete, or an empty list if it
    /// still may. It first collects every member that will not do its part, and then narrows that
    /// list down to the original cause.
    ///
    /// `stalled` is how long the collective has made no progress. `awaited` are the ranks on other
    /// machines that it is waiting for. `lost` starts as the ranks on this machine that have left
    /// without doing their part.
    pub fn lost_to_collective(
        &self,
        awaited: &[usize],
        mut lost: Vec<Loss>,
        stalled: Duration,
    ) -> Vec<Loss> {
        self.add_lost_awaited(awaited, &mut lost);
        self.add_early_exits(&mut lost);

        // A kill takes the blame, unless some rank had already left for a reason of its own.
        let killed = self.killed();
        if !killed.is_empty() {
            let more_kills_may_follow = killed.iter().all(|(_, reason)| age(reason) < KILL_SETTLES);
            let may_still_complete = lost.is_empty() && stalled < REST_OF_COLLECTIVE;
            if more_kills_may_follow || may_still_complete {
                // It is too early to blame anyone.
                return Vec::new();
            }
            let is_killed = |rank: usize| killed.iter().any(|(other, _)| *other == rank);
            // Keep only the exits that the kills do not explain.
            lost.retain(|(rank, reason)| {
                !is_killed(*rank) && !may_result_from_kill(reason, &killed)
            });
            if lost.is_empty() {
                return killed;
            }
        }
        retain_fewest_hops(&mut lost);
        lost
    }

    /// Adds to `lost` each of the `awaited` ranks that has left the group before the end of the
    /// current collective, or has left the world.
    fn add_lost_awaited(&self, awaited: &[usize], lost: &mut Vec<Loss>) {
        let group = self.group();
        for &peer in awaited {
            let has_left_group =
                group.exits.get(&peer).is_some_and(|exit| exit.collectives <= group.collectives);
            let news = self.router.fates.departure(self.world_rank(peer));
            // A peer that has left the world counts only after its last data has had time to
            // arrive.
            let has_left_world = news.is_some_and(|news| news.heard_at.elapsed() >= KILL_SETTLES);
            if (has_left_group || has_left_world)
                && let Some(reason) = self.departure(peer)
            {
                lost.push((peer, reason));
            }
        }
    }

    /// Adds to `lost` each other member that has left without doing its part of the current
    /// collective, even if this rank is not waiting for that member yet.
    fn add_early_exits(&self, lost: &mut Vec<Loss>) {
        let group = self.group();
        for (&rank, exit) in &group.exits {
            if rank != group.roster.rank && exit.blamed_from() <= group.collectives {
                lost.push((rank, exit.reason.clone()));
            }
        }
    }

    /// Whether `peer` has answered the last query, or never will.
    pub fn has_answered(&mut self, peer: usize) -> bool {
        self.group_mut().member(peer).status.is_some() || self.departure(peer).is_some()
    }

    /// Returns true unless `peer`'s exit or its last answer shows that it has entered the current
    /// collective.
    pub fn is_late(&mut self, peer: usize) -> bool {
        let group = self.group_mut();
        let count_at_exit = group.exits.get(&peer).map(|exit| exit.collectives);
        let count_in_answer = group.member(peer).status.as_ref().map(|status| status.collectives);
        match count_at_exit.or(count_in_answer) {
            Some(count) => count < group.collectives,
            None => true,
        }
    }

    /// Says what `peer` is doing, for a timeout's message. This uses `peer`'s answer to the last
    /// query.
    pub fn describe(&mut self, peer: usize) -> MissingRank {
        let status = self.group_mut().member(peer).status.clone();
        self.describe_with_status(peer, status)
    }

    /// Returns when the latest roll call (a search for the ranks that are late for a collective)
    /// last got an answer. With no answer yet, this is when the roll call reached this rank.
    /// Returns `None` if there has been no roll call.
    pub fn last_roll_call_answer(&self) -> Option<Instant> {
        self.group().roll_call.as_ref().map(|roll_call| roll_call.last_news)
    }

    /// The ranks that have not entered the current collective, according to the latest search for
    /// them (see `roll_call`).
    pub fn absent(&mut self) -> Vec<MissingRank> {
        let group = self.group();
        let Some(roll_call) = &group.roll_call else { return Vec::new() };
        let absent = roll_call.absent(group.collectives);
        absent.into_iter().map(|(rank, status)| self.describe_with_status(rank, status)).collect()
    }

    /// Says what `rank` is doing: it has gone, it is in the call that its `status` names, or it is
    /// not answering. `status` is `None` if the rank has not answered.
    fn describe_with_status(&mut self, rank: usize, status: Option<Status>) -> MissingRank {
        let doing = match (self.departure(rank), status) {
            (Some(departure), _) => format!("gone: {}", departure.reason),
            (None, Some(status)) => return MissingRank::stalled_in(rank, &status.activity),
            (None, None) => self.router.not_answering(self.world_rank(rank)),
        };
        MissingRank { rank, doing: Some(doing) }
    }
}

impl super::Router {
    /// Describes a rank that has not answered, in words that complete "it is ...".
    pub fn not_answering(&mut self, world_rank: usize) -> String {
        match self.network.address(world_rank) {
            Some(address) => format!("not answering at {address}"),
            None => "not answering".to_owned(),
        }
    }
}

/// Whether a rank that left for `reason` may have done so because of one of the `killed` ranks:
/// either it says that it lost a peer, or it left after the kill.
fn may_result_from_kill(reason: &ExitReason, killed: &[Loss]) -> bool {
    let has_lost_a_peer = reason.hops > 0;
    killed.iter().any(|(_, kill)| has_lost_a_peer || kill.at <= reason.at)
}
