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

/// The calls that have left the ring, by number: those that are running, and some that have failed.
#[derive(Default)]
struct Kept {
    running: BTreeMap<u64, Entry>,
    failed: BTreeMap<u64, Entry>,
}

#[derive(Default)]
pub(crate) struct Recorder {
    entries: Vec<Entry>,
    kept: Kept,
    begun: u64,
    /// Each live communicator's metrics. They are here so that a call's end takes one lock and not two.
    totals: Vec<Totals>,
    vacant: Vec<usize>,
}

impl Recorder {
    /// Notes that a call has begun, and returns its number.
    #[inline(always)]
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
        if entry.end.is_none() || entry.error.is_some() {
            self.kept.keep(entry);
        }
        // Reference counts are atomic, so leave them alone when nothing has changed.
        if !Arc::ptr_eq(&entry.group, group) {
            entry.group = group.clone();
        }
        if entry.label.as_ref().map(Arc::as_ptr) != label.map(Arc::as_ptr) {
            entry.label = label.cloned();
        }
        (entry.number, entry.sequence, entry.intent) = (number, sequence, *intent);
        (entry.volume, entry.start, entry.end, entry.is_cancelled) =
            (Volume::default(), start, None, false);
        number
    }

    /// Notes how a call ended.
    #[inline(always)]
    pub fn end(&mut self, number: u64, volume: Volume, end: Tick, error: Option<&Error>) {
        let entry = &mut self.entries[number as usize % CAPACITY];
        if entry.number == number && error.is_none() {
            (entry.volume, entry.end) = (volume, Some(end));
        } else {
            self.end_rarely(number, volume, end, error);
        }
    }

    /// For a call that has failed, or has left the ring.
    #[cold]
    fn end_rarely(&mut self, number: u64, volume: Volume, end: Tick, error: Option<&Error>) {
        let entry = &mut self.entries[number as usize % CAPACITY];
        if entry.number == number {
            (entry.volume, entry.end, entry.error) = (volume, Some(end), error.cloned());
        } else if let (Some(entry), Some(_)) = (self.kept.running.remove(&number), error) {
            self.kept.keep(&mut Entry { volume, end: Some(end), error: error.cloned(), ..entry });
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
        let mut kept: Vec<_> =
            self.kept.running.values().chain(self.kept.failed.values()).collect();
        kept.sort_by_key(|entry| entry.number);
        kept.into_iter().chain(older.iter().chain(newer).skip(unused))
    }
}

impl Kept {
    /// Keeps a call that is leaving the ring, and takes its error. Past the limit, it evicts the newest
    /// recoverable error or, if there is none, the newest fatal one.
    #[cold]
    fn keep(&mut self, entry: &mut Entry) {
        use ErrorKind::{InvalidArgument, Mismatch, Unsupported};
        let kept = if entry.end.is_none() { &mut self.running } else { &mut self.failed };
        kept.insert(entry.number, entry.clone());
        entry.error = None;
        let rank = |entry: &Entry| {
            let kind = entry.error.as_ref().map(Error::kind);
            (matches!(kind, Some(InvalidArgument | Mismatch | Unsupported)), entry.number)
        };
        let least =
            (self.failed.len() > KEPT_FAILURES).then(|| self.failed.values().map(rank).max());
        least.flatten().inspect(|(_, number)| _ = self.failed.remove(number));
    }
}
