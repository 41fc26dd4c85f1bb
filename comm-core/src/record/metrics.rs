//! Calls, bytes and time, by label and operation.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::clock::{Scale, Tick};
use super::{Label, Operation};
use crate::base::Settings;
use crate::gpu::Timer;

/// The most labels that get totals of their own. Without a limit, a program that puts a step number
/// in its labels would run out of memory.
const MAX_LABELS: usize = 10_000;
const OTHER_LABELS: &str = "(other labels)";
/// The key in `Totals::labeled` of the one row that all labels beyond `MAX_LABELS` share.
const OTHER_LABELS_KEY: u64 = 0;

/// The totals for one label and operation, over the calls that succeeded.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Metric {
    /// The label, which is empty for calls that had none.
    pub label: String,
    /// The method's name, such as `all_reduce`.
    pub operation: &'static str,
    /// How many calls there were.
    pub calls: u64,
    /// The sum, over the calls, of the larger of this rank's input and output.
    pub bytes: u64,
    /// How many of the calls were timed. See `Config::sample_every` for which calls are timed.
    pub timed_calls: u64,
    /// The time that the timed calls took, waiting for peers included. A call that NCCL queues is
    /// timed by events on its stream, and counts here and in `timed_calls` once the GPU has run it.
    pub time: Duration,
}

/// A communicator's [`Metric`]s, sorted by label and operation. It prints as a table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics(Vec<Metric>);

impl Metrics {
    /// The totals for `label` (empty for none) and `operation`, if there were any such calls.
    pub fn get(&self, label: &str, operation: &str) -> Option<&Metric> {
        self.iter().find(|metric| metric.label == label && metric.operation == operation)
    }
}

impl std::ops::Deref for Metrics {
    type Target = [Metric];

    fn deref(&self) -> &[Metric] {
        &self.0
    }
}

/// Adds up the metrics of several communicators, by label and operation.
impl std::iter::Sum for Metrics {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut sums = BTreeMap::<(String, &str), Metric>::new();
        for metric in parts.flat_map(|part| part.0) {
            let key = (metric.label.clone(), metric.operation);
            if let Some(sum) = sums.get_mut(&key) {
                sum.calls = sum.calls.saturating_add(metric.calls);
                sum.bytes = sum.bytes.saturating_add(metric.bytes);
                sum.timed_calls = sum.timed_calls.saturating_add(metric.timed_calls);
                sum.time = sum.time.saturating_add(metric.time);
            } else {
                sums.insert(key, metric);
            }
        }
        Self(sums.into_values().collect())
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = |metric: &Metric| metric.label.escape_debug().to_string();
        let label_widths = self.iter().map(|metric| label(metric).chars().count());
        let width = label_widths.fold("label".len(), usize::max);
        write!(f, "{:width$}  {:20} {:>10} {:>15}", "label", "operation", "calls", "bytes")?;
        write!(f, " {:>10} {:>12} {:>12}", "timed", "time", "mean")?;
        for metric in self.iter() {
            let Metric { operation, calls, bytes, timed_calls, time, .. } = metric;
            let mean = time.div_f64((*timed_calls).max(1) as f64);
            write!(f, "\n{:width$}  {operation:20} {calls:>10} {bytes:>15}", label(metric))?;
            write!(f, " {timed_calls:>10} {time:>12.2?} {mean:>12.2?}")?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Default)]
struct Counts {
    calls: u64,
    bytes: u64,
    timed_calls: u64,
    /// The total time of the calls that were timed on the host.
    time: Tick,
    /// The total time of the calls that were timed on a GPU.
    gpu_time: Duration,
    /// How many more calls go untimed before the next one is timed.
    untimed: u64,
}

/// One label's counts, indexed by operation.
type Row = [Counts; Operation::ALL.len()];

/// A call that is being timed on a GPU.
struct QueuedCall {
    label: Option<Label>,
    operation: Operation,
    timer: Timer,
}

/// One communicator's running totals.
#[derive(Default)]
pub(crate) struct Totals {
    unlabeled: Row,
    /// Each label's text and counts, by the label's hash.
    labeled: HashMap<u64, (Arc<str>, Box<Row>)>,
    /// Timed calls that the GPU had not finished when last asked, oldest first.
    queued: VecDeque<QueuedCall>,
}

impl Totals {
    /// Returns true if the next call with this label and operation is to be timed.
    pub fn is_due(&mut self, label: Option<&Label>, operation: Operation) -> bool {
        self.row(label)[operation as usize].untimed == 0
    }

    /// Counts a call that is still queued on a GPU's stream. `collect` adds the call's time later,
    /// once the GPU has run the call and `timer` can be read.
    pub fn add_queued(
        &mut self,
        label: Option<&Label>,
        operation: Operation,
        bytes: usize,
        timer: Timer,
        settings: &Settings,
    ) {
        let counts = &mut self.row(label)[operation as usize];
        // Choose when to time the next call. At first, one call in `sample_every` is timed. Once
        // there have been `sample_queued_every` calls, one call in that many is timed.
        let is_among_first = counts.calls + 1 < settings.sample_queued_every;
        counts.untimed =
            if is_among_first { settings.sample_every } else { settings.sample_queued_every };
        // `untimed` is now above 0, so this counts the call and its bytes, and adds no time.
        self.add(label, operation, bytes, Tick::default(), settings.sample_every);
        self.collect();
        self.queued.push_back(QueuedCall { label: label.cloned(), operation, timer });
    }

    /// Adds the times of the queued calls that the GPU has finished.
    fn collect(&mut self) {
        while let Some(call) = self.queued.pop_front() {
            match call.timer.read() {
                Ok(Some(time)) => {
                    let counts = &mut self.row(call.label.as_ref())[call.operation as usize];
                    counts.timed_calls += 1;
                    counts.gpu_time += time;
                }
                // The GPU has not finished this call. Try again later.
                Ok(None) => {
                    self.queued.push_front(call);
                    return;
                }
                // The GPU has failed, so this call has no time.
                Err(_) => {}
            }
        }
    }

    /// Counts a call that has succeeded. Only one call in every `sample_every` is timed, and `time`
    /// is ignored for the others.
    #[inline(always)]
    pub fn add(
        &mut self,
        label: Option<&Label>,
        operation: Operation,
        bytes: usize,
        time: Tick,
        sample_every: u64,
    ) {
        let counts = &mut self.row(label)[operation as usize];
        counts.calls += 1;
        counts.bytes = counts.bytes.saturating_add(bytes as u64);
        if counts.untimed == 0 {
            counts.timed_calls += 1;
            counts.time.add(time);
            counts.untimed = sample_every;
        }
        counts.untimed = counts.untimed.saturating_sub(1);
    }

    #[inline(always)]
    fn row(&mut self, label: Option<&Label>) -> &mut Row {
        match label {
            None => &mut self.unlabeled,
            Some(label) => self.labeled_row(label),
        }
    }

    /// Returns the counts of `label`. Past [`MAX_LABELS`], all new labels share one row.
    fn labeled_row(&mut self, label: &Label) -> &mut Row {
        let fits = self.labeled.len() < MAX_LABELS || self.labeled.contains_key(&label.hash);
        let key = if fits { label.hash } else { OTHER_LABELS_KEY };
        let (_, row) = self.labeled.entry(key).or_insert_with(|| {
            let text = if fits { label.text.clone() } else { OTHER_LABELS.into() };
            (text, Box::default())
        });
        row
    }

    /// Returns a [`Metric`] for each label and operation that has had a call.
    pub fn read(&mut self) -> Metrics {
        self.collect();
        let scale = Scale::now();
        let labeled = self.labeled.values().map(|(label, row)| (&**label, &**row));
        let mut metrics = Vec::new();
        for (label, row) in labeled.chain([("", &self.unlabeled)]) {
            for (operation, counts) in Operation::ALL.iter().zip(row) {
                if counts.calls > 0 {
                    metrics.push(Metric {
                        label: label.to_owned(),
                        operation: operation.name(),
                        calls: counts.calls,
                        bytes: counts.bytes,
                        timed_calls: counts.timed_calls,
                        time: scale.duration(counts.time) + counts.gpu_time,
                    });
                }
            }
        }
        metrics.sort_by(|a, b| (&a.label, a.operation).cmp(&(&b.label, b.operation)));
        Metrics(metrics)
    }
}
