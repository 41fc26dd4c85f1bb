//! A rank's router behind a lock, and the thread that polls it while the program is busy elsewhere.
//!
//! A thread that waits in a call polls the network itself. The hub's thread is there so that a busy
//! rank still answers queries and passes on news, and so that a rank which has left still delivers
//! what it sent.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use comm_core::base::{Settings, lock};
use comm_core::process::{ExitHook, Owner, spawn};
use comm_core::wait::{ExitReason, Wait, sleep_until};
use comm_core::{Error, Result};

use crate::bell::Bell;
use crate::protocol::Router;

/// How often the hub's thread polls, if nothing wakes it.
const TICK: Duration = Duration::from_millis(50);

/// The router that all of a rank's groups in one world share. Dropping the hub makes the rank leave
/// the world. The drop blocks for at most [`Settings::linger`] while the last packets are
/// delivered.
pub struct Hub {
    state: Arc<HubState>,
    /// Whether a thread polls the router while the program is busy elsewhere.
    pub has_thread: bool,
    /// How long the hub's drop may block while the last packets are delivered.
    linger: Duration,
}

/// The part of a [`Hub`] that its thread and its exit hook also use.
struct HubState {
    router: Mutex<Router>,
    /// The [`this_thread`] number of the thread that has locked `router`, or 0. A thread only ever
    /// checks for its own number, so relaxed ordering is enough.
    holder: AtomicUsize,
    bell: Arc<Bell>,
    /// The process that made the hub. A forked child of that process must not use the hub.
    owner: Owner,
    /// How long a rank that leaves in good order waits for peers to take what it has sent.
    timeout: Option<Duration>,
}

impl Hub {
    /// Takes over `router`, and starts the hub's thread if the network allows one.
    pub fn start(router: Router, bell: Arc<Bell>, settings: &Settings) -> Result<Self> {
        let has_transport = router.network.has_transport();
        let allows_thread = match router.network.fabric() {
            Some(fabric) => fabric.allows_background_thread(),
            None => true,
        };
        let state = Arc::new(HubState {
            router: Mutex::new(router),
            holder: AtomicUsize::new(0),
            bell,
            owner: Owner::current(),
            timeout: settings.timeout,
        });
        // Only a world with a transport needs an exit hook. A world without one runs on MPI, and
        // `comm-mpi` ends it from its own exit hook.
        let hook = if has_transport { Some(state.end_at_exit()) } else { None };
        let mut has_thread = false;
        if allows_thread {
            // The thread needs a reference of its own, since it may outlive the `Hub`.
            let served = state.clone();
            let serve = move || {
                served.serve();
                // The thread owns the exit hook, so the hook stays until the network has closed.
                drop(hook);
            };
            match spawn("engine", serve) {
                Ok(handle) => {
                    // Give the thread to the bell, so that the network can wake it.
                    has_thread = state.bell.hub_thread.set(handle.thread().clone()).is_ok();
                }
                // A world with a transport needs the thread, which owns its exit hook. A world on
                // MPI can do without.
                Err(error) if has_transport => return Err(error),
                Err(error) => comm_core::process::warn(&format!(
                    "other machines will hear from this rank only during its calls: {error}"
                )),
            }
        }
        Ok(Self { state, has_thread, linger: settings.linger })
    }

    /// Runs `action` on the locked router, and then sends the status packets that it has queued.
    /// Fails in a forked child, and on a thread that has already locked the router.
    pub fn with<T>(&self, action: impl FnOnce(&mut Router) -> T) -> Result<T> {
        self.state.with(action)
    }

    /// As [`with`](Self::with), for an action that can fail.
    pub fn try_with<T>(&self, action: impl FnOnce(&mut Router) -> Result<T>) -> Result<T> {
        self.with(action)?
    }

    /// Reads all that has arrived.
    pub fn poll(&self) {
        // `with` fails only in a forked child or a re-entrant call. Neither may read the network.
        _ = self.with(Router::poll);
    }

    pub fn waker(&self) -> Waker {
        Waker::from(self.state.bell.clone())
    }

    pub fn bell(&self) -> &Bell {
        &self.state.bell
    }

    /// Polls the network, and calls `is_ready` to check what the caller is waiting for. Unless
    /// `is_ready` returns true, the thread then sleeps until something may have arrived or `limit`
    /// has passed.
    pub fn sleep_unless(&self, limit: Duration, is_ready: &mut dyn FnMut() -> bool) {
        self.bell().sleep_unless(limit, || {
            self.poll();
            if is_ready() {
                return true;
            }
            // The fabric may have unprocessed events. Returning true then skips the sleep. If the
            // router cannot be locked, sleeping is harmless, because `limit` bounds it.
            let may_sleep = self.with(Router::prepare_to_sleep).unwrap_or(true);
            !may_sleep
        });
    }
}

impl Drop for Hub {
    /// Begins to leave the world. Two time limits apply. `timeout` limits how long the router keeps
    /// trying to deliver its last packets, which can go on in the background after this returns.
    /// `linger` limits how long this drop blocks for that delivery.
    fn drop(&mut self) {
        // `with` fails only in a forked child or a re-entrant call, and neither may leave the
        // world.
        _ = self.with(|router| router.end(&ExitReason::dropped(), self.state.timeout));
        if !self.linger.is_zero() {
            sleep_until(Some(self.linger), || self.state.poll_and_check_closed());
        }
        // Wake the hub's thread, so that it finishes the delivery or ends without waiting for its
        // next tick.
        self.bell().wake_hub_thread();
    }
}

/// Identifies the calling thread by the address of a thread-local variable. That is never 0, and no
/// other running thread has it.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// Clears [`HubState::holder`], even in a panic.
struct Holding<'a>(&'a AtomicUsize);

impl Drop for Holding<'_> {
    fn drop(&mut self) {
        self.0.store(0, Relaxed);
    }
}

impl HubState {
    /// Locks the router, runs `action`, and sends the queued status packets. If anything has
    /// arrived meanwhile, it wakes the sleeping threads after unlocking.
    fn with<T>(&self, action: impl FnOnce(&mut Router) -> T) -> Result<T> {
        // In a forked child, the router may stay locked for ever by a thread that was not forked.
        self.owner.check()?;
        // Some MPIs call `exit` on a fatal error. The exit hooks then run on a thread that has
        // locked the router, and locking it again would deadlock.
        if self.holder.load(Relaxed) == this_thread() {
            return Err(Error::backend("the network has called back into its own world"));
        }
        let mut router = lock(&self.router);
        self.holder.store(this_thread(), Relaxed);
        let holding = Holding(&self.holder);
        let outcome = action(&mut router);
        router.send_status();
        let has_news = router.take_news();
        // Clear `holder` before unlocking. Otherwise this could erase the next holder's number.
        drop(holding);
        drop(router);
        if has_news {
            self.bell.ring();
        }
        Ok(outcome)
    }

    /// Polls once, and returns true if the rank has closed its network.
    fn poll_and_check_closed(&self) -> bool {
        let poll = |router: &mut Router| {
            router.poll();
            router.is_closed()
        };
        // `with` fails only in a forked child or a re-entrant call. Neither can make progress, so
        // report the network as closed, which ends the caller's wait.
        self.with(poll).unwrap_or(true)
    }

    /// The body of the hub's thread, which runs until the network has closed. It polls at every
    /// tick. While the rank is leaving, it polls more often, with pauses that grow over time.
    fn serve(&self) {
        let mut ending_for = Duration::ZERO;
        while !self.poll_and_check_closed() {
            let mut pause = TICK;
            // If `with` fails, the next `poll_and_check_closed` fails too and ends the loop.
            let is_running = self.with(|router| router.is_running()).unwrap_or(true);
            if !is_running {
                pause = Wait::back_off(ending_for);
                ending_for += pause;
            }
            std::thread::park_timeout(pause);
        }
    }

    /// Returns an exit hook that makes the rank leave the world, and waits until its last packets
    /// have gone.
    fn end_at_exit(self: &Arc<Self>) -> ExitHook {
        let state = Arc::downgrade(self);
        ExitHook::new(None, move |status| {
            let Some(state) = state.upgrade() else { return };
            let reason = match status {
                0 => ExitReason::orderly("it has exited"),
                _ => ExitReason::new(ExitReason::FAILED),
            };
            _ = state.with(|router| router.end(&reason, state.timeout));
            // This wait needs no limit of its own, because the router applies the limits from
            // `end`.
            sleep_until(None, || state.poll_and_check_closed());
        })
    }
}
