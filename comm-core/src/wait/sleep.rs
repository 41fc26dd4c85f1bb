//! How long to sleep when nothing will wake the sleeper.

use std::time::{Duration, Instant};

/// The longest sleep, and so the longest that a lost peer or an abort goes unnoticed.
pub(crate) const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// How long to sleep next, in a wait that has lasted for `stalled`. The sleep is an eighth of
/// `stalled` in a short wait and a 32nd in a long wait, so it adds little delay. It is at least 20
/// µs and at most 40 ms, so an idle rank polls 25 times a second.
pub(super) fn back_off(stalled: Duration) -> Duration {
    let least = (stalled / 8).clamp(Duration::from_micros(20), Duration::from_millis(10));
    (stalled / 32).clamp(least, Duration::from_millis(40))
}

/// Polls `done`, with sleeps in between, until it returns true or `limit` has passed. Returns false
/// if the limit passed first. This is for waits that belong to no call.
pub fn sleep_until(limit: Option<Duration>, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if limit.is_some_and(|limit| start.elapsed() >= limit) {
            return false;
        }
        std::thread::sleep(back_off(start.elapsed()));
    }
    true
}
