//! Polls the network under a wait's deadline.

use std::time::Duration;

use comm_core::wait::{Awaited, MissingRank, Progress, Wait};
use comm_core::{Error, Result};

/// Calls `poll` until it returns a value or an error, or the deadline of `wait` passes. A warning
/// or a timeout names the ranks that `missing` returns. Both closures get `state` as an argument,
/// since they could not both capture it mutably.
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

/// Adapts the closures of [`poll_until`] to the `Awaited` trait.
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

    /// Sleeps for at least an eighth of the time waited so far, up to `limit`. That is longer than
    /// other waits sleep, since a thousand ranks may be polling one server.
    fn rest(&mut self, stalled: Duration, limit: Duration) -> Result<Progress> {
        let pause = Wait::back_off(stalled).max(stalled / 8);
        std::thread::sleep(pause.min(limit));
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
