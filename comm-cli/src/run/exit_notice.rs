//! Tells the ranks that wait in `init` when another has ended, so that they need not wait for their
//! deadline.

use std::collections::HashMap;

use rustix::process::Pid;

use super::children::{self, Exit};
use super::spawn_thread;

pub struct ExitNotice {
    /// The job's id, until the notice has been posted.
    job: Option<String>,
    size: usize,
    /// The first rank to end. No world can form without it, so later ones add nothing.
    first: Option<(usize, Exit)>,
}

impl ExitNotice {
    pub fn new(job: &str, size: usize) -> Self {
        Self { job: Some(job.into()), size, first: None }
    }

    pub fn record(&mut self, rank: usize, exit: Exit) {
        self.first.get_or_insert((rank, exit));
    }

    /// Posts the notice, unless a wrapper script may have left the rank's program in the background.
    /// That would be a child of ours that is not among the `running` ranks.
    pub fn post(&mut self, running: &HashMap<Pid, usize>) {
        let Some((rank, exit)) = self.first.filter(|_| !running.is_empty()) else { return };
        let no_orphans =
            |_: &mut String| children::list().iter().all(|child| running.contains_key(child));
        if let Some(job) = self.job.take_if(no_orphans) {
            let (size, reason) = (self.size, format!("it {exit} before it joined this world"));
            // If this fails, the ranks still have their deadline.
            _ = spawn_thread(move || comm_local::serve_exit_notice(&job, size, rank, &reason));
        }
    }
}
