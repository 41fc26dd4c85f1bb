//! The store at `MASTER_ADDR:MASTER_PORT`: one that a rank runs for this start, or that of torchrun's agent.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use comm_core::base::{Settings, peer_text};
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::client::{Client, not_a_store};
use super::connection::Connection;
use super::failure::Failure;
use super::keys::{Keys, seal};
use super::protocol::{Dialect, GREETING_ANSWER_BYTES, NOT_READY, OURS, READY, greeting};
use super::rounds::{Rounds, failure_key};
use super::server::Server;
use super::table::{Limits, Table, Value};
use super::{Address, Claim, Host, Network, PREFIX};

/// Where the last process to be turned away says why. That may explain why a rank is missing.
const REFUSAL: &str = "comm-api/refusal";

/// The server's memory for the job's own keys is a fixed part, and a part for each rank. All of a start's
/// rounds together take a few KiB a rank.
const JOB_BYTES: usize = 16 << 20;
const RANK_BYTES: usize = 64 << 10;
/// Its memory for the keys of everyone who does not know the job's id.
const STRANGER_BYTES: usize = 64 << 10;

/// Starts the server on the rank that is its host, and connects to it on the others.
pub(crate) fn at_server<'a>(at: &Address, claim: Claim, wait: Wait<'a>) -> Result<Network<'a>> {
    let meet = |keys| Rounds::in_new_store(keys, &session(claim), (claim.rank, claim.size));
    if claim.host != Host::Rank(claim.rank) {
        return Ok(Box::new(meet(visit(at, claim, wait)?)?));
    }
    let server = Arc::new(host(at, claim)?);
    let rounds = meet(Keys::new(server.clone(), None, wait)?).map_err(|error| {
        let refusal = || Keys::new(server, None, wait).ok()?.try_get(REFUSAL)?;
        let refusal = (error.kind() == ErrorKind::Timeout).then(refusal).flatten();
        refusal.iter().fold(error, |error, text| error.with_note(peer_text(text)))
    })?;
    Ok(Box::new(rounds))
}

/// Connects to torchrun's store.
pub(crate) fn at_store<'a>(at: &Address, claim: Claim, wait: Wait<'a>) -> Result<Network<'a>> {
    // These fail with `PeerLost` if the store closes the connection, as an old one does at `VALIDATE`.
    let greet = || {
        let (mut connection, _) = at.dial(&greeting(PREFIX), 0, &[], wait)?;
        match Dialect::of(&connection.read(GREETING_ANSWER_BYTES, wait)?) {
            Some(dialect) => keys(connection, dialect, None, wait),
            None => Err(Error::launch(not_a_store())),
        }
    };
    let greet_old = || {
        let (mut connection, _) = at.dial(&Dialect::Torch2_1.check(OURS), 0, &[], wait)?;
        match connection.read(1, wait)?[..] {
            [READY | NOT_READY] => keys(connection, Dialect::Torch2_1, None, wait),
            _ => Err(Error::launch(not_a_store())),
        }
    };
    let has_closed = |error: &Error| error.kind() == ErrorKind::PeerLost;
    let keys = greet().or_else(|error| if has_closed(&error) { greet_old() } else { Err(error) });
    let keys = keys.map_err(|error| match has_closed(&error) {
        true => error
            .with_kind(ErrorKind::Launch)
            .with_note("it must be the store of torch 2.1 or later"),
        false => error,
    })?;
    // The agents of one job may count restarts differently, so the name cannot tell the attempts apart.
    let name = format!("{PREFIX}/init");
    Ok(Box::new(Rounds::in_any_store(keys, &name, (claim.rank, claim.size))?.0))
}

/// Only a process that has the job's id can find its keys.
fn session(claim: Claim) -> String {
    format!("{PREFIX}/job/{:016x}", claim.job)
}

/// A key that the server has from its start.
fn size_key(claim: Claim) -> String {
    format!("{}/size/{}", session(claim), claim.size)
}

fn keys(
    greeted: Connection,
    dialect: Dialect,
    host: Option<usize>,
    wait: Wait<'_>,
) -> Result<Keys<'_>> {
    let client = Client::new(greeted, dialect, None)
        .map_err(|cause| Error::launch(format!("cannot connect: {cause}")).with_source(cause))?;
    Keys::new(client, host, wait)
}

fn host(at: &Address, claim: Claim) -> Result<Server> {
    let listeners = at.clone().listen().map_err(|cause| {
        if cause.kind() == io::ErrorKind::AddrInUse && fail_other_host(at, claim).is_ok() {
            return Failure::ClaimedTwice(claim.rank).into_error();
        }
        let message = format!("cannot listen: {cause}; set MASTER_PORT to a free port");
        Error::launch(message).with_source(cause)
    })?;
    allow_descriptors(claim.size);
    let table = Table::new(Limits {
        rank_prefix: session(claim),
        rank_bytes: JOB_BYTES + claim.size * RANK_BYTES,
        other_bytes: STRANGER_BYTES,
    });
    for key in [session(claim), size_key(claim)] {
        table.set(&key, Value::uncharged(&seal(&key, &[])));
    }
    Server::start(listeners, table)
}

/// Keeps trying, since the host may not have started, nor its name be in DNS yet. Fails unless it is this job's.
fn visit<'a>(at: &Address, claim: Claim, wait: Wait<'a>) -> Result<Keys<'a>> {
    let host = match claim.host {
        Host::Rank(rank) => Some(rank),
        Host::Other => None,
    };
    let greeting = greeting(&session(claim));
    let (greeted, answer) = at.dial(&greeting, GREETING_ANSWER_BYTES, host.as_slice(), wait)?;
    if Dialect::of(&answer) != Some(Dialect::Ours) {
        let cause =
            "what answers there is not this job's rank 0; check MASTER_ADDR and MASTER_PORT";
        return Err(Error::launch(cause));
    }
    let mut keys = keys(greeted, Dialect::Ours, host, wait)?;
    let why = if keys.get(&size_key(claim))?.is_some() {
        return Ok(keys);
    } else if keys.get(&session(claim))?.is_some() {
        &format!("its world size of {} is not rank 0's", claim.size)
    } else {
        "it belongs to another job than rank 0, or is another program or has other arguments; give \
         each job its own MASTER_PORT, and set one COMM_JOB_ID for ranks whose commands differ on purpose"
    };
    let cause = format!("a process that came as rank {} was turned away: {why}", claim.rank);
    keys.try_set(REFUSAL, cause.as_bytes());
    Err(Error::launch(cause))
}

/// Succeeds if the port is held by a rank of this job. That fails too: the ranks there may be ours.
fn fail_other_host(at: &Address, claim: Claim) -> Result<()> {
    let brief = Settings { timeout: Some(Duration::from_secs(2)), ..Settings::default() };
    let mut keys = visit(at, claim, Wait::new(&"init", claim.rank, &brief))?;
    keys.set(&failure_key(&session(claim)), &Failure::ClaimedTwice(claim.rank).encode())
}

/// Raises the soft limit on open files, often 1024, if this many clients might reach it.
fn allow_descriptors(clients: usize) {
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current / 2 < clients as u64) {
        // If this fails, `accept` does too, and that error says what to do.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    }
}
