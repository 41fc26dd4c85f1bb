//! The thread that runs a communicator's started calls.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{SendError, Sender, channel};
use std::thread::JoinHandle;

use crate::communicator::queue::Ticket;

pub(crate) trait Job: Send + Sync {
    fn run(&self);
}

type Jobs = Sender<Arc<dyn Job>>;

/// A communicator's background thread. It is spawned on first use, and ends with the communicator.
#[derive(Default)]
pub(crate) struct Worker {
    thread: Option<(Jobs, JoinHandle<()>)>,
    after_last: Ticket,
}

impl Worker {
    /// The ticket after that of the last call started.
    pub fn after_last(&self) -> Ticket {
        self.after_last
    }

    /// Lets the thread end after its last job, and returns it unless it is the caller.
    pub fn dismiss(&mut self) -> Option<JoinHandle<()>> {
        let (_, thread) = self.thread.take()?;
        (thread.thread().id() != std::thread::current().id()).then_some(thread)
    }

    /// Gives the job back if there is no thread to be had.
    pub fn submit(&mut self, ticket: Ticket, job: Arc<dyn Job>) -> Result<(), Arc<dyn Job>> {
        self.after_last = ticket.following();
        if self.thread.is_none() {
            let (jobs, queue) = channel::<Arc<dyn Job>>();
            // A waker or a subscriber may panic, and the jobs behind must still run.
            let run = |job: Arc<dyn Job>| _ = catch_unwind(AssertUnwindSafe(move || job.run()));
            let thread = std::thread::Builder::new().name("comm-worker".to_owned());
            self.thread =
                Some(jobs).zip(thread.spawn(move || queue.into_iter().for_each(run)).ok());
        }
        match &self.thread {
            Some((jobs, _)) => jobs.send(job).map_err(|SendError(job)| job),
            None => Err(job),
        }
    }
}
