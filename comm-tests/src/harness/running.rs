//! A job that has started, and how it is ended.

use std::fs::{self, File};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, pidfd_send_signal};
use tempfile::TempDir;

use crate::harness::checks::within;
use crate::harness::outcome::Outcome;
use crate::harness::process::descendants;

/// A job that has started. Dropping it ends the job.
#[derive(Debug)]
pub struct Running {
    command: String,
    child: Child,
    output: TempDir,
    started: Instant,
    limit: Duration,
}

impl Running {
    /// `streams` replace the standard input, output and error, where they are given.
    pub(super) fn start(
        mut command: Command,
        streams: [Option<Stdio>; 3],
        limit: Duration,
    ) -> Self {
        // Files, since a rank that outlives its launcher would hold a pipe open.
        let output = TempDir::new().expect("a temporary folder");
        let file = |name| {
            let file = File::options().create(true).append(true).open(output.path().join(name));
            Stdio::from(file.expect("a temporary file"))
        };
        let [stdin, stdout, stderr] = streams;
        command.stdin(stdin.unwrap_or_else(Stdio::null));
        command.stdout(stdout.unwrap_or(file("stdout"))).stderr(stderr.unwrap_or(file("stderr")));
        let shown = format!("{command:?}");
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {shown}: {error}"));
        Self { command: shown, child, output, started: Instant::now(), limit }
    }

    /// The launcher's process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal to the launcher alone. Call it before `has_ended` has said yes.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("the launcher is not reaped");
    }

    /// Waits, within the job's limit, for at least `count` lines of standard output.
    #[track_caller]
    pub fn lines(&self, count: usize) -> Vec<String> {
        let limit = self.limit.saturating_sub(self.started.elapsed());
        let enough = |text: &String| text.matches('\n').count() >= count;
        let Some(text) = within(limit, || Some(self.stdout()).filter(enough)) else {
            panic!("no {count} lines from {}\n{}{}", self.command, self.stdout(), self.stderr())
        };
        text.lines().map(Into::into).collect()
    }

    /// What the job has written to its standard output so far.
    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    /// What the job has written to its standard error so far.
    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    /// Whether the launcher has ended.
    pub fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Waits for the job, and ends it if it passes its limit.
    pub fn wait(mut self) -> Outcome {
        let status = self.wait_until(self.started + self.limit);
        let elapsed = self.started.elapsed();
        self.end();
        let (stdout, stderr) = (self.stdout(), self.stderr());
        Outcome { command: self.command.clone(), status, stdout, stderr, elapsed }
    }

    fn read(&self, name: &str) -> String {
        let bytes = fs::read(self.output.path().join(name)).expect("the job's output");
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn wait_until(&mut self, deadline: Instant) -> Option<ExitStatus> {
        let limit = deadline.saturating_duration_since(Instant::now());
        within(limit, || self.child.try_wait().ok().flatten())
    }

    fn end(&mut self) {
        if self.has_ended() {
            return;
        }
        // MPI launchers put ranks in process groups of their own, so find them by descent.
        let launcher = Pid::from_child(&self.child);
        let ranks = descendants(launcher);
        // A launcher that is asked first removes its temporary files. Errors mean "already gone".
        let _ = kill_process(launcher, Signal::TERM);
        self.wait_until(Instant::now() + Duration::from_secs(5));
        for rank in ranks {
            let _ = pidfd_send_signal(rank, Signal::KILL);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.end();
    }
}
