//! The schedules' [`Wire`]: shared memory to ranks on this machine, and MPI to the rest.

use std::time::Duration;

use comm_core::Result;
use comm_core::base::limits::MAX_SEGMENT_BYTES;
use comm_core::wait::{Awaited, ExitReason, MissingRank, Pace, Progress, Wait};
use comm_local::drive;

use super::ffi::Loan;
use super::greeting::Greetings;
use super::peers::{Debt, PACE, Peers, Purpose};
use crate::schedule::Wire;

/// In a group up to this size, a stall warning asks every rank. In a larger one that would open a
/// connection between all pairs, so only a timeout does.
const SMALL_GROUP: usize = 64;

pub(super) struct Link<'a> {
    pub peers: &'a mut Peers,
    pub greetings: &'a mut Greetings,
    pub chunk_limit: usize,
    pub wait: &'a Wait<'a>,
}

/// The transfers of one step.
pub(super) trait Step {
    fn poll(&mut self, peers: &mut Peers) -> Result<Progress>;
    fn awaited(&self) -> Vec<usize>;
}

struct Waiting<'a, S> {
    peers: &'a mut Peers,
    step: &'a mut S,
    timeout: Option<Duration>,
    stalled: Duration,
}

impl<S: Step> Waiting<'_, S> {
    fn debts(&self) -> Vec<(usize, Debt)> {
        self.step.awaited().into_iter().map(|peer| (peer, Debt::Collective)).collect()
    }
}

impl<S: Step> Awaited for Waiting<'_, S> {
    fn poll(&mut self) -> Result<Progress> {
        self.step.poll(self.peers)
    }

    fn pace(&self) -> Pace {
        PACE
    }

    fn lost(&mut self, stalled: Duration) -> Vec<(usize, ExitReason)> {
        self.stalled = stalled;
        self.peers.lost(&self.debts(), stalled)
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        let overdue = self.timeout.is_some_and(|timeout| self.stalled >= timeout);
        self.peers.missing(&self.debts(), overdue || self.peers.addresses.len() <= SMALL_GROUP)
    }
}

fn finish(peers: &mut Peers, step: &mut impl Step, wait: &Wait<'_>) -> Result<()> {
    wait.until(&mut Waiting { peers, step, timeout: wait.timeout(), stalled: Duration::ZERO })
}

impl Wire for Link<'_> {
    fn greetings(&mut self) -> (&mut [u8], &[u8]) {
        self.greetings.buffers()
    }

    fn greet(&mut self, to: usize, len: usize, from: usize) -> Result<()> {
        finish(self.peers, &mut self.greetings.swap(to, len, from), self.wait)
    }

    fn transfer(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> Result<()> {
        let mut step = Transfers {
            sends: sends.iter().map(|&(peer, rest)| Flow::new(peer, rest)).collect(),
            receives: receives
                .iter_mut()
                .map(|(peer, rest)| Flow::new(*peer, &mut **rest))
                .collect(),
            piece: self.chunk_limit.min(MAX_SEGMENT_BYTES),
            busy: Vec::new(),
        };
        finish(self.peers, &mut step, self.wait).inspect_err(|error| {
            let error = self.wait.explain(error.clone());
            step.receives.iter_mut().for_each(|flow| flow.loan.recall_after(&error));
            step.sends.iter_mut().for_each(|flow| flow.loan.recall_after(&error));
        })
    }
}

/// One transfer. The borrow in `rest` outlives `loan`, which has a piece cut from its front.
struct Flow<B> {
    peer: usize,
    rest: B,
    loan: Loan,
}

impl<B: AsRef<[u8]>> Flow<B> {
    fn new(peer: usize, rest: B) -> Self {
        Self { peer, rest, loan: Loan::default() }
    }

    fn state(&self) -> (usize, bool) {
        (self.peer, self.rest.as_ref().is_empty() && !self.loan.0.is_active())
    }
}

struct Transfers<'a> {
    sends: Vec<Flow<&'a [u8]>>,
    receives: Vec<Flow<&'a mut [u8]>>,
    /// MPI counts in `i32`, and each piece that ends shows that a long transfer has not stalled.
    piece: usize,
    busy: Vec<usize>,
}

impl Step for Transfers<'_> {
    fn poll(&mut self, peers: &mut Peers) -> Result<Progress> {
        let piece = self.piece;
        let got = drive(&mut self.receives, &mut self.busy, Flow::state, |flow| {
            if flow.loan.0.is_active() {
                return flow.loan.0.test();
            }
            let len = match peers.nearby(flow.peer) {
                Some((engine, from)) => engine.pull_bytes(from, flow.rest)?,
                None => flow.rest.len().min(piece),
            };
            let room = flow.rest.split_off_mut(..len).unwrap_or_default();
            if peers.local[flow.peer].is_none() {
                // SAFETY: `room` is borrowed for as long as the flow lives and is now out of its reach,
                // and the loan does not let the flow end before the request has.
                flow.loan.0 =
                    unsafe { peers.comm().recv(room, peers.from(flow.peer, Purpose::Collective)) }?;
            }
            Ok(len > 0)
        })?;
        let sent = drive(&mut self.sends, &mut self.busy, Flow::state, |flow| {
            if flow.loan.0.is_active() {
                return flow.loan.0.test();
            }
            let len = match peers.nearby(flow.peer) {
                Some((engine, to)) => engine.push_bytes(to, flow.rest)?,
                None => flow.rest.len().min(piece),
            };
            let bytes = flow.rest.split_off(..len).unwrap_or_default();
            if peers.local[flow.peer].is_none() {
                // SAFETY: as for the receive.
                flow.loan.0 =
                    unsafe { peers.comm().send(bytes, peers.to(flow.peer, Purpose::Collective)) }?;
            }
            Ok(len > 0)
        })?;
        Ok(sent.and(got).progress())
    }

    fn awaited(&self) -> Vec<usize> {
        let states =
            self.sends.iter().map(Flow::state).chain(self.receives.iter().map(Flow::state));
        states.filter(|(_, done)| !done).map(|(peer, _)| peer).collect()
    }
}
