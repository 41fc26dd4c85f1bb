//! The failure detector: it carries each `group`'s status messages over MPI or, in a job with no
//! launcher, over the control link.
//!
//! It runs when a wait stalls, when a group is made or dropped, and on the monitor thread.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use comm_core::base::lock;
use comm_core::wait::{ExitReason, sleep_until};
use comm_core::{Error, Result};

use super::ffi::{self, Address, Comm, OwnedRequest, Sum};
use super::group::{Counters, Group, Outbox, Phase};
use super::pmi::Supervisor;
use super::status::{Status, StatusMessage};
use super::tags::{BLOCK, STATUS_TAG, TagBlock, TagPool};

/// How long a rank that is out of tags waits for those of dropped groups.
const RELEASE_WAIT: Duration = Duration::from_secs(5);

/// At exit, how often the ranks look for messages that are still on their way.
const DRAIN_ROUNDS: usize = 32;

static DETECTORS: Mutex<Vec<Arc<FailureDetector>>> = Mutex::new(Vec::new());

/// Starts a detector on a private communicator, and enters the group of all its ranks.
pub(super) fn start(
    comm: Comm<'static>,
    supervisor: Option<&'static Supervisor>,
) -> Result<Membership> {
    let ((rank, size), tags) = (comm.rank_and_size()?, TagPool::new(Comm::max_tag()?));
    let (groups, changed, activity, outbox, receiving, is_stopped) = Default::default();
    let state = State { tags, groups, changed, activity, outbox, receiving, is_stopped };
    let unmatched = Box::leak(Box::default());
    let detector =
        Arc::new(FailureDetector { comm, supervisor, unmatched, state: Mutex::new(state) });
    // In this order, or a message for the group could be read before it exists.
    let membership = Membership::new(&detector, 0, rank, (0..size).collect())?;
    lock(&DETECTORS).push(detector);
    Ok(membership)
}

/// Runs every detector once. Returns false once none can run again.
pub(super) fn poll_all() -> bool {
    let detectors = lock(&DETECTORS).clone();
    let poll = |detector: &Arc<FailureDetector>| detector.poll(&mut lock(&detector.state)).is_ok();
    detectors.iter().all(poll) || ffi::is_halted()
}

/// Runs the detectors until every rank has called this. Then it discards every message that was never
/// received, since MPI may complain of those when it is finalized, or wait for them.
pub(super) fn stop_all() {
    let mut detectors = lock(&DETECTORS).clone();
    sum_on_all(&detectors, |_| [0; 2]);
    lock(&DETECTORS).clear();
    let drain = |detector: &FailureDetector| {
        let mut state = lock(&detector.state);
        state.is_stopped = true;
        state.receiving.drain(..).for_each(|(_, request)| request.abandon());
        detector.comm.discard(None, detector.unmatched);
        [state.tags.unmatched() + detector.unmatched.load(Relaxed), ffi::test_abandoned() as i64]
    };
    for _ in 0..DRAIN_ROUNDS {
        let mut left = sum_on_all(&detectors, drain).into_iter();
        detectors.retain(|_| left.next().flatten().is_some_and(|left| left != [0; 2]));
    }
}

/// Sums over each detector's ranks, asleep and with no deadline. A sum is `None` if MPI has failed.
fn sum_on_all(
    detectors: &[Arc<FailureDetector>],
    own: impl Fn(&FailureDetector) -> [i64; 2],
) -> Vec<Option<[i64; 2]>> {
    let mut sums: Vec<_> = detectors.iter().map(|it| Sum::start(it.comm, own(it)).ok()).collect();
    let result = |sum: &mut Option<Sum>| sum.as_mut().map(Sum::test);
    sleep_until(None, || {
        !poll_all() || !sums.iter_mut().any(|sum| matches!(result(sum), Some(Ok(None))))
    });
    sums.iter_mut().map(|sum| result(sum)?.ok()?).collect()
}

/// Serves all the groups that share a private MPI communicator.
pub(super) struct FailureDetector {
    pub comm: Comm<'static>,
    /// Only for a copy of the world, in a job with no launcher.
    pub supervisor: Option<&'static Supervisor>,
    /// Status messages sent, less those received.
    unmatched: &'static AtomicI64,
    state: Mutex<State>,
}

struct State {
    tags: TagPool,
    /// By id, until every rank has dropped them.
    groups: HashMap<u64, Group>,
    /// The groups whose release may be able to go on.
    changed: Vec<u64>,
    activity: String,
    /// Messages stay here until a thread that may call MPI polls.
    outbox: Outbox,
    receiving: Vec<(usize, OwnedRequest)>,
    is_stopped: bool,
}

impl State {
    /// Reads a message from MPI rank `source`.
    fn read(&mut self, source: usize, bytes: &[u8]) {
        if let Some(message) = StatusMessage::decode(bytes)
            && let Some(group) = self.groups.get_mut(&message.group)
        {
            self.changed.push(message.group);
            group.receive(source, message, &self.activity, &mut self.outbox);
        }
    }
}

impl FailureDetector {
    fn poll(&self, state: &mut State) -> Result<()> {
        if state.is_stopped {
            return Ok(());
        }
        self.receive(state)?;
        for id in std::mem::take(&mut state.changed) {
            self.advance_release(state, id);
        }
        self.send(state)?;
        ffi::test_abandoned();
        Ok(())
    }

    fn send(&self, state: &mut State) -> Result<()> {
        if let Some(supervisor) = self.supervisor {
            state
                .outbox
                .retain(|(rank, message)| !supervisor.send_status(*rank, &message.encode()));
            return Ok(());
        }
        while let Some(&(rank, ref message)) = state.outbox.front() {
            let to = Address { comm: self.comm, rank, tag: STATUS_TAG, unmatched: self.unmatched };
            let mut request = OwnedRequest::new(message.encode());
            let len = request.bytes().len();
            request.send(0..len, to)?;
            state.outbox.pop_front();
        }
        Ok(())
    }

    fn receive(&self, state: &mut State) -> Result<()> {
        if let Some(supervisor) = self.supervisor {
            // There is nothing to find, but MPI serves its peers only during a call.
            if !state.groups.is_empty() {
                self.comm.discard(Some(STATUS_TAG), self.unmatched);
            }
            return supervisor.receive_statuses(|rank, bytes| state.read(rank, bytes));
        }
        // A probe looks before it makes progress, so it takes two to find what has just come.
        let probe = || self.comm.receive_unexpected(STATUS_TAG, self.unmatched).transpose();
        while let Some(message) = probe().or_else(probe).transpose()? {
            state.receiving.push(message);
        }
        for (rank, mut request) in std::mem::take(&mut state.receiving) {
            match request.test()? {
                true => state.read(rank, request.bytes()),
                false => state.receiving.push((rank, request)),
            }
        }
        Ok(())
    }

    fn advance_release(&self, state: &mut State, id: u64) {
        let Some(group) = state.groups.get_mut(&id) else { return };
        let TagBlock { first, unmatched } = group.tags;
        if group.can_count() {
            if group.phase == Phase::Recounting {
                (0..BLOCK).for_each(|tag| self.comm.discard(Some(first + tag), unmatched));
            }
            group.count(&mut state.outbox);
            // The root of a group of one gets no message to prompt a recount.
            state.changed.extend(group.can_count().then_some(id));
        }
        if group.phase == Phase::Released {
            state.tags.free.push(group.tags);
            state.groups.remove(&id);
            self.supervisor.filter(|_| state.groups.is_empty()).inspect(|it| it.retire());
        }
    }

    fn take_tags(&self) -> Result<TagBlock> {
        let mut taken = Ok(None);
        sleep_until(Some(RELEASE_WAIT), || {
            let mut state = lock(&self.state);
            // The first group's messages must stay unread until it exists.
            let polled = if state.groups.is_empty() { Ok(()) } else { self.poll(&mut state) };
            taken = polled.map(|()| state.tags.take());
            !matches!(taken, Ok(None)) || state.groups.values().all(|it| it.phase == Phase::Live)
        });
        taken?.ok_or_else(|| {
            let most = lock(&self.state).tags.capacity;
            Error::backend(format!("this MPI has tags for only {most} communicators at a time"))
                .with_note("a communicator's tags are free once all its ranks have dropped it")
        })
    }
}

/// This rank's place in a group. Dropping it leaves the group, and promises to send no more in it.
pub(super) struct Membership {
    pub detector: Arc<FailureDetector>,
    pub id: u64,
    pub rank: usize,
    pub tags: TagBlock,
    pub counters: Arc<Counters>,
}

impl Membership {
    /// Enters the group of the MPI ranks `members`, which all give it the same `id`.
    pub fn new(
        detector: &Arc<FailureDetector>,
        id: u64,
        rank: usize,
        members: Vec<usize>,
    ) -> Result<Self> {
        let tags = detector.take_tags()?;
        let group = Group::new(id, rank, members, tags);
        let counters = group.counters.clone();
        lock(&detector.state).groups.insert(id, group);
        Ok(Self { detector: detector.clone(), id, rank, tags, counters })
    }

    /// The address of MPI rank `rank`, whose first tag in this group is `tag`.
    pub fn address(&self, rank: usize, tag: c_int) -> Address {
        Address { comm: self.detector.comm, rank, tag, unmatched: self.tags.unmatched }
    }

    /// Changes the group, and sends what follows from that.
    fn update(&self, change: impl FnOnce(&mut Group, &str, &mut Outbox)) {
        // MPI has called `exit`, and this thread may hold the lock.
        if ffi::is_inside_mpi() {
            return;
        }
        let state = &mut *lock(&self.detector.state);
        if let Some(group) = state.groups.get_mut(&self.id) {
            change(group, &state.activity, &mut state.outbox);
            state.changed.push(self.id);
        }
        // If MPI has failed, the next call says so.
        _ = self.detector.poll(state);
    }

    pub fn leave(&self, exit_reason: &ExitReason, is_culprit: bool) {
        self.detector.supervisor.filter(|_| self.id == 0).inspect(|it| it.note_exit(exit_reason));
        self.update(|group, _, outbox| group.leave(exit_reason, is_culprit, outbox));
    }

    pub fn query(&self, peers: &[usize]) {
        self.update(|group, activity, outbox| {
            peers.iter().for_each(|&peer| group.query(peer, activity, outbox));
        });
    }

    pub fn report(&self, activity: &str) {
        activity.clone_into(&mut lock(&self.detector.state).activity);
    }

    /// The latest from `peer`.
    pub fn status(&self, peer: usize) -> Option<Status> {
        lock(&self.detector.state).groups.get(&self.id)?.statuses.get(&peer).cloned()
    }

    /// The first rank to have aborted work on its GPU, by the messages that have arrived.
    pub fn first_abort(&self) -> Option<(usize, ExitReason)> {
        let state = &mut *lock(&self.detector.state);
        // If MPI has failed, the next call says so.
        _ = self.detector.poll(state);
        state.groups.get(&self.id)?.first_abort.clone()
    }

    /// The rank that is known to have left earliest.
    pub fn first_exit(&self) -> Option<(usize, Status)> {
        lock(&self.detector.state).groups.get(&self.id)?.first_exit.clone()
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.update(|group, _, outbox| {
            group.leave(&ExitReason::dropped(), false, outbox);
            group.phase = Phase::Dropped;
        });
    }
}
