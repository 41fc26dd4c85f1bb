//! How long to sleep when nothing will wake the sleeper.

use std::time::{Duration, Instant};

/// The longest sleep, and so the longest that a lost peer or an abort goes unnoticed.
pub(crate) const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// The next sleep of a wait that has lasted for `stalled`. It makes a short wait at most an eighth
/// longer, and a long one a 32nd. An idle rank ends up polling 25 times a second.
pub(super) fn back_off(stalled: Duration) -> Duration {
    let least = (stalled / 8).clamp(Duration::from_micros(20), Duration::from_millis(10));
    (stalled / 32).clamp(least, Duration::from_millis(40))
}

/// Polls `done` for at most `limit`, in a wait that belongs to no call. Returns its last answer.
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
