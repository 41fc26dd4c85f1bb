//! Moves a set of messages at once, each through its pair's channel.

use std::time::Duration;

use comm_core::Result;
use comm_core::backend::{Incoming, Outgoing};
use comm_core::wait::{Awaited, ExitReason, MissingRank, Pace, Progress};

use crate::Engine;

/// What one pass over some transfers did.
#[derive(Clone, Copy)]
pub struct Pass {
    done: bool,
    moved: bool,
}

impl Pass {
    /// This pass and another, as one.
    #[inline]
    pub fn and(self, other: Self) -> Self {
        Self { done: self.done && other.done, moved: self.moved || other.moved }
    }

    /// What a poll reports of it.
    #[inline]
    pub fn progress(self) -> Progress {
        Progress::of(self.done, self.moved)
    }
}

/// Gives `advance` the first unfinished transfer of each peer, so that a peer's stay in order while
/// different peers' overlap. `state` says whose a transfer is and whether it is finished, and `advance`
/// whether it moved.
#[inline]
pub fn drive<T>(
    transfers: &mut [T],
    busy: &mut Vec<usize>,
    state: impl Fn(&T) -> (usize, bool),
    mut advance: impl FnMut(&mut T) -> Result<bool>,
) -> Result<Pass> {
    busy.clear();
    let mut moved = false;
    for transfer in transfers {
        let (peer, finished) = state(transfer);
        if !finished && !busy.contains(&peer) {
            moved |= advance(transfer)?;
            if !state(transfer).1 {
                busy.push(peer);
            }
        }
    }
    Ok(Pass { done: busy.is_empty(), moved })
}

pub(crate) struct Exchange<'a, 's, 'r> {
    pub engine: &'a mut Engine,
    pub sends: &'a mut [Outgoing<'s>],
    pub receives: &'a mut [Incoming<'r>],
    pub busy: &'a mut Vec<usize>,
    /// How many transfers had lost their peer at the last look.
    pub lost: usize,
}

impl Exchange<'_, '_, '_> {
    fn awaited(&self) -> impl Iterator<Item = usize> {
        let sends = self.sends.iter().filter(|send| !send.is_done()).map(Outgoing::peer);
        sends.chain(self.receives.iter().filter(|receive| !receive.is_done()).map(Incoming::peer))
    }
}

impl Awaited for Exchange<'_, '_, '_> {
    #[inline]
    fn poll(&mut self) -> Result<Progress> {
        let Self { engine, sends, receives, busy, .. } = self;
        let one_way = |peer| receives.iter().all(|receive| receive.peer() != peer);
        let push = |send: &mut Outgoing<'_>| engine.push(send.peer(), send, one_way(send.peer()));
        let sent = drive(sends, busy, |s| (s.peer(), s.is_done()), push)?;
        let got = drive(receives, busy, |r| (r.peer(), r.is_done()), |r| engine.pull(r.peer(), r))?;
        Ok(sent.and(got).progress())
    }

    #[inline]
    fn pace(&self) -> Pace {
        self.engine.region.pace
    }

    fn lost(&mut self, _stalled: Duration) -> Vec<(usize, ExitReason)> {
        let lost = self.awaited().filter_map(|rank| Some((rank, self.engine.exit_reason(rank)?)));
        let lost: Vec<_> = lost.collect();
        self.lost = lost.len();
        lost
    }

    fn rest(&mut self, _stalled: Duration, limit: Duration) -> Result<Progress> {
        let region = self.engine.region.clone();
        let look = || {
            let has_news = self.awaited().filter(|&rank| region.has_left(rank)).count() > self.lost;
            Some(self.poll()).filter(|found| has_news || !matches!(found, Ok(Progress::Blocked)))
        };
        region.doorbell(region.rank).sleep_unless(limit, look).unwrap_or(Ok(Progress::Blocked))
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        self.awaited().map(|rank| self.engine.region.missing(rank)).collect()
    }
}
