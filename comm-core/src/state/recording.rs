//! Puts a communicator's calls in its rank's flight recorder and metrics.

use super::shared::Shared;
use crate::base::{Error, ErrorKind};
use crate::gpu::Timer;
use crate::process::is_exiting;
use crate::record::{Record, Subject, Tick, Volume};

impl Shared {
    /// Records that a call has begun at `start`. A collective has a `sequence` number.
    #[inline(always)]
    pub fn begin_record(
        &self,
        subject: &Subject<'_>,
        sequence: Option<u64>,
        start: Tick,
    ) -> Record {
        let Subject(intent, label) = *subject;
        let number = self.member.recorder.lock().begin(&self.group, sequence, intent, label, start);
        Record { number, start }
    }

    /// Records that a call has succeeded, and returns the time. A call that is still queued on a
    /// GPU may have a `timer`, which measures its duration there.
    #[inline(always)]
    pub fn record_success(
        &self,
        record: Record,
        subject: &Subject<'_>,
        volume: Volume,
        timer: Option<Timer>,
    ) -> Tick {
        let Subject(intent, label) = *subject;
        let end = Tick::now();
        let mut recorder = self.member.recorder.lock();
        recorder.end(record.number, volume, end, None);
        let totals = recorder.totals(self.totals);
        if let Some(timer) = timer {
            totals.add_queued(label, intent.operation, volume.bytes, timer, &self.settings);
        } else {
            let time = end.since(record.start);
            totals.add(label, intent.operation, volume.bytes, time, self.settings.sample_every);
        }
        end
    }

    /// Records that a call has failed, and logs its error. After a timeout, a mismatch or a lost
    /// peer, this also writes the rank's trace. Logging may run the user's `tracing` subscriber.
    #[cold]
    pub fn record_failure(&self, record: Record, subject: &Subject, volume: Volume, error: &Error) {
        let Subject(intent, label) = *subject;
        let mut recorder = self.member.recorder.lock();
        if intent.is_started {
            // A nonblocking message may have been pending for so long that newer calls have
            // overwritten its entry. If so, put the entry back.
            recorder.recall(record, &self.group, intent, label);
        }
        recorder.end(record.number, volume, Tick::now(), Some(error));
        drop(recorder);
        match error.kind() {
            ErrorKind::Timeout => self.member.write_trace("timeout", None),
            ErrorKind::Mismatch => self.member.write_trace("mismatch", None),
            ErrorKind::PeerLost => self.member.write_trace("peer_lost", None),
            _ => {}
        }
        if !is_exiting() {
            self.logging(|| tracing::debug!(target: "comm", kind = ?error.kind(), "{error}"));
        }
    }
}
