//! Decides which ranks a stalled call has lost, and what the late ones are doing. Ranks here count within
//! the group.
//!
//! One failure soon causes others, since a rank that has lost a peer leaves in turn. The aim is that every
//! survivor names the first. So whatever happens after a member has been killed is blamed on that kill,
//! and otherwise the exit with the fewest hops from the first fault is named.

use std::time::{Duration, Instant};

use comm_core::wait::{ExitReason, MissingRank};

use super::Loss;
use super::packet::Status;
use super::view::GroupView;

/// The ranks of a machine are lost together, but the news of each comes by itself. This much time lets it
/// all come, and with it the last data of a killed rank.
const KILL_SETTLES: Duration = Duration::from_millis(20);

/// A killed rank may have done its part of a collective first. The other ranks' parts are then on their
/// way, and they get this long to arrive.
const REST_OF_COLLECTIVE: Duration = Duration::from_millis(500);

/// How long the messages that a rank sent before it failed get to arrive.
const LAST_MESSAGES: Duration = Duration::from_millis(200);

/// Shared memory shows at once that a rank has lost a peer. The news of which one gets this long to come.
const CAUSE_FOLLOWS: Duration = Duration::from_millis(200);

fn age(reason: &ExitReason) -> Duration {
    // If the clock has been set back, waiting for it would be a hang.
    reason.at.elapsed().unwrap_or(Duration::MAX)
}

impl GroupView<'_> {
    /// The members that have gone without a word.
    pub fn killed(&self) -> Vec<Loss> {
        let group = self.group();
        let mut killed = Vec::new();
        for (world_rank, news) in self.router.fates.killed() {
            let rank = group.roster.members.iter().position(|&member| member == world_rank);
            if let Some(rank) = rank.filter(|rank| !group.exits.contains_key(rank)) {
                killed.push((rank, news.reason.clone()));
            }
        }
        killed
    }

    /// The members that have left and aborted work on their GPUs.
    pub fn aborted(&self) -> Vec<Loss> {
        let aborted = self.group().exits.iter().filter(|(_, exit)| exit.reason.aborts_work);
        aborted.map(|(&rank, exit)| (rank, exit.reason.clone())).collect()
    }

    /// Why `peer` has left the group, or else why it is out of reach. Its data may still be on its way.
    pub fn departure(&self, peer: usize) -> Option<ExitReason> {
        let exit = self.group().exits.get(&peer).map(|exit| &exit.reason);
        let news = self.router.fates.news(self.world_rank(peer));
        exit.or(news.map(|news| &news.reason)).cloned()
    }

    /// Takes in what shared memory shows of `peer`. Returns that, unless it is too early to tell the cause.
    pub fn weigh_nearby(&mut self, peer: usize, reason: ExitReason) -> Option<ExitReason> {
        if reason == ExitReason::new(ExitReason::KILLED) {
            // So the other ranks hear of the death before they hear that this one has left because of it.
            self.router.give_up_on(self.world_rank(peer), reason.clone());
        }
        let cause_may_follow = reason.hops > 0
            && age(&reason) < CAUSE_FOLLOWS
            && !self.group().exits.contains_key(&peer)
            && self.killed().is_empty();
        (!cause_may_follow).then_some(reason)
    }

    /// As [`departure`](Self::departure), once no more frames or segments of messages will come from `peer`.
    pub fn drained(&mut self, peer: usize) -> Option<ExitReason> {
        let reason = self.departure(peer)?;
        if let Some(news) = self.router.fates.news(self.world_rank(peer)) {
            return (news.heard_at.elapsed() >= KILL_SETTLES).then_some(reason);
        }
        let tally = self.group().exits.get(&peer)?.tally;
        let is_complete = tally
            .is_some_and(|it| self.group_mut().member(peer).has_caught_up_with(it))
            && self.is_flushed(peer).unwrap_or(true);
        let is_given_up = !reason.is_orderly && age(&reason) >= LAST_MESSAGES;
        (is_complete || is_given_up).then_some(reason)
    }

    /// Adds the killed members to the `reason` of `peer`, if it has left because of them.
    pub fn with_culprits(&self, peer: usize, reason: ExitReason) -> ExitReason {
        let killed = self.killed();
        let is_killed_too = killed.iter().any(|(rank, _)| *rank == peer);
        if is_killed_too || follows(&reason, &killed) {
            return ExitReason { culprits: killed, ..reason };
        }
        reason
    }

    /// Whether a member is known to have left without completing the current collective.
    pub fn is_collective_doomed(&self) -> bool {
        let group = self.group();
        group.exits.values().any(|exit| exit.collectives <= group.collectives)
    }

    /// The ranks to blame if the current collective cannot end, or none if it still may.
    ///
    /// It has waited for `stalled`. `awaited` are the ranks on other machines that it is waiting for, and
    /// `lost` those on this machine that have left without doing their part.
    pub fn lost_to_collective(
        &self,
        awaited: &[usize],
        mut lost: Vec<Loss>,
        stalled: Duration,
    ) -> Vec<Loss> {
        let group = self.group();
        for &peer in awaited {
            let has_quit =
                group.exits.get(&peer).is_some_and(|it| it.collectives <= group.collectives);
            let news = self.router.fates.news(self.world_rank(peer));
            let is_gone = news.is_some_and(|news| news.heard_at.elapsed() >= KILL_SETTLES);
            if has_quit || is_gone {
                lost.extend(self.departure(peer).map(|reason| (peer, reason)));
            }
        }
        for (&rank, exit) in &group.exits {
            if rank != group.roster.rank && exit.blamed_from() <= group.collectives {
                lost.push((rank, exit.reason.clone()));
            }
        }

        let killed = self.killed();
        if !killed.is_empty() {
            let is_settled = killed.iter().any(|(_, reason)| age(reason) >= KILL_SETTLES);
            if !is_settled || (lost.is_empty() && stalled < REST_OF_COLLECTIVE) {
                return Vec::new();
            }
            let is_killed = |rank: usize| killed.iter().any(|(other, _)| *other == rank);
            lost.retain(|(rank, reason)| !is_killed(*rank) && !follows(reason, &killed));
            if lost.is_empty() {
                return killed;
            }
        }
        let fewest_hops = lost.iter().map(|(_, reason)| reason.hops).min();
        lost.retain(|(_, reason)| Some(reason.hops) == fewest_hops);
        lost
    }

    /// Whether `peer` has answered the last query, or never will.
    pub fn has_answered(&mut self, peer: usize) -> bool {
        self.group_mut().member(peer).status.is_some() || self.departure(peer).is_some()
    }

    /// Whether `peer` is not known, by its exit or its answer, to have entered the current collective.
    pub fn is_late(&mut self, peer: usize) -> bool {
        let group = self.group_mut();
        let at_exit = group.exits.get(&peer).map(|exit| exit.collectives);
        let count = at_exit.or(group.member(peer).status.as_ref().map(|it| it.collectives));
        count.is_none_or(|count| count < group.collectives)
    }

    /// What `peer` is doing, by its answer to the last query.
    pub fn describe(&mut self, peer: usize) -> MissingRank {
        let status = self.group_mut().member(peer).status.clone();
        self.describe_by(peer, status)
    }

    /// When the roll call last brought news.
    pub fn roll_call_news(&self) -> Option<Instant> {
        self.group().roll_call.as_ref().map(|roll_call| roll_call.last_news)
    }

    /// The ranks that the roll call has found absent from the current collective.
    pub fn absent(&mut self) -> Vec<MissingRank> {
        let group = self.group();
        let absent = group.roll_call.as_ref().map(|it| it.absent(group.collectives));
        let absent = absent.into_iter().flatten();
        absent.map(|(rank, status)| self.describe_by(rank, status)).collect()
    }

    fn describe_by(&mut self, rank: usize, status: Option<Status>) -> MissingRank {
        let doing = match (self.departure(rank), status) {
            (Some(departure), _) => format!("gone: {}", departure.reason),
            (None, Some(status)) => return MissingRank::stalled_in(rank, &status.activity),
            (None, None) => self.router.not_answering(self.world_rank(rank)),
        };
        MissingRank { rank, doing: Some(doing) }
    }
}

impl super::Router {
    /// What follows "it is" for a rank of the world that has not answered.
    pub fn not_answering(&mut self, world_rank: usize) -> String {
        match self.network.address(world_rank) {
            Some(address) => format!("not answering at {address}"),
            None => "not answering".to_owned(),
        }
    }
}

/// Whether a rank that left for `reason` may have done so because of the `killed`.
fn follows(reason: &ExitReason, killed: &[Loss]) -> bool {
    killed.iter().any(|(_, kill)| reason.hops > 0 || kill.at <= reason.at)
}
