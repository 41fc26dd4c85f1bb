//! Sleeping on a word, built from condition variables. A word's address picks one from a fixed
//! table.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use comm_core::base::{lock, mix};

struct Bucket {
    /// A sleeper holds this lock from when it reads the word until it sleeps, so that it cannot
    /// miss a wake-up in between.
    lock: Mutex<()>,
    woken: Condvar,
}

static BUCKETS: [Bucket; 256] =
    [const { Bucket { lock: Mutex::new(()), woken: Condvar::new() } }; 256];

fn bucket_of(word: &AtomicU32) -> &'static Bucket {
    let hash = mix(0, word.as_ptr().addr() as u64);
    &BUCKETS[hash as usize % BUCKETS.len()]
}

/// Sleeps if `word` holds `value`, until it is woken or `limit` has passed. It may also return
/// early.
pub fn sleep(word: &AtomicU32, value: u32, limit: Duration) {
    let bucket = bucket_of(word);
    let guard = lock(&bucket.lock);
    // A relaxed load is enough: a waker changes the word before it takes the lock, so the lock
    // orders the change before this load.
    if word.load(Relaxed) == value {
        drop(bucket.woken.wait_timeout(guard, limit));
    }
}

/// Wakes every thread that sleeps on `word`. Call it after changing the word.
pub fn wake(word: &AtomicU32) {
    let bucket = bucket_of(word);
    // Taking the lock waits for a sleeper that has read the old value but is not asleep yet.
    drop(lock(&bucket.lock));
    bucket.woken.notify_all();
}
