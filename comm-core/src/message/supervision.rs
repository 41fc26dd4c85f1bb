//! Does for started calls what a blocking call's own wait does: it keeps their deadlines, notices
//! their lost peers, tells peers of their stalls and answers signals.

use std::time::{Duration, Instant};

use super::endpoint::{CallId, StalledCall};
use super::mailbox::{ANY_STARTED, Locked, Messenger};
use crate::backend::Presence;
use crate::base::{Error, Result, lock};
use crate::process::{Listener, panics};
use crate::record::Subject;
use crate::wait::{Awaited, LISTEN_AFTER, MissingRank, Progress, Wait, counts_as_lost, tenths};

/// A review looks at every started call, so the time between two grows with their number.
const PERIOD_FOR_EACH_CALL: Duration = Duration::from_micros(20);
const SHORTEST_PERIOD: Duration = Duration::from_millis(20);
const LONGEST_PERIOD: Duration = Duration::from_millis(500);

impl Messenger<'_> {
    /// Reviews the started calls, if that is due.
    pub(super) fn supervise(self) {
        // An error has ended the calls, each of which reports it.
        _ = self.review_if_due();
    }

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
            // However many calls there are, most of the time is left for moving them.
            locked.review_period = locked.review_period.max(3 * now.elapsed());
            Ok(())
        })?;
        match (review.overdue, review.slow) {
            (Some(overdue), _) => self.time_out(overdue),
            (None, Some(slow)) => self.warn_of_stall(slow),
            (None, None) => Ok(()),
        }
    }

    fn time_out(self, id: CallId) -> Result<()> {
        let error = self.describe_stall(id, |wait, late| {
            let timeout = late.call.options.timeout.unwrap_or_default();
            wait.overdue(late, timeout)
        });
        let Some(error) = error else { return Ok(()) };
        // Querying the missing ranks has taken time, and they may have arrived meanwhile.
        self.with_locked(&ANY_STARTED, |locked| locked.endpoint.time_out(id, error))
    }

    fn warn_of_stall(self, id: CallId) -> Result<()> {
        let warning = self.describe_stall(id, |wait, late| {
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

    /// Tells the peers which call has `stalled`, for their errors. After a long stall it also
    /// answers signals, since no thread may be waiting for that call.
    fn report_stall(self, stalled: Option<CallId>, waited: Duration) {
        let mut report = lock(&self.mailbox.stall);
        if report.call != stalled {
            // Any address that no other stall has will do as its id.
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

/// A stalled call, in the form from which a [`Wait`] words its errors.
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
