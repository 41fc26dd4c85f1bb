//! Calls, bytes and time, by label and operation.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::clock::{Scale, Tick};
use super::{Label, Operation};
use crate::base::Settings;
use crate::gpu::Timer;

/// A program that puts a step number in its labels must not run out of memory for it.
const MAX_LABELS: usize = 10_000;
const OTHER_LABELS: &str = "(other labels)";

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
    /// How many of the calls were timed: all, except as `Config::sample_every` says.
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
        let mut all: Vec<_> = parts.flat_map(|part| part.0).collect();
        all.sort_by(|a, b| (&a.label, a.operation).cmp(&(&b.label, b.operation)));
        all.dedup_by(|next, sum| {
            let same = (&next.label, next.operation) == (&sum.label, sum.operation);
            if same {
                sum.calls = sum.calls.saturating_add(next.calls);
                sum.bytes = sum.bytes.saturating_add(next.bytes);
                sum.timed_calls = sum.timed_calls.saturating_add(next.timed_calls);
                sum.time = sum.time.saturating_add(next.time);
            }
            same
        });
        Self(all)
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = |metric: &Metric| metric.label.escape_debug().to_string();
        let width = self.iter().map(|metric| label(metric).chars().count()).fold(5, usize::max);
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
    time: Tick,
    gpu_time: Duration,
    /// The calls to let pass before the next that is timed.
    untimed: u64,
}

type Row = [Counts; Operation::ALL.len()];

/// The running totals.
#[derive(Default)]
pub(crate) struct Totals {
    unlabeled: Row,
    labeled: HashMap<u64, (Arc<str>, Box<Row>)>,
    /// Timed calls that the GPU had not finished when last asked, oldest first.
    queued: std::collections::VecDeque<(Option<Label>, Operation, Timer)>,
}

impl Totals {
    /// Whether the next such call is one of those that are timed.
    pub fn is_due(&mut self, label: Option<&Label>, operation: Operation) -> bool {
        self.row(label)[operation as usize].untimed == 0
    }

    /// As `add`, for a call that was due and that is still on a stream.
    pub fn add_queued(
        &mut self,
        label: Option<&Label>,
        operation: Operation,
        bytes: usize,
        timer: Timer,
        settings: &Settings,
    ) {
        let (counts, seldom) =
            (&mut self.row(label)[operation as usize], settings.sample_queued_every);
        counts.untimed = if counts.calls + 1 < seldom { settings.sample_every } else { seldom };
        self.add(label, operation, bytes, Tick::default(), settings.sample_every);
        self.collect();
        self.queued.push_back((label.cloned(), operation, timer));
    }

    /// Adds the times of the calls that have finished. One on a GPU that has failed has none.
    fn collect(&mut self) {
        while let Some(time) = self.queued.front().and_then(|(.., timer)| timer.read().transpose())
        {
            if let (Some((label, operation, _)), Ok(time)) = (self.queued.pop_front(), time) {
                let counts = &mut self.row(label.as_ref())[operation as usize];
                counts.timed_calls += 1;
                counts.gpu_time += time;
            }
        }
    }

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

    fn labeled_row(&mut self, label: &Label) -> &mut Row {
        let fits = self.labeled.len() < MAX_LABELS || self.labeled.contains_key(&label.hash);
        let text = || if fits { label.text.clone() } else { OTHER_LABELS.into() };
        let key = if fits { label.hash } else { 0 };
        &mut self.labeled.entry(key).or_insert_with(|| (text(), Box::default())).1
    }

    pub fn read(&mut self) -> Metrics {
        self.collect();
        let scale = Scale::now();
        let labeled = self.labeled.values().map(|(label, row)| (&**label, &**row));
        let mut metrics = Vec::new();
        for (label, row) in labeled.chain([("", &self.unlabeled)]) {
            let used = Operation::ALL.iter().zip(row).filter(|(_, counts)| counts.calls > 0);
            metrics.extend(used.map(|(operation, counts)| Metric {
                label: label.to_owned(),
                operation: operation.name(),
                calls: counts.calls,
                bytes: counts.bytes,
                timed_calls: counts.timed_calls,
                time: scale.duration(counts.time) + counts.gpu_time,
            }));
        }
        metrics.sort_by(|a, b| (&a.label, a.operation).cmp(&(&b.label, b.operation)));
        Metrics(metrics)
    }
}
