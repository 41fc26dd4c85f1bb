//! The calls that one communicator has queued, and that the GPU has yet to finish.
//!
//! Its lock is never held during a call to the driver, since the watchdog needs it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use comm_core::base::lock;
use comm_core::gpu::{DeviceStream, Event, WorkLog};
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};

use crate::watchdog;

/// A stream takes about a thousand launches and events. Then a launch blocks, and holds up other threads'
/// calls to the driver. A call adds a handful.
const MOST_CALLS: usize = 128;

/// Counts the launches of all communicators. It publishes nothing else.
static LAUNCHES: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub struct Queue(Mutex<VecDeque<Entry>>);

struct Entry {
    number: u64,
    /// The count of launches when this one began, and when it ended. Another thread's may overlap it.
    began: u64,
    ended: Option<u64>,
    /// `None` during the launch.
    end: Option<Arc<End>>,
    /// When it was queued or, if later, when the call before it was seen to finish.
    since: Duration,
    timeout: Option<Duration>,
    subject: String,
}

/// The point on its stream that follows a call.
pub struct End {
    event: Event,
    /// cudarc stops ordering a context's buffers when its last stream is dropped.
    stream: DeviceStream,
}

impl End {
    pub fn of(stream: &DeviceStream) -> Result<Self> {
        Ok(Self { event: stream.mark()?, stream: stream.clone() })
    }
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    pub fn is_full(&self) -> bool {
        lock(&self.0).len() >= MOST_CALLS
    }

    /// Adds a call before its launch, which its deadline covers too. Returns its number in `log`.
    pub fn push(&self, log: &WorkLog, wait: &Wait<'_>) -> u64 {
        let (timeout, subject) = (wait.timeout(), wait.subject().to_string());
        let mut entries = lock(&self.0);
        let number = log.issue();
        let began = LAUNCHES.fetch_add(1, SeqCst) + 1;
        let since = watchdog::now();
        entries.push_back(Entry { number, began, ended: None, end: None, since, timeout, subject });
        number
    }

    /// A call has been launched. One that was captured has no end, and is forgotten.
    pub fn launched(&self, number: u64, end: Option<End>) {
        let mut entries = lock(&self.0);
        let Some(index) = entries.iter().rposition(|entry| entry.number == number) else { return };
        entries[index].ended = Some(LAUNCHES.load(SeqCst));
        match end {
            Some(end) => entries[index].end = Some(Arc::new(end)),
            None => drop(entries.remove(index)),
        }
    }

    /// Whether any of its calls may be on a stream behind one of `other`'s.
    pub fn may_follow(&self, other: &Self) -> bool {
        let Some(first) = lock(&other.0).front().map(|entry| entry.began) else { return false };
        lock(&self.0).iter().any(|entry| entry.ended.is_none_or(|ended| ended >= first))
    }

    /// Asks the driver for the last call that has ended, along with all before it.
    pub fn last_ended(&self) -> Result<Option<u64>> {
        let launched = |most| -> Vec<_> {
            let entries = lock(&self.0);
            entries.iter().take(most).map_while(|it| Some((it.number, it.end.clone()?))).collect()
        };
        let Some((first, end)) = launched(1).pop() else { return Ok(None) };
        if !end.event.has_passed()? {
            return Ok(None);
        }
        let (mut last, mut outcome) = (first, Ok(()));
        let mut later = launched(usize::MAX);
        later.retain(|(number, _)| *number > first);
        // One stream's events pass in order, so a few queries find how many have.
        for run in later.chunk_by(|(_, a), (_, b)| a.stream.raw() == b.stream.raw()) {
            let passed = run.partition_point(|(_, end)| {
                end.event.has_passed().map_err(|error| outcome = Err(error)).unwrap_or(false)
            });
            last = run[..passed].last().map_or(last, |(number, _)| *number);
            if passed < run.len() {
                break;
            }
        }
        outcome.map(|()| Some(last))
    }

    /// Forgets the calls up to `number`. That may destroy their streams.
    pub fn remove(&self, number: u64) {
        let mut entries = lock(&self.0);
        let count = entries.partition_point(|entry| entry.number <= number);
        let removed: Vec<_> = entries.drain(..count).collect();
        if let Some(next) = entries.front_mut().filter(|_| count > 0) {
            next.since = watchdog::now();
        }
        drop(entries);
        drop(removed);
    }

    /// When the first call is overdue, by the watchdog's clock.
    pub fn deadline(&self) -> Option<Duration> {
        lock(&self.0).front()?.deadline()
    }

    /// Fails if the first call was overdue at `time`.
    pub fn check_deadline(&self, time: Duration) -> Result<()> {
        let entries = lock(&self.0);
        let overdue = entries.front().filter(|it| it.deadline().is_some_and(|at| at <= time));
        let Some(Entry { end, subject, timeout: Some(timeout), .. }) = overdue else {
            return Ok(());
        };
        let seconds = timeout.as_secs_f64();
        let cause = match end {
            Some(_) => format!("{subject} did not finish on the GPU within {seconds} s"),
            None => format!(
                "NCCL did not queue {subject} within {seconds} s: it is connecting the ranks, or the \
                 driver is blocked"
            ),
        };
        Err(Error::new(ErrorKind::Timeout, cause))
    }

    /// What the first call is.
    pub fn subject(&self) -> Option<String> {
        lock(&self.0).front().map(|entry| entry.subject.clone())
    }
}

impl Entry {
    /// The clock may have been a round behind at `since`.
    fn deadline(&self) -> Option<Duration> {
        (self.since + watchdog::ROUND).checked_add(self.timeout?)
    }
}
