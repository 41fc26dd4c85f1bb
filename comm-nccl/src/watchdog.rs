//! The two threads that look after the work queued on every communicator.
//!
//! Even a query can block in the driver, for as long as a stuck kernel runs. So the `nccl-poll`
//! thread makes the queries, and the `nccl-watchdog` thread enforces the deadlines. The watchdog
//! thread never calls CUDA or NCCL, so it keeps running if the polling thread blocks.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use comm_core::Result;
use comm_core::base::lock;
use comm_core::process::spawn_periodic;
use comm_core::wait::LONGEST_GAP;

use crate::consent::PENDING;
use crate::watched::Watched;

/// How often each of the two threads looks at the communicators.
pub const ROUND: Duration = Duration::from_millis(50);

static WATCHED: Mutex<Vec<Weak<Watched>>> = Mutex::new(Vec::new());
/// What [`now`] returns, in microseconds. No other memory depends on its ordering.
static CLOCK: AtomicU64 = AtomicU64::new(0);

/// A clock that moves once a round, and that leaves out the time for which the process was
/// suspended.
pub fn now() -> Duration {
    Duration::from_micros(CLOCK.load(Relaxed))
}

/// All the process's communicators that are still alive.
pub fn comms() -> Vec<Arc<Watched>> {
    let mut comms = lock(&WATCHED);
    comms.retain(|comm| comm.strong_count() > 0);
    comms.iter().filter_map(Weak::upgrade).collect()
}

pub fn watch(comm: &Arc<Watched>) -> Result<()> {
    static STARTED: OnceLock<Result<()>> = OnceLock::new();
    lock(&WATCHED).push(Arc::downgrade(comm));
    STARTED.get_or_init(start).clone()
}

fn start() -> Result<()> {
    let mut last = Instant::now();
    spawn_periodic("nccl-watchdog", ROUND, move || {
        let before = std::mem::replace(&mut last, Instant::now());
        // A longer gap means that the process was suspended, which must not count towards a
        // deadline.
        let gap = before.elapsed().min(LONGEST_GAP);
        CLOCK.fetch_add(gap.as_micros() as u64, Relaxed);
        for comm in comms() {
            comm.inspect();
        }
        lock(&PENDING).advance();
        true
    })?;
    spawn_periodic("nccl-poll", ROUND, || {
        for comm in comms() {
            comm.poll();
        }
        true
    })
}
