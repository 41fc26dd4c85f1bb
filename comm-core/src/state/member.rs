//! What one rank keeps across all its communicators, and how it leaves the job.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::stalls::Stalls;
use crate::backend::Monitor;
use crate::base::{Error, ErrorKind, SpinLock, lock};
use crate::message::{MessageContext, ProgressThread, Unreceived, finish_started_calls};
use crate::process::{ExitHook, Owner, warn};
use crate::record::{Recorder, Writer, trace_file};
use crate::unseen::Unseen;
use crate::wait::ExitReason;

/// The member's view of a communicator.
pub(super) trait Registered: Monitor + MessageContext {
    /// Adds the communicator's unreceived messages to the member's count.
    fn count_unreceived(&self);

    /// Puts the communicator's nonblocking messages back in the flight recorder, whose ring may
    /// have overwritten them.
    fn recall_started_messages(&self);
}

/// One rank of a job: a process, or a thread.
pub struct Member {
    owner: Owner,
    writer: Writer,
    pub(crate) local_rank: usize,
    pub(crate) recorder: SpinLock<Recorder>,
    pub(crate) unseen: Unseen,
    pub(super) unreceived: Mutex<Unreceived>,
    /// Locked while the trace is written, so that two threads do not write one file.
    trace_dir: Option<Mutex<PathBuf>>,
    communicators: Mutex<Vec<Weak<dyn Registered>>>,
    pub(super) progress: Arc<ProgressThread>,
    stalls: Mutex<Stalls>,
    /// The first error that ended one of this rank's communicators.
    failure: OnceLock<Error>,
    lost_a_peer: OnceLock<()>,
    /// The hook that makes this rank leave its job when the process exits, if the rank has one. If
    /// this `Member` is dropped first, the hook is removed, and the drop writes the trace instead.
    pub(crate) exit_hook: OnceLock<ExitHook>,
}

impl Member {
    pub(crate) fn new(writer: Writer, local_rank: usize, trace_dir: Option<PathBuf>) -> Self {
        Self {
            owner: Owner::current(),
            writer,
            local_rank,
            recorder: SpinLock::default(),
            unseen: Unseen::default(),
            unreceived: Mutex::default(),
            trace_dir: trace_dir.map(Mutex::new),
            communicators: Mutex::default(),
            progress: Arc::default(),
            stalls: Mutex::new(Stalls::new()),
            failure: OnceLock::new(),
            lost_a_peer: OnceLock::new(),
            exit_hook: OnceLock::new(),
        }
    }

    pub(super) fn register(&self, communicator: Weak<dyn Registered>) {
        let mut communicators = lock(&self.communicators);
        communicators.retain(|known| known.strong_count() > 0);
        communicators.push(communicator);
    }

    pub(super) fn note_failure(&self, error: &Error) {
        _ = self.failure.set(error.clone());
        if error.kind() == ErrorKind::PeerLost {
            _ = self.lost_a_peer.set(());
        }
    }

    /// False in a forked child.
    pub(super) fn is_in_this_process(&self) -> bool {
        self.owner.is_current()
    }

    /// Whether any call has failed with `PeerLost`. If so, this rank's failure may only be the
    /// result of another rank's.
    pub fn has_lost_a_peer(&self) -> bool {
        self.lost_a_peer.get().is_some()
    }

    /// The communicators that have not been dropped.
    fn live_communicators(&self) -> Vec<Arc<dyn Registered>> {
        lock(&self.communicators).iter().filter_map(Weak::upgrade).collect()
    }

    /// Applies `change` to the list of calls that this rank is stalled in, and reports the new list
    /// to the peers of every communicator.
    pub(super) fn report(&self, change: impl FnOnce(&mut Stalls)) {
        let mut stalls = lock(&self.stalls);
        change(&mut stalls);
        let activity = stalls.activity();
        for communicator in lock(&self.communicators).iter().filter_map(Weak::upgrade) {
            communicator.report(activity);
        }
    }

    /// Ends this rank's part in the job: writes its trace, and tells the peers that it has left.
    ///
    /// On `success`, the nonblocking calls are first allowed to finish, since peers may need them
    /// even if this rank never looks at the results. In a forked child this does nothing.
    pub fn leave(&self, success: bool) {
        if !self.owner.is_current() {
            return;
        }
        let live = self.live_communicators();
        if success {
            self.finish_pending_calls(&live);
        }
        // Give the warning about failed calls whose results the program never looked at.
        self.unseen.unobserved.close();
        self.write_trace("exit", Some(success && self.unseen_failure().is_none()));
        let reason = if success {
            ExitReason::orderly("it has exited")
        } else {
            ExitReason::new(ExitReason::FAILED)
        };
        for communicator in &live {
            // `fail` ends the communicator and tells its peers, for an orderly exit too.
            communicator.fail(&reason);
        }
    }

    /// Lets the nonblocking calls of the `live` communicators finish, and then warns of messages
    /// that were never received.
    fn finish_pending_calls(&self, live: &[Arc<dyn Registered>]) {
        // From here on, collect the failures that the program does not look at into one warning.
        self.unseen.unobserved.begin_leaving();
        // First the sends and receives, and then the collectives and the work on GPUs.
        let communicators: Vec<Arc<dyn MessageContext>> =
            live.iter().map(|live| live.clone() as _).collect();
        finish_started_calls(&communicators);
        for communicator in live {
            communicator.finish();
        }
        for communicator in live {
            communicator.count_unreceived();
        }
        self.warn_of_unreceived();
    }

    /// The error of the first nonblocking send or collective that failed without the program
    /// knowing.
    pub fn unseen_failure(&self) -> Option<Error> {
        self.unseen.first()
    }

    fn warn_of_unreceived(&self) {
        let unreceived = std::mem::take(&mut *lock(&self.unreceived));
        if let Some(warning) = unreceived.warning(self.writer.rank) {
            warn(&warning);
        }
    }

    /// Writes the flight recorder to a file, if a trace directory was given. At an exit, `success`
    /// says whether the program succeeded, if that is known.
    pub(crate) fn write_trace(&self, reason: &str, success: Option<bool>) {
        let Some(dir) = &self.trace_dir else { return };
        for communicator in self.live_communicators() {
            communicator.recall_started_messages();
        }
        let dir = lock(dir);
        let rank = self.writer.rank;
        let header = trace_file::header(&self.writer, reason, success, self.failure.get());
        let text = header + &trace_file::calls(&self.recorder.lock());
        if let Err(error) = trace_file::write(&dir, rank, &text) {
            let message = format!("rank {rank} cannot write its trace in {dir:?}: {error}");
            drop(dir);
            warn(&message);
        }
    }
}

impl Drop for Member {
    /// Gives the last warnings, and writes the trace. The peers need not be told, because each
    /// communicator told them when it was dropped.
    fn drop(&mut self) {
        if self.exit_hook.get().is_some() && self.owner.is_current() {
            self.warn_of_unreceived();
            self.unseen.unobserved.close();
            // A panic counts as a failure. Otherwise the program goes on, and its outcome is not
            // known yet.
            let success = if std::thread::panicking() { Some(false) } else { None };
            self.write_trace("exit", success);
        }
    }
}
