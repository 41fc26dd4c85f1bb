//! Warns of nonblocking calls that fail with nothing waiting for them. One lost peer fails all the
//! pending calls, so failures that come close together get a single warning, with their count.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::base::{Error, lock};
use crate::process::{spawn, warn};

/// The warning is given once no failure has come for this long.
const QUIET: Duration = Duration::from_millis(250);
/// If failures keep coming, the warning is given after this many `QUIET` periods.
const MOST_PERIODS: usize = 40;

#[derive(Default)]
pub(crate) struct Unobserved(Mutex<Batch>);

/// The failures since the last warning.
#[derive(Default)]
struct Batch {
    first: Option<Error>,
    count: u64,
    /// True while the rank finishes its nonblocking calls. The warning is held back until it has.
    is_leaving: bool,
    /// True once the rank has left. The process may then end at any moment, so the next warning is
    /// given at once.
    has_left: bool,
}

impl Unobserved {
    /// The words for one failure.
    pub fn describe(error: &Error) -> String {
        format!("a started call failed, and nothing waited for it: {error}")
    }

    /// Counts a failure. The first failure of a batch starts a thread, which gives the warning once
    /// the failures have stopped. The warning is given at once instead if the rank has just left,
    /// or if no thread can be started.
    pub fn add(self: &Arc<Self>, error: Error) {
        let mut failures = lock(&self.0);
        failures.count += 1;
        if failures.count > 1 {
            return;
        }
        failures.first = Some(error);
        let is_last_chance = std::mem::take(&mut failures.has_left);
        drop(failures);
        let this = self.clone();
        if is_last_chance || spawn("warning", move || this.flush_when_quiet()).is_err() {
            self.flush();
        }
    }

    /// How many calls have failed since the last warning.
    pub fn count(&self) -> u64 {
        lock(&self.0).count
    }

    fn flush_when_quiet(&self) {
        for _ in 0..MOST_PERIODS {
            let before = self.count();
            std::thread::sleep(QUIET);
            if self.count() == before && !lock(&self.0).is_leaving {
                break;
            }
        }
        self.flush();
    }

    /// Collects all failures from now until [`close`](Self::close) into one warning, even if there
    /// are quiet periods between them.
    pub fn begin_leaving(&self) {
        lock(&self.0).is_leaving = true;
    }

    /// Gives any warning that is due, as the rank leaves.
    pub fn close(&self) {
        let mut failures = lock(&self.0);
        failures.is_leaving = false;
        failures.has_left = true;
        drop(failures);
        self.flush();
    }

    fn flush(&self) {
        let mut failures = lock(&self.0);
        let first = failures.first.take();
        let count = std::mem::take(&mut failures.count);
        drop(failures);
        match (first, count) {
            (None, _) => {}
            (Some(error), 1) => warn(&Self::describe(&error)),
            (Some(error), _) => warn(&format!(
                "{count} started calls failed, and nothing waited for them; the first: {error}"
            )),
        }
    }
}
