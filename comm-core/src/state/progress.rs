//! The thread that moves a rank's started messages while none of the user's threads does.
//!
//! Waking it costs more than a short message, and takes a core from the program. So while the program
//! keeps calling, it only looks once a tick, and no call or peer wakes it. After a tick with no call it
//! takes over, and sleeps on the rank's doorbell.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::thread::Thread;
use std::time::{Duration, Instant};

use crate::backend::Presence;
use crate::base::{Result, lock};
use crate::process::{panics, spawn};
use crate::wait::Wait;

/// A tick is the shortest at first, and doubles for as long as the program keeps calling.
const TICK_MICROS: [u64; 2] = [250, 4_000];
/// With no message pending, it goes on ticking for this long.
const LINGER: Duration = Duration::from_millis(20);
/// After data has moved, it polls for this long before it sleeps.
const SPIN: Duration = Duration::from_micros(30);
/// The longest sleep on a link that can wake it, and so the most by which a survey is late there.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);
/// How much less often it polls a link that cannot wake it, while a waiting thread polls that too.
const WATCHED_SLOWDOWN: u32 = 6;
/// The thread ends after this long with no message.
const IDLE: Duration = Duration::from_secs(1);

/// How soon a started call needs the thread.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urgency {
    /// Within a tick.
    Low,
    /// Within a short tick: its data is more than a link holds, so the peer waits for this rank's polls.
    High,
    /// At once, since nothing else will poll it.
    Immediate,
}

/// What one look at some communicators found.
#[derive(Clone, Copy, Default)]
pub(crate) struct Round {
    pub is_busy: bool,
    pub is_attended: bool,
    pub has_moved: bool,
    /// Whether it is busy, and no idle thread of the user's polls it.
    pub is_unwatched: bool,
}

/// A communicator's started messages.
pub(crate) trait Served: Send + Sync {
    /// Moves what can be moved, and keeps the deadlines.
    fn round(&self) -> Round;
    /// If it has none, notes that it must be added again for the next, and returns true.
    fn retire(&self) -> bool;
    fn presence(&self) -> Arc<dyn Presence>;
    /// This rank will start no more.
    fn close(&self);
    fn is_busy(&self) -> bool;
}

#[derive(Default)]
pub(crate) struct ProgressThread {
    state: Mutex<State>,
    /// Whether the thread may sleep for longer than a tick. It sets this and then looks at the calls, and a
    /// caller does the reverse.
    is_dozing: AtomicBool,
    /// The last tick. Only a hint, which a caller may shorten.
    tick_micros: AtomicU64,
}

#[derive(Default)]
struct State {
    served: Vec<Weak<dyn Served>>,
    thread: Option<Thread>,
}

impl ProgressThread {
    pub fn add(self: &Arc<Self>, served: Weak<dyn Served>) -> Result<()> {
        let (mut state, this) = (lock(&self.state), self.clone());
        // A rank that keeps calling is never idle, where the dropped ones would go too.
        state.served.retain(|weak| weak.strong_count() > 0);
        state.served.push(served);
        if state.thread.is_none() {
            let run = move || while panics(|| this.run()) {};
            state.thread = Some(spawn("progress", run)?.thread().clone());
        }
        Ok(())
    }

    pub fn wake(&self, urgency: Urgency) {
        let [shortest, _] = TICK_MICROS;
        let is_urgent = match urgency {
            Urgency::Low => false,
            Urgency::High => self.tick_micros.fetch_min(shortest, Relaxed) > 2 * shortest,
            Urgency::Immediate => true,
        };
        let was_dozing = self.is_dozing.load(SeqCst) && self.is_dozing.swap(false, SeqCst);
        if was_dozing || is_urgent {
            lock(&self.state).thread.iter().for_each(Thread::unpark);
        }
        if was_dozing {
            self.served().first().inspect(|served| served.presence().ring());
        }
    }

    fn served(&self) -> Vec<Arc<dyn Served>> {
        lock(&self.state).served.iter().filter_map(Weak::upgrade).collect()
    }

    fn run(&self) {
        let (mut active, [shortest, longest]) = (Instant::now(), TICK_MICROS);
        loop {
            let (round, now) = (look(&self.served()), Instant::now());
            if round.has_moved || round.is_attended && round.is_busy {
                active = now;
            }
            let quiet = now - active;
            let doubled = (2 * self.tick_micros.load(Relaxed)).clamp(shortest, longest);
            self.tick_micros.store(if round.is_attended { doubled } else { 0 }, Relaxed);
            if round.is_attended && (round.is_busy || quiet < LINGER) {
                std::thread::park_timeout(Duration::from_micros(doubled));
            } else if round.is_busy && quiet < SPIN {
                std::hint::spin_loop();
            } else if round.is_busy {
                if self.doze(quiet, round.is_unwatched) {
                    active = Instant::now();
                }
            } else if self.idle(quiet) {
                return;
            }
        }
    }

    /// Sleeps until a frame may have come. Says whether something moved instead.
    fn doze(&self, quiet: Duration, is_unwatched: bool) -> bool {
        let presences: Vec<_> = self.served().iter().map(|served| served.presence()).collect();
        let wakes = presences.iter().all(|presence| presence.wakes());
        let period = Wait::back_off(quiet) * if is_unwatched { 1 } else { WATCHED_SLOWDOWN };
        let (limit, mut moved) = (if wakes { LONGEST_SLEEP } else { period }, false);
        let mut has_work = || {
            self.is_dozing.store(true, SeqCst);
            let round = look(&self.served());
            moved = round.has_moved;
            moved || round.is_attended
        };
        presences.first().inspect(|presence| presence.sleep_unless(limit, &mut has_work));
        self.is_dozing.store(false, SeqCst);
        moved
    }

    /// Sleeps until a message is started. Returns true if none was for so long that the thread must end.
    fn idle(&self, quiet: Duration) -> bool {
        self.is_dozing.store(true, SeqCst);
        let served = self.served();
        if quiet >= IDLE {
            let mut state = lock(&self.state);
            // A communicator that was added since then is not among `served`, and must not be dropped here.
            let is_kept = |weak: &Weak<dyn Served>| {
                let known = served.iter().find(|it| Weak::ptr_eq(weak, &Arc::downgrade(it)));
                known.map_or(weak.strong_count() > 0, |served| !served.retire())
            };
            state.served.retain(is_kept);
            if state.served.is_empty() {
                state.thread = None;
                return true;
            }
        } else if !served.into_iter().any(|served| served.is_busy()) {
            std::thread::park_timeout(IDLE - quiet);
        }
        self.is_dozing.store(false, SeqCst);
        false
    }
}

fn look<S: Served + ?Sized>(served: &[Arc<S>]) -> Round {
    served.iter().map(|served| served.round()).fold(Round::default(), |all, one| Round {
        is_busy: all.is_busy || one.is_busy,
        is_attended: all.is_attended || one.is_attended,
        has_moved: all.has_moved || one.has_moved,
        is_unwatched: all.is_unwatched || one.is_unwatched,
    })
}

/// Finishes the started messages of a rank that is exiting. All its communicators close together, since a
/// peer may wait on one of them while this rank waits on another.
pub(super) fn finish<S: Served + ?Sized>(served: &[Arc<S>]) {
    if !served.iter().any(|served| served.is_busy()) {
        return;
    }
    served.iter().for_each(|served| served.close());
    let mut active = Instant::now();
    loop {
        match look(served) {
            Round { is_busy: false, .. } => return,
            Round { has_moved: true, .. } => active = Instant::now(),
            _ => std::thread::sleep(Wait::back_off(active.elapsed())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::Shared;

    #[test]
    fn a_busy_rank_keeps_nothing_of_the_communicators_that_it_has_dropped() {
        let thread = Arc::new(ProgressThread::default());
        (0..100).for_each(|_| thread.add(Weak::<Shared>::new()).unwrap());
        assert!(lock(&thread.state).served.len() <= 1);
    }
}
