//! Decides when failed work may be aborted.
//!
//! An aborted kernel ends like a successful kernel, and passes stale data to its peers and to the
//! work queued behind it. That later work passes the stale data on to its own peers. So a rank
//! aborts only once every rank that the data could reach is *ready*. A rank is ready when it has
//! marked all its affected work as failed, and its program cannot read that work's output without
//! getting an error. The decision never depends on a timeout.
//!
//! A group is *concerned* if its work has failed. No rank knows all the concerned groups, so the
//! ranks share [`Fact`]s in each failed group, and each rank passes what it learns in one group on
//! to its other failed groups. This is Finn's wave algorithm:
//!
//! 1. A rank shares that each of its failed groups is concerned. Only then does it say that it is
//!    ready.
//! 2. A group is ready once each member has said so, or is dead, or has dropped the group.
//! 3. Facts keep their order. So whoever knows that a group is ready also knows of every group that
//!    its members' failures have spread to.
//! 4. Once all the groups that are known to be concerned are ready, there can be no others, and the
//!    rank aborts.
//!
//! A rank that dies passes nothing on. If the dead rank was the only link to some group, the other
//! ranks may never hear that the group is ready. But no stale data can reach that group any more
//! either. So a rank that is waiting only for other groups begins a new *wave* after a while. In a
//! new wave, every rank forgets what it has learned and starts again from its own groups.
//!
//! If the ranks take too long to agree, a rank ends its process instead of aborting. A kernel that
//! is killed with its process passes no data on.

use std::collections::HashSet;
use std::io::Write;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use comm_core::Error;
use comm_core::gpu::Untold;
use comm_core::process::{exit_at_once, is_exiting};

use crate::clock;
use crate::watched::Watched;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Fact {
    /// Work of the group with this id has failed.
    Concerned(u64),
    /// All members of the group with this id are ready.
    GroupReady(u64),
    /// The member with this rank is ready. The rank is in the group in which the fact is shared.
    MemberReady(usize),
    /// The member with this rank is ready in every wave, because it has no work in the group that
    /// still needs to be aborted.
    MemberDone(usize),
}

// A fact is shared as one word. From the lowest bit up, it holds the fact's kind, its wave, and its
// value.
const KIND_BITS: u32 = 2;
const KIND_MASK: u64 = (1 << KIND_BITS) - 1;

/// The bits of a shared fact that hold its kind and its wave. A group's id must fit in the other
/// bits.
pub const TAG_BITS: u32 = KIND_BITS + u8::BITS;

/// How long the first wave may take. Each later wave may take twice as long as the previous wave,
/// so that slow facts eventually arrive in time.
const FIRST_WAVE: Duration = Duration::from_secs(1);

/// How many periods of grace this rank's program gets to learn of a failure.
const OWN_GRACE_PERIODS: u32 = 1;
/// How many periods of grace a peer gets to answer. A peer may use up one period waiting for its
/// own program before it becomes ready.
const PEER_GRACE_PERIODS: u32 = 2;

impl Fact {
    fn encode(self, wave: u8) -> u64 {
        let (kind, value) = match self {
            Self::Concerned(id) => (0, id),
            Self::GroupReady(id) => (1, id),
            Self::MemberReady(rank) => (2, rank as u64),
            Self::MemberDone(rank) => (3, rank as u64),
        };
        (value << TAG_BITS) | (u64::from(wave) << KIND_BITS) | kind
    }

    fn decode(word: u64) -> Self {
        let value = word >> TAG_BITS;
        match word & KIND_MASK {
            0 => Self::Concerned(value),
            1 => Self::GroupReady(value),
            2 => Self::MemberReady(value as usize),
            _ => Self::MemberDone(value as usize),
        }
    }
}

fn wave_of(word: u64) -> u8 {
    (word >> KIND_BITS) as u8
}

/// The facts about groups that this process knows in one wave, in the order in which it learned
/// them.
#[derive(Default)]
struct Knowledge {
    wave: u8,
    in_order: Vec<Fact>,
    distinct: HashSet<Fact>,
}

impl Knowledge {
    fn learn(&mut self, fact: Fact) {
        if self.distinct.insert(fact) {
            self.in_order.push(fact);
        }
    }

    /// Whether every group that is known to be concerned is ready.
    fn is_complete(&self) -> bool {
        self.in_order.iter().all(|fact| match *fact {
            Fact::Concerned(id) => self.distinct.contains(&Fact::GroupReady(id)),
            _ => true,
        })
    }
}

/// A communicator whose work has failed, and has yet to be aborted.
struct Failed {
    comm: Arc<Watched>,
    /// When the communicator failed, by the watchdog's clock.
    since: Duration,
    /// The latest wave that any member has begun.
    latest_wave: u8,
    /// How many of the facts in [`Knowledge::in_order`] this rank has shared in the group.
    shared: usize,
    /// Whether this rank has said, in this wave, that it is ready.
    has_said_ready: bool,
    /// A member that is not known to be ready.
    awaited: Option<usize>,
}

impl Failed {
    /// Adds the facts that the group's members have shared to `knowledge`, and updates `awaited`.
    /// If all members are ready, including this rank, it records that the group is ready.
    fn read_facts(&mut self, knowledge: &mut Knowledge) {
        let Watched { host, group, .. } = &*self.comm;
        let mut ready = HashSet::new();
        for word in host.facts() {
            self.latest_wave = self.latest_wave.max(wave_of(word));
            let is_of_this_wave = wave_of(word) == knowledge.wave;
            match Fact::decode(word) {
                Fact::MemberDone(rank) => {
                    ready.insert(rank);
                }
                Fact::MemberReady(rank) if is_of_this_wave => {
                    ready.insert(rank);
                }
                fact if is_of_this_wave => knowledge.learn(fact),
                _ => {}
            }
        }
        // Asking about a peer may open a connection to that peer. Each rank starts with the rank
        // after it, so that the ranks do not all connect to rank 0.
        let mut peers = (1..group.size).map(|step| (group.rank + step) % group.size);
        self.awaited = peers.find(|peer| !ready.contains(peer) && !host.has_let_go(*peer));
        if self.awaited.is_none() && self.has_said_ready {
            knowledge.learn(Fact::GroupReady(group.id));
        }
    }

    /// Shares in this group the facts that this rank has learned since the last call. If
    /// `is_ready`, it also says that this rank is ready, once per wave.
    fn share_facts(&mut self, knowledge: &Knowledge, is_ready: bool) {
        let mut news = knowledge.in_order[self.shared..].to_vec();
        self.shared = knowledge.in_order.len();
        if is_ready && !self.has_said_ready {
            self.has_said_ready = true;
            news.push(Fact::MemberReady(self.comm.group.rank));
        }
        if !news.is_empty() {
            let words: Vec<u64> =
                news.into_iter().map(|fact| fact.encode(knowledge.wave)).collect();
            self.comm.host.share(&words);
        }
    }

    /// Returns the time limit if that much time has passed since the failure, and otherwise `None`.
    /// The limit is `periods` times the group's grace. A group whose grace is `None` is never
    /// overdue.
    fn overdue(&self, periods: u32) -> Option<Duration> {
        let limit = self.comm.group.grace?.checked_mul(periods)?;
        let elapsed = clock::now().saturating_sub(self.since);
        if elapsed > limit { Some(limit) } else { None }
    }
}

/// All of a process's failed communicators, which are aborted together.
#[derive(Default)]
pub struct Pending {
    failed: Vec<Failed>,
    knowledge: Knowledge,
    /// When this rank's part in the wave began, by the watchdog's clock.
    wave_began: Duration,
}

/// The process's failed communicators. A thread that fails a communicator holds this lock until it
/// has also failed the communicators whose work is queued behind it. Otherwise the rank could say
/// too early that it is ready.
pub static PENDING: LazyLock<Mutex<Pending>> = LazyLock::new(Mutex::default);

impl Pending {
    pub fn add(&mut self, comm: Arc<Watched>) {
        self.knowledge.learn(Fact::Concerned(comm.group.id));
        let since = clock::now();
        self.wave_began = since;
        self.failed.push(Failed {
            comm,
            since,
            latest_wave: 0,
            shared: 0,
            has_said_ready: false,
            awaited: None,
        });
    }

    /// Exchanges facts with the peers, and aborts the failed work if all ranks have consented.
    /// Otherwise it may begin a new wave, or end the process if consent is overdue. It never waits.
    pub fn advance(&mut self) {
        if self.failed.is_empty() {
            return;
        }
        // The rank is not ready while there is a failure that no call has returned, and whose stale
        // data the program could read. A program that is exiting reads nothing more.
        let mut unreported = Untold::lock().blocking_streams();
        if is_exiting() {
            unreported = None;
        }
        let is_ready = unreported.is_none();
        for failed in &mut self.failed {
            failed.share_facts(&self.knowledge, is_ready);
            failed.read_facts(&mut self.knowledge);
        }
        // Pass on what was learned in one group to all the others.
        for failed in &mut self.failed {
            failed.share_facts(&self.knowledge, is_ready);
        }
        if self.knowledge.is_complete() {
            for failed in std::mem::take(self).failed {
                give_for_all_waves(&failed.comm);
                failed.comm.abort_in_background();
            }
            return;
        }
        if !is_exiting() {
            self.end_process_if_overdue(unreported);
        }
        let wave = self.next_wave();
        if wave > self.knowledge.wave {
            self.begin_wave(wave);
        }
    }

    /// The wave that this rank should be in now. Normally that is the latest wave that any peer has
    /// begun. But if all this rank's own groups are ready and it has waited too long for other
    /// groups, it moves on to the next wave.
    fn next_wave(&self) -> u8 {
        let wave = self.knowledge.wave;
        let limit = FIRST_WAVE.saturating_mul(2u32.saturating_pow(wave.into()));
        let is_stuck = clock::now().saturating_sub(self.wave_began) > limit
            && self.failed.iter().all(|failed| failed.has_said_ready && failed.awaited.is_none());
        let own = if is_stuck { wave.saturating_add(1) } else { wave };
        self.failed.iter().map(|failed| failed.latest_wave).fold(own, u8::max)
    }

    fn begin_wave(&mut self, wave: u8) {
        self.knowledge = Knowledge { wave, ..Knowledge::default() };
        self.wave_began = clock::now();
        for failed in &mut self.failed {
            self.knowledge.learn(Fact::Concerned(failed.comm.group.id));
            failed.shared = 0;
            failed.has_said_ready = false;
        }
    }

    /// Ends the process if this rank or a peer has delayed the abort for too long. This rank delays
    /// the abort while there is an `unreported` failure, which no call has returned to the program.
    fn end_process_if_overdue(&self, unreported: Option<Error>) {
        if let Some(error) = unreported
            && let Some(unready) = self.failed.iter().rfind(|failed| !failed.has_said_ready)
            && let Some(limit) = unready.overdue(OWN_GRACE_PERIODS)
        {
            self.end_process(&format!(
                "no call has returned this error within {} s, and the program may be waiting to read \
                 stale data: {error}",
                limit.as_secs_f64()
            ));
        }
        let Some(latest) = self.failed.last() else { return };
        let Some(limit) = latest.overdue(PEER_GRACE_PERIODS) else { return };
        let silent = self.failed.iter().find(|failed| failed.awaited.is_some()).unwrap_or(latest);
        let who = match silent.awaited {
            Some(rank) => format!("rank {rank} of its communicator"),
            None => "a rank of another group".to_owned(),
        };
        if let Err(error) = silent.comm.check_usable() {
            self.end_process(&format!(
                "failed work cannot be aborted, since {who} has not answered in {} s: {error}",
                limit.as_secs_f64()
            ));
        }
    }

    /// Prints `cause` and exits at once. It skips the exit hooks, which would let the peers abort
    /// while this rank's threads can still read the stale data.
    fn end_process(&self, cause: &str) -> ! {
        // This goes straight to stderr, because a `tracing` subscriber might not write before the
        // exit.
        let message = format!("comm: error: exiting with status 1, as {cause}\n");
        // A failed write has nowhere to be reported.
        _ = std::io::stderr().write_all(message.as_bytes());
        for failed in &self.failed {
            failed.comm.log.write_trace();
        }
        exit_at_once(1)
    }
}

/// Tells the peers that this rank consents to their abort, in this wave and all later waves. Call
/// this once the communicator has failed with no work queued, or once this rank is aborting its own
/// work.
pub fn give_for_all_waves(comm: &Watched) {
    let any_wave = 0;
    comm.host.share(&[Fact::MemberDone(comm.group.rank).encode(any_wave)]);
}
