//! Sleeping on a word, which may be in memory that other processes share.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex;

/// Sleeps if `word` holds `value`, until it is woken or `limit` has passed. It may also return
/// early.
pub fn sleep(word: &AtomicU32, value: u32, limit: Duration) {
    // An error, such as a timeout or a signal, is just an early return.
    _ = futex::wait(word, futex::Flags::empty(), value, limit.try_into().ok().as_ref());
}

/// Wakes every thread that sleeps on `word`.
pub fn wake(word: &AtomicU32) {
    _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}
