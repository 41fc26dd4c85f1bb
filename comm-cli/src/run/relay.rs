//! Copies the ranks' output to ours, a whole line at a time, with the rank in front.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Child;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, poll};

/// Longer lines are broken, so that output with no newline takes bounded memory.
const MAX_LINE: u64 = 1 << 20;

pub struct Relays {
    threads: Vec<JoinHandle<io::Result<()>>>,
    /// Closed when the job has ended.
    running: PipeWriter,
    ended: Arc<PipeReader>,
}

impl Relays {
    pub fn new() -> io::Result<Self> {
        let (ended, running) = io::pipe()?;
        Ok(Self { threads: Vec::new(), running, ended: ended.into() })
    }

    /// Relays whichever of the child's streams are piped.
    pub fn attach(&mut self, rank: u16, child: &mut Child) -> io::Result<()> {
        if let Some(stream) = child.stdout.take() {
            self.spawn(rank, stream.into(), io::stdout())?;
        }
        if let Some(stream) = child.stderr.take() {
            self.spawn(rank, stream.into(), io::stderr())?;
        }
        Ok(())
    }

    fn spawn(
        &mut self,
        rank: u16,
        from: OwnedFd,
        to: impl Write + Send + 'static,
    ) -> io::Result<()> {
        let source = Source { pipe: from.into(), ended: self.ended.clone() };
        self.threads.push(thread::Builder::new().spawn(move || relay(rank, source, to))?);
        Ok(())
    }

    /// Waits until all that the ranks wrote has been passed on.
    pub fn finish(self) {
        drop(self.running);
        for thread in self.threads {
            // A relay that could not write has closed its pipe, which told the rank.
            let _ = thread.join();
        }
    }
}

/// A rank's pipe, which ends with the job even if a daemon that the rank started holds it open.
struct Source {
    pipe: PipeReader,
    ended: Arc<PipeReader>,
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut both = [self.pipe.as_fd(), self.ended.as_fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        poll(&mut both, None)?;
        if both[0].revents().is_empty() { Ok(0) } else { self.pipe.read(buffer) }
    }
}

fn relay(rank: u16, from: Source, mut to: impl Write) -> io::Result<()> {
    let mut from = BufReader::new(from);
    let mut line = format!("[{rank}] ").into_bytes();
    let prefix = line.len();
    while from.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? > 0 {
        if !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        to.write_all(&line)?;
        line.truncate(prefix);
    }
    Ok(())
}
