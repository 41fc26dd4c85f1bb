//! One call's wait. It spins, then yields, then sleeps.
//!
//! The wait's clock starts when the spinning stops, and restarts at any progress. So the fast path
//! reads no clock, and a long transfer is not mistaken for a stall.

use std::cell::Cell;
use std::fmt::Display;
use std::time::{Duration, Instant};

use super::awaited::{Awaited, Progress};
use super::blame::{blame, locate, peer_lost};
use super::context::WaitContext;
use super::deadline::{Alarm, LISTEN_AFTER, StallClock, counts_as_lost, tenths};
use super::sleep::{LONGEST_SLEEP, back_off};
use crate::base::{Error, Result, Settings};
use crate::process::{Interrupt, Listener, warn};

/// After this long, a stall is reported to the peers, so that their errors can name the call.
const REPORT_AFTER: Duration = Duration::from_millis(10);

/// A yield that takes this long has given a whole time slice to unrelated work.
const SLOW_YIELD: Duration = Duration::from_millis(1);

thread_local! {
    /// Until this moment the thread sleeps rather than yields, since a recent yield was slow. On a
    /// busy core, a thread that wakes from a sleep runs again sooner than one that has yielded.
    static NO_YIELD_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// The part of a wait in which it sleeps.
struct Stall<'a> {
    clock: StallClock,
    /// Set once the communicator has told its peers of the stall. Dropping the `Stall` then tells
    /// the peers that it has ended.
    reported_by: Option<&'a dyn WaitContext>,
    has_failed: bool,
    /// Set once the stall has lasted for [`LISTEN_AFTER`].
    listener: Option<Listener>,
}

impl Stall<'_> {
    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        if let Some(communicator) = self.reported_by {
            communicator.end_stall(self.id(), self.has_failed);
        }
    }
}

/// How one call waits: its timeout, when it warns, and the names to put in its errors.
#[derive(Clone, Copy)]
pub struct Wait<'a> {
    subject: &'a dyn Display,
    rank: usize,
    timeout: Option<Duration>,
    warn_after: Option<Duration>,
    /// `None` during start-up.
    communicator: Option<&'a dyn WaitContext>,
}

impl<'a> Wait<'a> {
    /// For waits outside any communicator, such as at start-up. Errors name `subject` and `rank`.
    pub fn new(subject: &'a dyn Display, rank: usize, settings: &Settings) -> Self {
        let Settings { timeout, warn_after, .. } = *settings;
        Self { subject, rank, timeout, warn_after, communicator: None }
    }

    #[inline]
    pub(crate) fn within(
        communicator: &'a dyn WaitContext,
        subject: &'a dyn Display,
        rank: usize,
        timeout: Option<Duration>,
        warn_after: Option<Duration>,
    ) -> Self {
        Self { subject, rank, timeout, warn_after, communicator: Some(communicator) }
    }

    pub(crate) fn with_no_deadline(&self) -> Self {
        Self { timeout: None, ..*self }
    }

    /// The call that is waiting.
    pub fn subject(&self) -> &dyn Display {
        self.subject
    }

    /// How long a wait may last without progress.
    pub fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// How long to sleep when nothing will wake the sleeper, in a wait that has lasted for
    /// `stalled`.
    pub fn back_off(stalled: Duration) -> Duration {
        back_off(stalled)
    }

    /// Names the call and rank in `error`.
    pub fn explain(&self, error: Error) -> Error {
        error.in_call(self.subject, self.rank)
    }

    /// Polls `awaited` until it is done, fails or times out, or the communicator is aborted.
    #[inline(always)]
    pub fn until(&self, awaited: &mut impl Awaited) -> Result<()> {
        let mut spins = 0;
        loop {
            match awaited.poll()? {
                Progress::Done => return Ok(()),
                Progress::Moved => spins = 0,
                Progress::Blocked if spins < awaited.pace().spins => {
                    spins += 1;
                    std::hint::spin_loop();
                }
                Progress::Blocked => match self.until_progress(awaited)? {
                    Progress::Done => return Ok(()),
                    _ => spins = 0,
                },
            }
        }
    }

    /// Yields and then sleeps, until anything moves.
    #[inline(never)]
    fn until_progress(&self, awaited: &mut dyn Awaited) -> Result<Progress> {
        let start = Instant::now();
        let progress = yield_while_blocked(awaited, start)?;
        if progress != Progress::Blocked {
            return Ok(progress);
        }
        let clock = StallClock::default();
        // `has_failed` starts as true, so that a panic in `sleep_while_blocked` counts as a
        // failure.
        let mut stall = Stall { clock, reported_by: None, has_failed: true, listener: None };
        let result = self.sleep_while_blocked(awaited, start, &mut stall);
        stall.has_failed = result.is_err();
        // A signal sent to the whole job may have ended a peer, and so failed this wait, before
        // this rank noticed the signal. Answer it now.
        if let (Err(error), Some(listener)) = (&result, &mut stall.listener) {
            listener.answer(|interrupt| self.answer(interrupt, || error.to_string()));
        }
        result
    }

    /// Polls and sleeps until anything moves. Before each sleep it answers signals, and fails if
    /// the communicator has ended, an awaited peer has left or the deadline has passed. It also
    /// reports the stall to the peers, and gives the warning when that is due.
    fn sleep_while_blocked(
        &self,
        awaited: &mut dyn Awaited,
        start: Instant,
        stall: &mut Stall<'a>,
    ) -> Result<Progress> {
        let mut last_look = start;
        loop {
            let now = Instant::now();
            stall.clock.advance(now - last_look);
            last_look = now;
            let stalled = stall.clock.stalled();
            let time_left = stall.clock.time_left(self.timeout);
            self.answer_signals(awaited, stall);

            // Ask for the lost ranks before polling. A rank counts as lost only if a poll made
            // after it left still finds nothing.
            let lost = awaited.lost(stalled);
            let progress = awaited.poll()?;
            if progress != Progress::Blocked {
                return Ok(progress);
            }
            // Check this before the lost ranks, since they may have left because this rank aborted.
            if let Some(communicator) = self.communicator {
                communicator.check_usable()?;
            }
            if lost.iter().any(|(_, reason)| counts_as_lost(reason, time_left)) {
                return Err(self.explain(self.locate(peer_lost(lost))));
            }
            self.attend_to_peers(stall)?;

            match stall.clock.alarm(self.timeout, self.warn_after) {
                Some(Alarm::Timeout(timeout)) => return self.time_out(awaited, timeout),
                Some(Alarm::Warning(after)) => self.warn(&self.warning(awaited, after)),
                None => {}
            }
            // The first sleeps are short, so that the stall is reported on time.
            let limit = if stalled < REPORT_AFTER { REPORT_AFTER } else { LONGEST_SLEEP };
            let progress = awaited.rest(stalled, limit.min(time_left.unwrap_or(limit)))?;
            if progress != Progress::Blocked {
                return Ok(progress);
            }
        }
    }

    fn answer_signals(&self, awaited: &mut dyn Awaited, stall: &mut Stall<'a>) {
        let stalled = stall.clock.stalled();
        if stalled >= LISTEN_AFTER {
            stall.listener.get_or_insert_with(Listener::new).answer(|interrupt| {
                self.answer(interrupt, || self.warning(awaited, tenths(stalled)));
            });
        }
    }

    /// Reports a stall to the peers once it has lasted for `REPORT_AFTER`. In a longer stall, this
    /// also reads their messages, so that their sends do not block.
    fn attend_to_peers(&self, stall: &mut Stall<'a>) -> Result<()> {
        let Some(communicator) = self.communicator else { return Ok(()) };
        let stalled = stall.clock.stalled();
        if stall.reported_by.is_none() && stalled >= REPORT_AFTER {
            stall.reported_by = Some(communicator);
            communicator.begin_stall(stall.id(), self.subject);
        }
        if stalled >= LONGEST_SLEEP {
            communicator.while_stalled()?;
        }
        Ok(())
    }

    fn time_out(&self, awaited: &mut dyn Awaited, timeout: Duration) -> Result<Progress> {
        let error = self.overdue(awaited, timeout);
        // Asking what the missing ranks are doing has taken time, and they may have arrived
        // meanwhile. So poll once more before failing.
        match awaited.poll()? {
            Progress::Blocked => Err(error),
            progress => Ok(progress),
        }
    }

    fn warn(&self, warning: &str) {
        match self.communicator {
            Some(communicator) => communicator.warn(warning),
            None => warn(warning),
        }
    }

    /// Answers a signal by writing the trace and printing the text from `words`. The trace comes
    /// first, since `words` may have to query the peers, which takes time.
    pub(crate) fn answer(&self, interrupt: Interrupt, words: impl FnOnce() -> String) {
        if let Some(communicator) = self.communicator {
            communicator.write_trace(interrupt.trace_reason());
        }
        interrupt.print(&words());
    }

    /// If the ranks that `error` names have other numbers in the world, adds a note that gives
    /// them.
    pub(crate) fn locate(&self, error: Error) -> Error {
        match self.communicator {
            Some(communicator) => locate(error, communicator.world_ranks()),
            None => error,
        }
    }

    /// The error of a wait that has passed its deadline.
    pub(crate) fn overdue(&self, awaited: &mut dyn Awaited, timeout: Duration) -> Error {
        self.explain(self.locate(blame(awaited)).with_deadline(timeout))
    }

    /// The warning for a wait that has lasted this long.
    pub(crate) fn warning(&self, awaited: &mut dyn Awaited, waited: Duration) -> String {
        let cause = self.locate(blame(awaited));
        // A single division gives the nearest float, so 0.3 s does not print as
        // 0.30000000000000004.
        let seconds = waited.as_nanos() as f64 / 1e9;
        format!("{} has waited {seconds} s on rank {}: {cause}", self.subject, self.rank)
    }
}

/// Yields and polls in turn, until anything moves or the pace's `patience` runs out. It stops early
/// after a slow yield. Returns `Blocked` if nothing has moved.
fn yield_while_blocked(awaited: &mut dyn Awaited, start: Instant) -> Result<Progress> {
    if NO_YIELD_UNTIL.get().is_some_and(|until| start < until) {
        return Ok(Progress::Blocked);
    }
    let mut now = start;
    while now - start < awaited.pace().patience {
        let before = Instant::now();
        std::thread::yield_now();
        now = Instant::now();
        let was_slow = now - before > SLOW_YIELD;
        if was_slow {
            NO_YIELD_UNTIL.set(Some(now + 10 * SLOW_YIELD));
        }
        let progress = awaited.poll()?;
        if progress != Progress::Blocked || was_slow {
            return Ok(progress);
        }
    }
    Ok(Progress::Blocked)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wait::MissingRank;

    /// Moves on every tenth poll, `moves` times, and then never again.
    struct Trickle {
        polls: u32,
        moves: u32,
    }

    impl Awaited for Trickle {
        fn poll(&mut self) -> Result<Progress> {
            self.polls += 1;
            let moved = self.polls.is_multiple_of(10) && self.moves > 0;
            self.moves -= u32::from(moved);
            Ok(Progress::of(false, moved))
        }

        fn missing(&mut self) -> Vec<MissingRank> {
            let recv = Some("in recv from rank 4".to_owned());
            [(5, recv), (2, None), (1, None)]
                .map(|(rank, doing)| MissingRank { rank, doing })
                .into()
        }
    }

    #[test]
    fn only_a_stall_times_out_and_it_names_the_absent() {
        let timeout = Some(Duration::from_millis(500));
        let settings = Settings { timeout, ..Settings::default() };
        let mut trickle = Trickle { polls: 0, moves: 20 };
        let error = Wait::new(&"barrier", 0, &settings).until(&mut trickle).unwrap_err();
        assert_eq!((trickle.moves, error.ranks()), (0, &[1, 2, 5][..]));
        assert_eq!(
            error.to_string(),
            "barrier timed out after 0.5 s on rank 0: ranks 1-2 have not arrived; \
             rank 5 has not arrived (it is in recv from rank 4)"
        );
    }
}
