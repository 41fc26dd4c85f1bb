//! Warns of started calls that fail with nothing waiting for them. One lost peer fails all that are
//! queued, so failures that come together get one warning, with their count.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::base::{Error, lock};
use crate::process::{spawn, warn};

/// The warning is given once no failure has come for this long.
const QUIET: Duration = Duration::from_millis(250);
/// If failures keep coming, it is given after this many such periods.
const MOST_PERIODS: usize = 40;

#[derive(Default)]
pub(crate) struct Unobserved(Mutex<Batch>);

/// The failures since the last warning.
#[derive(Default)]
struct Batch {
    first: Option<Error>,
    count: u64,
    /// The rank is finishing its started calls, and will give the warning when it has.
    is_leaving: bool,
    /// The rank has left, so its process may end before a later warning is due.
    has_left: bool,
}

impl Unobserved {
    /// The words for one failure.
    pub fn describe(error: &Error) -> String {
        format!("a started call failed, and nothing waited for it: {error}")
    }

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

    /// How many have failed since the last warning.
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

    /// Keeps the failures from now until [`close`](Self::close) for one warning, even if they
    /// pause.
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
