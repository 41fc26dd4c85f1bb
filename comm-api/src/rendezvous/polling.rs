//! Polls the network under a wait's deadline.

use std::time::Duration;

use comm_core::wait::{Awaited, MissingRank, Progress, Wait};
use comm_core::{Error, Result};

/// Polls until there is a value. A warning or a timeout names the ranks that `missing` finds.
pub(super) fn poll_until<S, T>(
    wait: Wait<'_>,
    state: &mut S,
    mut poll: impl FnMut(&mut S) -> Result<Option<T>>,
    missing: impl Fn(&mut S) -> Vec<usize>,
) -> Result<T> {
    let mut value = None;
    let is_done = &mut |state: &mut S| {
        value = poll(state)?;
        Ok(value.is_some())
    };
    wait.until(&mut Polled { state, is_done, missing: &missing })?;
    value.ok_or_else(|| Error::backend("the wait ended early"))
}

struct Polled<'a, S> {
    state: &'a mut S,
    is_done: &'a mut dyn FnMut(&mut S) -> Result<bool>,
    missing: &'a dyn Fn(&mut S) -> Vec<usize>,
}

impl<S> Awaited for Polled<'_, S> {
    fn poll(&mut self) -> Result<Progress> {
        let is_done = (self.is_done)(self.state)?;
        Ok(if is_done { Progress::Done } else { Progress::Blocked })
    }

    /// Backs off further than usual, since a thousand ranks may be polling one server.
    fn rest(&mut self, stalled: Duration, limit: Duration) -> Result<Progress> {
        std::thread::sleep(Wait::back_off(stalled).max(stalled / 8).min(limit));
        Ok(Progress::Blocked)
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        let ranks = (self.missing)(self.state);
        ranks.into_iter().map(|rank| MissingRank { rank, doing: None }).collect()
    }

    fn stall(&self) -> String {
        "no answer has come".into()
    }
}
