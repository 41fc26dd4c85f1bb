//! What one rank keeps across all its communicators: its flight recorder, and its started work.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use crate::base::SpinLock;
use crate::base::{Settings, lock};
use crate::communicator::handle::Shared;
use crate::process::warn;
use crate::record::{Recorder, trace_file};
use crate::wait::ExitReason;

/// One rank of a job: a process, or a thread of `launch`.
pub struct Member {
    /// Random, and the same on every rank. It tells this job's traces from an earlier one's.
    pub(crate) job: u64,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) local_rank: usize,
    pub(crate) recorder: SpinLock<Recorder>,
    /// Locked while the trace is written, so that two threads do not write one file.
    trace_dir: Option<Mutex<PathBuf>>,
    communicators: Mutex<Vec<Weak<Shared>>>,
    pub(crate) lost_a_peer: OnceLock<()>,
}

impl Member {
    pub(crate) fn new(
        job: u64,
        rank: usize,
        size: usize,
        local_rank: usize,
        settings: &Settings,
    ) -> Self {
        let trace_dir = settings.trace_dir.clone().map(Mutex::new);
        let (recorder, communicators, lost_a_peer) = Default::default();
        Self { job, rank, size, local_rank, recorder, trace_dir, communicators, lost_a_peer }
    }

    pub(crate) fn adopt(&self, communicator: &Arc<Shared>) {
        let mut communicators = lock(&self.communicators);
        communicators.retain(|known| known.strong_count() > 0);
        communicators.push(Arc::downgrade(communicator));
    }

    /// Whether any call has failed with `PeerLost`, so that this rank's failure may be a consequence.
    pub fn has_lost_a_peer(&self) -> bool {
        self.lost_a_peer.get().is_some()
    }

    /// Ends this rank's part in the job. On `success` it first lets the work that was started finish,
    /// since peers may need it even if nobody here looks at the result.
    pub fn leave(&self, success: bool) {
        let live: Vec<_> = lock(&self.communicators).iter().filter_map(Weak::upgrade).collect();
        if success {
            live.iter().for_each(|communicator| communicator.finish_started());
        }
        self.write_trace("exit");
        let reason = if success { "it has exited" } else { ExitReason::FAILED };
        live.iter().for_each(|communicator| communicator.close(reason));
    }

    /// Writes the flight recorder, if a directory was given.
    pub(crate) fn write_trace(&self, reason: &str) {
        let Some(dir) = self.trace_dir.as_ref().map(lock) else { return };
        if let Err(error) = trace_file::write(&dir, self, reason) {
            warn(&format!("rank {} cannot write its trace in {dir:?}: {error}", self.rank));
        }
    }
}
