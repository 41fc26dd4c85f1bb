//! The services that a communicator gives to its mailbox.

use std::sync::Arc;

use super::shared::Shared;
use crate::base::{Error, Result};
use crate::message::{Mailbox, MessageContext, Urgency};
use crate::process::panics;
use crate::record::{Record, Subject, Tick, Volume};
use crate::unseen::{FailedCall, Stakes};
use crate::wait::WaitContext;

impl MessageContext for Shared {
    #[inline(always)]
    fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    fn end_with(&self, error: Error) -> Error {
        self.fail(error)
    }

    fn has_pending_collectives(&self) -> bool {
        !self.queue.is_empty()
    }

    fn record_end(
        &self,
        record: Record,
        subject: &Subject<'_>,
        volume: Volume,
        error: Option<&Error>,
    ) -> Tick {
        let Some(error) = error else { return self.record_success(record, subject, volume, None) };
        // A subscriber's panic must not keep the call from ending.
        if panics(|| self.record_failure(record, subject, volume, error)) {
            self.fail_by_panic(subject);
        }
        Tick::now()
    }

    fn record_cancellation(&self, record: Record) -> Tick {
        let now = Tick::now();
        self.member.recorder.lock().cancel(record.number, now);
        now
    }

    fn failed_call(&self, error: Error, stakes: Stakes) -> FailedCall {
        // A forked child's errors do not affect the job, and it must take none of its parent's
        // locks.
        if !self.member.is_in_this_process() {
            return FailedCall::outside_the_job(error);
        }
        FailedCall::new(error, stakes, &self.witness, &self.member.unseen)
    }

    fn join_progress_thread(self: Arc<Self>) -> Result<()> {
        self.member.progress.add(Arc::<Self>::downgrade(&self))
    }

    fn wake_progress_thread(&self, urgency: Urgency) {
        self.member.progress.wake(urgency);
    }

    fn doorbell(&self) -> usize {
        Arc::as_ptr(&self.member).addr()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Weak;

    use super::*;
    use crate::message::ProgressThread;

    #[test]
    fn a_busy_rank_keeps_nothing_of_the_communicators_that_it_has_dropped() {
        let thread = Arc::new(ProgressThread::default());
        for _ in 0..100 {
            thread.add(Weak::<Shared>::new()).unwrap();
        }
        assert!(thread.listed() <= 1);
    }
}
