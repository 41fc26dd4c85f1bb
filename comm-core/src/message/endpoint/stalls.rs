//! Whether a call is making progress, and what to tell the user when it is not.
//!
//! A call makes progress when its own messages move, and also when a message queued ahead of them
//! moves. [`StallClock`] has the rules for warnings and timeouts, for blocking and nonblocking
//! calls alike.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::call::{CallId, OpenCall};
use super::ledger::{Endpoint, Ledger};
use super::request::{Neighbours, RequestId, Stage};
use crate::base::{Error, Result};
use crate::record::{Intent, Options};
use crate::wait::{Alarm, StallClock};

/// How many tags an error lists.
const MOST_TAGS_SHOWN: usize = 8;

const SEND_ADVICE: &str =
    "a send may wait for its receive, so start the receive first, or use one send_recv or exchange";

/// What an error or a warning says about a call that is not moving.
pub(crate) struct StalledCall {
    pub intent: Intent,
    pub options: Options,
    /// The ranks that the call is waiting for.
    pub peers: Vec<usize>,
    /// The likely cause.
    pub note: Option<String>,
}

/// The deadline of one nonblocking call.
struct Watched {
    id: CallId,
    /// The call's [progress mark](Endpoint::progress_mark) at the last review.
    mark: u64,
    clock: StallClock,
}

/// The running deadlines of the nonblocking calls, sorted by call index.
#[derive(Default)]
pub(crate) struct Clocks(Vec<Watched>);

/// What a review of the deadlines of all nonblocking calls has found.
#[derive(Default)]
pub(crate) struct Review {
    pub longest_stall: Duration,
    /// The least time that any call has left, if any has a deadline.
    pub time_left: Option<Duration>,
    /// The earliest call that has not moved since the review before.
    pub stalled: Option<CallId>,
    /// The earliest call that has passed its deadline.
    pub overdue: Option<CallId>,
    /// The earliest call that has just become due for a warning.
    pub slow: Option<CallId>,
}

impl Review {
    /// Adds a call whose clock has been brought up to date.
    fn add(&mut self, watched: &mut Watched, options: &Options) {
        let stalled = watched.clock.stalled();
        self.longest_stall = self.longest_stall.max(stalled);
        if !stalled.is_zero() {
            keep_least(&mut self.stalled, watched.id);
        }
        if let Some(left) = watched.clock.time_left(options.timeout) {
            keep_least(&mut self.time_left, left);
        }
        match watched.clock.alarm(options.timeout, options.warn_after) {
            Some(Alarm::Timeout(_)) => keep_least(&mut self.overdue, watched.id),
            Some(Alarm::Warning(_)) => keep_least(&mut self.slow, watched.id),
            None => {}
        }
    }
}

fn keep_least<T: Ord + Copy>(least: &mut Option<T>, value: T) {
    *least = Some(least.map_or(value, |least| least.min(value)));
}

impl Endpoint {
    /// Updates the stall clock of each nonblocking call, and reports what is due. A call that has
    /// not moved since the last review has `elapsed` added to its clock. Any other call starts
    /// again from zero.
    pub fn review(&mut self, clocks: &mut Clocks, elapsed: Duration) -> Review {
        let ledger = &mut self.ledger;
        let mut review = Review::default();
        // The old clocks and the calls are both sorted by index, so they are walked together.
        let mut last = std::mem::take(&mut clocks.0).into_iter().peekable();
        for (index, call) in ledger.calls.iter() {
            if call.started.is_none() || !ledger.has_running_deadline(call) {
                continue;
            }
            let id = CallId { serial: call.serial, index };
            // Skip the clocks of calls that are gone, or that no longer have a running deadline.
            while last.next_if(|watched| watched.id.index < index).is_some() {}
            let mark = ledger.progress_mark(call);
            let mut clock = StallClock::default();
            let previous = last.next_if(|watched| watched.id == id);
            if let Some(before) = previous
                && before.mark == mark
                && !call.has_moved
            {
                clock = before.clock;
                clock.advance(elapsed);
            }
            let mut watched = Watched { id, mark, clock };
            review.add(&mut watched, &ledger.terms[call.terms].options);
            clocks.0.push(watched);
        }
        for watched in &clocks.0 {
            ledger.calls[watched.id.index].has_moved = false;
        }
        review
    }

    /// Polls once more, and then fails with the timeout `error` of a nonblocking call, unless the
    /// call has ended or moved since its review.
    pub fn time_out(&mut self, id: CallId, error: Error) -> Result<()> {
        self.poll()?;
        if self.ledger.call(id).is_none_or(|call| call.unfinished == 0 || call.has_moved) {
            return Ok(());
        }
        self.ledger.calls[id.index].details().error = Some(error.clone());
        Err(error)
    }

    /// A number that changes whenever the messages queued ahead of this call's messages move. Only
    /// a change has meaning, not the value.
    pub fn progress_mark(&self, id: CallId) -> u64 {
        self.ledger.call(id).map_or(0, |call| self.ledger.progress_mark(call))
    }

    /// Describes a call for an error or a warning. Returns `None` if the call has been removed.
    pub fn stalled_call(&self, id: CallId) -> Option<StalledCall> {
        let ledger = &self.ledger;
        let call = ledger.call(id)?;
        let mut peers = Vec::new();
        ledger.list_awaited(call, &mut peers);
        let options = ledger.terms[call.terms].options.clone();
        Some(StalledCall { intent: call.intent(), options, peers, note: ledger.likely_cause(call) })
    }
}

impl Ledger {
    /// False if the call has ended, or if its only unfinished requests are receives that wait
    /// behind other receives in their matching queues. The receives in front have deadlines of
    /// their own.
    #[inline]
    fn has_running_deadline(&self, call: &OpenCall) -> bool {
        let is_behind =
            |stage: &Stage| matches!(stage, Stage::Posted(Neighbours { ahead: Some(_), .. }));
        self.unfinished(call).any(|request| !is_behind(&request.stage))
    }

    fn progress_mark(&self, call: &OpenCall) -> u64 {
        self.requests_of(call).map(|id| self.mark_of_request(id)).fold(0, u64::wrapping_add)
    }

    /// One request's part of the progress mark. It is a number that changes when whatever the
    /// request waits behind moves on.
    fn mark_of_request(&self, id: RequestId) -> u64 {
        let request = &self.requests[id];
        let pair = request.peer().and_then(|peer| self.pairs[peer].as_ref());
        match (&request.stage, pair) {
            (Stage::Posted(neighbours), _) => {
                let first_in_line = match neighbours.ahead {
                    None => request,
                    Some(_) => &self.requests[self.posted.first(self.line_of(id)).unwrap_or(id)],
                };
                // This identifies the first receive in the line, so it changes as the line moves.
                self.calls[first_in_line.call].serial << 32 | first_in_line.position.get() as u64
            }
            (Stage::Offered(_), Some(pair)) => {
                // The number of the oldest unanswered offer to the same peer.
                pair.outbound.offered.keys().next().copied().unwrap_or(0)
            }
            (Stage::Launching(shared), Some(pair)) => pair.moves + shared.queued.load(Relaxed),
            (Stage::Done, _) | (_, None) => 0,
            (_, Some(pair)) => pair.moves,
        }
    }

    fn likely_cause(&self, call: &OpenCall) -> Option<String> {
        let has_send = self.unfinished(call).any(|request| request.is_send());
        match (self.note_on_other_tags(call), has_send) {
            (Some(tags), true) => Some(format!("{tags}; {SEND_ADVICE}")),
            (Some(tags), false) => Some(tags),
            (None, true) => Some(SEND_ADVICE.to_owned()),
            (None, false) => None,
        }
    }

    /// A note that lists the tags of the waiting messages from the ranks that `call` receives from,
    /// since a wrong tag is a likely cause of the stall. Returns `None` if no such message waits.
    fn note_on_other_tags(&self, call: &OpenCall) -> Option<String> {
        let posted = self.unfinished(call).filter(|request| request.is_posted());
        let sources: BTreeSet<Option<usize>> = posted.map(|request| request.peer()).collect();
        let mut tags = BTreeSet::new();
        for (sender, tag) in self.waiting.senders_and_tags() {
            if sources.contains(&None) || sources.contains(&Some(sender)) {
                tags.insert(tag);
            }
        }
        if tags.is_empty() {
            return None;
        }
        let mut shown: Vec<String> =
            tags.iter().take(MOST_TAGS_SHOWN).map(u32::to_string).collect();
        if tags.len() > MOST_TAGS_SHOWN {
            shown.push(format!("and {} more", tags.len() - MOST_TAGS_SHOWN));
        }
        let wanted = call.header.user_tag;
        let noun = if tags.len() == 1 { "tag" } else { "tags" };
        let shown = shown.join(", ");
        Some(format!("this receive has tag {wanted}, and messages are waiting with {noun} {shown}"))
    }
}
