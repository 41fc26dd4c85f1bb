//! An all-gather through the key-value store that torchrun's agent runs at `MASTER_PORT`.
//!
//! The store speaks torch's `TCPStore` protocol: an opcode byte and its fields in host byte
//! order, where a blob is a `u64` length and the bytes. torch 2.1 has no `VALIDATE`, so
//! its other opcodes are one less; later releases have only added to them.
//!
//! Keys survive a restart of the workers, and the agents of one job may count restarts
//! differently. So rank 0 draws a session number and publishes it, and all other keys lie under
//! that number. A rank may at first read an earlier session's; it knows the live one because the
//! result of its first round holds the nonce that it sent.

use comm_core::base::nonce;
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};

use super::connection::Connection;
use super::polling::poll_until;
use super::{Address, AllGather, Claim};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const VALIDATION: u32 = 0x3C85_F7CE;
const READY: u8 = 0;
const NOT_READY: u8 = 1;

const SESSION_KEY: &str = "comm-api/1/session";

pub(super) struct Store<'a> {
    connection: Connection,
    claim: Claim,
    wait: Wait<'a>,
    /// Whether the store is from before `VALIDATE`.
    is_old: bool,
    session: u64,
    round: usize,
}

impl<'a> Store<'a> {
    pub fn join(address: &Address, claim: Claim, wait: Wait<'a>) -> Result<Self> {
        let mut store = match Self::connect(address, claim, wait, false) {
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                Self::connect(address, claim, wait, true)
            }
            connected => connected,
        }
        .map_err(|error| match error.kind() {
            ErrorKind::PeerLost => error
                .with_kind(ErrorKind::Launch)
                .with_note("it must be the store of torch 2.1 or later"),
            _ => error,
        })?;
        if claim.rank == 0 {
            store.set(SESSION_KEY, &store.session.to_le_bytes())?;
            store.all_gather(&nonce().to_le_bytes())?;
        } else {
            store.find_session()?;
        }
        Ok(store)
    }

    /// Fails with `PeerLost` if the store closes the connection, as an old one does at `VALIDATE`.
    fn connect(address: &Address, claim: Claim, wait: Wait<'a>, is_old: bool) -> Result<Self> {
        let (connection, _) = address.dial(&[], 0, &[], wait)?;
        let mut store = Self { connection, claim, wait, is_old, session: nonce(), round: 0 };
        if !is_old {
            store.request(VALIDATE, &VALIDATION.to_ne_bytes(), &[])?;
            // An old store reads `VALIDATE` as `SET`, and the next 8 bytes as a length. This key's
            // length makes that 2^50, so it fails at once; a smaller one it might try to allocate.
            store.set(&"-".repeat(1024), &[0])?;
        }
        store.has(SESSION_KEY).map(|_| store)
    }

    fn find_session(&mut self) -> Result<()> {
        let (mine, Claim { rank, size, .. }) = (nonce().to_le_bytes(), self.claim);
        // False until a session has been read, and once it has proved to be an earlier attempt's.
        let may_be_live = std::cell::Cell::new(false);
        let poll = |store: &mut Self| {
            let published = store.get(SESSION_KEY, 8)?.and_then(|bytes| bytes.try_into().ok());
            if let Some(session) = published.map(u64::from_le_bytes)
                && session != store.session
            {
                store.session = session;
                store.set(&store.key(rank), &mine)?;
                may_be_live.set(true);
            }
            if may_be_live.get()
                && let Some(all) = store.get(&store.key("all"), size * mine.len())?
            {
                may_be_live.set(all.chunks(mine.len()).nth(rank) == Some(&mine));
                return Ok(may_be_live.get().then_some(()));
            }
            Ok(None)
        };
        let missing = |store: &mut Self| if may_be_live.get() { store.missing() } else { vec![0] };
        poll_until(self.wait, self, poll, missing).map(|()| self.round += 1)
    }

    fn await_value(&mut self, key: &str, len: usize) -> Result<Vec<u8>> {
        poll_until(self.wait, self, |store| store.get(key, len), Self::missing)
    }

    /// Who has sent no part this round. If all have, it is rank 0 that has not concatenated them.
    fn missing(&mut self) -> Vec<usize> {
        let ranks = 0..self.claim.size;
        let sent: Result<Vec<_>> = ranks.clone().map(|rank| self.has(&self.key(rank))).collect();
        // The next poll reports a failure.
        let Ok(sent) = sent else { return Vec::new() };
        let missing: Vec<_> = ranks.filter(|&rank| !sent[rank]).collect();
        if missing.is_empty() { vec![0] } else { missing }
    }

    fn key(&self, name: impl std::fmt::Display) -> String {
        // An elastic job may restart with another size, and so with values of other lengths.
        format!("comm-api/1/{:016x}/{}/{}/{name}", self.session, self.claim.size, self.round)
    }

    fn set(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.request(SET, &[], &[key.as_bytes(), value])
    }

    fn has(&mut self, key: &str) -> Result<bool> {
        self.request(CHECK, &1u64.to_ne_bytes(), &[key.as_bytes()])?;
        match self.connection.read(1, self.wait)?[..] {
            [READY] => Ok(true),
            [NOT_READY] => Ok(false),
            _ => Err(Error::launch("what answers there is not a TCPStore")),
        }
    }

    /// The key's value, which must have `len` bytes. `GET` is only for keys that exist.
    fn get(&mut self, key: &str, len: usize) -> Result<Option<Vec<u8>>> {
        if !self.has(key)? {
            return Ok(None);
        }
        self.request(GET, &[], &[key.as_bytes()])?;
        if self.connection.read(8, self.wait)? != (len as u64).to_ne_bytes() {
            return Err(Error::launch(format!("the value of {key} does not have {len} bytes")));
        }
        self.connection.read(len, self.wait).map(Some)
    }

    fn request(&mut self, opcode: u8, head: &[u8], blobs: &[&[u8]]) -> Result<()> {
        let mut message = [&[opcode - u8::from(self.is_old)], head].concat();
        for blob in blobs {
            message.extend((blob.len() as u64).to_ne_bytes());
            message.extend(*blob);
        }
        self.connection.write(&message, self.wait)
    }
}

impl AllGather for Store<'_> {
    /// Rank 0 concatenates the parts, so that the store serves a linear number of requests.
    fn all_gather(&mut self, part: &[u8]) -> Result<Vec<u8>> {
        self.set(&self.key(self.claim.rank), part)?;
        let mut all = Vec::new();
        if self.claim.rank == 0 {
            for rank in 0..self.claim.size {
                all.extend(self.await_value(&self.key(rank), part.len())?);
            }
            self.set(&self.key("all"), &all)?;
        } else {
            all = self.await_value(&self.key("all"), self.claim.size * part.len())?;
        }
        self.round += 1;
        Ok(all)
    }
}
