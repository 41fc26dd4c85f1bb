//! All-gathers through a store.
//!
//! A *session* is one attempt of a world's ranks to meet, and a *round* is one of its all-gathers.
//!
//! | key | value |
//! |---|---|
//! | `NAME` | the number that rank 0 has drawn for its session, and the world's size |
//! | `NAME/SESSION/ROUND/RANK` | a rank's part |
//! | `NAME/SESSION/ROUND/all` | all parts, from rank 0, so that the store serves a linear number of requests |
//! | `NAME/SESSION/ROUND/all-N` | the rest of them, if they are more than one value holds |
//! | `NAME/SESSION/failure` | a [`Failure`], which ends every wait |
//!
//! Keys outlive their world, as when torchrun restarts its workers. So a rank may at first read the
//! number of an earlier session. To detect that, every rank sends a random nonce in round 0, and
//! checks that the round's result contains its nonce. Round 0 also shows if two processes claim the
//! same rank.

use comm_core::base::nonce;
use comm_core::{Error, ErrorKind, Result};

use super::failure::Failure;
use super::keys::{Keys, Watched, not_ours};
use super::session::{failure_key, session_key};
use super::{AllGather, Seat};

/// While `missing_ranks` scans the ranks' keys, it checks once in this many ranks whether another
/// rank has already stored a failure. If so, the scan stops.
const FAILURE_CHECK_INTERVAL: usize = 64;

/// A round's result is split into values of at most this many bytes, which is well within every
/// store's limit.
const PIECE_BYTES: usize = 1 << 20;

pub(crate) struct Rounds<'a> {
    keys: Keys<'a>,
    rank: usize,
    size: usize,
    /// `NAME/SESSION`, or `None` while this rank is in no session.
    session: Option<String>,
    round: usize,
    /// True once the session's failure is in the store.
    has_failed: bool,
}

/// The result of waiting for a value, while also watching other keys that are expected not to
/// change.
enum Outcome<'k> {
    Value(Vec<u8>),
    /// This watched key changed before the value arrived.
    Changed(&'k str),
}

/// The value that rank 0 stores under the world's name, to tell the others which session to join.
struct Publication {
    /// The session's random number.
    number: u64,
    /// The size of rank 0's world.
    size: u64,
}

impl Publication {
    fn encode(&self) -> Vec<u8> {
        [self.number, self.size].map(u64::to_le_bytes).concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[number, size], []) = bytes.as_chunks() else { return None };
        Some(Self { number: u64::from_le_bytes(number), size: u64::from_le_bytes(size) })
    }
}

impl<'a> Rounds<'a> {
    fn new(keys: Keys<'a>, seat: Seat) -> Self {
        Self { keys, rank: seat.rank, size: seat.size, session: None, round: 0, has_failed: false }
    }

    /// Meets the other ranks in a store that was made for this one `session`.
    pub(super) fn in_new_store(keys: Keys<'a>, session: &str, seat: Seat) -> Result<Self> {
        let mut rounds = Self::new(keys, seat);
        // `enter` returns false if round 0 has another process's nonce for this rank.
        if !rounds.enter(session.into(), None)? {
            return Err(rounds.fail(Failure::ClaimedTwice(seat.rank)));
        }
        Ok(rounds)
    }

    /// Meets the other ranks under `name`, in a store that may hold the keys of earlier sessions.
    /// Also returns the session's number.
    pub(super) fn in_any_store(keys: Keys<'a>, name: &str, seat: Seat) -> Result<(Self, u64)> {
        let mut rounds = Self::new(keys, seat);
        let number =
            if seat.rank == 0 { rounds.open_session(name)? } else { rounds.find_session(name)? };
        Ok((rounds, number))
    }

    /// On rank 0: publishes a new session under `name`, enters it, and returns its number.
    fn open_session(&mut self, name: &str) -> Result<u64> {
        let number = nonce();
        let published = Publication { number, size: self.size as u64 }.encode();
        self.keys.set(name, &published)?;
        let publication = Watched { key: name, known: Some(&published) };
        // `enter` returns false if `name` has been overwritten, which only another rank 0 does.
        if !self.enter(session_key(name, number), Some(publication))? {
            return Err(self.fail(Failure::ClaimedTwice(0)));
        }
        Ok(number)
    }

    /// On any other rank: tries each session that is published under `name` until a session accepts
    /// this rank, and returns that session's number. An unsuitable session may be left over from an
    /// earlier world, so this rank waits for rank 0 to publish a new session rather than failing.
    fn find_session(&mut self, name: &str) -> Result<u64> {
        let Self { rank, size, .. } = *self;
        // The value of `name` that this rank tried last, and why that session did not accept it.
        let mut last_tried: Option<Vec<u8>> = None;
        let mut why_refused: Option<String> = None;
        loop {
            let watched = Watched { key: name, known: last_tried.as_deref() };
            // Only rank 0 sets this key, so it is the rank to blame for a timeout.
            let published = match self.keys.watch(&[watched], |_| vec![0]) {
                Ok((_, published)) => published,
                Err(error) => {
                    return Err(match why_refused {
                        Some(why) => error.with_note(why),
                        None => error,
                    });
                }
            };
            let Some(Publication { number, size: its_size }) = Publication::decode(&published)
            else {
                return Err(not_ours(name));
            };

            let session = session_key(name, number);
            let publication = Watched { key: name, known: Some(&published) };
            if its_size != size as u64 {
                why_refused = Some(format!(
                    "the last rank 0 under this name had a world size of {its_size}, not {size}"
                ));
            } else if self.is_open(&session)? && self.enter(session, Some(publication))? {
                return Ok(number);
            } else {
                self.withdraw();
                why_refused = Some(format!(
                    "the keys under this name are an earlier world's, or another process is rank {rank}"
                ));
            }
            last_tried = Some(published);
        }
    }

    /// Returns true if `session` has neither formed nor failed.
    fn is_open(&mut self, session: &str) -> Result<bool> {
        // A session has formed once rank 0 has published the result of round 0.
        let has_formed = self.keys.get(&format!("{session}/0/all"))?.is_some();
        Ok(!has_formed && self.keys.get(&failure_key(session))?.is_none())
    }

    /// Joins `session` by running its round 0, in which the ranks gather their nonces. Returns
    /// false if the session has formed without this process, or if the `publication` key has
    /// changed because rank 0 has published a newer session.
    fn enter(&mut self, session: String, publication: Option<Watched<'_>>) -> Result<bool> {
        // If this process dies, our own server stores this failure for the other ranks to find.
        self.keys.set_will(&failure_key(&session), &Failure::Lost(self.rank).encode())?;
        self.session = Some(session);
        self.round = 0;

        let own_key = self.key(self.rank);
        let own_nonce = nonce().to_le_bytes();
        // Stop waiting for round 0 if a newer session is published, or this rank's key changes.
        let mut unchanged = Vec::from_iter(publication);
        unchanged.push(Watched { key: &own_key, known: Some(&own_nonce) });
        match self.gather(&own_nonce, &unchanged)? {
            Outcome::Value(all) => {
                let (nonces, _) = all.as_chunks();
                Ok(nonces[self.rank] == own_nonce)
            }
            // Another process has overwritten this rank's nonce.
            Outcome::Changed(key) if key == own_key => {
                Err(self.fail(Failure::ClaimedTwice(self.rank)))
            }
            // Rank 0 has published a newer session.
            Outcome::Changed(_) => Ok(false),
        }
    }

    /// Runs one all-gather, and returns every rank's part. Each rank stores its own part. Rank 0
    /// reads all the parts and stores them joined together, and the other ranks read that result.
    /// Returns early if one of the `unchanged` keys changes.
    fn gather<'k>(&mut self, part: &[u8], unchanged: &[Watched<'k>]) -> Result<Outcome<'k>> {
        self.keys.set(&self.key(self.rank), part)?;
        let mut all = Vec::new();
        if self.rank == 0 {
            all.extend(part);
        }
        for (key, len) in self.keys_to_read(part.len()) {
            match self.await_value(&key, unchanged)? {
                Outcome::Value(value) if value.len() == len => all.extend(value),
                Outcome::Value(_) => return Err(not_ours(&key)),
                changed @ Outcome::Changed(_) => return Ok(changed),
            }
        }
        if self.rank == 0 {
            for (index, piece) in all.chunks(PIECE_BYTES).enumerate() {
                self.keys.set(&self.piece_key(index), piece)?;
            }
        }
        self.round += 1;
        Ok(Outcome::Value(all))
    }

    /// The keys that this rank reads in the current round, each with the length of its value.
    fn keys_to_read(&self, part_len: usize) -> Vec<(String, usize)> {
        if self.rank == 0 {
            // Rank 0 reads the other ranks' parts.
            return (1..self.size).map(|rank| (self.key(rank), part_len)).collect();
        }
        // The other ranks read the joined parts, which rank 0 stores in pieces.
        let total = self.size * part_len;
        let mut pieces = Vec::new();
        for (index, start) in (0..total).step_by(PIECE_BYTES).enumerate() {
            pieces.push((self.piece_key(index), PIECE_BYTES.min(total - start)));
        }
        pieces
    }

    /// Waits until `key` has a value, one of the `unchanged` keys changes, or the session fails.
    fn await_value<'k>(&mut self, key: &str, unchanged: &[Watched<'k>]) -> Result<Outcome<'k>> {
        // The indices in `watched` of `key` and of the failure's key.
        const VALUE: usize = 0;
        const FAILURE: usize = 1;
        let failure_key = self.failure_key();
        let mut watched =
            vec![Watched { key, known: None }, Watched { key: &failure_key, known: None }];
        let first_unchanged = watched.len();
        watched.extend(unchanged);

        let round_prefix = self.key("");
        let size = self.size;
        let missing = |keys: &mut Keys<'_>| {
            // If the missing ranks cannot be found out, the warning or timeout names none.
            missing_ranks(keys, &round_prefix, &failure_key, size).unwrap_or_default()
        };
        match self.keys.watch(&watched, missing) {
            Ok((VALUE, value)) => Ok(Outcome::Value(value)),
            // A rank that finishes the last round leaves, and stores a failure as it goes. So read
            // `key` once more, and ignore the failure if the value is there.
            Ok((FAILURE, failure)) => match self.keys.get(key)? {
                Some(value) => Ok(Outcome::Value(value)),
                None => Err(self.adopt_failure(&failure)),
            },
            Ok((index, _)) => Ok(Outcome::Changed(unchanged[index - first_unchanged].key)),
            Err(error) if error.kind() == ErrorKind::Timeout => Err(self.handle_timeout(error)),
            Err(error) => Err(error),
        }
    }

    /// Returns the error to report for the timeout `error`. If `error` names the missing ranks,
    /// they are stored as the session's failure for the other ranks to find. Otherwise, a failure
    /// that another rank has already stored is reported in place of `error`.
    fn handle_timeout(&mut self, error: Error) -> Error {
        if !error.ranks().is_empty() {
            self.fail(Failure::Missing(error.ranks().into()));
            return error;
        }
        match self.keys.try_get(&self.failure_key()) {
            Some(Some(failure)) => self.adopt_failure(&failure),
            _ => error,
        }
    }

    /// Returns the error for a failure that another rank has stored.
    fn adopt_failure(&mut self, encoded: &[u8]) -> Error {
        self.has_failed = true;
        match Failure::decode(encoded, self.size) {
            Some(failure) => failure.into_error(),
            None => not_ours(&self.failure_key()),
        }
    }

    /// Stores `failure` for the other ranks to find, and returns it as an error.
    fn fail(&mut self, failure: Failure) -> Error {
        self.keys.try_set(&self.failure_key(), &failure.encode());
        self.has_failed = true;
        failure.into_error()
    }

    /// Leaves the session without making it fail.
    fn withdraw(&mut self) {
        if let Some(session) = self.session.take() {
            self.keys.try_cancel_will(&failure_key(&session));
        }
    }

    /// The key `name` of the current round. This rank must be in a session.
    fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}/{}/{name}", self.session.as_deref().unwrap_or_default(), self.round)
    }

    /// The key of one piece of the current round's result.
    fn piece_key(&self, index: usize) -> String {
        if index == 0 { self.key("all") } else { self.key(format_args!("all-{index}")) }
    }

    fn failure_key(&self) -> String {
        failure_key(self.session.as_deref().unwrap_or_default())
    }
}

/// Returns the ranks that have set no part under the prefix `round`. If all have, rank 0 is to
/// blame, for not publishing the result. Returns `None` if the store does not answer, or a failure
/// has been stored meanwhile.
fn missing_ranks(
    keys: &mut Keys<'_>,
    round: &str,
    failure_key: &str,
    size: usize,
) -> Option<Vec<usize>> {
    let mut missing = Vec::new();
    for rank in 0..size {
        let is_check_due = (rank + 1).is_multiple_of(FAILURE_CHECK_INTERVAL);
        if is_check_due && keys.try_get(failure_key)?.is_some() {
            return None;
        }
        if keys.try_get(&format!("{round}{rank}"))?.is_none() {
            missing.push(rank);
        }
    }
    Some(if missing.is_empty() { vec![0] } else { missing })
}

impl AllGather for Rounds<'_> {
    fn local_ip(&self) -> Option<std::net::IpAddr> {
        self.keys.local_ip
    }

    fn all_gather(&mut self, part: &[u8]) -> Result<Vec<u8>> {
        match self.gather(part, &[])? {
            Outcome::Value(all) => Ok(all),
            // This cannot happen, since no keys are watched for changes.
            Outcome::Changed(key) => Err(not_ours(key)),
        }
    }
}

impl Drop for Rounds<'_> {
    /// Stores a failure, so that any rank that is still waiting learns that this rank has gone.
    /// This happens after a successful start too, where it is harmless: `await_value` ignores the
    /// failure if the awaited value is there.
    fn drop(&mut self) {
        if self.session.is_some() && !self.has_failed {
            self.fail(Failure::Lost(self.rank));
        }
        self.withdraw();
    }
}
