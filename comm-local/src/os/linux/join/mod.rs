//! Brings the processes of one machine to one shared file.
//!
//! Rank 0 listens on a `socket`, and sends the file to each client that runs as the same user.
//! Clients check rank 0's user too. A process that cannot take its rank, for example because
//! another process has that rank, sends the reason to rank 0, and the start fails on all ranks.
//! Rank 0 reads only from clients that announce such a message, so a stray connection cannot block
//! rank 0.

mod beacon;
#[allow(unsafe_code)]
mod credentials;
mod exit_notice;
mod socket;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use comm_core::base::hash_bytes;
use comm_core::wait::{Awaited, ExitReason, MissingRank, Progress, Wait};
use comm_core::{Error, ErrorKind, Result};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::arena::Arena;
use super::process;
use crate::node::Node;
use crate::os::Expected;
pub(crate) use beacon::Beacon;
use credentials::is_same_user;
pub use exit_notice::ExitNotice;
use socket::Intent;

/// After a stall this long, a rank checks whether the others are still alive.
const WATCH_AFTER: Duration = Duration::from_millis(20);

/// A rank that sees a peer die stays visibly alive for this long before it returns. That gives
/// the remaining ranks time to blame the peer that died, rather than the rank that noticed.
const LINGER: Duration = Duration::from_millis(150);

fn failed(cause: Errno) -> Error {
    let advice = if cause == Errno::MFILE { "; raise `ulimit -n`" } else { "" };
    Error::new(ErrorKind::Launch, format!("cannot meet this machine's ranks: {cause}{advice}"))
        .with_source(io::Error::from(cause))
}

/// Joins the shared memory of `job` as `rank`, and waits until all `size` ranks have joined. If
/// a survey has been taken, `expected` describes each of them. Otherwise it is empty.
pub(crate) fn join(
    job: &str,
    rank: usize,
    size: usize,
    expected: &[Expected],
    wait: &Wait<'_>,
) -> Result<Node> {
    if rank >= size {
        return Err(Error::invalid(format!("there is no rank {rank} among {size}")));
    } else if size == 1 {
        return process::enter(Arena::create(1)?, 0);
    }
    let outcome = meet(&LocalJob::new(job, size, expected), rank, wait);
    let has_lost_a_peer = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::PeerLost);
    // Besides this rank and the lost one, a third may be checking which ranks are alive.
    let may_be_watched = expected.len() > 2;
    if has_lost_a_peer && may_be_watched {
        std::thread::sleep(LINGER);
    }
    outcome
}

/// Rank 0 creates the shared file and listens for the other ranks, which connect to fetch the file.
/// Every rank then waits until all ranks have joined.
fn meet(job: &LocalJob<'_>, rank: usize, wait: &Wait<'_>) -> Result<Node> {
    let size = job.size;
    let mut listeners = Vec::new();
    let node = if rank == 0 {
        listeners = job.listen()?;
        process::enter(Arena::create(size)?, 0)?
    } else {
        match job.fetch_file(wait).and_then(|file| process::enter(Arena::open(file, size)?, rank)) {
            Ok(node) => node,
            Err(error) => {
                job.tell_rank_0(rank, &error);
                return Err(error);
            }
        }
    };
    if let Err(error) = wait.until(&mut Arrivals { job, node: &node, listeners }) {
        // Publish the error, so that the ranks which see this rank leave can quote it.
        node.report(&error.to_string());
        return Err(error);
    }
    Ok(node)
}

/// The ranks of one job on this machine.
struct LocalJob<'a> {
    id: &'a str,
    size: usize,
    expected: &'a [Expected],
    /// The two names at which rank 0 listens. The first includes the user's id, so that two users
    /// can run jobs with the same id. The second serves ranks whose user namespaces give the same
    /// user different ids.
    names: [String; 2],
}

impl<'a> LocalJob<'a> {
    fn new(id: &'a str, size: usize, expected: &'a [Expected]) -> Self {
        // The job's id is hashed, because a socket's address holds only 107 bytes.
        let name = |user: String| format!("comm-{user}-{:016x}", hash_bytes(id.as_bytes()));
        let names = [name(geteuid().as_raw().to_string()), name("any".to_owned())];
        Self { id, size, expected, names }
    }

    /// Listens at each of the job's socket names that is free. If another process of this user
    /// already listens at one of the names, there are two ranks 0: this tells the other process so,
    /// and fails.
    fn listen(&self) -> Result<Vec<OwnedFd>> {
        let mut listeners = Vec::new();
        for name in &self.names {
            match socket::listen(name) {
                Ok(listener) => listeners.push(listener),
                Err(Errno::ADDRINUSE) => {
                    let holder = socket::connect(name, Intent::SendText).map_err(failed)?;
                    if let Some(other) = holder.filter(is_same_user) {
                        let cause = "two processes claim to be rank 0 on this machine; give each \
                                     job its own COMM_JOB_ID or MASTER_PORT";
                        socket::send_text(&other, cause);
                        return Err(Error::new(ErrorKind::Launch, cause));
                    }
                }
                Err(cause) => return Err(failed(cause)),
            }
        }
        if listeners.is_empty() {
            return Err(Error::new(ErrorKind::Launch, "another user holds this job's socket"));
        }
        Ok(listeners)
    }

    /// Connects to rank 0, and waits until it has sent the shared file.
    fn fetch_file(&self, wait: &Wait<'_>) -> Result<OwnedFd> {
        let mut client = Client { job: self, connection: None, file: None, met_other_user: false };
        if let Err(mut error) = wait.until(&mut client) {
            if client.met_other_user {
                error = error
                    .with_note("a rank 0 that waits under this job's name runs as another user");
            }
            return Err(error);
        }
        client.file.ok_or_else(|| failed(Errno::BADF))
    }

    /// Tells rank 0 that `rank` cannot join because of `error`. Timeouts and lost ranks are not
    /// passed on, since rank 0 finds those by itself.
    fn tell_rank_0(&self, rank: usize, error: &Error) {
        if matches!(error.kind(), ErrorKind::Timeout | ErrorKind::PeerLost) {
            return;
        }
        for name in &self.names {
            if let Ok(Some(connection)) = socket::connect(name, Intent::SendText)
                && is_same_user(&connection)
            {
                socket::send_text(&connection, &format!("rank {rank} cannot join: {error}"));
                return;
            }
        }
    }

    /// The number by which errors name the local `rank`: its rank in the world, if that is known.
    fn name(&self, rank: usize) -> usize {
        self.expected.get(rank).map_or(rank, |expected| expected.world_rank)
    }

    /// The ranks that have died or left. They are checked for only once the wait has
    /// `stalled` for `WATCH_AFTER`.
    fn vanished(&self, stalled: Duration) -> Vec<(usize, ExitReason)> {
        if stalled < WATCH_AFTER {
            return Vec::new();
        }
        let reason = || exit_reason("it was killed, or has left during start-up".to_owned());
        let gone = self.expected.iter().filter(|expected| Beacon::is_out(expected.beacon));
        gone.map(|expected| (expected.world_rank, reason())).collect()
    }

    /// A rank that the launcher has seen end.
    fn exited(&self) -> Option<(usize, ExitReason)> {
        exit_notice::read(self.id, self.size).map(|(rank, reason)| (rank, exit_reason(reason)))
    }
}

/// The exit reason of a rank that left during start-up. It is marked as a timeout, since the rank
/// may have left only because another never came.
fn exit_reason(reason: String) -> ExitReason {
    ExitReason { timed_out: true, ..ExitReason::new(reason) }
}

/// Waits for every rank to arrive, handing out the file meanwhile on rank 0.
struct Arrivals<'a> {
    job: &'a LocalJob<'a>,
    node: &'a Node,
    listeners: Vec<OwnedFd>,
}

impl Awaited for Arrivals<'_> {
    fn poll(&mut self) -> Result<Progress> {
        for listener in &self.listeners {
            // The loop is bounded and never counts as progress, so that stray connections cannot
            // put off the deadline.
            for _ in 0..self.job.size {
                match socket::accept(listener).map_err(failed)? {
                    None => break,
                    Some((connection, _)) if !is_same_user(&connection) => {}
                    Some((connection, Intent::Receive)) => {
                        socket::send_file(&connection, self.node.arena().file.as_fd())
                    }
                    Some((connection, Intent::SendText)) => {
                        let cause = socket::receive_text(connection);
                        let cause = cause.as_deref().unwrap_or("a rank cannot join");
                        return Err(Error::new(ErrorKind::Launch, cause));
                    }
                }
            }
        }
        Ok(Progress::of((0..self.job.size).all(|rank| self.node.has_joined(rank)), false))
    }

    /// Finds ranks that will never arrive. After a survey, their closed sockets show them.
    /// Without a survey, this relies on the launcher's exit notice and on the liveness locks.
    fn lost(&mut self, stalled: Duration) -> Vec<(usize, ExitReason)> {
        if !self.job.expected.is_empty() {
            return self.job.vanished(stalled);
        }
        if let Some((rank, reason)) = self.job.exited()
            && !self.node.has_joined(rank)
        {
            return vec![(rank, reason)];
        }
        let reason = |rank| match &*self.node.activity(rank) {
            "" => "it left during start-up".to_owned(),
            cause => format!("it left during start-up: {cause}"),
        };
        // Rank 0 watches all ranks, and the others watch only rank 0.
        let is_rank_0 = !self.listeners.is_empty();
        let watched = if is_rank_0 { 0..self.job.size } else { 0..1 };
        let dead = watched.filter(|&rank| self.node.is_dead(rank));
        dead.map(|rank| (rank, exit_reason(reason(rank)))).collect()
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        let missing = (0..self.job.size).filter(|&rank| !self.node.has_joined(rank));
        missing.map(|rank| MissingRank { rank: self.job.name(rank), doing: None }).collect()
    }
}

/// Connects to rank 0 until it has sent the file.
struct Client<'a> {
    job: &'a LocalJob<'a>,
    connection: Option<OwnedFd>,
    file: Option<OwnedFd>,
    met_other_user: bool,
}

impl Awaited for Client<'_> {
    fn poll(&mut self) -> Result<Progress> {
        for name in &self.job.names {
            if self.connection.is_none()
                && let Some(connection) = socket::connect(name, Intent::Receive).map_err(failed)?
            {
                self.met_other_user = !is_same_user(&connection);
                if !self.met_other_user {
                    self.connection = Some(connection);
                }
            }
        }
        if let Some(connection) = self.connection.take() {
            match socket::receive_file(&connection) {
                Err(Errno::AGAIN) => self.connection = Some(connection),
                Err(cause) => return Err(failed(cause)),
                // If the connection has ended without a file, the next poll connects again.
                Ok(file) => self.file = file,
            }
        }
        Ok(Progress::of(self.file.is_some(), false))
    }

    fn lost(&mut self, stalled: Duration) -> Vec<(usize, ExitReason)> {
        self.job.exited().into_iter().chain(self.job.vanished(stalled)).collect()
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        vec![MissingRank { rank: self.job.name(0), doing: None }]
    }
}
