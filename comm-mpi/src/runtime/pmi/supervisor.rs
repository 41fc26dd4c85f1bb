//! Does for a job what its launcher would: ends MPI on every rank once one has failed, and lets no rank
//! exit while another may need it. It works over the control link, and ends no process.
//!
//! The ranks keep a group there for this. They hold their barriers in it, and a rank leaves it once it
//! has halted MPI, which makes all the others do the same. So a rank that has left the group, or ended,
//! touches no peer's memory any more.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use comm_core::backend::{Backend, Link, Monitor, Presence, Subgroup, gather_records};
use comm_core::base::{Settings, lock};
use comm_core::process::spawn;
use comm_core::wait::{ExitReason, Wait, peer_lost, sleep_until};
use comm_core::{Error, ErrorKind, Result};

use crate::runtime::ffi;

/// How often to look for an error of MPI's. News from the link ends the sleep at once.
const WATCH_PERIOD: Duration = Duration::from_millis(100);

/// The ranks of a machine are lost together, but the news of each comes by itself.
const NEWS_WAIT: Duration = Duration::from_millis(20);

/// MPI may fail on a dead rank's socket before the link has told of the death.
const ERROR_GRACE: Duration = Duration::from_millis(300);

/// How long the peers get to halt MPI. One that has not by then is stopped or cut off.
const PEER_HALT_WAIT: Duration = Duration::from_secs(5);

/// How long a call of MPI's gets to return. None should block, but one may retry a dead rank for ever.
const CALL_WAIT: Duration = Duration::from_secs(10);

static SUPERVISOR: OnceLock<Supervisor> = OnceLock::new();

/// This process's supervisor, if it has started MPI with no launcher.
pub fn supervisor() -> Option<&'static Supervisor> {
    SUPERVISOR.get()
}

/// Ranks are those of MPI's world.
pub struct Supervisor {
    rank: usize,
    size: usize,
    group: Mutex<Box<dyn Backend>>,
    monitor: Arc<dyn Monitor>,
    presence: Arc<dyn Presence>,
    /// Carries the failure detector's messages, which must outlast MPI, with the group that it is for.
    statuses: Mutex<(Box<dyn Link>, Box<dyn Backend>)>,
    culprits: OnceLock<Vec<(usize, ExitReason)>>,
    /// Why this rank has left the world.
    exit_reason: OnceLock<ExitReason>,
}

impl Supervisor {
    /// Takes over the control link, `world`. A process calls it once.
    pub(super) fn start(mut world: Box<dyn Backend>, wait: &Wait<'_>) -> Result<&'static Self> {
        let (rank, size) = (world.rank(), world.size());
        let members: Vec<usize> = (0..size).collect();
        let group = world.split(&Subgroup { members: &members, id: 1, meeting: None }, wait)?;
        let mut group = group.ok_or_else(|| Error::backend("the control link made no group"))?;
        let (monitor, presence) = (group.monitor(), group.transport()?.presence);
        let statuses = Mutex::new((world.transport()?.link, world));
        let (group, culprits, exit_reason) = (Mutex::new(group), OnceLock::new(), OnceLock::new());
        let new = Self { rank, size, group, monitor, presence, statuses, culprits, exit_reason };
        let supervisor = SUPERVISOR.get_or_init(|| new);
        ffi::halt_on_error();
        spawn("mpi-supervisor", || supervisor.watch())
            .inspect_err(|error| supervisor.fail(ExitReason::of(error)))?;
        Ok(supervisor)
    }

    /// Waits for the first failure. It has a thread of its own, since any that calls MPI may be held there.
    fn watch(&self) {
        let has_news = || self.monitor.killed().is_some() || !self.monitor.aborted().is_empty();
        while !has_news() {
            self.presence.sleep_unless(WATCH_PERIOD, &mut || has_news());
            if let Some(error) = ffi::halting_error()
                && !sleep_until(Some(ERROR_GRACE), has_news)
            {
                return self.fail(ExitReason::of(error));
            }
        }
        std::thread::sleep(NEWS_WAIT);
        self.halt(self.first_to_fail());
    }

    fn first_to_fail(&self) -> Vec<(usize, ExitReason)> {
        let departed = (0..self.size).filter_map(|it| Some((it, self.presence.departure(it)?)));
        let mut failed: Vec<_> = departed.filter(|(_, reason)| !reason.is_orderly).collect();
        let hops = failed.iter().map(|(_, reason)| reason.hops).min();
        failed.retain(|(_, reason)| Some(reason.hops) == hops);
        failed
    }

    /// Ends MPI in the whole job, for a failure of this rank's.
    pub fn fail(&self, reason: ExitReason) {
        self.halt(vec![(self.rank, reason)]);
    }

    fn halt(&self, culprits: Vec<(usize, ExitReason)>) {
        _ = self.culprits.set(culprits);
        let Some(reason) = self.own_reason() else { return };
        let held = format!("a call of MPI's has not returned, though {}", reason.reason);
        let _timer = ffi::abort_after(CALL_WAIT, held);
        ffi::halt();
        self.announce(reason);
    }

    /// Why this rank halts MPI, once it does.
    fn own_reason(&self) -> Option<ExitReason> {
        let (rank, reason) = self.culprits().first()?;
        Some(if *rank == self.rank { reason.clone() } else { consequence(*rank, reason) })
    }

    /// Tells the others to halt. This rank must have, or be about to end.
    pub(super) fn announce(&self, reason: ExitReason) {
        self.monitor.fail(&ExitReason { aborts_work: true, ..reason });
    }

    /// The ranks whose failure has ended MPI, and why. It is empty until one has.
    pub fn culprits(&self) -> &[(usize, ExitReason)] {
        self.culprits.get().map_or(&[], Vec::as_slice)
    }

    /// Replaces an `error` that only says that MPI has been halted with one that names the culprits.
    pub(super) fn explain(&self, error: Error) -> Error {
        let has_culprit = || self.culprits.get().is_some();
        let is_halted = error.kind() == ErrorKind::Backend && ffi::is_halted();
        _ = is_halted && sleep_until(Some(PEER_HALT_WAIT), has_culprit);
        match self.culprits() {
            [(first, _), ..] if is_halted && *first != self.rank => {
                peer_lost(self.culprits().into())
            }
            _ => error,
        }
    }

    /// Ends MPI after `error`, and says whether `peers` have halted it too.
    pub fn halt_with(&self, peers: &[usize], error: &Error) -> bool {
        self.fail(ExitReason::of(error));
        let mut running = peers.to_vec();
        sleep_until(Some(PEER_HALT_WAIT), || {
            running.retain(|&peer| self.presence.lost(peer, Duration::MAX).is_none());
            running.is_empty()
        })
    }

    /// Every rank's `record`, in rank order.
    pub(super) fn all_gather(&self, record: &[u8], wait: &Wait<'_>) -> Result<Vec<u8>> {
        gather_records(&mut **lock(&self.group), record, wait)
    }

    /// Sends a message of the failure detector's, or returns false if there is no room for it yet.
    pub fn send_status(&self, to: usize, bytes: &[u8]) -> bool {
        let is_sent = lock(&self.statuses).0.try_send(to, &[], bytes, false);
        is_sent.unwrap_or(true) || self.presence.departure(to).is_some()
    }

    /// Gives `read` each of those that has arrived, with its sender.
    pub fn receive_statuses(&self, mut read: impl FnMut(usize, &[u8])) -> Result<()> {
        let mut take = |sender, _: &[u8], body: &[u8]| {
            read(sender, body);
            Ok(true)
        };
        while lock(&self.statuses).0.try_recv(None, &mut take)? {}
        Ok(())
    }

    /// Keeps this rank's reason for leaving the world, for when it exits with a failure.
    pub fn note_exit(&self, reason: &ExitReason) {
        if !reason.is_orderly {
            _ = self.exit_reason.set(reason.clone());
        }
    }

    /// Every rank has dropped every group, and nothing is in flight. So no exit need wait for this rank.
    pub fn retire(&self) {
        self.monitor.fail(&ExitReason::dropped());
    }

    /// This rank exits with a failure.
    pub fn abort(&self) {
        let failed = || ExitReason::new(ExitReason::FAILED);
        self.fail(self.exit_reason.get().cloned().unwrap_or_else(failed));
        // The link gives this as the reason for the rank's end.
        self.own_reason().inspect(|reason| lock(&self.statuses).1.monitor().fail(reason));
    }

    /// Waits, asleep and with no deadline, until every rank has called this or one has failed. Until then
    /// MPI may hold what this rank has sent. The second barrier keeps a rank from closing its sockets
    /// while another still polls them.
    pub fn finish(&self) {
        let settings = Settings { timeout: None, warn_after: None, ..Settings::default() };
        let wait = Wait::new(&"exit", self.rank, &settings);
        let have_all_come = !ffi::is_halted() && self.all_gather(&[0], &wait).is_ok();
        ffi::halt();
        _ = have_all_come.then(|| self.all_gather(&[0], &wait));
    }
}

/// The exit reason of a rank that has halted MPI because `culprit` has failed.
pub fn consequence(culprit: usize, cause: &ExitReason) -> ExitReason {
    let reason = format!("MPI has ended because of rank {culprit} of the world: {}", cause.reason);
    ExitReason { reason, hops: cause.hops.saturating_add(1), aborts_work: false, ..cause.clone() }
}
