//! The threads that write for the supervisor: its own messages, and the ranks' output, a whole
//! line at a time with the rank in front.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Child;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Once};
use std::thread::JoinHandle;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::limits::{spawn_thread, with_limit};
use crate::output::{complain, describe, to_stderr, to_stdout};

/// Longer lines are broken, so that output with no newline takes bounded memory.
const MAX_LINE: u64 = 1 << 20;

/// Ensures that lost output is reported only once, since every rank's relay would give the same
/// error. `finish` also checks this to learn whether any output was lost.
static LOSS: Once = Once::new();

type Sink = fn(&[u8]) -> Result<()>;

pub struct Relays {
    threads: Vec<JoinHandle<()>>,
    /// A queue of tasks that may block on writing output. One thread runs them in order.
    tasks: Sender<Box<dyn FnOnce() + Send>>,
    /// The writing end of a pipe that is closed when the job has ended. The relays watch its other
    /// end, `ended`.
    running: Option<PipeWriter>,
    ended: Arc<PipeReader>,
}

impl Relays {
    pub fn new() -> Result<Self> {
        let (ended, running) = io::pipe().map_err(with_limit)?;
        let (tasks, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        spawn_thread(move || {
            for task in queue {
                task();
            }
        })?;
        Ok(Self { threads: Vec::new(), tasks, running: Some(running), ended: ended.into() })
    }

    /// Queues a message of the supervisor's own for standard error. Returns at once, even if
    /// standard error is blocked.
    pub fn complain(&self, message: String) {
        // This fails only if the writing thread has panicked, and then the message is dropped.
        let _ = self.tasks.send(Box::new(|| complain(message)));
    }

    /// Relays whichever of the child's streams are piped.
    pub fn attach(&mut self, rank: usize, child: Child) -> Result<()> {
        let out = child.stdout.map(|pipe| (OwnedFd::from(pipe), to_stdout as Sink));
        let err = child.stderr.map(|pipe| (OwnedFd::from(pipe), to_stderr as Sink));
        // A job that is restarted often must not keep every attempt's threads.
        self.threads.retain(|thread| !thread.is_finished());
        for (pipe, to) in out.into_iter().chain(err) {
            let mut from = Source { pipe: pipe.into(), ended: self.ended.clone() };
            // If relaying fails, the thread ends and closes the pipe, so the rank's next write
            // fails too.
            self.threads.push(spawn_thread(move || {
                if let Err(error) = relay(rank, &mut from, to) {
                    LOSS.call_once(|| complain(format!("output is lost: {}", describe(&error))));
                }
            })?);
        }
        Ok(())
    }

    /// Tells the relays that the job has ended, and returns at once. When they have written the
    /// remaining output, a background thread calls `done`, with true if any output was lost.
    pub fn finish(&mut self, done: impl FnOnce(bool) + Send + 'static) {
        // Closing this pipe tells the relays that the job has ended.
        self.running = None;
        let threads = std::mem::take(&mut self.threads);
        let _ = self.tasks.send(Box::new(|| {
            let mut is_lost = false;
            for thread in threads {
                if thread.join().is_err() {
                    is_lost = true;
                }
            }
            done(is_lost || LOSS.is_completed());
        }));
    }
}

/// Reads a rank's pipe. Once the job has ended and the pipe is empty, this reports the end of the
/// file, even if a process outside the job still holds the pipe open.
struct Source {
    pipe: PipeReader,
    ended: Arc<PipeReader>,
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut both = [self.pipe.as_fd(), self.ended.as_fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        poll(&mut both, None)?;
        let [pipe, _ended] = &mut both;
        // `poll` checks the rank's pipe before `ended`, so the last bytes may have arrived in
        // between. Check again, without waiting.
        if pipe.revents().is_empty() {
            let no_wait = Timespec::default();
            poll(std::slice::from_mut(pipe), Some(&no_wait))?;
        }
        // If the pipe still has nothing, it was the end of the job that woke this thread.
        if pipe.revents().is_empty() { Ok(0) } else { self.pipe.read(buffer) }
    }
}

/// Copies lines from a rank's pipe to `to`, each with the rank in front, until the pipe ends.
fn relay(rank: usize, from: &mut Source, to: Sink) -> Result<()> {
    let mut from = BufReader::new(from);
    let mut line = format!("[{rank}] ").into_bytes();
    let prefix = line.len();
    while from.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? > 0 {
        if !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        to(&line)?;
        line.truncate(prefix);
    }
    Ok(())
}
