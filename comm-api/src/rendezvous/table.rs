//! A server's keys and values, within its limits on memory.
//!
//! The keys through which ranks meet have a budget of their own, so that no other client can crowd
//! them out.
//!
//! A session is in use while some rank has a will in it: a failure for the server to store if that
//! rank disconnects. The table keeps the keys of the last few sessions that have ended, since they
//! tell a late rank why its start has failed. The keys of older sessions are deleted.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::io::{self, ErrorKind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use comm_core::base::lock;

use super::budget::{Budget, Charge};
use super::protocol::{OURS, Will};
use super::session::{name_of, publishes, session_of};

/// An estimate of the memory that one entry uses, in addition to the bytes of its key and value.
const ENTRY_BYTES: usize = 256;
/// How many sessions are kept after their last rank has left.
const KEPT_SESSIONS: usize = 16;

pub(super) struct Limits {
    /// The prefix of the keys through which ranks meet.
    pub rank_prefix: String,
    /// The memory for those keys and their values.
    pub rank_bytes: usize,
    /// The memory for all other keys and their values.
    pub other_bytes: usize,
}

/// A stored value. Its bytes count against the budget until neither the table nor an unsent answer
/// holds the value.
pub(super) struct Value {
    pub bytes: Vec<u8>,
    _charge: Option<Charge>,
}

impl Value {
    /// Makes a value that no budget pays for. Use it only for a few bytes of the server's own.
    pub fn uncharged(bytes: &[u8]) -> Arc<Self> {
        Arc::new(Self { bytes: bytes.into(), _charge: None })
    }
}

pub(super) struct Table {
    contents: Mutex<Contents>,
    changed: Condvar,
    rank_prefix: String,
    for_ranks: Budget,
    for_others: Budget,
}

#[derive(Default)]
struct Contents {
    values: BTreeMap<String, Arc<Value>>,
    /// For each session that is in use, the ids (`Will::holder`) of the ranks that are in it.
    holders: HashMap<String, HashSet<u64>>,
    /// The sessions that have fallen out of use, oldest first.
    ended: VecDeque<String>,
}

impl Table {
    pub fn new(limits: Limits) -> Self {
        let table = Self {
            contents: Mutex::default(),
            changed: Condvar::new(),
            rank_prefix: limits.rank_prefix,
            for_ranks: Budget::new(limits.rank_bytes),
            for_others: Budget::new(limits.other_bytes),
        };
        table.set(OURS, Value::uncharged(&[]));
        table
    }

    pub fn is_for_ranks(&self, key: &str) -> bool {
        key.starts_with(&self.rank_prefix)
    }

    /// Charges the budget of `key` for a value of `len` bytes, and returns an empty value with that
    /// capacity. Fails if the budget has too little left.
    pub fn allocate(&self, key: &str, len: usize) -> io::Result<Value> {
        let budget = if self.is_for_ranks(key) { &self.for_ranks } else { &self.for_others };
        // Replacing a value with an empty one only frees memory, so even a full table must accept
        // it.
        if len == 0 && self.has_bytes(key) {
            let charge = budget.charge_anyway(ENTRY_BYTES + key.len());
            return Ok(Value { bytes: Vec::new(), _charge: Some(charge) });
        }
        let charge = budget.charge(ENTRY_BYTES + key.len() + len).ok_or_else(|| full(len))?;
        Ok(Value { bytes: Vec::with_capacity(len), _charge: Some(charge) })
    }

    fn has_bytes(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| !value.bytes.is_empty())
    }

    pub fn get(&self, key: &str) -> Option<Arc<Value>> {
        lock(&self.contents).values.get(key).cloned()
    }

    pub fn wait(&self, key: &str, timeout: Duration) -> Option<Arc<Value>> {
        let is_absent = |contents: &mut Contents| !contents.values.contains_key(key);
        let waited = self.changed.wait_timeout_while(lock(&self.contents), timeout, is_absent);
        let (contents, _) = waited.unwrap_or_else(PoisonError::into_inner);
        contents.values.get(key).cloned()
    }

    pub fn set(&self, key: &str, value: Arc<Value>) {
        lock(&self.contents).values.insert(key.into(), value);
        self.changed.notify_all();
    }

    /// Marks the session of `will` as in use by the rank that made the will. A session's keys are
    /// not deleted while it is in use.
    pub fn hold(&self, will: &Will) {
        if let Some(session) = session_of(&will.key) {
            lock(&self.contents).holders.entry(session.into()).or_default().insert(will.holder);
        }
    }

    /// Undoes [`hold`](Self::hold), when that rank leaves the session.
    pub fn release(&self, will: &Will) {
        if let Some(session) = session_of(&will.key) {
            lock(&self.contents).release(session, will.holder);
        }
    }

    /// Whether any rank [holds](Self::hold) a session. A rank holds its session before it stores
    /// its first part, so whoever has read that part also sees the hold.
    pub fn has_starting_ranks(&self) -> bool {
        !lock(&self.contents).holders.is_empty()
    }
}

impl Contents {
    /// Removes `holder` from `session`. If no holder is left, the session has ended. If over
    /// [`KEPT_SESSIONS`] sessions have then ended, the oldest is deleted.
    fn release(&mut self, session: &str, holder: u64) {
        let Some(holders) = self.holders.get_mut(session) else { return };
        holders.remove(&holder);
        if !holders.is_empty() {
            return;
        }
        self.holders.remove(session);
        self.ended.push_back(session.into());
        // A late rank may have entered the oldest session again. That session's keys are then kept,
        // and the session goes back into `ended` when the late rank leaves.
        if self.ended.len() > KEPT_SESSIONS
            && let Some(oldest) = self.ended.pop_front()
            && !self.holders.contains_key(&oldest)
        {
            self.delete(&oldest);
        }
    }

    /// Deletes the keys of `session`, and the world's name too if that still points to this
    /// session.
    fn delete(&mut self, session: &str) {
        // This range has all keys that begin with `SESSION/`, because `0` is the character after
        // `/`.
        let keys = format!("{session}/")..format!("{session}0");
        self.values.extract_if(keys, |_, _| true).for_each(drop);
        let name = name_of(session);
        if self.values.get(name).is_some_and(|value| publishes(&value.bytes, session)) {
            self.values.remove(name);
        }
    }
}

/// The error for a value of `len` bytes that a table has no room for.
pub(super) fn full(len: usize) -> io::Error {
    let cause = format!(
        "the rendezvous has no room for a value of {len} bytes: one from `Rendezvous::listen` holds \
         256 MiB, and one that `init` runs holds only its job's keys"
    );
    io::Error::new(ErrorKind::StorageFull, cause)
}
