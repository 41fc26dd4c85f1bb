//! The thread that runs a communicator's nonblocking collectives.
//!
//! A thread that waits for a collective runs the collective itself, if the worker has not begun it.
//! Waking the worker for such a call would waste several microseconds. So once a program has waited
//! immediately for a few calls in a row, the next call is submitted *quietly*, without waking the
//! worker. The worker takes short naps, and runs the call after a nap if no other thread has.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::queue::Ticket;
use crate::base::{Error, Result};
use crate::process::{panics, spawn};

/// A wait is *prompt* if the program begins it within this time of starting the call.
const PROMPT: Duration = Duration::from_micros(10);
/// After this many prompt waits in a row, the next wait is expected to be prompt too.
const PROMPT_WAITS_TO_TRUST: u32 = 3;
/// How long the worker sleeps between checks for a call that was submitted without waking it.
const NAP: Duration = Duration::from_millis(1);
/// After a call that was submitted without waking it, the worker keeps checking every [`NAP`] for
/// this long. Then it sleeps until it is woken.
const NAP_FOR: Duration = Duration::from_millis(20);

pub(crate) trait StartedCollective: Send + Sync {
    /// Runs the call, unless another thread has already begun to run it.
    fn run(&self);
}

struct Submission {
    call: Arc<dyn StartedCollective>,
    /// True if the call was submitted without waking the worker.
    is_quiet: bool,
}

struct Running {
    submissions: Sender<Submission>,
    thread: JoinHandle<()>,
}

/// A communicator's background thread. It is spawned on first use, and ends with the communicator.
#[derive(Default)]
pub(crate) struct Worker {
    running: Option<Running>,
    /// The ticket after that of the last nonblocking call. Once the queue reaches this ticket, all
    /// nonblocking calls have run.
    pub after_last: Ticket,
    /// When the last call was submitted. This becomes `None` once a thread waits for that call.
    unawaited_since: Option<Instant>,
    /// How many calls in a row have been waited for promptly.
    prompt_waits: u32,
}

impl Worker {
    /// Gives `call` to the worker thread, which is spawned if it is not running. The worker is not
    /// woken if the program is expected to wait for the call at once, and so to run it itself.
    pub fn submit(&mut self, ticket: Ticket, call: Arc<dyn StartedCollective>) -> Result<()> {
        if self.unawaited_since.is_some() {
            // Nobody waited for the previous call, which breaks the run of prompt waits.
            self.prompt_waits = 0;
        }
        let is_quiet = self.prompt_waits >= PROMPT_WAITS_TO_TRUST;
        let running = match &self.running {
            Some(running) => running,
            None => {
                let (submissions, inbox) = channel();
                let thread = spawn("worker", move || serve(&inbox))?;
                self.running.insert(Running { submissions, thread })
            }
        };
        self.after_last = ticket.following();
        if running.submissions.send(Submission { call, is_quiet }).is_err() {
            return Err(Error::backend("the thread for started calls has ended"));
        }
        if !is_quiet {
            running.thread.thread().unpark();
        }
        self.unawaited_since = Some(Instant::now());
        Ok(())
    }

    /// Notes that a thread is about to wait for the call with this ticket. If that is the last call
    /// submitted, this updates the count of prompt waits, which decides whether `submit` wakes the
    /// worker for the next call.
    pub fn note_wait(&mut self, ticket: Ticket) {
        if ticket.following() != self.after_last {
            return;
        }
        let Some(start) = self.unawaited_since.take() else { return };
        let is_prompt = start.elapsed() < PROMPT;
        self.prompt_waits = if is_prompt { self.prompt_waits.saturating_add(1) } else { 0 };
    }

    /// Wakes the worker if `submit` did not wake it for the last call. This is for a caller that
    /// needs that call to run, but will not run the call itself.
    pub fn hurry(&mut self) {
        let was_quiet =
            self.prompt_waits >= PROMPT_WAITS_TO_TRUST && self.unawaited_since.is_some();
        if was_quiet && let Some(running) = &self.running {
            self.prompt_waits = 0;
            running.thread.thread().unpark();
        }
    }

    /// Tells the worker thread to end after its last call. Returns the thread's handle, unless the
    /// thread is not running or is the current thread.
    pub fn dismiss(&mut self) -> Option<JoinHandle<()>> {
        let Running { submissions, thread } = self.running.take()?;
        drop(submissions);
        thread.thread().unpark();
        let is_current_thread = thread.thread().id() == std::thread::current().id();
        if is_current_thread { None } else { Some(thread) }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.dismiss();
    }
}

/// Runs calls until the worker is dismissed.
fn serve(inbox: &Receiver<Submission>) {
    let mut nap_until = None;
    while let Some(Submission { call, is_quiet }) = next_submission(inbox, nap_until) {
        // Catch any panic, since the later calls must still be run so that they end with an error.
        panics(move || call.run());
        nap_until = is_quiet.then(|| Instant::now() + NAP_FOR);
    }
}

/// Waits for the next call, in short naps until `nap_until` and then by blocking on the channel.
/// Returns `None` once the worker has been dismissed.
fn next_submission(inbox: &Receiver<Submission>, nap_until: Option<Instant>) -> Option<Submission> {
    loop {
        match inbox.try_recv() {
            Ok(submission) => return Some(submission),
            Err(TryRecvError::Empty) if nap_until.is_some_and(|end| Instant::now() < end) => {
                std::thread::park_timeout(NAP);
            }
            // A thread that blocks in `recv` is woken by every submission, even a quiet one.
            Err(_) => return inbox.recv().ok(),
        }
    }
}
