//! Starts a program under a launcher for a test, with a time limit.
//!
//! A job stays on this machine, and ending it signals only the processes that it started. These
//! functions panic where a test could do nothing else, such as when a launcher is not installed.

use std::ffi::{OsStr, OsString};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, fmt, fs};

use rustix::process::{Pid, Signal, kill_process, pidfd_send_signal};
use tempfile::TempDir;

pub use crate::harness::launcher::{Launcher, commctl};
use crate::harness::process::descendants;
use crate::harness::within;

/// A program to run on some ranks.
#[derive(Debug)]
#[must_use]
pub struct Job {
    command: Command,
    limit: Duration,
}

impl Job {
    /// A job with a limit of two minutes. It inherits no `COMM_*` setting but `COMM_TEST_*`.
    pub fn new(launcher: Launcher, ranks: usize, program: impl AsRef<OsStr>) -> Self {
        let mut command = launcher.command(ranks, program.as_ref());
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("COMM_") && !text.starts_with("COMM_TEST_") {
                command.env_remove(name);
            }
        }
        command.envs(launcher.environment().iter().copied());
        Self { command, limit: Duration::from_secs(120) }
    }

    /// Adds arguments for the program.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.command.args(args.into_iter().map(Into::into));
        self
    }

    /// Sets a variable for the launcher and every rank.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Sets the time after which the job is ended.
    pub fn limit(mut self, limit: Duration) -> Self {
        self.limit = limit;
        self
    }

    /// Runs the job to its end or its limit.
    pub fn run(self) -> Outcome {
        self.spawn().wait()
    }

    /// Starts the job.
    pub fn spawn(mut self) -> Running {
        // Files, since a rank that outlives its launcher would hold a pipe open.
        let output = TempDir::new().expect("a temporary folder");
        let file = |name| fs::File::create(output.path().join(name)).expect("a temporary file");
        self.command.stdin(Stdio::null()).stdout(file("stdout")).stderr(file("stderr"));
        let command = format!("{:?}", self.command);
        let child = self.command.spawn().unwrap_or_else(|e| panic!("cannot start {command}: {e}"));
        Running { command, child, output, started: Instant::now(), limit: self.limit }
    }
}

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
    /// The launcher's process id.
    pub fn id(&self) -> u32 {
        self.child.id()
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

/// How a job ended. Its `Display` shows everything, for an assertion's message.
#[derive(Clone, Debug)]
pub struct Outcome {
    command: String,
    /// The launcher's exit status, or `None` if the job passed its limit.
    pub status: Option<ExitStatus>,
    /// The standard output of the launcher and all ranks.
    pub stdout: String,
    /// Their standard error.
    pub stderr: String,
    /// The time from start to end.
    pub elapsed: Duration,
}

impl Outcome {
    /// Panics unless the job ended within its limit, with status 0.
    #[track_caller]
    pub fn assert_success(&self) -> &Self {
        assert!(self.status.is_some_and(|status| status.success()), "{self}");
        self
    }

    /// Panics unless the job ended within its limit, with a status other than 0.
    #[track_caller]
    pub fn assert_failure(&self) -> &Self {
        assert!(self.status.is_some_and(|status| !status.success()), "expected a failure: {self}");
        self
    }

    /// Panics unless either output contains `text`.
    #[track_caller]
    pub fn assert_prints(&self, text: &str) -> &Self {
        assert!(self.stdout.contains(text) || self.stderr.contains(text), "no {text:?} in: {self}");
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { command, status, stdout, stderr, elapsed } = self;
        let end = status.map_or("passed its time limit".into(), |status| status.to_string());
        write!(f, "{command}\n{end} after {elapsed:.1?}\n-- stdout\n{stdout}-- stderr\n{stderr}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_past_its_limit_is_ended_with_its_children() {
        let job = Job::new(Launcher::Alone, 1, "sh").args(["-c", "sleep 600 & echo $!; wait"]);
        let running = job.limit(Duration::ZERO).spawn();
        let eventually = |done: &dyn Fn() -> bool| {
            comm_core::wait::sleep_until(Some(Duration::from_secs(30)), done)
        };
        assert!(eventually(&|| running.stdout().ends_with('\n')));
        let outcome = running.wait();
        assert_eq!(outcome.status, None);
        // A zombie has no command line.
        let command_line = format!("/proc/{}/cmdline", outcome.stdout.trim());
        assert!(eventually(&|| fs::read(&command_line).unwrap_or_default().is_empty()));
    }
}
