//! The store at `MASTER_ADDR:MASTER_PORT`: one that a rank runs for this start, or that of
//! torchrun's agent.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use comm_core::base::{Settings, peer_text};
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};

use super::client::{Client, not_a_store};
use super::connection::Connection;
use super::failure::Failure;
use super::keys::{Keys, seal};
use super::protocol::{Dialect, GREETING_ANSWER_BYTES, NOT_READY, OURS, READY, greeting};
use super::rounds::Rounds;
use super::server::Server;
use super::session::failure_key;
use super::table::{Limits, Table, Value};
use super::{Address, Claim, Host, Network, PREFIX};

/// A process that the server has turned away stores the reason under this key. If the host then
/// times out, it adds the reason to its error, since that process may be the missing rank.
const REFUSAL: &str = "comm-api/refusal";

/// The server has this much memory for the job's own keys, plus [`RANK_BYTES`] for each rank. All
/// rounds of a start together take a few KiB for each rank.
const JOB_BYTES: usize = 16 << 20;
const RANK_BYTES: usize = 64 << 10;
/// The server's memory for the keys of all clients that do not know the job's id.
const OTHER_CLIENTS_BYTES: usize = 64 << 10;

/// Meets the other ranks at the job's own server. The host rank starts the server, and the other
/// ranks connect to it.
pub(crate) fn at_server<'a>(at: &Address, claim: Claim, wait: Wait<'a>) -> Result<Network<'a>> {
    let meet = |keys| Rounds::in_new_store(keys, &session(claim), claim.seat());
    if claim.host != Host::Rank(claim.rank) {
        let keys = connect_to_server(at, claim, wait)?;
        return Ok(Box::new(meet(keys)?));
    }
    let server = Arc::new(start_server(at, claim)?);
    match meet(Keys::new(server.clone(), None, wait)?) {
        Ok(rounds) => Ok(Box::new(rounds)),
        Err(error) if error.kind() == ErrorKind::Timeout => match last_refusal(server, wait) {
            Some(refusal) => Err(error.with_note(peer_text(&refusal))),
            None => Err(error),
        },
        Err(error) => Err(error),
    }
}

/// The reason that the last rejected process has stored under [`REFUSAL`], if any. The reason only
/// adds a note to another error, so a failure to read it gives `None` too.
fn last_refusal(server: Arc<Server>, wait: Wait<'_>) -> Option<Vec<u8>> {
    let mut keys = Keys::new(server, None, wait).ok()?;
    keys.try_get(REFUSAL).flatten()
}

/// Meets the other ranks in torchrun's store. Tries the protocol of torch 2.2 and later first, and
/// then that of torch 2.1.
pub(crate) fn at_store<'a>(at: &Address, claim: Claim, wait: Wait<'a>) -> Result<Network<'a>> {
    // A greeting fails with `PeerLost` if the store closes the connection, as torch 2.1's does at
    // `VALIDATE`.
    let has_closed = |error: &Error| error.kind() == ErrorKind::PeerLost;
    let mut greeted = greet_store(at, wait);
    if greeted.as_ref().is_err_and(has_closed) {
        greeted = greet_store_of_torch_2_1(at, wait);
    }
    let keys = match greeted {
        Err(error) if has_closed(&error) => {
            let error = error.with_kind(ErrorKind::Launch);
            return Err(error.with_note("it must be the store of torch 2.1 or later"));
        }
        greeted => greeted?,
    };
    // The name leaves out the count of restarts, because the agents of one job may count them
    // differently.
    let name = format!("{PREFIX}/init");
    let (rounds, _) = Rounds::in_any_store(keys, &name, claim.seat())?;
    Ok(Box::new(rounds))
}

/// Connects to a store of torch 2.2 or later, or to our own server.
///
/// `dial` is asked for 0 bytes, and the answer is read separately. `dial` would retry if the store
/// closed the connection, but the caller needs that error to recognise torch 2.1.
fn greet_store<'a>(at: &Address, wait: Wait<'a>) -> Result<Keys<'a>> {
    let (mut connection, _) = at.dial(&greeting(PREFIX), 0, &[], wait)?;
    match Dialect::of(&connection.read(GREETING_ANSWER_BYTES, wait)?) {
        Some(dialect) => keys_over(connection, dialect, None, wait),
        None => Err(Error::launch(not_a_store())),
    }
}

/// As [`greet_store`], for torch 2.1. Its store has no `VALIDATE`, so a `CHECK` tests the
/// connection.
fn greet_store_of_torch_2_1<'a>(at: &Address, wait: Wait<'a>) -> Result<Keys<'a>> {
    let (mut connection, _) = at.dial(&Dialect::Torch2_1.check(OURS), 0, &[], wait)?;
    match connection.read(1, wait)?[..] {
        [READY | NOT_READY] => keys_over(connection, Dialect::Torch2_1, None, wait),
        _ => Err(Error::launch(not_a_store())),
    }
}

/// The prefix of the job's keys. It contains the job's id, so only a process that knows the id can
/// find them.
fn session(claim: Claim) -> String {
    format!("{PREFIX}/job/{:016x}", claim.job)
}

/// A key whose name contains the job's size. The server sets this key when it starts, so a client
/// that finds the key knows that it has the same size as the server.
fn size_key(claim: Claim) -> String {
    format!("{}/size/{}", session(claim), claim.size)
}

/// Wraps a connection whose greeting has been answered, for reading and writing the store's keys.
/// `host` is the rank that runs the store, if known.
fn keys_over(
    greeted: Connection,
    dialect: Dialect,
    host: Option<usize>,
    wait: Wait<'_>,
) -> Result<Keys<'_>> {
    // The socket needs no timeout, because `Keys` applies the deadline of `wait`.
    let client = Client::new(greeted, dialect, None)
        .map_err(|cause| Error::launch(format!("cannot connect: {cause}")).with_source(cause))?;
    Keys::new(client, host, wait)
}

/// Starts the job's server in this process.
fn start_server(at: &Address, claim: Claim) -> Result<Server> {
    let listeners = at.clone().listen().map_err(|cause| {
        // If this job's own server already holds the port, another process has claimed this rank.
        // `fail_other_host` checks for that, and also makes that process's start fail.
        if cause.kind() == io::ErrorKind::AddrInUse && fail_other_host(at, claim).is_ok() {
            return Failure::ClaimedTwice(claim.rank).into_error();
        }
        let message = format!("cannot listen: {cause}; set MASTER_PORT to a free port");
        Error::launch(message).with_source(cause)
    })?;
    crate::os::allow_descriptors(claim.size);
    let table = Table::new(Limits {
        rank_prefix: session(claim),
        rank_bytes: JOB_BYTES + claim.size * RANK_BYTES,
        other_bytes: OTHER_CLIENTS_BYTES,
    });
    // Clients look for these two keys to check that they have the right job and size.
    for key in [session(claim), size_key(claim)] {
        table.set(&key, Value::uncharged(&seal(&key, &[])));
    }
    Server::start(listeners, table)
}

/// Connects to the job's server. It keeps trying, since the host may not have started yet, or its
/// name may not be in DNS yet. It fails if the server belongs to another job or has another size.
fn connect_to_server<'a>(at: &Address, claim: Claim, wait: Wait<'a>) -> Result<Keys<'a>> {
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
    let mut keys = keys_over(greeted, Dialect::Ours, host, wait)?;
    // The server has this key only if both the job's id and its size are the same as ours.
    if keys.get(&size_key(claim))?.is_some() {
        return Ok(keys);
    }
    // The server will not do. Find out whether the size or the job differs, and leave the reason on
    // the server, for the host to add to its timeout.
    let why = if keys.get(&session(claim))?.is_some() {
        &format!("its world size of {} is not rank 0's", claim.size)
    } else {
        "it belongs to another job than rank 0, or is another program or has other arguments; give \
         each job its own MASTER_PORT, and set one COMM_JOB_ID for ranks whose commands differ on purpose"
    };
    let cause = format!("a process that came as rank {} was turned away: {why}", claim.rank);
    keys.try_set(REFUSAL, cause.as_bytes());
    Err(Error::launch(cause))
}

/// Connects to the server that already holds the port, and stores a failure there that says that
/// this rank is claimed twice. Ranks that were meant for this process may have joined that server,
/// so its start must not succeed. Returns an error if that server is not this job's.
fn fail_other_host(at: &Address, claim: Claim) -> Result<()> {
    let brief = Settings { timeout: Some(Duration::from_secs(2)), ..Settings::default() };
    let mut keys = connect_to_server(at, claim, Wait::new(&"init", claim.rank, &brief))?;
    keys.set(&failure_key(&session(claim)), &Failure::ClaimedTwice(claim.rank).encode())
}
