//! Rank 0's side of the rendezvous: admits the other ranks, and relays each round.

use std::collections::VecDeque;
use std::io;
use std::net::TcpListener;
use std::time::Duration;

use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::connection::Connection;
use super::polling::poll_until;
use super::protocol::{
    self, ACCEPTED, ANSWER_BYTES, CLAIMED_TWICE, GATHERED, GIVE_UP, HELLO_BYTES, LOST, MAGIC,
    MISSING, OTHER_JOB, OTHER_SIZE, PART, RANK_TAKEN,
};
use super::{Address, AllGather, Claim};

/// How many connections may be held that have not said hello. Beyond it the oldest is closed,
/// and if that was a slow rank it connects again.
const MAX_PENDING: usize = 64;

pub(super) struct Server<'a> {
    claim: Claim,
    wait: Wait<'a>,
    listeners: Vec<TcpListener>,
    /// Connections that have not sent a hello yet, oldest first.
    pending: VecDeque<Connection>,
    /// By rank. Ours stays empty.
    clients: Vec<Option<Connection>>,
    /// The parts of this round, by rank.
    parts: Vec<Option<Vec<u8>>>,
    /// The latest refusal, which may explain why a rank is missing.
    refusal: Option<Error>,
}

impl<'a> Server<'a> {
    pub fn open(address: &Address, claim: Claim, wait: Wait<'a>) -> Result<Self> {
        let listeners = address.listen().map_err(|cause| {
            if cause.kind() == io::ErrorKind::AddrInUse && is_rank_0_taken(address, claim) {
                return protocol::claimed_twice(0);
            }
            let message = format!("cannot listen: {cause}; set MASTER_PORT to a free port");
            Error::launch(message).with_source(cause)
        })?;
        allow_descriptors(claim.size);
        let clients = std::iter::repeat_with(|| None).take(claim.size).collect();
        let (pending, parts, refusal) = Default::default();
        Ok(Self { claim, wait, listeners, pending, clients, parts, refusal })
    }

    /// Takes new connections, and admits those whose hello has come.
    fn admit(&mut self) -> Result<()> {
        for listener in &self.listeners {
            for accepted in listener.incoming().take(MAX_PENDING) {
                match accepted.and_then(Connection::new) {
                    Ok(connection) => self.pending.push_back(connection),
                    Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => {
                        let cause = format!(
                            "{error}; rank 0 needs one for each rank, so raise `ulimit -n`"
                        );
                        return Err(Error::launch(cause).with_source(error));
                    }
                    // There is none waiting, or one that was reset as it waited.
                    Err(_) => break,
                }
            }
        }
        for mut connection in std::mem::take(&mut self.pending) {
            let Ok(hello) = connection.take(HELLO_BYTES) else { continue };
            match hello.as_deref().map(protocol::parse_hello) {
                Some(Some(claim)) => self.answer(connection, claim)?,
                Some(None) => {}
                None => self.pending.push_back(connection),
            }
        }
        self.pending.drain(..self.pending.len().saturating_sub(MAX_PENDING));
        Ok(())
    }

    fn answer(&mut self, mut connection: Connection, claim: Claim) -> Result<()> {
        let verdict = match claim {
            _ if claim.job != self.claim.job => OTHER_JOB,
            _ if claim.size != self.claim.size => OTHER_SIZE,
            _ if claim.rank == 0 || self.clients[claim.rank].is_some() => RANK_TAKEN,
            _ => ACCEPTED,
        };
        let answer = [&MAGIC[..], &[verdict]].concat();
        let told = connection.write(&answer, self.wait);
        match protocol::check_answer(&answer, claim) {
            Ok(()) => self.clients[claim.rank] = told.is_ok().then_some(connection),
            Err(error) if verdict == RANK_TAKEN => {
                self.broadcast(CLAIMED_TWICE, &(claim.rank as u64).to_le_bytes());
                return Err(error);
            }
            Err(refusal) => self.refusal = Some(refusal),
        }
        Ok(())
    }

    fn broadcast(&mut self, tag: u8, body: &[u8]) {
        let message = [&[tag], body].concat();
        for client in self.clients.iter_mut().flatten() {
            // A client that has gone is noticed by whatever needs it next.
            let _ = client.write(&message, self.wait);
        }
    }

    /// Every rank's part, if all have come.
    fn poll(&mut self, len: usize) -> Result<Option<Vec<u8>>> {
        self.admit()?;
        let mut any_gave_up = false;
        for rank in 1..self.claim.size {
            let Some(client) = &mut self.clients[rank] else { continue };
            let Ok(gave_up) = receive(client, &mut self.parts[rank], len) else {
                self.broadcast(LOST, &(rank as u64).to_le_bytes());
                return Err(protocol::lost(rank));
            };
            any_gave_up |= gave_up;
        }
        match self.missing() {
            missing if missing.is_empty() => {
                Ok(Some(self.parts.drain(..).flatten().flatten().collect()))
            }
            missing if any_gave_up => Err(protocol::missing(missing)),
            _ => Ok(None),
        }
    }

    fn missing(&mut self) -> Vec<usize> {
        (0..self.claim.size).filter(|&rank| self.parts[rank].is_none()).collect()
    }
}

impl AllGather for Server<'_> {
    fn all_gather(&mut self, part: &[u8]) -> Result<Vec<u8>> {
        self.parts = vec![None; self.claim.size];
        self.parts[0] = Some(part.to_vec());
        match poll_until(self.wait, self, |server| server.poll(part.len()), Self::missing) {
            Ok(all) => {
                self.broadcast(GATHERED, &all);
                Ok(all)
            }
            Err(error) if error.kind() == ErrorKind::Timeout => {
                let marks: Vec<u8> = self.parts.iter().map(|part| part.is_none().into()).collect();
                self.broadcast(MISSING, &marks);
                Err(self.refusal.iter().fold(error, Error::with_note))
            }
            Err(error) => Err(error),
        }
    }
}

/// Says hello to whatever holds the port. If that is a rank 0 with our job's id, it fails as well:
/// the ranks that it has admitted may be ours.
fn is_rank_0_taken(address: &Address, claim: Claim) -> bool {
    let brief = Settings { timeout: Some(Duration::from_secs(2)), ..Settings::default() };
    let answer =
        address.dial(&protocol::hello(claim), ANSWER_BYTES, &[], Wait::new(&"init", 0, &brief));
    answer.is_ok_and(|(_, answer)| answer.strip_prefix(&MAGIC) == Some(&[RANK_TAKEN]))
}

/// Reads a client's part into `slot`, if it has come. Returns whether the client has given up.
fn receive(client: &mut Connection, slot: &mut Option<Vec<u8>>, len: usize) -> io::Result<bool> {
    match client.peek(1)? {
        None => {}
        Some([PART]) if slot.is_none() => {
            *slot = client.take(1 + len)?.map(|tagged| tagged[1..].to_vec())
        }
        Some([GIVE_UP]) => return client.take(1).map(|_| true),
        Some(_) => return Err(io::ErrorKind::InvalidData.into()),
    }
    Ok(false)
}

/// Raises the soft limit on open files, often 1024, if this many clients might reach it.
fn allow_descriptors(clients: usize) {
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current / 2 < clients as u64) {
        // If this fails, `accept` does too, and that error says what to do.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    }
}
