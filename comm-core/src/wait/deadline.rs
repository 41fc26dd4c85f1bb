//! The rules for a call that is making no progress. A blocking call's wait follows them, and so
//! does the review of nonblocking messages.

use std::time::Duration;

use super::peer::ExitReason;

/// The most that one gap between two polls counts towards the deadline. A longer gap means that
/// this process was suspended, most likely with its whole job.
pub const LONGEST_GAP: Duration = Duration::from_secs(1);

/// Ranks in a deadlock reach their deadlines nearly together. When a peer times out, a rank that is
/// within this time of its own deadline keeps waiting. Then all the ranks report `Timeout`, and
/// none reports `PeerLost` for the rank that timed out first.
pub const SHARED_DEADLINE: Duration = Duration::from_millis(750);

/// A call that has stalled for this long answers signals.
pub(crate) const LISTEN_AFTER: Duration = Duration::from_millis(100);

/// How long a call has gone without progress. Any progress starts a new clock.
#[derive(Clone, Copy, Default)]
pub(crate) struct StallClock {
    stalled_nanos: u64,
    has_warned: bool,
}

/// What is due after a stall. Each variant holds the time limit that has been reached.
pub(crate) enum Alarm {
    Warning(Duration),
    Timeout(Duration),
}

impl StallClock {
    pub fn stalled(self) -> Duration {
        Duration::from_nanos(self.stalled_nanos)
    }

    /// Adds the time since the clock was last advanced.
    pub fn advance(&mut self, gap: Duration) {
        self.stalled_nanos += gap.min(LONGEST_GAP).as_nanos() as u64;
    }

    /// Returns `None` if there is no deadline.
    pub fn time_left(self, timeout: Option<Duration>) -> Option<Duration> {
        timeout.map(|timeout| timeout.saturating_sub(self.stalled()))
    }

    /// The timeout or the warning, if either is due now. The warning is returned only once in each
    /// stall.
    pub fn alarm(
        &mut self,
        timeout: Option<Duration>,
        warn_after: Option<Duration>,
    ) -> Option<Alarm> {
        let stalled = self.stalled();
        if let Some(timeout) = timeout
            && stalled >= timeout
        {
            return Some(Alarm::Timeout(timeout));
        }
        if let Some(warn_after) = warn_after
            && stalled >= warn_after
            && !self.has_warned
        {
            self.has_warned = true;
            return Some(Alarm::Warning(warn_after));
        }
        None
    }
}

/// Whether a call with `time_left` until its deadline should fail now, because a peer has left for
/// this `reason`. See [`SHARED_DEADLINE`].
pub(crate) fn counts_as_lost(reason: &ExitReason, time_left: Option<Duration>) -> bool {
    !reason.timed_out || time_left.is_none_or(|left| left > SHARED_DEADLINE)
}

/// A time, rounded down to tenths of a second for people to read.
pub(crate) fn tenths(time: Duration) -> Duration {
    Duration::new(time.as_secs(), time.subsec_millis() / 100 * 100_000_000)
}
