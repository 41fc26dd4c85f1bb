//! The thread that runs a communicator's started calls.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use super::Ticket;
use crate::base::{Error, Result};
use crate::process::{panics, spawn};

pub(crate) trait StartedCall: Send + Sync {
    fn run(&self);
}

type Calls = Sender<Arc<dyn StartedCall>>;

/// A communicator's background thread. It is spawned on first use, and ends with the communicator.
#[derive(Default)]
pub(crate) struct Worker {
    thread: Option<(Calls, JoinHandle<()>)>,
    /// The ticket after that of the last call started.
    pub after_last: Ticket,
}

impl Worker {
    /// Lets the thread end after its last call, and returns it unless it is the caller.
    pub fn dismiss(&mut self) -> Option<JoinHandle<()>> {
        let (_, thread) = self.thread.take()?;
        (thread.thread().id() != std::thread::current().id()).then_some(thread)
    }

    /// Gives `call` to the thread, which is started if it is not running.
    pub fn submit(&mut self, ticket: Ticket, call: Arc<dyn StartedCall>) -> Result<()> {
        let (calls, _) = match &self.thread {
            Some(thread) => thread,
            None => {
                let (calls, queue) = channel();
                // After a panic the calls behind must still run, to fail.
                let run = |call: Arc<dyn StartedCall>| _ = panics(move || call.run());
                self.thread
                    .insert((calls, spawn("worker", move || queue.into_iter().for_each(run))?))
            }
        };
        self.after_last = ticket.following();
        calls.send(call).map_err(|_| Error::backend("the thread for started calls has ended"))
    }
}
