//! All-gathers through a store.
//!
//! | key | value |
//! |---|---|
//! | `NAME` | the number that rank 0 has drawn for its session, and the world's size |
//! | `NAME/SESSION/ROUND/RANK` | a rank's part |
//! | `NAME/SESSION/ROUND/all` | all parts, from rank 0, so that the store serves a linear number of requests |
//! | `NAME/SESSION/ROUND/all-N` | the rest of them, if they are more than one value holds |
//! | `NAME/SESSION/failure` | a [`Failure`], which ends every wait |
//!
//! Keys outlive their world, as when torchrun restarts its workers, so a rank may at first read an earlier
//! session's number. It knows the live one because round 0's result holds the nonce that it sent. That
//! round also shows a rank that is claimed twice.

use comm_core::base::nonce;
use comm_core::{Error, ErrorKind, Result};

use super::AllGather;
use super::failure::Failure;
use super::keys::{Keys, not_ours};

/// A rank that looks for the missing ones stops after this many, if another has already reported them.
const SCAN: usize = 64;

/// The most that one value holds of a round's result. It is well within every store's limit.
const PIECE_BYTES: usize = 1 << 20;

pub(crate) struct Rounds<'a> {
    keys: Keys<'a>,
    rank: usize,
    size: usize,
    /// `NAME/SESSION`, while this rank takes part in one.
    session: Option<String>,
    round: usize,
    /// Whether the session's failure is in the store.
    has_failed: bool,
}

/// A key, and the value that it must keep for the session to go on.
type Unchanged<'a> = (&'a str, Option<&'a [u8]>);

pub(super) fn failure_key(session: &str) -> String {
    format!("{session}/failure")
}

/// The inverse of [`failure_key`].
pub(super) fn session_of(failure_key: &str) -> Option<&str> {
    failure_key.strip_suffix("/failure")
}

/// The `NAME` of `NAME/SESSION`.
pub(super) fn name_of(session: &str) -> &str {
    session.rsplit_once('/').map_or(session, |(name, _)| name)
}

/// Whether this value of a `NAME` points to `session`.
pub(super) fn publishes(value: &[u8], session: &str) -> bool {
    let number = value.first_chunk().map(|&bytes| u64::from_le_bytes(bytes));
    number.is_some_and(|number| session == session_key(name_of(session), number))
}

fn session_key(name: &str, number: u64) -> String {
    format!("{name}/{number:016x}")
}

impl<'a> Rounds<'a> {
    fn new(keys: Keys<'a>, (rank, size): (usize, usize)) -> Self {
        Self { keys, rank, size, session: None, round: 0, has_failed: false }
    }

    /// Meets the other ranks in a store that was made for this one `session`.
    pub(super) fn in_new_store(
        keys: Keys<'a>,
        session: &str,
        place: (usize, usize),
    ) -> Result<Self> {
        let mut rounds = Self::new(keys, place);
        match rounds.enter(session.into(), None)? {
            true => Ok(rounds),
            false => Err(rounds.fail(Failure::ClaimedTwice(place.0))),
        }
    }

    /// Meets the other ranks under `name`, whatever the store holds. Returns the session's number too.
    pub(super) fn in_any_store(
        keys: Keys<'a>,
        name: &str,
        place @ (rank, size): (usize, usize),
    ) -> Result<(Self, u64)> {
        let mut rounds = Self::new(keys, place);
        let session = |number| session_key(name, number);
        if rank == 0 {
            let number = nonce();
            let published = [number, size as u64].map(u64::to_le_bytes).concat();
            rounds.keys.set(name, &published)?;
            return match rounds.enter(session(number), Some((name, Some(&published))))? {
                true => Ok((rounds, number)),
                false => Err(rounds.fail(Failure::ClaimedTwice(0))),
            };
        }
        let (mut known, mut found) = (None::<Vec<u8>>, None::<String>);
        loop {
            let watched = rounds.keys.watch(&[(name, known.as_deref())], |_| vec![0]);
            let (_, published) = watched.map_err(|e| found.iter().fold(e, Error::with_note))?;
            let (&[number, its_size], []) = published.as_chunks() else {
                return Err(not_ours(name));
            };
            let [number, its_size] = [number, its_size].map(u64::from_le_bytes);
            if its_size != size as u64 {
                found = Some(format!(
                    "the last rank 0 under this name had a world size of {its_size}, not {size}"
                ));
            } else if rounds.is_open(&session(number))?
                && rounds.enter(session(number), Some((name, Some(&published))))?
            {
                return Ok((rounds, number));
            } else {
                rounds.withdraw();
                found = Some(format!(
                    "the keys under this name are an earlier world's, or another process is rank {rank}"
                ));
            }
            known = Some(published);
        }
    }

    /// Whether a session has neither formed nor failed.
    fn is_open(&mut self, session: &str) -> Result<bool> {
        let has_formed = self.keys.get(&format!("{session}/0/all"))?.is_some();
        Ok(!has_formed && self.keys.get(&failure_key(session))?.is_none())
    }

    /// Takes round 0. Returns false if the session has formed without this process, or `published` has
    /// changed.
    fn enter(&mut self, session: String, published: Option<Unchanged<'_>>) -> Result<bool> {
        self.keys.set_will(&failure_key(&session), &Failure::Lost(self.rank).encode())?;
        (self.session, self.round) = (Some(session), 0);
        let (key, own) = (self.key(self.rank), nonce().to_le_bytes());
        let unchanged: Vec<_> = published.into_iter().chain([(&*key, Some(&own[..]))]).collect();
        match self.gather(&own, &unchanged)? {
            Ok(all) => Ok(all.as_chunks().0[self.rank] == own),
            Err(changed) if changed == key => Err(self.fail(Failure::ClaimedTwice(self.rank))),
            Err(_) => Ok(false),
        }
    }

    /// Every rank's part, or else the key of `unchanged` that has changed.
    fn gather<'k>(
        &mut self,
        part: &[u8],
        unchanged: &[Unchanged<'k>],
    ) -> Result<std::result::Result<Vec<u8>, &'k str>> {
        self.keys.set(&self.key(self.rank), part)?;
        let total = self.size * part.len();
        let mut all = Vec::new();
        // The keys to read, each with the length of its value.
        let mut expected = Vec::new();
        if self.rank == 0 {
            all.extend(part);
            expected.extend((1..self.size).map(|rank| (self.key(rank), part.len())));
        } else {
            for (index, start) in (0..total).step_by(PIECE_BYTES).enumerate() {
                expected.push((self.piece_key(index), PIECE_BYTES.min(total - start)));
            }
        }
        for (key, len) in expected {
            match self.await_value(&key, unchanged)? {
                Ok(value) if value.len() == len => all.extend(value),
                Ok(_) => return Err(not_ours(&key)),
                changed => return Ok(changed),
            }
        }
        if self.rank == 0 {
            for (index, piece) in all.chunks(PIECE_BYTES).enumerate() {
                self.keys.set(&self.piece_key(index), piece)?;
            }
        }
        self.round += 1;
        Ok(Ok(all))
    }

    fn await_value<'k>(
        &mut self,
        key: &str,
        unchanged: &[Unchanged<'k>],
    ) -> Result<std::result::Result<Vec<u8>, &'k str>> {
        let (failure_key, round, size) = (self.failure_key(), self.key(""), self.size);
        let watched = [&[(key, None), (&failure_key, None)], unchanged].concat();
        let missing = |keys: &mut Keys<'_>| missing(keys, &round, &failure_key, size);
        let failure = match self.keys.watch(&watched, |keys| missing(keys).unwrap_or_default()) {
            Ok((0, value)) => return Ok(Ok(value)),
            // A rank that has had the last result leaves, and this one may not have read it yet.
            Ok((1, failure)) => match self.keys.get(key)? {
                Some(value) => return Ok(Ok(value)),
                None => failure,
            },
            Ok((index, _)) => return Ok(Err(unchanged[index - 2].0)),
            Err(error) if error.kind() != ErrorKind::Timeout => return Err(error),
            Err(error) if error.ranks().is_empty() => {
                self.keys.try_get(&failure_key).flatten().ok_or(error)?
            }
            Err(error) => {
                self.fail(Failure::Missing(error.ranks().into()));
                return Err(error);
            }
        };
        self.has_failed = true;
        Err(Failure::decode(&failure, size)
            .map_or_else(|| not_ours(&failure_key), Failure::into_error))
    }

    /// Tells the other ranks.
    fn fail(&mut self, failure: Failure) -> Error {
        self.keys.try_set(&self.failure_key(), &failure.encode());
        self.has_failed = true;
        failure.into_error()
    }

    /// Leaves the session, and does not fail it.
    fn withdraw(&mut self) {
        if let Some(session) = self.session.take() {
            self.keys.try_cancel_will(&failure_key(&session));
        }
    }

    fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}/{}/{name}", self.session.as_deref().unwrap_or_default(), self.round)
    }

    fn piece_key(&self, index: usize) -> String {
        if index == 0 { self.key("all") } else { self.key(format_args!("all-{index}")) }
    }

    fn failure_key(&self) -> String {
        failure_key(self.session.as_deref().unwrap_or_default())
    }
}

/// Who has set no part under `round`. If all have, it is rank 0 that has not concatenated them.
fn missing(keys: &mut Keys<'_>, round: &str, failure_key: &str, size: usize) -> Option<Vec<usize>> {
    let mut missing = Vec::new();
    for rank in 0..size {
        if rank % SCAN == SCAN - 1 && keys.try_get(failure_key)?.is_some() {
            return None;
        }
        missing.extend(keys.try_get(&format!("{round}{rank}"))?.is_none().then_some(rank));
    }
    Some(if missing.is_empty() { vec![0] } else { missing })
}

impl AllGather for Rounds<'_> {
    fn local_ip(&self) -> Option<std::net::IpAddr> {
        self.keys.local_ip
    }

    fn all_gather(&mut self, part: &[u8]) -> Result<Vec<u8>> {
        self.gather(part, &[])?.map_err(not_ours)
    }
}

impl Drop for Rounds<'_> {
    /// A rank that still waits for this one learns that it has gone.
    fn drop(&mut self) {
        if self.session.is_some() && !self.has_failed {
            self.fail(Failure::Lost(self.rank));
        }
        self.withdraw();
    }
}
