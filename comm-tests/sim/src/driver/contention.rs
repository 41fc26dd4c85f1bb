//! How one thread's call to the driver holds up the others'.
//!
//! A free of pinned memory waits for all queued work, and a launch waits for room on its stream. Both hold
//! a lock that most other calls need. Here it is held only while one of NCCL's kernels runs, so that a test
//! can stop a stream with a host function and still go on.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use super::streams::{gpu, synchronize_device};
use crate::control::add;

/// How many jobs a stream takes before a launch has to wait.
const LAUNCH_QUEUE: usize = 1024;

const NEVER_BLOCKED: &[&str] =
    &["cuCtxGetCurrent", "cuCtxSetCurrent", "cuGetErrorName", "cuGetErrorString"];

const WAITERS: usize = 0;
const KERNELS: usize = 1;

static COUNTS: Mutex<[usize; 2]> = Mutex::new([0; 2]);
static CHANGED: Condvar = Condvar::new();

fn counted<T>(kind: usize, body: impl FnOnce() -> T) -> T {
    COUNTS.lock().unwrap()[kind] += 1;
    let value = body();
    COUNTS.lock().unwrap()[kind] -= 1;
    CHANGED.notify_all();
    value
}

/// Waits until the call with this name gets the driver's lock.
pub fn enter(name: &str) {
    let (counts, is_held) = (COUNTS.lock().unwrap(), |counts: &[usize; 2]| !counts.contains(&0));
    if is_held(&counts) && !NEVER_BLOCKED.contains(&name) {
        add("blocked-calls", 1);
        drop(CHANGED.wait_while(counts, |counts| is_held(counts)));
    }
}

/// Runs one of NCCL's kernels.
pub fn run_kernel(kernel: impl FnOnce()) {
    counted(KERNELS, kernel);
}

/// What a free of pinned memory does first.
pub fn wait_for_all_work() {
    counted(WAITERS, || synchronize_device(None));
}

pub fn wait_for_room(stream: usize) {
    let is_full = || gpu().backlog(stream) >= LAUNCH_QUEUE;
    if is_full() {
        add("full-queues", 1);
        counted(WAITERS, || {
            while is_full() {
                std::thread::sleep(Duration::from_millis(1));
            }
        });
    }
}
