//! How one thread's call to the driver holds up the others'.
//!
//! A free of pinned memory waits for all of a GPU's queued work, as do NCCL's first use of a connection and the
//! loading of a kernel. A launch waits for room on its stream. Each holds a lock meanwhile that most other calls
//! on that GPU need.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use super::streams::{Mark, gpu};
use crate::control::add;

/// How many jobs a stream takes before a launch has to wait.
const LAUNCH_QUEUE: usize = 1024;

const NEVER_BLOCKED: &[&str] =
    &["cuCtxGetCurrent", "cuCtxSetCurrent", "cuGetErrorName", "cuGetErrorString"];

/// The device of each call that is waiting with its lock.
static HOLDERS: Mutex<Vec<usize>> = Mutex::new(Vec::new());
static RELEASED: Condvar = Condvar::new();

fn wait_with_the_lock(device: usize, is_over: impl Fn() -> bool) {
    if is_over() {
        return;
    }
    HOLDERS.lock().unwrap().push(device);
    while !is_over() {
        std::thread::sleep(Duration::from_millis(1));
    }
    let mut holders = HOLDERS.lock().unwrap();
    let own = holders.iter().position(|&holder| holder == device).unwrap();
    holders.swap_remove(own);
    RELEASED.notify_all();
}

/// Waits until the call with this name gets the lock of `device`.
pub fn enter(name: &str, device: usize) {
    let holders = HOLDERS.lock().unwrap();
    if holders.contains(&device) && !NEVER_BLOCKED.contains(&name) {
        add("blocked-calls", 1);
        drop(RELEASED.wait_while(holders, |holders| holders.contains(&device)));
    }
}

/// Nothing promises these waits, so they order no access to memory.
fn wait_for(device: usize, ends: &[Mark]) {
    wait_with_the_lock(device, || ends.iter().all(|end| gpu().peek(end)));
}

/// Waits for the work that is queued on `device` now.
pub fn wait_for_all_work(device: usize) {
    let ends = gpu().ends(Some(device));
    wait_for(device, &ends);
}

/// Waits for the work that is queued now on the other streams of `stream`'s device.
pub fn wait_for_other_streams(stream: usize) {
    let device = gpu().device_of(stream);
    let mut ends = gpu().ends(Some(device));
    ends.retain(|end| end.stream() != stream);
    wait_for(device, &ends);
}

pub fn wait_for_room(stream: usize) {
    let is_full = || gpu().backlog(stream) >= LAUNCH_QUEUE;
    if is_full() {
        add("full-queues", 1);
        let device = gpu().device_of(stream);
        wait_with_the_lock(device, || !is_full());
    }
}
