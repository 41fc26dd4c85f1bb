//! The flight recorder: a rank's latest calls, in a ring that is filled without allocating.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Intent, Label, Tick, Totals};
use crate::base::{BackendKind, ElementType, Error, ErrorKind};

/// How many calls a rank remembers.
const CAPACITY: usize = 256;
/// How many failed calls it keeps beyond those. Running ones are always kept.
const KEPT_FAILURES: usize = 64;

/// A communicator's identity, which all its ranks share.
#[derive(Debug)]
pub(crate) struct Group {
    pub id: u64,
    pub backend: BackendKind,
    pub world_ranks: Vec<usize>,
}

/// How much a call moves on this rank.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Volume {
    /// The dtype and count that the ranks agree on, or those of the message.
    pub elements: Option<(ElementType, usize)>,
    /// The larger of the input and the output.
    pub bytes: usize,
}

#[derive(Clone)]
pub(super) struct Entry {
    number: u64,
    pub group: Arc<Group>,
    /// Counts the group's collectives from 0; `None` for other calls.
    pub sequence: Option<u64>,
    pub intent: Intent,
    pub label: Option<Arc<str>>,
    pub volume: Volume,
    pub start: Tick,
    pub end: Option<Tick>,
    pub error: Option<Error>,
    pub is_cancelled: bool,
}

#[derive(Default)]
pub(crate) struct Recorder {
    entries: Vec<Entry>,
    /// The calls that have left the ring, by number: those that are running, and some that have failed.
    running: BTreeMap<u64, Entry>,
    failed: BTreeMap<u64, Entry>,
    begun: u64,
    /// Each live communicator's metrics. They are here so that a call's end takes one lock and not two.
    totals: Vec<Totals>,
    vacant: Vec<usize>,
}

impl Recorder {
    /// Notes that a call has begun, and returns its number.
    #[inline]
    pub fn begin(
        &mut self,
        group: &Arc<Group>,
        sequence: Option<u64>,
        intent: &Intent,
        label: Option<&Label>,
        start: Tick,
    ) -> u64 {
        let (number, label) = (self.begun, label.map(|label| &label.text));
        self.begun += 1;
        if self.entries.is_empty() {
            let (number, sequence, intent, label, volume, error, is_cancelled) = Default::default();
            let (group, end) = (group.clone(), Some(start));
            let blank = Entry {
                number,
                group,
                sequence,
                intent,
                label,
                volume,
                start,
                end,
                error,
                is_cancelled,
            };
            self.entries = vec![blank; CAPACITY];
        }
        let entry = &mut self.entries[number as usize % CAPACITY];
        if entry.end.is_none() {
            self.running.insert(entry.number, entry.clone());
        } else if entry.error.is_some() {
            keep_failure(&mut self.failed, entry.clone());
        }
        // Reference counts are atomic, so leave them alone when nothing has changed.
        if !Arc::ptr_eq(&entry.group, group) {
            entry.group = group.clone();
        }
        if entry.label.as_ref().map(Arc::as_ptr) != label.map(Arc::as_ptr) {
            entry.label = label.cloned();
        }
        (entry.number, entry.sequence, entry.intent) = (number, sequence, *intent);
        (entry.volume, entry.start, entry.end, entry.error, entry.is_cancelled) =
            (Volume::default(), start, None, None, false);
        number
    }

    /// Notes how a call ended.
    #[inline]
    pub fn end(&mut self, number: u64, volume: Volume, end: Tick, error: Option<&Error>) {
        let entry = &mut self.entries[number as usize % CAPACITY];
        if entry.number == number {
            (entry.volume, entry.end, entry.error) = (volume, Some(end), error.cloned());
        } else if let (Some(entry), Some(error)) = (self.running.remove(&number), error) {
            keep_failure(
                &mut self.failed,
                Entry { volume, end: Some(end), error: Some(error.clone()), ..entry },
            );
        }
    }

    /// Notes that a receive was withdrawn.
    pub fn cancel(&mut self, number: u64, end: Tick) {
        self.end(number, Volume::default(), end, None);
        let entry = &mut self.entries[number as usize % CAPACITY];
        entry.is_cancelled |= entry.number == number;
    }

    /// The number of a new communicator's totals.
    pub fn open_totals(&mut self) -> usize {
        self.vacant.pop().unwrap_or_else(|| {
            self.totals.push(Totals::default());
            self.totals.len() - 1
        })
    }

    #[inline]
    pub fn totals(&mut self, number: usize) -> &mut Totals {
        &mut self.totals[number]
    }

    pub fn close_totals(&mut self, number: usize) {
        self.totals[number] = Totals::default();
        self.vacant.push(number);
    }

    /// Oldest first.
    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        let (newer, older) = self.entries.split_at(self.begun as usize % CAPACITY);
        let unused = CAPACITY.saturating_sub(self.begun as usize);
        let mut kept: Vec<_> = self.running.values().chain(self.failed.values()).collect();
        kept.sort_by_key(|entry| entry.number);
        kept.into_iter().chain(older.iter().chain(newer).skip(unused))
    }
}

/// Keeps a failed call that has left the ring. Past the limit, it evicts the newest recoverable error or,
/// if there is none, the newest fatal one.
#[cold]
fn keep_failure(failed: &mut BTreeMap<u64, Entry>, entry: Entry) {
    use ErrorKind::{InvalidArgument, Mismatch, Unsupported};
    failed.insert(entry.number, entry);
    let rank = |entry: &Entry| {
        let kind = entry.error.as_ref().map(Error::kind);
        (matches!(kind, Some(InvalidArgument | Mismatch | Unsupported)), entry.number)
    };
    if let Some((_, number)) =
        failed.values().map(rank).max().filter(|_| failed.len() > KEPT_FAILURES)
    {
        failed.remove(&number);
    }
}
