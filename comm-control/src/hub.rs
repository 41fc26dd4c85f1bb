//! A rank's router, behind a lock, and the thread that serves its sockets.
//!
//! Any thread writes to the sockets itself. The hub's thread reads them, whatever the program is doing, so
//! that no group holds up another, and a busy rank still answers queries and passes on news.

use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use comm_core::Result;
use comm_core::base::lock;
use comm_core::process::{ExitHook, Owner, spawn};
use comm_core::wait::{ExitReason, sleep_until};

use super::router::Router;

/// How often deadlines are checked, and failed dials are tried again.
const TICK: Duration = Duration::from_millis(100);

/// How long a rank that has ended goes on trying to tell its peers.
const LINGER: Duration = Duration::from_secs(2);

/// Dropping it ends the rank, and does not wait.
pub struct Hub {
    shared: Arc<Shared>,
    pub owner: Owner,
}

struct Shared {
    router: Mutex<Router>,
    /// How often the doorbell has rung.
    rings: Mutex<u64>,
    doorbell: Condvar,
}

impl Hub {
    pub fn start(router: Router) -> Result<Arc<Self>> {
        let (rings, doorbell) = Default::default();
        let shared = Arc::new(Shared { router: Mutex::new(router), rings, doorbell });
        let (served, exiting) = (shared.clone(), Arc::downgrade(&shared));
        let hook = ExitHook::new(None, move |status| {
            let Some(shared) = exiting.upgrade() else { return };
            lock(&shared.router).end(&match status {
                0 => ExitReason::orderly("it has exited"),
                _ => ExitReason::new(ExitReason::FAILED),
            });
            sleep_until(Some(LINGER), || lock(&shared.router).mesh.is_flushed());
        });
        spawn("control", move || {
            served.serve();
            drop(hook);
        })?;
        Ok(Arc::new(Self { shared, owner: Owner::current() }))
    }

    pub fn router(&self) -> MutexGuard<'_, Router> {
        lock(&self.shared.router)
    }

    /// Reads what has arrived, for a caller that cannot wait until the hub's thread has had its turn.
    pub fn catch_up(&self) {
        self.shared.poll();
    }

    /// Sleeps until the doorbell rings or `limit` has passed, unless `look` finds something.
    pub fn sleep_unless(&self, limit: Duration, look: &mut dyn FnMut() -> bool) {
        let Shared { rings, doorbell, .. } = &*self.shared;
        let before = *lock(rings);
        if !look() {
            drop(doorbell.wait_timeout_while(lock(rings), limit, |rings| *rings == before));
        }
    }

    pub fn ring(&self) {
        self.shared.ring();
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        if self.owner.is_current() {
            self.router().end(&ExitReason::dropped());
        }
    }
}

impl Shared {
    fn ring(&self) {
        *lock(&self.rings) += 1;
        self.doorbell.notify_all();
    }

    fn poll(&self) {
        if lock(&self.router).poll() {
            self.ring();
        }
    }

    fn serve(&self) {
        let (poller, mut ticked) = (lock(&self.router).mesh.poller.clone(), Instant::now());
        loop {
            poller.sleep(TICK.saturating_sub(ticked.elapsed()));
            self.poll();
            if ticked.elapsed() < TICK {
                continue;
            }
            let mut router = lock(&self.router);
            if router.ended_at.is_some_and(|at| router.mesh.is_flushed() || at.elapsed() >= LINGER)
            {
                return router.mesh.disconnect();
            }
            router.mesh.tick();
            drop(router);
            ticked = Instant::now();
            self.poll();
        }
    }
}
