//! How one thread's call to the driver holds up the others'.
//!
//! A free of pinned memory waits for all queued work, as does NCCL's first use of a connection, and a launch
//! waits for room on its stream. Each holds a lock meanwhile that most other calls need.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use super::streams::gpu;
use crate::control::add;

/// How many jobs a stream takes before a launch has to wait.
const LAUNCH_QUEUE: usize = 1024;

const NEVER_BLOCKED: &[&str] =
    &["cuCtxGetCurrent", "cuCtxSetCurrent", "cuGetErrorName", "cuGetErrorString"];

/// How many calls are waiting with the lock.
static HOLDERS: Mutex<usize> = Mutex::new(0);
static RELEASED: Condvar = Condvar::new();

fn wait_with_the_lock(is_over: impl Fn() -> bool) {
    if is_over() {
        return;
    }
    *HOLDERS.lock().unwrap() += 1;
    while !is_over() {
        std::thread::sleep(Duration::from_millis(1));
    }
    *HOLDERS.lock().unwrap() -= 1;
    RELEASED.notify_all();
}

/// Waits until the call with this name gets the driver's lock.
pub fn enter(name: &str) {
    let holders = HOLDERS.lock().unwrap();
    if *holders > 0 && !NEVER_BLOCKED.contains(&name) {
        add("blocked-calls", 1);
        drop(RELEASED.wait_while(holders, |holders| *holders > 0));
    }
}

/// Waits for the work that is queued now. Nothing promises that wait, so it orders no access to memory.
pub fn wait_for_all_work() {
    let ends = gpu().ends(None);
    wait_with_the_lock(|| ends.iter().all(|end| gpu().peek(end)));
}

pub fn wait_for_room(stream: usize) {
    let is_full = || gpu().backlog(stream) >= LAUNCH_QUEUE;
    if is_full() {
        add("full-queues", 1);
        wait_with_the_lock(|| !is_full());
    }
}
