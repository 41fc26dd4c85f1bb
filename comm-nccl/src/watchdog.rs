//! The two threads that look after the work queued on every communicator.
//!
//! Even a query can block in the driver, for as long as a stuck kernel runs. So the `nccl-poll`
//! thread makes the queries, and the `nccl-watchdog` thread enforces the deadlines. The watchdog
//! thread never calls CUDA or NCCL, so it keeps running if the polling thread blocks.

use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use comm_core::Result;
use comm_core::base::lock;
use comm_core::process::spawn_periodic;

use crate::clock::{self, ROUND};
use crate::consent::PENDING;
use crate::watched::Watched;

static WATCHED: Mutex<Vec<Weak<Watched>>> = Mutex::new(Vec::new());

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
        clock::advance(before.elapsed());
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
