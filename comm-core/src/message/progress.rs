//! The thread that moves a rank's nonblocking messages while none of the user's threads does.
//!
//! Waking the thread costs more than a short message, and takes a core from the program. So while
//! the program keeps making calls, the thread is not woken. It makes one *pass* over the
//! communicators, sleeps for a short time called a *tick*, and repeats. After a tick in which the
//! program made no call, the thread takes over the polling. Between passes it then *dozes*: it
//! sleeps on the rank's doorbell, which rings when a frame arrives.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::mailbox::{ANY_STARTED, Mailbox, MessageContext, Messenger, Urgency};
use crate::base::{Result, lock};
use crate::process::{panics, spawn};
use crate::wait::Wait;

/// A tick doubles from the shortest to the longest, for as long as the program keeps calling.
const SHORTEST_TICK_MICROS: u64 = 250;
const LONGEST_TICK_MICROS: u64 = 4_000;
/// With no message pending, the thread goes on ticking for this long.
const LINGER: Duration = Duration::from_millis(20);
/// After data has moved, the thread polls for this long before it dozes.
const SPIN: Duration = Duration::from_micros(30);
/// The longest doze on a link that can wake the thread. On such a link, a timeout is noticed at
/// most this late.
const LONGEST_DOZE: Duration = Duration::from_millis(50);
/// On a link that cannot wake the progress thread, its dozes are this many times longer while one
/// of the user's threads is polling too.
const WATCHED_SLOWDOWN: u32 = 6;
/// The thread ends after this long with no message.
const IDLE: Duration = Duration::from_secs(1);

/// What one pass has found. Each flag is set if it holds for any of the communicators.
#[derive(Clone, Copy, Default)]
struct Pass {
    /// There are nonblocking calls.
    is_busy: bool,
    /// A user's thread has made a call since the pass before.
    is_attended: bool,
    has_moved: bool,
    /// There are nonblocking calls that no waiting user thread is polling.
    is_unwatched: bool,
}

impl Pass {
    /// Polls each communicator once, and checks the deadlines of its nonblocking calls.
    fn over(communicators: &[Arc<dyn MessageContext>]) -> Self {
        let mut all = Self::default();
        for communicator in communicators {
            let one = Self::on(Messenger::of(&**communicator));
            all.is_busy |= one.is_busy;
            all.is_attended |= one.is_attended;
            all.has_moved |= one.has_moved;
            all.is_unwatched |= one.is_unwatched;
        }
        all
    }

    /// Makes a pass over one communicator.
    fn on(messenger: Messenger<'_>) -> Self {
        let mailbox = messenger.mailbox;
        // If another thread holds the lock, skip the poll, and assume that the communicator is both
        // busy and attended.
        let mut pass = Self { is_busy: true, is_attended: true, ..Self::default() };
        if !mailbox.locked.is_locked() {
            // An error can be ignored here, since `with_locked` has given it to the pending calls.
            _ = messenger.with_locked(&ANY_STARTED, |locked| {
                pass.is_attended = std::mem::take(&mut locked.is_attended);
                pass.is_busy = locked.endpoint.started_count() > 0;
                if pass.is_busy || locked.endpoint.is_closing() {
                    messenger.communicator.check_usable()?;
                    pass.has_moved = locked.endpoint.poll()?;
                }
                Ok(())
            });
        }
        messenger.supervise();
        // Count `watched_passes` down. The update succeeds only if the count was above 0.
        let count_down = |passes: u8| passes.checked_sub(1);
        let is_watched = mailbox.watched_passes.fetch_update(Relaxed, Relaxed, count_down).is_ok();
        // A thread that is only waiting also sets `is_attended` with its polls. Ignore that, so
        // that the progress thread dozes instead of ticking.
        pass.is_attended &= !is_watched;
        pass.is_unwatched = pass.is_busy && !is_watched;
        pass
    }
}

impl Mailbox {
    fn has_started_calls(&self) -> bool {
        self.locked.lock().endpoint.started_count() > 0
    }

    /// If there are no nonblocking calls, clears `is_served` and returns true. The next nonblocking
    /// call then puts the communicator back on the progress thread's list.
    fn retire(&self) -> bool {
        let mut locked = self.locked.lock();
        locked.is_served = locked.endpoint.started_count() > 0;
        !locked.is_served
    }
}

#[derive(Default)]
pub(crate) struct ProgressThread {
    roster: Mutex<Roster>,
    /// Whether the progress thread may be sleeping for longer than a tick. The thread sets this
    /// flag and then looks for nonblocking calls. A caller adds its call and then reads this flag.
    /// With `SeqCst`, at least one of the two sees what the other did, so no call is missed.
    is_dozing: AtomicBool,
    /// The length of the last tick. It is only a hint, which a caller may shorten.
    tick_micros: AtomicU64,
}

#[derive(Default)]
struct Roster {
    communicators: Vec<Weak<dyn MessageContext>>,
    /// `None` while no thread is running.
    thread: Option<Thread>,
}

impl ProgressThread {
    /// Puts a communicator on the list, and starts the thread if it is not running.
    pub fn add(self: &Arc<Self>, communicator: Weak<dyn MessageContext>) -> Result<()> {
        let mut roster = lock(&self.roster);
        // The thread removes dropped communicators only when it is idle, which may be never.
        roster.communicators.retain(|known| known.strong_count() > 0);
        roster.communicators.push(communicator);
        if roster.thread.is_none() {
            let this = self.clone();
            // If `run` panics, run it again, since the other calls still need this thread.
            let outlive_panics = move || while panics(|| this.run()) {};
            roster.thread = Some(spawn("progress", outlive_panics)?.thread().clone());
        }
        Ok(())
    }

    /// How many communicators are on the list, whether or not they have been dropped.
    #[cfg(test)]
    pub fn listed(&self) -> usize {
        lock(&self.roster).communicators.len()
    }

    /// Makes sure that the thread polls a call that has just been started, as soon as `urgency`
    /// requires.
    #[inline]
    pub fn wake(&self, urgency: Urgency) {
        let is_tick_too_long = match urgency {
            Urgency::Low => false,
            Urgency::High => {
                // Shorten the next ticks. The current tick is cut short only if it is long.
                let current_tick = self.tick_micros.fetch_min(SHORTEST_TICK_MICROS, Relaxed);
                current_tick > 2 * SHORTEST_TICK_MICROS
            }
            Urgency::Immediate => true,
        };
        // Clear the flag. The plain load saves an atomic write when the flag is clear already.
        let was_dozing = self.is_dozing.load(SeqCst) && self.is_dozing.swap(false, SeqCst);
        if (was_dozing || is_tick_too_long)
            && let Some(thread) = &lock(&self.roster).thread
        {
            thread.unpark();
        }
        // A dozing thread may be on the doorbell, where `unpark` does not reach it. All the
        // communicators share the doorbell, so any of them can ring it.
        if was_dozing && let Some(communicator) = self.communicators().first() {
            communicator.mailbox().ring();
        }
    }

    fn communicators(&self) -> Vec<Arc<dyn MessageContext>> {
        lock(&self.roster).communicators.iter().filter_map(Weak::upgrade).collect()
    }

    /// The thread's main loop. Each round makes one pass, and then chooses how to wait.
    fn run(&self) {
        let mut last_active = Instant::now();
        loop {
            let pass = Pass::over(&self.communicators());
            let now = Instant::now();
            if pass.has_moved || pass.is_attended && pass.is_busy {
                last_active = now;
            }
            let quiet = now - last_active;
            let doubled = 2 * self.tick_micros.load(Relaxed);
            let tick = doubled.clamp(SHORTEST_TICK_MICROS, LONGEST_TICK_MICROS);
            self.tick_micros.store(if pass.is_attended { tick } else { 0 }, Relaxed);

            if pass.is_attended && (pass.is_busy || quiet < LINGER) {
                // The program is polling through its own calls, so only check back after a tick.
                std::thread::park_timeout(Duration::from_micros(tick));
            } else if pass.is_busy && quiet < SPIN {
                std::hint::spin_loop();
            } else if pass.is_busy {
                let has_moved = self.doze(quiet, pass);
                if has_moved {
                    last_active = Instant::now();
                }
            } else if quiet < IDLE {
                self.sleep_until_started(IDLE - quiet);
            } else if self.try_to_end() {
                return;
            }
        }
    }

    /// Sleeps until a frame may have come. It makes one more pass just before the sleep, and
    /// returns true, without sleeping, if that pass moved anything.
    fn doze(&self, quiet: Duration, last_pass: Pass) -> bool {
        // The communicators are not kept during the sleep, so that the program can drop them.
        let presences: Vec<_> = self
            .communicators()
            .iter()
            .map(|communicator| communicator.mailbox().presence.clone())
            .collect();
        let Some(doorbell) = presences.first() else { return false };
        let limit = if presences.iter().all(|presence| presence.wakes()) {
            LONGEST_DOZE
        } else if last_pass.is_unwatched {
            Wait::back_off(quiet)
        } else {
            Wait::back_off(quiet) * WATCHED_SLOWDOWN
        };
        let mut has_moved = false;
        doorbell.sleep_unless(limit, &mut || {
            self.is_dozing.store(true, SeqCst);
            let pass = Pass::over(&self.communicators());
            has_moved = pass.has_moved;
            pass.has_moved || pass.is_attended
        });
        self.is_dozing.store(false, SeqCst);
        has_moved
    }

    /// Sleeps for at most `limit`, or until a call is started.
    fn sleep_until_started(&self, limit: Duration) {
        self.is_dozing.store(true, SeqCst);
        let is_busy = self
            .communicators()
            .iter()
            .any(|communicator| communicator.mailbox().has_started_calls());
        if !is_busy {
            std::thread::park_timeout(limit);
        }
        self.is_dozing.store(false, SeqCst);
    }

    /// Takes the communicators that have no nonblocking calls off the list. Returns true if the
    /// list is then empty, in which case the thread must end.
    fn try_to_end(&self) -> bool {
        // No communicator may be dropped while the roster is locked. These references are taken
        // first, so that they are dropped after the lock is released.
        let communicators = self.communicators();
        let mut roster = lock(&self.roster);
        roster.communicators.retain(|listed| {
            match communicators
                .iter()
                .find(|communicator| std::ptr::addr_eq(Arc::as_ptr(communicator), listed.as_ptr()))
            {
                Some(communicator) => !communicator.mailbox().retire(),
                // The communicator has been dropped, or was added after the references above were
                // taken. Keep it only in the second case.
                None => listed.strong_count() > 0,
            }
        });
        if roster.communicators.is_empty() {
            roster.thread = None;
        }
        roster.thread.is_none()
    }
}

/// Finishes the nonblocking messages of a rank that is exiting. All its communicators are polled
/// together, since a peer may wait on one communicator while this rank waits on another.
pub(crate) fn finish_started_calls(communicators: &[Arc<dyn MessageContext>]) {
    if !communicators.iter().any(|communicator| communicator.mailbox().has_started_calls()) {
        return;
    }
    for communicator in communicators {
        communicator.mailbox().locked.lock().endpoint.close();
    }
    let mut last_active = Instant::now();
    loop {
        let pass = Pass::over(communicators);
        if !pass.is_busy {
            return;
        }
        if pass.has_moved {
            last_active = Instant::now();
        } else {
            std::thread::sleep(Wait::back_off(last_active.elapsed()));
        }
    }
}
