//! All waiting: back-off, the stall warning, the answer to a signal, the deadline and abort.
//!
//! A wait spins, then yields, then sleeps. Its clock starts when it stops spinning and restarts at
//! any progress, so the fast path reads no clock and a long transfer is not mistaken for a stall.

mod awaited;
mod blame;
mod peer;

use std::cell::Cell;
use std::fmt::Display;
use std::time::{Duration, Instant};

use crate::base::{Error, Result, Settings};
use crate::process::{Interrupt, Listener, warn};
pub use awaited::{Awaited, Pace, Progress};
use blame::blame;
pub(crate) use blame::locate;
pub use blame::{peer_lost, retain_fewest_hops};
pub use peer::{ExitReason, MissingRank};

/// The longest sleep, and so the longest that a lost peer or an abort goes unnoticed.
pub(crate) const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// A longer gap between two polls means that this process was suspended, most likely with its whole
/// job, so the rest of the gap does not count towards the deadline.
pub const LONGEST_GAP: Duration = Duration::from_secs(1);

/// A stall this long is told to the peers, for their errors.
const REPORT_AFTER: Duration = Duration::from_millis(10);

/// A call that has stalled for this long answers signals.
pub(crate) const LISTEN_AFTER: Duration = Duration::from_millis(100);

/// A yield this slow gave a whole time slice to unrelated work.
const SLOW_YIELD: Duration = Duration::from_millis(1);

/// Ranks in a deadlock reach their deadlines nearly together. One that is this close to its own
/// waits for it, so that all report `Timeout`, and not `PeerLost` for the first to time out.
pub const SHARED_DEADLINE: Duration = Duration::from_millis(750);

thread_local! {
    /// Until then, sleep rather than yield: a sleeper that wakes gets the core back at once.
    static NO_YIELD_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// The communicator that a wait belongs to.
pub(crate) trait WaitContext {
    /// Fails once the communicator has ended.
    fn check_usable(&self) -> Result<()>;
    fn world_ranks(&self) -> &[usize];
    /// Tells the peers that `call` has stalled. No other stall has this `id` until it ends.
    fn begin_stall(&self, id: usize, call: &dyn Display);
    fn end_stall(&self, id: usize, has_failed: bool);
    /// Does what peers may need of this rank while it is stalled.
    fn while_stalled(&self) -> Result<()>;
    /// Warns of a stall. A subscriber's panic goes on from here.
    fn warn(&self, message: &str);
    fn write_trace(&self, reason: &str);
}

/// A stall, which is known to the peers from when `communicator` is set until the drop.
struct Stall<'a> {
    communicator: Option<&'a dyn WaitContext>,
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
        self.communicator
            .inspect(|communicator| communicator.end_stall(self.id(), self.has_failed));
    }
}

/// The terms on which one call waits.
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

    /// How long to sleep when nothing will wake the sleeper: it adds an eighth to a short wait at
    /// most and a 32nd to a long one, and an idle rank polls 25 times a second.
    pub fn back_off(stalled: Duration) -> Duration {
        let short = (stalled / 8).clamp(Duration::from_micros(20), Duration::from_millis(10));
        (stalled / 32).clamp(short, Duration::from_millis(40))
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
                Progress::Blocked => match self.stall(awaited)? {
                    Progress::Done => return Ok(()),
                    _ => spins = 0,
                },
            }
        }
    }

    /// Waits for any progress.
    #[inline(never)]
    fn stall(&self, awaited: &mut dyn Awaited) -> Result<Progress> {
        let start = Instant::now();
        let mut now = start;
        if NO_YIELD_UNTIL.get().is_none_or(|until| until <= now) {
            while now - start < awaited.pace().patience {
                let before = Instant::now();
                std::thread::yield_now();
                now = Instant::now();
                let (slow, progress) = (now - before > SLOW_YIELD, awaited.poll()?);
                if slow {
                    NO_YIELD_UNTIL.set(Some(now + 10 * SLOW_YIELD));
                }
                if progress != Progress::Blocked {
                    return Ok(progress);
                } else if slow {
                    break;
                }
            }
        }
        let mut stall = Stall { communicator: None, has_failed: true, listener: None };
        let outcome = self.sleep(awaited, start, &mut stall);
        stall.has_failed = outcome.is_err();
        // The same signal may have ended a peer, and so this wait, before it was noticed here.
        if let (Err(error), Some(listener)) = (&outcome, &mut stall.listener) {
            listener.answer(|request| self.answer(request, || error.to_string()));
        }
        outcome
    }

    /// Answers a signal. The trace comes first, since finding the `words` may take a query to the
    /// peers.
    pub(crate) fn answer(&self, request: Interrupt, words: impl FnOnce() -> String) {
        if let Some(communicator) = self.communicator {
            communicator.write_trace(request.trace_reason());
        }
        request.print(&words());
    }

    pub(crate) fn locate(&self, error: Error) -> Error {
        self.communicator.into_iter().fold(error, |error, it| locate(error, it.world_ranks()))
    }

    /// The error of a wait that has passed its deadline.
    pub(crate) fn overdue(&self, on: &mut dyn Awaited, timeout: Duration) -> Error {
        self.explain(self.locate(blame(on)).with_deadline(timeout))
    }

    /// The warning for a wait that has lasted this long.
    pub(crate) fn warning(&self, on: &mut dyn Awaited, after: Duration) -> String {
        let (subject, rank, cause) = (self.subject, self.rank, self.locate(blame(on)));
        // One division gives the nearest float, which prints with no stray digits.
        let seconds = after.as_nanos() as f64 / 1e9;
        format!("{subject} has waited {seconds} s on rank {rank}: {cause}")
    }

    fn sleep(
        &self,
        on: &mut dyn Awaited,
        start: Instant,
        stall: &mut Stall<'a>,
    ) -> Result<Progress> {
        let (mut warn_after, mut stalled, mut last) = (self.warn_after, Duration::ZERO, start);
        loop {
            let now = Instant::now();
            stalled += (now - std::mem::replace(&mut last, now)).min(LONGEST_GAP);
            if stalled >= LISTEN_AFTER {
                let listener = stall.listener.get_or_insert_with(Listener::new);
                listener
                    .answer(|request| self.answer(request, || self.warning(on, tenths(stalled))));
            }
            let (lost, progress) = (on.lost(stalled), on.poll()?);
            if progress != Progress::Blocked {
                return Ok(progress);
            }
            let left =
                self.timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(stalled));
            // Before the lost peers, since they may have left because of this rank's own abort.
            self.communicator.map_or(Ok(()), WaitContext::check_usable)?;
            if lost.iter().any(|(_, exit_reason)| !exit_reason.timed_out || left > SHARED_DEADLINE)
            {
                return Err(self.explain(self.locate(peer_lost(lost))));
            }
            if stall.communicator.is_none() && stalled >= REPORT_AFTER {
                stall.communicator = self.communicator;
                self.communicator.inspect(|shared| shared.begin_stall(stall.id(), self.subject));
            }
            let long_stalled = self.communicator.filter(|_| stalled >= LONGEST_SLEEP);
            long_stalled.map_or(Ok(()), WaitContext::while_stalled)?;
            if let Some(timeout) = self.timeout.filter(|&timeout| stalled >= timeout) {
                let error = self.overdue(on, timeout);
                // Querying the missing ranks takes time, and they may have arrived meanwhile.
                return match on.poll()? {
                    Progress::Blocked => Err(error),
                    progress => Ok(progress),
                };
            }
            if let Some(after) = warn_after.take_if(|after| stalled >= *after) {
                let message = self.warning(on, after);
                self.communicator.map_or_else(|| warn(&message), |shared| shared.warn(&message));
            }
            let limit = if stalled < REPORT_AFTER { REPORT_AFTER } else { LONGEST_SLEEP };
            let progress = on.rest(stalled, limit.min(left))?;
            if progress != Progress::Blocked {
                return Ok(progress);
            }
        }
    }
}

/// A time, rounded down to tenths of a second for people to read.
pub(crate) fn tenths(time: Duration) -> Duration {
    Duration::new(time.as_secs(), time.subsec_millis() / 100 * 100_000_000)
}

/// Polls `done` for at most `limit`, in a wait that belongs to no call. Returns its last answer.
pub fn sleep_until(limit: Option<Duration>, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if limit.is_some_and(|limit| start.elapsed() >= limit) {
            return false;
        }
        std::thread::sleep(Wait::back_off(start.elapsed()));
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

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
