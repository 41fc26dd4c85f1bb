//! The thread that runs a communicator's started collectives.
//!
//! A thread that waits for a collective runs it itself, if the worker has not begun it. Waking the
//! worker for such a call would cost several microseconds, for nothing. So once a program has
//! waited at once for a few calls in a row, the next is submitted *quietly*: the worker is not
//! woken, and finds the call at the end of a short nap if nobody has run it by then.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::queue::Ticket;
use crate::base::{Error, Result};
use crate::process::{panics, spawn};

/// A wait that begins this soon after its call's start is *prompt*.
const PROMPT: Duration = Duration::from_micros(10);
/// After this many prompt waits in a row, the next is expected to be prompt too.
const PROMPT_WAITS_TO_TRUST: u32 = 3;
/// The longest that a quietly submitted call waits for the worker.
const NAP: Duration = Duration::from_millis(1);
/// For this long after a quietly submitted call, the worker naps rather than sleeps.
const NAP_FOR: Duration = Duration::from_millis(20);

pub(crate) trait StartedCollective: Send + Sync {
    /// Runs the call, unless another thread has begun to.
    fn run(&self);
}

struct Submission {
    call: Arc<dyn StartedCollective>,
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
    /// The ticket after that of the last call started.
    pub after_last: Ticket,
    /// When the last call was submitted, until a thread waits for it.
    unawaited_since: Option<Instant>,
    /// How many calls in a row have been waited for promptly.
    prompt_waits: u32,
}

impl Worker {
    /// Gives `call` to the thread, which is spawned if it is not running.
    pub fn submit(&mut self, ticket: Ticket, call: Arc<dyn StartedCollective>) -> Result<()> {
        if self.unawaited_since.is_some() {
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

    /// A thread is about to wait for the call with this ticket, and will run it if it can.
    pub fn note_wait(&mut self, ticket: Ticket) {
        if ticket.following() != self.after_last {
            return;
        }
        let Some(start) = self.unawaited_since.take() else { return };
        let is_prompt = start.elapsed() < PROMPT;
        self.prompt_waits = if is_prompt { self.prompt_waits.saturating_add(1) } else { 0 };
    }

    /// Wakes the thread if the last call was submitted quietly. It is for a caller that needs that
    /// call to run, and will not run it itself.
    pub fn hurry(&mut self) {
        let was_quiet =
            self.prompt_waits >= PROMPT_WAITS_TO_TRUST && self.unawaited_since.is_some();
        if was_quiet && let Some(running) = &self.running {
            self.prompt_waits = 0;
            running.thread.thread().unpark();
        }
    }

    /// Lets the thread end after its last call, and returns it unless it is the caller.
    pub fn dismiss(&mut self) -> Option<JoinHandle<()>> {
        let Running { submissions, thread } = self.running.take()?;
        drop(submissions);
        thread.thread().unpark();
        (thread.thread().id() != std::thread::current().id()).then_some(thread)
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
        // After a panic the calls behind must still run, to fail.
        panics(move || call.run());
        nap_until = is_quiet.then(|| Instant::now() + NAP_FOR);
    }
}

fn next_submission(inbox: &Receiver<Submission>, nap_until: Option<Instant>) -> Option<Submission> {
    loop {
        match inbox.try_recv() {
            Ok(submission) => return Some(submission),
            Err(TryRecvError::Empty) if nap_until.is_some_and(|end| Instant::now() < end) => {
                std::thread::park_timeout(NAP);
            }
            // The channel wakes a thread that sleeps here, even for a quiet submission.
            Err(_) => return inbox.recv().ok(),
        }
    }
}
