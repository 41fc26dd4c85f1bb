//! How a rank waits at a meeting place, and how it words the errors that happen there.

use std::fmt::Display;
use std::time::Duration;

use comm_core::base::{RankList, Settings};
use comm_core::wait::{Awaited, MissingRank, Progress, Wait};
use comm_core::{Error, ErrorKind, Result};

#[derive(Clone)]
pub(crate) struct Patience {
    subject: String,
    rank: usize,
    settings: Settings,
}

impl Patience {
    pub fn new(place: impl Display, rank: usize, settings: &Settings) -> Self {
        Self { subject: format!("init through {place}"), rank, settings: settings.clone() }
    }

    /// For an answer that comes at once or not at all.
    pub(super) fn brief(&self) -> Self {
        let settings = Settings {
            timeout: Some(Duration::from_secs(5)),
            warn_after: None,
            ..Settings::default()
        };
        Self { settings, ..self.clone() }
    }

    /// Polls until there is a value. A warning or a timeout names the ranks that `missing` finds.
    pub(super) fn until<S, T>(
        &self,
        state: &mut S,
        poll: impl FnMut(&mut S) -> Result<Option<T>>,
        missing: impl FnMut(&mut S) -> Vec<usize>,
    ) -> Result<T> {
        let mut polled = Polled { state, poll, missing, value: None };
        self.wait().until(&mut polled)?;
        polled.value.ok_or_else(|| self.error(ErrorKind::Backend, "the wait ended early"))
    }

    fn wait(&self) -> Wait<'_> {
        Wait::new(&self.subject, self.rank, &self.settings)
    }

    pub(super) fn error(&self, kind: ErrorKind, cause: impl Display) -> Error {
        self.wait().explain(Error::new(kind, cause))
    }

    /// For when another rank's deadline has passed.
    pub(super) fn missing(&self, ranks: Vec<usize>) -> Error {
        let list = RankList(&ranks);
        let cause = format!("{list} {} not arrived in time", list.agree("has", "have"));
        self.error(ErrorKind::Timeout, cause).with_ranks(ranks)
    }

    pub(super) fn lost(&self, rank: usize) -> Error {
        self.error(ErrorKind::PeerLost, format!("rank {rank} came and then left"))
            .with_ranks([rank])
    }
}

struct Polled<'a, S, P, A, T> {
    state: &'a mut S,
    poll: P,
    missing: A,
    value: Option<T>,
}

impl<S, P, A, T> Awaited for Polled<'_, S, P, A, T>
where
    P: FnMut(&mut S) -> Result<Option<T>>,
    A: FnMut(&mut S) -> Vec<usize>,
{
    fn poll(&mut self) -> Result<Progress> {
        self.value = (self.poll)(self.state)?;
        Ok(Progress::of(self.value.is_some(), false))
    }

    /// Backs off further than usual, since a thousand ranks may be polling one server.
    fn rest(&mut self, stalled: Duration, limit: Duration) -> Result<Progress> {
        std::thread::sleep(Wait::back_off(stalled).max(stalled / 8).min(limit));
        Ok(Progress::Blocked)
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        (self.missing)(self.state)
            .into_iter()
            .map(|rank| MissingRank { rank, doing: None })
            .collect()
    }

    fn stall(&self) -> String {
        "no answer has come".into()
    }
}
