//! The watchdog's clock, by which queued work and aborts become overdue.
//!
//! The clock moves once a round, and leaves out the time for which the process was suspended.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use comm_core::wait::LONGEST_GAP;

/// How often each of the watchdog's two threads looks at the communicators.
pub const ROUND: Duration = Duration::from_millis(50);

/// What [`now`] returns, in microseconds. No other memory depends on its ordering.
static CLOCK: AtomicU64 = AtomicU64::new(0);

/// The time on the clock, as of the latest round.
pub fn now() -> Duration {
    Duration::from_micros(CLOCK.load(Relaxed))
}

/// Moves the clock on. The watchdog calls this in each round, with the time since its last round.
pub fn advance(elapsed: Duration) {
    // A longer gap means that the process was suspended, which must not count towards a deadline.
    let gap = elapsed.min(LONGEST_GAP);
    CLOCK.fetch_add(gap.as_micros() as u64, Relaxed);
}
