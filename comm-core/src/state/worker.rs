//! The thread that runs a communicator's started calls.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use super::Ticket;
use crate::base::{Error, Result};
use crate::process::spawn;

pub(crate) trait Job: Send + Sync {
    fn run(&self);
}

type Jobs = Sender<Arc<dyn Job>>;

/// A communicator's background thread. It is spawned on first use, and ends with the communicator.
#[derive(Default)]
pub(crate) struct Worker {
    thread: Option<(Jobs, JoinHandle<()>)>,
    /// The ticket after that of the last call started.
    pub after_last: Ticket,
}

impl Worker {
    /// Lets the thread end after its last job, and returns it unless it is the caller.
    pub fn dismiss(&mut self) -> Option<JoinHandle<()>> {
        let (_, thread) = self.thread.take()?;
        (thread.thread().id() != std::thread::current().id()).then_some(thread)
    }

    /// Gives `job` to the thread, which is started if it is not running.
    pub fn submit(&mut self, ticket: Ticket, job: Arc<dyn Job>) -> Result<()> {
        let (jobs, _) = match &self.thread {
            Some(thread) => thread,
            None => {
                let (jobs, queue) = channel::<Arc<dyn Job>>();
                // After a panic the jobs behind must still run, to fail.
                let run = |job: Arc<dyn Job>| _ = catch_unwind(AssertUnwindSafe(move || job.run()));
                self.thread
                    .insert((jobs, spawn("worker", move || queue.into_iter().for_each(run))?))
            }
        };
        self.after_last = ticket.following();
        jobs.send(job).map_err(|_| Error::backend("the thread for started calls has ended"))
    }
}
