//! Started sends and receives: their deadlines, and the waits for them.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Shared;
use super::progress::{Round, Served, Urgency};
use crate::backend::Presence;
use crate::base::{Error, Result, lock};
use crate::message::{CallId, Endpoint, Stalled};
use crate::process::{Listener, try_warn};
use crate::record::{Intent, Label, Options, Subject};
use crate::wait::{
    Awaited, LISTEN_AFTER, LONGEST_GAP, MissingRank, Pace, Progress, SHARED_DEADLINE, Wait,
    WaitContext, peer_lost, tenths,
};

/// The time between two surveys: at least, for each started call, and at most.
const SURVEY_PERIOD: [Duration; 3] =
    [Duration::from_millis(20), Duration::from_micros(20), Duration::from_millis(500)];

/// A thread that has waited this long is idle: its polls stand in for the progress thread's.
const IDLE_WAIT: Duration = Duration::from_millis(20);

const SUBJECT: &str = "a started message";

impl Shared {
    /// Has the progress thread serve this communicator, after a call has been started.
    pub fn serve(self: &Arc<Self>, urgency: Urgency) -> Result<()> {
        self.mailbox.watched.store(0, Relaxed);
        let is_new = {
            let mut locked = self.mailbox.locked.lock();
            locked.is_attended &= urgency != Urgency::Immediate;
            locked.endpoint.started() > 0 && !std::mem::replace(&mut locked.is_served, true)
        };
        let progress = &self.member.progress;
        if is_new {
            progress
                .add(Arc::<Self>::downgrade(self))
                .map_err(|error| self.shut(error, &SUBJECT))?;
        }
        progress.wake(urgency);
        Ok(())
    }

    /// Sleeps until a frame may have come, unless `look` finds something.
    pub(super) fn sleep(&self, stalled: Duration, limit: Duration, look: &mut dyn FnMut() -> bool) {
        let presence = &self.mailbox.presence;
        let limit = if presence.wakes() { limit } else { limit.min(Wait::back_off(stalled)) };
        if stalled >= IDLE_WAIT && !presence.wakes() {
            // The progress thread looks twice for each of its sleeps.
            self.mailbox.watched.store(2, Relaxed);
        }
        presence.sleep_unless(limit, look);
    }

    /// Moves what can be moved, for a thread that is looking at a started call. Says whether anything did.
    pub fn poll_messages(&self) -> bool {
        let poll = |endpoint: &mut Endpoint| self.check_usable().and_then(|()| endpoint.poll());
        self.with_endpoint(&SUBJECT, poll).unwrap_or(false)
    }

    /// Ends the started calls that are overdue or have lost a peer, and warns of the slow ones.
    fn survey(&self) -> Result<()> {
        let mut locked = self.mailbox.locked.lock();
        let ((last, period), now) = (locked.surveyed, Instant::now());
        let (count, [least, each, most]) = (locked.endpoint.started(), SURVEY_PERIOD);
        if count == 0 || now - last < period {
            drop(locked);
            if count == 0 {
                self.report(None);
                self.answer_signals(None, Duration::ZERO);
            }
            return Ok(());
        }
        locked.surveyed = (now, each.saturating_mul(count as u32).clamp(least, most));
        let survey = locked.endpoint.survey((now - last).min(LONGEST_GAP));
        let awaited = locked.endpoint.awaited(None);
        drop(locked);
        self.report(survey.stalled.as_ref());
        self.answer_signals(survey.stalled.as_ref().map(|call| call.0), survey.longest);
        let mut departed = self.departed(&awaited, survey.longest)?;
        let is_nearly_due = survey.time_left.is_some_and(|left| left <= SHARED_DEADLINE);
        departed.retain(|_, reason| !(reason.timed_out && is_nearly_due));
        let describe = |intent: &Intent, options: &Options, lost| {
            self.locate(peer_lost(lost))
                .in_call(&Subject(intent, options.label.as_ref()), self.rank)
        };
        self.with_locked(&SUBJECT, |locked| {
            let ended = locked.endpoint.end_stranded(&departed, describe);
            // However many calls there are, most of the time is left for moving them.
            locked.surveyed.1 = locked.surveyed.1.max(3 * now.elapsed());
            ended
        })?;
        if let Some(call) = &survey.overdue {
            let error = self.about(call, |wait, late| {
                wait.overdue(late, call.options.timeout.unwrap_or_default())
            });
            // Querying the missing ranks takes time, and they may have arrived meanwhile.
            self.with_locked(&SUBJECT, |locked| locked.endpoint.time_out(call.id, error))?;
        } else if let Some(call) = &survey.slow {
            let message = self.about(call, |wait, late| {
                wait.warning(late, call.options.warn_after.unwrap_or_default())
            });
            let warned = self.logging(|| try_warn(&message).map_err(std::mem::forget));
            self.member.write_trace("stall", None);
            warned.map_err(|()| self.shut(Error::backend("a panic interrupted it"), &SUBJECT))?;
        }
        Ok(())
    }

    /// Tells the peers which started call is stalled, for their errors.
    fn report(&self, stalled: Option<&(CallId, Intent, Option<Label>)>) {
        let (mut reported, key) =
            (lock(&self.mailbox.reported), std::ptr::from_ref(&self.mailbox.reported).addr());
        let before = std::mem::replace(&mut *reported, stalled.map(|call| call.0));
        if before != *reported {
            before.inspect(|_| self.end_stall(key, self.check_usable().is_err()));
            stalled.inspect(|(_, intent, label)| {
                self.begin_stall(key, &Subject(intent, label.as_ref()))
            });
        }
    }

    /// Answers signals for the started call that is `stalled`, since no thread may be waiting for it.
    fn answer_signals(&self, stalled: Option<CallId>, waited: Duration) {
        let mut listener = lock(&self.mailbox.listener);
        let Some(id) = stalled.filter(|_| waited >= LISTEN_AFTER) else {
            *listener = None;
            return;
        };
        listener.get_or_insert_with(Listener::new).answer(|request| {
            let Some(call) = self.mailbox.locked.lock().endpoint.stalled(id) else { return };
            self.about(&call, |wait, late| {
                wait.answer(request, || wait.warning(late, tenths(waited)));
            });
        });
    }

    fn about<T>(&self, call: &Stalled, say: impl FnOnce(&Wait<'_>, &mut dyn Awaited) -> T) -> T {
        let subject = Subject(&call.intent, call.options.label.as_ref());
        say(&self.wait(&subject, &call.options), &mut Late(call, &*self.mailbox.presence))
    }

    /// Moves the messages of `communicators` until `is_done`. The calls keep their own deadlines, so this
    /// needs no `timeout`. Unless the calls `are_messages`, nothing wakes it when they end.
    pub fn drive(
        communicators: &[&Self],
        (subject, timeout): (&dyn Display, Option<Duration>),
        are_messages: bool,
        is_done: &dyn Fn() -> bool,
    ) -> Result<()> {
        let Some(first) = communicators.first() else { return Ok(()) };
        let wakes = are_messages
            && communicators
                .iter()
                .all(|it| Arc::ptr_eq(&it.member, &first.member) && it.mailbox.presence.wakes());
        let wait = Wait::within(*first, subject, first.rank, timeout, None);
        let waited = wait.until(&mut Driven { communicators, wakes, is_done });
        // Then its calls are ending, or have.
        waited.map_err(|error| first.shut(error, subject))
    }

    /// Waits for the messages that have been started so far, and for their copies on a GPU.
    pub fn synchronize_messages(&self, wait: &Wait<'_>) -> Result<()> {
        let calls = self.mailbox.locked.lock().endpoint.started_calls();
        for id in calls {
            let Some(call) = self.mailbox.locked.lock().endpoint.stalled(id) else { continue };
            let timeout =
                wait.timeout().filter(|own| call.options.timeout.is_none_or(|its| *own < its));
            let is_done = || self.mailbox.locked.lock().endpoint.has_ended(id);
            Self::drive(&[self], (wait.subject(), timeout), true, &is_done)?;
        }
        self.settle();
        let (copies, orphan) = self.mailbox.locked.lock().endpoint.take_leftovers();
        let copied = copies.into_iter().try_for_each(|copy| copy.wait(wait));
        copied.and(orphan.map_or(Ok(()), Err)).map_err(|error| self.shut(error, wait.subject()))
    }
}

impl Served for Shared {
    fn round(&self) -> Round {
        let mut round = Round { is_attended: true, ..Round::default() };
        // A lock that is taken means that another thread is at work.
        if !self.mailbox.locked.is_locked() {
            // An error has ended the calls, which is all that this thread can do about it.
            _ = self.with_locked(&SUBJECT, |locked| {
                (round.is_attended, round.is_busy) =
                    (std::mem::take(&mut locked.is_attended), locked.endpoint.started() > 0);
                if round.is_busy || locked.endpoint.is_closing() {
                    self.check_usable()?;
                    round.has_moved = locked.endpoint.poll()?;
                }
                Ok(())
            });
        } else {
            round.is_busy = true;
        }
        _ = self.survey();
        let count_down = |looks: u8| looks.checked_sub(1);
        let is_watched = self.mailbox.watched.fetch_update(Relaxed, Relaxed, count_down).is_ok();
        round.is_attended &= !is_watched;
        Round { is_unwatched: round.is_busy && !is_watched, ..round }
    }

    fn retire(&self) -> bool {
        let mut locked = self.mailbox.locked.lock();
        locked.is_served = locked.endpoint.started() > 0;
        !locked.is_served
    }

    fn presence(&self) -> Arc<dyn Presence> {
        self.mailbox.presence.clone()
    }

    fn close(&self) {
        self.mailbox.locked.lock().endpoint.close();
    }

    fn is_busy(&self) -> bool {
        self.mailbox.locked.lock().endpoint.started() > 0
    }
}

/// A started call that is late, for its error's words.
struct Late<'a>(&'a Stalled, &'a dyn Presence);

impl Awaited for Late<'_> {
    fn poll(&mut self) -> Result<Progress> {
        Ok(Progress::Blocked)
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        self.1.missing(&self.0.peers)
    }

    fn note(&self) -> Option<String> {
        self.0.note.clone()
    }
}

struct Driven<'a> {
    communicators: &'a [&'a Shared],
    wakes: bool,
    is_done: &'a dyn Fn() -> bool,
}

impl Awaited for Driven<'_> {
    fn poll(&mut self) -> Result<Progress> {
        let moved = self.communicators.iter().fold(false, |moved, it| moved | it.poll_messages());
        Ok(Progress::of((self.is_done)(), moved))
    }

    fn pace(&self) -> Pace {
        self.communicators.first().map(|it| it.mailbox.pace).unwrap_or_default()
    }

    fn rest(&mut self, stalled: Duration, limit: Duration) -> Result<Progress> {
        // The progress thread surveys too, unless a waker is holding it up.
        self.communicators.iter().for_each(|it| _ = it.survey());
        let limit = if self.wakes { limit } else { limit.min(Wait::back_off(stalled)) };
        let (mut found, first) = (Ok(Progress::Blocked), self.communicators[0]);
        first.sleep(stalled, limit, &mut || {
            found = self.poll();
            !matches!(found, Ok(Progress::Blocked))
        });
        found
    }

    fn stall(&self) -> String {
        "a started send or receive has not finished".to_owned()
    }
}
