//! How to reach each rank of a group that spans machines, and what is known about it.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use comm_core::Result;
use comm_core::backend::{Backend, Monitor};
use comm_core::wait::{ExitReason, MissingRank, Pace, sleep_until};
use comm_local::Engine;

use super::ffi::{Address, Comm};
use super::life;
use super::note::{Counts, Status};
use super::roll_call::{Ledger, Roster};

/// MPI makes progress only while it is polled, and nothing wakes a sleeper.
pub(super) const PACE: Pace = Pace { spins: 100, patience: Duration::from_millis(10) };

/// A stall this long makes a rank ask the peers that it needs to say if they leave.
const ASK_AFTER: Duration = Duration::from_millis(50);

/// How long a roll call waits for answers: a few turns of the peers' watchdogs.
const ROLL_CALL: Duration = Duration::from_millis(500);

/// What a group uses each of its tags for.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Collective,
    Message,
    Consent,
}

/// What a peer must still do for this rank to go on.
#[derive(Clone, Copy)]
pub(super) enum Debt {
    Collective,
    Send,
    Receive,
}

/// This rank's membership of a group, which ends when the last user of it is gone.
pub(super) struct Seat {
    roster: Arc<Roster>,
    pub tag: c_int,
    ledger: Arc<Ledger>,
}

impl Seat {
    pub fn take(roster: Arc<Roster>, size: usize) -> Result<Self> {
        let (tag, ledger) = roster.enter(size)?;
        Ok(Self { roster, tag, ledger })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.roster.leave(self.tag, &ExitReason::new(ExitReason::DROPPED));
    }
}

/// Tells the peers on other machines and, through `local`, those on this one.
struct Herald {
    seat: Arc<Seat>,
    local: Option<Arc<dyn Monitor>>,
}

impl Monitor for Herald {
    fn report(&self, activity: Option<&str>) {
        self.seat.roster.report(activity.unwrap_or_default());
        self.local.iter().for_each(|local| local.report(activity));
    }

    fn fail(&self, exit_reason: &ExitReason) {
        self.seat.roster.leave(self.seat.tag, exit_reason);
        self.local.iter().for_each(|local| local.fail(exit_reason));
    }
}

pub(super) struct Peers {
    pub rank: usize,
    /// Each rank's place in the MPI communicator, and its first tag.
    pub addresses: Vec<Address>,
    /// For each rank on this machine, its rank in `engine`.
    pub local: Vec<Option<usize>>,
    pub engine: Option<Engine>,
    seat: Arc<Seat>,
    asked: Vec<bool>,
}

impl Peers {
    /// The first group on a roster, so that all ranks have the same tags.
    pub fn everyone(seat: Seat, rank: usize, size: usize) -> Self {
        let addresses = (0..size).map(|rank| Address { rank, tag: seat.tag }).collect();
        Self::new(seat, rank, addresses)
    }

    pub fn new(seat: Seat, rank: usize, addresses: Vec<Address>) -> Self {
        let (local, asked) = (vec![None; addresses.len()], vec![false; addresses.len()]);
        Self { rank, addresses, local, engine: None, seat: Arc::new(seat), asked }
    }

    pub fn roster(&self) -> Arc<Roster> {
        self.seat.roster.clone()
    }

    pub fn comm(&self) -> Comm {
        self.seat.roster.comm
    }

    pub fn monitor(&self) -> Arc<dyn Monitor> {
        Arc::new(Herald {
            seat: self.seat.clone(),
            local: self.engine.as_ref().map(Engine::monitor),
        })
    }

    /// Where to send to `peer`: messages carry the receiver's tag.
    pub fn to(&self, peer: usize, purpose: Purpose) -> Address {
        let Address { rank, tag } = self.addresses[peer];
        Address { rank, tag: tag + purpose as c_int }
    }

    pub fn from(&self, peer: usize, purpose: Purpose) -> Address {
        Address { rank: self.addresses[peer].rank, tag: self.seat.tag + purpose as c_int }
    }

    /// The engine and `peer`'s rank in it, if they share memory.
    pub fn nearby(&mut self, peer: usize) -> Option<(&mut Engine, usize)> {
        self.engine.as_mut().zip(self.local[peer])
    }

    /// Counts entering a collective, or completing it.
    pub fn count_collective(&self) {
        self.seat.ledger.collectives.fetch_add(1, Relaxed);
    }

    /// Counts a message that has been completed to or from `peer`.
    pub fn count_message(&self, peer: usize, sent: bool) {
        self.seat.ledger.messages[peer][usize::from(!sent)].fetch_add(1, Relaxed);
    }

    fn ask(&mut self, peer: usize) {
        self.asked[peer] = true;
        // If MPI has failed, the next poll says so.
        _ = self.seat.roster.ask((self.seat.tag, self.rank), peer, self.addresses[peer]);
    }

    fn heard(&self, peer: usize) -> Option<Status> {
        self.seat.roster.heard(self.seat.tag, self.addresses[peer].rank)
    }

    /// Those of the `awaited` that have left without paying their debt.
    pub fn lost(
        &mut self,
        awaited: &[(usize, Debt)],
        stalled: Duration,
    ) -> Vec<(usize, ExitReason)> {
        life::serve_all();
        let mut lost = Vec::new();
        for &(peer, debt) in awaited {
            let exit_reason = if let Some((engine, local)) = self.nearby(peer) {
                engine.exit_reason(local)
            } else {
                if !self.asked[peer] && stalled >= ASK_AFTER {
                    self.ask(peer);
                }
                let ours = self.seat.ledger.counts(peer);
                let owes = |theirs: &Counts| match debt {
                    Debt::Collective => theirs.collectives <= ours.collectives,
                    Debt::Send => theirs.sent <= ours.received,
                    Debt::Receive => theirs.received <= ours.sent,
                };
                self.heard(peer).filter(|status| owes(&status.counts)).and_then(|s| s.exit_reason)
            };
            lost.extend(exit_reason.map(|exit_reason| (peer, exit_reason)));
        }
        lost
    }

    /// Says what the `awaited` are doing. With `everyone`, it first looks for ranks that have not
    /// entered this collective, since those awaited may only be waiting for them in turn.
    pub fn missing(&mut self, awaited: &[(usize, Debt)], everyone: bool) -> Vec<MissingRank> {
        let direct: Vec<usize> = awaited.iter().map(|&(peer, _)| peer).collect();
        let others = (0..self.addresses.len()).filter(|&peer| peer != self.rank);
        let called = if everyone { others.collect() } else { direct.clone() };
        called.iter().for_each(|&peer| self.ask(peer));
        sleep_until(Some(ROLL_CALL), || {
            !life::serve_all() || called.iter().all(|&peer| self.heard(peer).is_some())
        });
        let entered = self.seat.ledger.counts(0).collectives;
        let is_behind =
            |peer: &usize| self.heard(*peer).is_none_or(|s| s.counts.collectives < entered);
        let behind: Vec<usize> = called.iter().copied().filter(is_behind).collect();
        let describe = |rank| {
            let doing = match self.heard(rank) {
                None => "not answering".to_owned(),
                Some(Status { exit_reason: Some(exit_reason), .. }) => {
                    format!("gone: {}", exit_reason.reason)
                }
                Some(Status { activity, .. }) => return MissingRank::stalled_in(rank, &activity),
            };
            MissingRank { rank, doing: Some(doing) }
        };
        if everyone && !behind.is_empty() { behind } else { direct }
            .into_iter()
            .map(describe)
            .collect()
    }
}
