//! Watches over nonblocking calls, which may have no thread waiting for them. It does what the wait
//! of a blocking call does: it enforces deadlines, notices lost peers, tells the peers about stalls
//! and answers signals.

use std::time::{Duration, Instant};

use super::endpoint::{CallId, StalledCall};
use super::mailbox::{ANY_STARTED, Locked, Messenger};
use crate::backend::Presence;
use crate::base::{Error, Result, lock};
use crate::process::{Listener, panics};
use crate::record::Subject;
use crate::wait::{Awaited, LISTEN_AFTER, MissingRank, Progress, Wait, counts_as_lost, tenths};

/// A review looks at every nonblocking call, so the time between two reviews grows by this much for
/// each call.
const PERIOD_FOR_EACH_CALL: Duration = Duration::from_micros(20);
const SHORTEST_PERIOD: Duration = Duration::from_millis(20);
const LONGEST_PERIOD: Duration = Duration::from_millis(500);

impl Messenger<'_> {
    /// Reviews the nonblocking calls, if that is due.
    pub(super) fn supervise(self) {
        // An error can be ignored here. It has ended the calls, and each call reports it.
        _ = self.review_if_due();
    }

    /// Reviews the nonblocking calls, unless the last review was too recent. A review updates each
    /// call's stall clock, reports a stalled call to the peers, fails the calls whose peers have
    /// left, and then gives any timeout or warning that is due.
    fn review_if_due(self) -> Result<()> {
        let mut locked = self.mailbox.locked.lock();
        let count = locked.endpoint.started_count();
        if count == 0 {
            drop(locked);
            self.report_stall(None, Duration::ZERO);
            return Ok(());
        }
        let now = Instant::now();
        let elapsed = now - locked.reviewed_at;
        if elapsed < locked.review_period {
            return Ok(());
        }
        locked.reviewed_at = now;
        let period = PERIOD_FOR_EACH_CALL.saturating_mul(count as u32);
        locked.review_period = period.clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
        let Locked { endpoint, clocks, .. } = &mut *locked;
        let review = endpoint.review(clocks, elapsed);
        let awaited = locked.endpoint.awaited_by_any();
        drop(locked);

        self.report_stall(review.stalled, review.longest_stall);
        let mut departed = self.find_departed(&awaited, review.longest_stall)?;
        departed.retain(|_, reason| counts_as_lost(reason, review.time_left));
        self.with_locked(&ANY_STARTED, |locked| {
            locked.endpoint.end_stranded(&departed, |subject, lost| {
                self.lost(lost).in_call(&subject, self.mailbox.rank)
            })?;
            // Wait at least three times as long as this review took, so that most of the time is
            // left for moving messages.
            locked.review_period = locked.review_period.max(3 * now.elapsed());
            Ok(())
        })?;
        match (review.overdue, review.slow) {
            (Some(overdue), _) => self.time_out(overdue),
            (None, Some(slow)) => self.warn_of_stall(slow),
            (None, None) => Ok(()),
        }
    }

    /// Ends the communicator with a timeout for the call `id`, unless the call has moved since the
    /// review.
    fn time_out(self, id: CallId) -> Result<()> {
        let error = self.describe_stall(id, |wait, late| {
            // Only a call with a timeout can be overdue, so the default is never used.
            let timeout = late.call.options.timeout.unwrap_or_default();
            wait.overdue(late, timeout)
        });
        let Some(error) = error else { return Ok(()) };
        // Asking what the missing ranks are doing has taken time, and they may have arrived
        // meanwhile. So `Endpoint::time_out` polls once more before it fails.
        self.with_locked(&ANY_STARTED, |locked| locked.endpoint.time_out(id, error))
    }

    /// Warns that the call `id` is stalled. If the user's subscriber panics on the warning, the
    /// communicator ends.
    fn warn_of_stall(self, id: CallId) -> Result<()> {
        let warning = self.describe_stall(id, |wait, late| {
            // Only a call with `warn_after` set is warned of, so the default is never used.
            let waited = late.call.options.warn_after.unwrap_or_default();
            wait.warning(late, waited)
        });
        if let Some(warning) = warning
            && panics(|| self.communicator.warn(&warning))
        {
            return Err(self.shut(Error::backend("a panic interrupted it"), &ANY_STARTED));
        }
        Ok(())
    }

    /// Tells the peers which call has `stalled`, if any, so that their errors can name it. After a
    /// long stall this also answers signals, since there may be no waiting thread to answer them.
    fn report_stall(self, stalled: Option<CallId>, waited: Duration) {
        let mut report = lock(&self.mailbox.stall);
        if report.call != stalled {
            // The stall needs an id that no other stall has, so use the report's address.
            let stall_id = std::ptr::from_ref(&self.mailbox.stall).addr();
            if report.call.take().is_some() {
                self.communicator.end_stall(stall_id, self.communicator.check_usable().is_err());
            }
            if let Some(id) = stalled {
                let begin = |wait: &Wait<'_>, _: &mut Late<'_>| {
                    self.communicator.begin_stall(stall_id, wait.subject());
                    id
                };
                report.call = self.describe_stall(id, begin);
            }
        }
        let Some(id) = stalled.filter(|_| waited >= LISTEN_AFTER) else {
            report.listener = None;
            return;
        };
        report.listener.get_or_insert_with(Listener::new).answer(|interrupt| {
            self.describe_stall(id, |wait, late| {
                wait.answer(interrupt, || wait.warning(late, tenths(waited)));
            });
        });
    }

    /// Gives `describe` a wait like the one that call `id` would have if it were blocking. Returns
    /// `None` if the call is gone.
    fn describe_stall<T>(
        self,
        id: CallId,
        describe: impl FnOnce(&Wait<'_>, &mut Late<'_>) -> T,
    ) -> Option<T> {
        let call = self.mailbox.locked.lock().endpoint.stalled_call(id)?;
        let subject = Subject(&call.intent, call.options.label.as_ref());
        let mut late = Late { call: &call, presence: &*self.mailbox.presence };
        Some(describe(&self.wait(&subject, &call.options), &mut late))
    }
}

/// A stalled call as an `Awaited`, so that a [`Wait`] can build its error and warning messages.
struct Late<'a> {
    call: &'a StalledCall,
    presence: &'a dyn Presence,
}

impl Awaited for Late<'_> {
    fn poll(&mut self) -> Result<Progress> {
        Ok(Progress::Blocked)
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        self.presence.missing(&self.call.peers)
    }

    fn note(&self) -> Option<String> {
        self.call.note.clone()
    }
}
