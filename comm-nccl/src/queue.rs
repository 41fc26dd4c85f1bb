//! The NCCL operations ("calls" here) that one communicator has queued, and that the GPU has not
//! finished yet.
//!
//! The queue is never locked while a thread is inside the CUDA driver. The driver can block, and
//! the watchdog must still be able to read the deadlines.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use comm_core::base::lock;
use comm_core::gpu::{DeviceStream, Event, WorkLog};
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};

use crate::clock;

/// The limit on a communicator's unfinished GPU calls. Each call adds a few launches and events to
/// its stream. At about 1,000 entries on a stream, the next launch blocks, and other threads'
/// driver functions then block too.
const MOST_CALLS: usize = 128;

/// Counts the launches of all communicators, so that launches can be ordered across communicators.
/// No other memory depends on this atomic's ordering.
static LAUNCHES: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub struct Queue(Mutex<VecDeque<Entry>>);

struct Entry {
    number: u64,
    /// The value of [`LAUNCHES`] when this launch began.
    began: u64,
    /// The value of [`LAUNCHES`] when this launch returned, or `None` until then. The value is
    /// above `began` if another thread began a launch in between.
    ended: Option<u64>,
    /// The point on the stream that follows the call, or `None` while it is being launched.
    end: Option<Arc<End>>,
    /// When the call's timeout started: when the call was queued or, if later, when the previous
    /// call was seen to finish.
    since: Duration,
    timeout: Option<Duration>,
    subject: String,
}

/// The point on its stream that follows a call.
pub struct End {
    event: Event,
    /// Holding the stream keeps it alive. That is needed because cudarc stops ordering a context's
    /// buffers when the context's last stream is dropped.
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

    /// Adds a call, and returns its number in `log`. Call this before the launch, so that the
    /// deadline also covers a launch that blocks.
    pub fn push(&self, log: &WorkLog, wait: &Wait<'_>) -> u64 {
        let subject = wait.subject().to_string();
        let mut entries = lock(&self.0);
        let number = log.issue();
        entries.push_back(Entry {
            number,
            began: LAUNCHES.fetch_add(1, SeqCst) + 1,
            ended: None,
            end: None,
            since: clock::now(),
            timeout: wait.timeout(),
            subject,
        });
        number
    }

    /// Records that the call `number` has been launched. A call that a CUDA graph has captured has
    /// no `end`, and is removed from the queue.
    pub fn launched(&self, number: u64, end: Option<End>) {
        let mut entries = lock(&self.0);
        let Some(index) = entries.iter().rposition(|entry| entry.number == number) else { return };
        entries[index].ended = Some(LAUNCHES.load(SeqCst));
        match end {
            Some(end) => entries[index].end = Some(Arc::new(end)),
            None => drop(entries.remove(index)),
        }
    }

    /// Whether any call in this queue may be on a stream behind a call in `other`.
    pub fn may_follow(&self, other: &Self) -> bool {
        let Some(other_began) = lock(&other.0).front().map(|entry| entry.began) else {
            return false;
        };
        // A call is certainly ahead of all `other`'s calls only if its launch returned before the
        // launch of `other`'s oldest call began.
        let is_ahead = |entry: &Entry| entry.ended.is_some_and(|ended| ended < other_began);
        !lock(&self.0).iter().all(is_ahead)
    }

    /// Returns the number and the end of each call, oldest first. The list stops after `most`
    /// calls, or before the first call that is still being launched.
    fn ends(&self, most: usize) -> Vec<(u64, Arc<End>)> {
        let mut ends = Vec::new();
        for entry in lock(&self.0).iter().take(most) {
            let Some(end) = &entry.end else { break };
            ends.push((entry.number, end.clone()));
        }
        ends
    }

    /// Asks the driver which calls have ended. Returns the highest number such that the call with
    /// that number and all earlier calls have ended, or `None` if the oldest call has not ended.
    pub fn last_ended(&self) -> Result<Option<u64>> {
        // Usually the oldest call is still running, and one query shows that.
        let Some((first, end)) = self.ends(1).pop() else { return Ok(None) };
        if !end.event.has_passed()? {
            return Ok(None);
        }
        let mut last = first;
        let mut later = self.ends(usize::MAX);
        later.retain(|(number, _)| *number > first);
        for on_one_stream in later.chunk_by(|(_, a), (_, b)| a.stream.raw() == b.stream.raw()) {
            let passed = count_passed(on_one_stream)?;
            if let Some((number, _)) = on_one_stream[..passed].last() {
                last = *number;
            }
            if passed < on_one_stream.len() {
                break;
            }
        }
        Ok(Some(last))
    }

    /// Removes the calls up to and including `number`, and starts the timeout of the next call.
    /// Dropping a call may destroy its stream.
    pub fn remove(&self, number: u64) {
        let mut entries = lock(&self.0);
        let count = entries.partition_point(|entry| entry.number <= number);
        let removed: Vec<_> = entries.drain(..count).collect();
        if count > 0
            && let Some(next) = entries.front_mut()
        {
            next.since = clock::now();
        }
        // Dropping the calls enters the driver, so the queue is unlocked first.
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
        let Some(first) = entries.front() else { return Ok(()) };
        let Some(timeout) = first.timeout else { return Ok(()) };
        let is_overdue = first.deadline().is_some_and(|deadline| deadline <= time);
        if !is_overdue {
            return Ok(());
        }
        let Entry { end, subject, .. } = first;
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

    /// The first call's name, for errors.
    pub fn subject(&self) -> Option<String> {
        lock(&self.0).front().map(|entry| entry.subject.clone())
    }
}

/// How many of `ends`, which are all on one stream, the GPU has passed. A stream runs in order, so
/// a binary search finds the count.
fn count_passed(ends: &[(u64, Arc<End>)]) -> Result<usize> {
    let mut passed = 0;
    let mut unfinished = ends.len();
    while passed < unfinished {
        let middle = passed.midpoint(unfinished);
        let (_, end) = &ends[middle];
        if end.event.has_passed()? {
            passed = middle + 1;
        } else {
            unfinished = middle;
        }
    }
    Ok(passed)
}

impl Entry {
    /// When the call becomes overdue. The watchdog's clock moves in steps of `ROUND`, so `since`
    /// may be up to one step too early. One step is added, so that no call times out too soon.
    fn deadline(&self) -> Option<Duration> {
        (self.since + clock::ROUND).checked_add(self.timeout?)
    }
}
