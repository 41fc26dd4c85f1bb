//! What one rank keeps across all its communicators, and how it leaves the job.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::Unobserved;
use super::progress::{self, ProgressThread, Served};
use super::stalls::Stalls;
use super::unreceived::Unreceived;
use super::unseen::Unseen;
use crate::backend::Monitor;
use crate::base::{Error, ErrorKind, SpinLock, lock};
use crate::process::{ExitHook, Owner, warn};
use crate::record::{Recorder, Writer, trace_file};
use crate::wait::ExitReason;

/// The member's view of a communicator.
pub(super) trait Registered: Monitor + Served {
    /// Adds the messages that it holds to the member's count.
    fn note_unreceived(&self);
}

/// One rank of a job: a process, or a thread.
pub struct Member {
    owner: Owner,
    writer: Writer,
    pub(crate) local_rank: usize,
    pub(crate) recorder: SpinLock<Recorder>,
    pub(crate) unobserved: Arc<Unobserved>,
    pub(crate) unseen: Unseen,
    pub(super) unreceived: Mutex<Unreceived>,
    /// Locked while the trace is written, so that two threads do not write one file.
    trace_dir: Option<Mutex<PathBuf>>,
    communicators: Mutex<Vec<Weak<dyn Registered>>>,
    pub(super) progress: Arc<ProgressThread>,
    stalls: Mutex<Stalls>,
    /// The first error that ended one of its communicators.
    failure: OnceLock<Error>,
    lost_a_peer: OnceLock<()>,
    /// Set if the rank leaves when this is dropped.
    pub(crate) exit_hook: OnceLock<ExitHook>,
}

impl Member {
    pub(crate) fn new(writer: Writer, local_rank: usize, trace_dir: Option<PathBuf>) -> Self {
        Self {
            owner: Owner::current(),
            writer,
            local_rank,
            recorder: SpinLock::default(),
            unobserved: Arc::default(),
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

    /// Whether any call has failed with `PeerLost`, so that this rank's failure may be a consequence.
    pub fn has_lost_a_peer(&self) -> bool {
        self.lost_a_peer.get().is_some()
    }

    /// Changes the calls that this rank is stalled in, and tells the peers of every communicator.
    pub(super) fn report(&self, change: impl FnOnce(&mut Stalls)) {
        let mut stalls = lock(&self.stalls);
        change(&mut stalls);
        let activity = stalls.activity();
        let communicators = lock(&self.communicators);
        let live = communicators.iter().filter_map(Weak::upgrade);
        live.for_each(|communicator| communicator.report(activity));
    }

    /// Ends this rank's part in the job. On `success` it first lets the work that was started finish,
    /// since peers may need it even if nobody here looks at the result. A forked child has no part.
    pub fn leave(&self, success: bool) {
        if !self.owner.is_current() {
            return;
        }
        let live: Vec<_> = lock(&self.communicators).iter().filter_map(Weak::upgrade).collect();
        if success {
            self.unobserved.begin_leaving();
            progress::finish(&live);
            live.iter().for_each(|communicator| communicator.finish());
            for communicator in &live {
                communicator.note_unreceived();
            }
            self.warn_of_unreceived();
        }
        self.unobserved.close();
        self.write_trace("exit", Some(success && self.unseen_failure().is_none()));
        let reason = if success {
            ExitReason::orderly("it has exited")
        } else {
            ExitReason::new(ExitReason::FAILED)
        };
        live.iter().for_each(|communicator| communicator.fail(&reason));
    }

    /// The first started send or collective that has failed with nothing to tell the program so.
    pub fn unseen_failure(&self) -> Option<Error> {
        self.unseen.first()
    }

    fn warn_of_unreceived(&self) {
        let unreceived = std::mem::take(&mut *lock(&self.unreceived));
        if let Some(warning) = unreceived.warning(self.writer.rank) {
            warn(&warning);
        }
    }

    /// Writes the flight recorder, if a directory was given. At an exit, `success` says how it went.
    pub(crate) fn write_trace(&self, reason: &str, success: Option<bool>) {
        let Some(dir) = &self.trace_dir else { return };
        let (dir, rank) = (lock(dir), self.writer.rank);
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
    /// Each communicator tells its own peers. Short of a panic, nothing says yet how the program will end.
    fn drop(&mut self) {
        if self.exit_hook.get().is_some() && self.owner.is_current() {
            self.warn_of_unreceived();
            self.unobserved.close();
            self.write_trace("exit", std::thread::panicking().then_some(false));
        }
    }
}
