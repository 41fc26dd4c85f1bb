//! The flight recorder: a rank's latest calls, in a ring that is filled without allocating.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Intent, Label, Tick, Totals};
use crate::base::{BackendKind, ElementType, Error, ErrorKind};

/// How many calls a rank remembers.
const CAPACITY: usize = 256;
/// How many failed calls are kept after they have left the ring. Calls that are still running are
/// always kept.
const KEPT_FAILURES: usize = 64;

/// A communicator's identity, which all its ranks share.
#[derive(Debug)]
pub(crate) struct Group {
    pub id: u64,
    pub backend: BackendKind,
    pub world_ranks: Vec<usize>,
}

/// A call whose beginning has been recorded.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub number: u64,
    pub start: Tick,
}

/// How much a call moves on this rank.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Volume {
    /// The dtype and count that the ranks agree on, or those of the message.
    pub elements: Option<(ElementType, usize)>,
    /// The larger of the input and the output.
    pub bytes: usize,
}

/// One call in the flight recorder.
#[derive(Clone)]
pub(super) struct Entry {
    /// Counts all of this rank's calls from 0.
    number: u64,
    pub group: Arc<Group>,
    /// Counts the group's collectives from 0. It is `None` for other calls.
    pub sequence: Option<u64>,
    pub intent: Intent,
    pub label: Option<Arc<str>>,
    pub volume: Volume,
    pub start: Tick,
    /// `None` while the call is running.
    pub end: Option<Tick>,
    pub error: Option<Error>,
    pub is_cancelled: bool,
}

impl Entry {
    /// Fills a place in the ring that no call has used yet. It looks like a call that has
    /// succeeded, so it is simply overwritten.
    fn unused(group: Arc<Group>, now: Tick) -> Self {
        Self {
            number: 0,
            group,
            sequence: None,
            intent: Intent::default(),
            label: None,
            volume: Volume::default(),
            start: now,
            end: Some(now),
            error: None,
            is_cancelled: false,
        }
    }
}

/// Calls that newer calls have overwritten in the ring, but that a trace must still show: calls
/// that are running, and some that have failed. The keys are the calls' numbers.
#[derive(Default)]
struct Kept {
    running: BTreeMap<u64, Entry>,
    failed: BTreeMap<u64, Entry>,
}

/// One rank's latest calls, and the metrics of its communicators.
#[derive(Default)]
pub(crate) struct Recorder {
    /// The ring. Call `n` is at index `n % CAPACITY`.
    entries: Vec<Entry>,
    kept: Kept,
    /// How many calls have begun, which is the number of the next one.
    begun: u64,
    /// Each live communicator's metrics. They are here so that a call's end takes one lock and not
    /// two.
    totals: Vec<Totals>,
    /// The indices of `totals` that can be reused.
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
        let number = self.begun;
        self.begun += 1;
        // The first call allocates the ring.
        if self.entries.is_empty() {
            self.entries = vec![Entry::unused(group.clone(), start); CAPACITY];
        }
        let entry = &mut self.entries[number as usize % CAPACITY];
        // The call that is being overwritten is kept if it is running or has failed. The exception
        // is a running nonblocking (`start_*`) send or receive, because there can be very many of
        // them. `recall` adds such a call back when a trace needs it.
        let is_running = entry.end.is_none();
        let is_started_message = entry.intent.is_started;
        if (is_running && !is_started_message) || entry.error.is_some() {
            self.kept.keep(entry);
        }
        // Cloning an `Arc` costs an atomic operation, so replace the group and the label only if
        // they differ from the overwritten call's.
        if !Arc::ptr_eq(&entry.group, group) {
            entry.group = group.clone();
        }
        let label = label.map(|label| &label.text);
        if entry.label.as_ref().map(Arc::as_ptr) != label.map(Arc::as_ptr) {
            entry.label = label.cloned();
        }
        entry.number = number;
        entry.sequence = sequence;
        entry.intent = *intent;
        entry.volume = Volume::default();
        entry.start = start;
        entry.end = None;
        entry.is_cancelled = false;
        number
    }

    /// Notes how a call ended.
    #[inline(always)]
    pub fn end(&mut self, number: u64, volume: Volume, end: Tick, error: Option<&Error>) {
        let entry = &mut self.entries[number as usize % CAPACITY];
        if entry.number == number && error.is_none() {
            entry.volume = volume;
            entry.end = Some(end);
        } else {
            self.end_slow_path(number, volume, end, error);
        }
    }

    /// The slow path of [`Self::end`], for a call that has failed or has already left the ring.
    #[cold]
    fn end_slow_path(&mut self, number: u64, volume: Volume, end: Tick, error: Option<&Error>) {
        let entry = &mut self.entries[number as usize % CAPACITY];
        if entry.number == number {
            entry.volume = volume;
            entry.end = Some(end);
            entry.error = error.cloned();
            return;
        }
        // The call has left the ring. It stays in the recorder only if it has failed.
        let Some(running) = self.kept.running.remove(&number) else { return };
        if error.is_some() {
            let mut failed = Entry { volume, end: Some(end), error: error.cloned(), ..running };
            self.kept.keep(&mut failed);
        }
    }

    /// Adds a nonblocking (`start_*`) send or receive that is still running back to the recorder,
    /// if its entry in the ring buffer has been overwritten.
    #[cold]
    pub fn recall(
        &mut self,
        record: Record,
        group: &Arc<Group>,
        intent: &Intent,
        label: Option<&Label>,
    ) {
        let Record { number, start } = record;
        if self.entries[number as usize % CAPACITY].number == number {
            return;
        }
        let entry = Entry {
            number,
            group: group.clone(),
            sequence: None,
            intent: *intent,
            label: label.map(|label| label.text.clone()),
            volume: Volume::default(),
            start,
            end: None,
            error: None,
            is_cancelled: false,
        };
        self.kept.running.insert(number, entry);
    }

    /// Notes that a receive was withdrawn.
    pub fn cancel(&mut self, number: u64, end: Tick) {
        self.end(number, Volume::default(), end, None);
        let entry = &mut self.entries[number as usize % CAPACITY];
        if entry.number == number {
            entry.is_cancelled = true;
        }
    }

    /// Makes empty totals for a new communicator, and returns their index.
    pub fn open_totals(&mut self) -> usize {
        if let Some(index) = self.vacant.pop() {
            return index;
        }
        self.totals.push(Totals::default());
        self.totals.len() - 1
    }

    #[inline]
    pub fn totals(&mut self, number: usize) -> &mut Totals {
        &mut self.totals[number]
    }

    pub fn close_totals(&mut self, number: usize) {
        self.totals[number] = Totals::default();
        self.vacant.push(number);
    }

    /// All remembered calls, oldest first.
    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        // The next call will overwrite the oldest, so the ring's order starts at that call's slot.
        let next_slot = self.begun as usize % CAPACITY;
        let (newer, older) = self.entries.split_at(next_slot);
        // Until the ring is full, the slots in `older` have never been used.
        let unused = CAPACITY.saturating_sub(self.begun as usize);
        let in_ring = older.iter().chain(newer).skip(unused);

        // The calls that have left the ring are older than all the calls in it.
        let mut kept: Vec<_> =
            self.kept.running.values().chain(self.kept.failed.values()).collect();
        kept.sort_by_key(|entry| entry.number);
        kept.into_iter().chain(in_ring)
    }
}

impl Kept {
    /// Keeps a running or failed call that is about to be overwritten in the ring, and clears the
    /// error in the call's slot so that the next call does not inherit it.
    #[cold]
    fn keep(&mut self, entry: &mut Entry) {
        let kept = if entry.end.is_none() { &mut self.running } else { &mut self.failed };
        kept.insert(entry.number, entry.clone());
        entry.error = None;
        if self.failed.len() > KEPT_FAILURES {
            self.forget_a_failure();
        }
    }

    /// Drops the kept failure that says least about why a job ended. That is the newest error that
    /// left its communicator usable. If there is no such error, the newest failure is dropped.
    fn forget_a_failure(&mut self) {
        use ErrorKind::{InvalidArgument, Mismatch, Unsupported};
        let is_recoverable = |entry: &&Entry| {
            let kind = entry.error.as_ref().map(Error::kind);
            matches!(kind, Some(InvalidArgument | Mismatch | Unsupported))
        };
        if let Some(recoverable) = self.failed.values().rfind(is_recoverable) {
            let number = recoverable.number;
            self.failed.remove(&number);
        } else {
            self.failed.pop_last();
        }
    }
}
