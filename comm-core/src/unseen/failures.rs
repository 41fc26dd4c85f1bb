//! Keeps the failures of nonblocking sends and collectives, for as long as the program does not
//! know of them. If a failure is left at the end, the exit status becomes 1, or `launch` returns
//! the error.
//!
//! The program knows of a failure once it has taken that call's result. But one fault fails many
//! calls. So a failure also counts as known if any call has told the program that the communicator
//! has ended, or that the same rank was lost. A program that recovers can therefore drop the calls
//! that it had pending.

use std::collections::{BTreeSet, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use super::unobserved::Unobserved;
use crate::base::{Error, ErrorKind, lock};
use crate::gpu::{FailedWork, WorkLog};
use crate::process::{Owner, check_before_success};
use crate::record::Group;

/// The failures of the worlds made by `init` and `connect`. The list is static because such a world
/// may be dropped long before the process exits.
static OF_THE_PROCESS: Mutex<Vec<Arc<Failure>>> = Mutex::new(Vec::new());

/// One rank's failures.
#[derive(Default)]
pub(crate) struct Unseen {
    pub unobserved: Arc<Unobserved>,
    /// Whether this rank's failures decide the process's exit status. If so, they are stored in
    /// [`OF_THE_PROCESS`], not in `own`.
    decide_the_status: AtomicBool,
    own: Mutex<Vec<Arc<Failure>>>,
    /// The world ranks whose loss the program has been told of.
    known_losses: Arc<Mutex<BTreeSet<usize>>>,
}

/// What the program has been told about one communicator.
pub(crate) struct Witness {
    group: Arc<Group>,
    work_log: Option<Arc<WorkLog>>,
    knows_of_the_end: AtomicBool,
    known_losses: Arc<Mutex<BTreeSet<usize>>>,
}

/// One failed call. The call's task holds a second reference, until its error is taken or dropped.
pub(super) struct Failure {
    error: Error,
    witness: Arc<Witness>,
    owner: Owner,
    is_taken: AtomicBool,
}

fn ends_the_communicator(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Backend | ErrorKind::Timeout | ErrorKind::PeerLost)
}

impl Unseen {
    /// From now on, an unseen failure of this rank's makes the process exit with status 1.
    pub fn decide_the_status(&self) {
        self.decide_the_status.store(true, SeqCst);
        check_before_success(|| first_of(&OF_THE_PROCESS).map(|error| error.to_string()));
    }

    fn failures(&self) -> &Mutex<Vec<Arc<Failure>>> {
        if self.decide_the_status.load(SeqCst) { &OF_THE_PROCESS } else { &self.own }
    }

    pub fn witness(&self, group: Arc<Group>, work_log: Option<Arc<WorkLog>>) -> Arc<Witness> {
        let known_losses = self.known_losses.clone();
        Arc::new(Witness {
            group,
            work_log,
            knows_of_the_end: AtomicBool::new(false),
            known_losses,
        })
    }

    #[cold]
    pub(super) fn add(&self, witness: Arc<Witness>, error: Error) -> Arc<Failure> {
        let owner = Owner::current();
        let failure = Arc::new(Failure { error, witness, owner, is_taken: AtomicBool::new(false) });
        let mut failures = lock(self.failures());
        if failures.len() == failures.capacity() {
            prune(&mut failures);
        }
        failures.push(failure.clone());
        failure
    }

    /// The first failure that the program does not know of.
    pub fn first(&self) -> Option<Error> {
        first_of(self.failures())
    }
}

fn first_of(failures: &Mutex<Vec<Arc<Failure>>>) -> Option<Error> {
    let error = lock(failures).iter().find(|failure| failure.is_unseen())?.error.clone();
    let cause = Unobserved::describe(&error);
    Some(Error::new(error.kind(), cause).with_ranks(error.ranks().to_vec()).with_source(error))
}

/// Keeps the list short, by dropping the failures that the program knows of.
///
/// It also drops duplicates among the failures whose tasks are gone. Two failures are of the same
/// sort if they are on one communicator, and both or neither ended it. Only the first of each sort
/// is kept, since the rest can only become known together with the first.
fn prune(failures: &mut Vec<Arc<Failure>>) {
    let mut sorts = HashSet::new();
    failures.retain(|failure| {
        let sort = (Arc::as_ptr(&failure.witness), ends_the_communicator(&failure.error));
        let has_task = Arc::strong_count(failure) > 1;
        failure.is_unseen() && (has_task || sorts.insert(sort))
    });
    // Leave room for as many failures again, so that pruning stays rare.
    failures.reserve(failures.len());
}

impl Witness {
    /// Notes that the program knows of `error`, because a call has returned it or the program has
    /// caused it.
    #[cold]
    pub fn note_seen(&self, error: &Error) {
        if let Some(log) = &self.work_log {
            log.note_seen(error);
        }
        if ends_the_communicator(error) {
            FailedWork::note_seen(error);
            self.knows_of_the_end.store(true, SeqCst);
            lock(&self.known_losses).extend(self.lost_in(error));
        }
    }

    /// The world ranks that `error` says were lost.
    fn lost_in(&self, error: &Error) -> impl Iterator<Item = usize> {
        let lost = if error.kind() == ErrorKind::PeerLost { error.ranks() } else { &[] };
        lost.iter().filter_map(|&rank| self.group.world_ranks.get(rank).copied())
    }

    /// Whether the program already knows of the fault behind `error`: it has been told that this
    /// communicator has ended, that its GPU work has failed, or that the same rank was lost.
    fn knows_the_cause_of(&self, error: &Error) -> bool {
        // If the program got the error by reading a tensor, only the work log has a record of that.
        let is_known = |log: &Arc<WorkLog>| log.check().is_err() && log.is_seen();
        let known_losses = lock(&self.known_losses);
        self.knows_of_the_end.load(SeqCst)
            || self.work_log.as_ref().is_some_and(is_known)
            || self.lost_in(error).any(|rank| known_losses.contains(&rank))
    }
}

impl Failure {
    /// The program has taken the call's result.
    pub fn note_taken(&self) {
        self.is_taken.store(true, SeqCst);
    }

    /// Whether the program still does not know of this failure. Always false in a forked child.
    fn is_unseen(&self) -> bool {
        if !self.owner.is_current() || self.is_taken.load(SeqCst) {
            return false;
        }
        !(ends_the_communicator(&self.error) && self.witness.knows_the_cause_of(&self.error))
    }
}
