//! What a backend implements for each thing that it waits for.

use std::time::Duration;

use super::peer::{ExitReason, MissingRank};
use super::sleep::back_off;
use crate::base::Result;

/// What one poll found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The wait is over.
    Done,
    /// Something moved, but there is more.
    Moved,
    /// Nothing moved.
    Blocked,
}

impl Progress {
    /// `Done` if `done`, or else `Moved` if `moved`, or else `Blocked`.
    #[inline]
    pub fn of(done: bool, moved: bool) -> Self {
        match (done, moved) {
            (true, _) => Self::Done,
            (false, true) => Self::Moved,
            (false, false) => Self::Blocked,
        }
    }
}

/// How eagerly to poll before sleeping.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// How many polls to make without giving up the core.
    pub spins: u32,
    /// How long to go on polling after that, yielding in between.
    pub patience: Duration,
}

/// Something to wait for.
pub trait Awaited {
    /// Does what can be done without waiting.
    fn poll(&mut self) -> Result<Progress>;

    /// How eagerly to poll. By default the wait goes straight to sleep.
    fn pace(&self) -> Pace {
        Pace::default()
    }

    /// The awaited ranks that have left. The wait asks this before each sleep, when nothing has
    /// moved for `stalled`. It then polls once more, and ignores the answer if the poll makes
    /// progress.
    fn lost(&mut self, _stalled: Duration) -> Vec<(usize, ExitReason)> {
        Vec::new()
    }

    /// Sleeps for at most `limit`. By default it sleeps longer as the stall grows.
    fn rest(&mut self, stalled: Duration, limit: Duration) -> Result<Progress> {
        std::thread::sleep(back_off(stalled).min(limit));
        Ok(Progress::Blocked)
    }

    /// The ranks that the wait is still waiting for, to name in a timeout or a warning.
    fn missing(&mut self) -> Vec<MissingRank> {
        Vec::new()
    }

    /// A note for a timeout or a warning, with the likely cause or what to do.
    fn note(&self) -> Option<String> {
        None
    }

    /// Describes what has not happened, for a timeout or a warning that has no missing rank to
    /// name.
    fn stall(&self) -> String {
        "no progress was made".to_owned()
    }
}
