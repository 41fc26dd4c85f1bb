//! Describes a job for a test: a program, its launcher, its surroundings and its time limit.
//!
//! A job stays on this machine, and ending it signals only the processes that it started. These
//! functions panic where a test could do nothing else, such as when a launcher is not installed.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

pub use crate::harness::commctl::commctl;
pub use crate::harness::launcher::Launcher;
pub use crate::harness::outcome::Outcome;
pub use crate::harness::running::Running;
use crate::harness::trials::{Skip, need, need_program};

/// How the names begin of the settings, and of the variables of any launcher above the tests.
const NOT_INHERITED: &[&str] = &[
    "COMM_",
    "SLURM",
    "OMPI_",
    "PMI",
    "PRTE_",
    "HYDRA_",
    "MPI_LOCAL",
    "MPIRUN_",
    "MV2_COMM_",
    "PALS_",
    "ALPS_",
    "PET_",
    "TORCHELASTIC_",
    "MASTER_",
    "RANK",
    "LOCAL_",
    "GROUP_",
    "WORLD_SIZE",
];

/// A program to run on some ranks.
#[derive(Debug)]
#[must_use]
pub struct Job {
    command: Command,
    streams: [Option<Stdio>; 3],
    limit: Duration,
}

impl Job {
    /// A job with a limit of two minutes. It inherits no launcher's variables, and no `COMM_*`
    /// setting but `COMM_TEST_*`.
    pub fn new(launcher: Launcher, ranks: usize, program: impl AsRef<OsStr>) -> Self {
        let mut command = launcher.command(ranks, program.as_ref());
        for (name, _) in env::vars_os() {
            let begins = |prefix: &&str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
            if NOT_INHERITED.iter().any(begins) && !begins(&"COMM_TEST_") {
                command.env_remove(name);
            }
        }
        command.envs([("COMM_SOCKET_IFNAME", "lo"), ("UCX_NET_DEVICES", "lo")]);
        command.envs(launcher.environment().iter().copied());
        Self { command, streams: [None, None, None], limit: Duration::from_secs(120) }
    }

    /// One run of `program`. It sees no GPU, so that the test decides which backend wins.
    pub fn command(program: impl AsRef<OsStr>) -> Self {
        Self::new(Launcher::Alone, 1, program).env("CUDA_VISIBLE_DEVICES", "")
    }

    /// The [`command`](Self::command) `commctl`, with these space-separated arguments.
    pub fn commctl(args: &str) -> Self {
        Self::command(commctl()).args(args.split_whitespace())
    }

    /// The [`command`](Self::command) `sh -ec SCRIPT`, with the path of `commctl` in `$COMMCTL`.
    pub fn shell(script: &str) -> Self {
        Self::command("sh").args(["-ec", script]).env("COMMCTL", commctl())
    }

    /// This job's command line as the last arguments of `outer`, with the variables of both.
    pub fn inside(mut self, outer: Self) -> Self {
        let inner = std::mem::replace(&mut self.command, outer.command);
        self.command.arg(inner.get_program()).args(inner.get_args());
        self.command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        if let Some(folder) = inner.get_current_dir() {
            self.command.current_dir(folder);
        }
        self
    }

    /// This job as `ranks` ranks of `launcher`.
    pub fn under(self, launcher: Launcher, ranks: usize) -> Self {
        // `env` becomes the program, and leaves no process of its own.
        self.inside(Self::new(launcher, ranks, "env"))
    }

    /// This job in new namespaces, or a skip if they cannot be made here. `options` are those of
    /// `unshare`, such as `"--pid --fork --net"`. A new user namespace, with us as its root, is
    /// always among them.
    pub fn unshared(self, options: &str) -> Result<Self, Skip> {
        need_program("unshare")?;
        let unshare = || {
            let job = Self::new(Launcher::Alone, 1, "unshare").arg("--map-root-user");
            job.args(options.split_whitespace())
        };
        let probe = unshare().arg("true").run();
        let reason = format!("`unshare {options}` is not allowed here: {}", probe.stderr.trim());
        need(probe.code() == Some(0), reason)?;
        Ok(self.inside(unshare()))
    }

    /// Adds an argument for the program.
    pub fn arg(self, arg: impl Into<OsString>) -> Self {
        self.args([arg])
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

    /// Sets the variables of a list such as `"RANK=0 WORLD_SIZE=2"`.
    pub fn vars(mut self, list: &str) -> Self {
        let pairs = list.split_whitespace().map(|pair| pair.split_once('=').expect("NAME=VALUE"));
        self.command.envs(pairs);
        self
    }

    /// Unsets a variable.
    pub fn env_remove(mut self, name: impl AsRef<OsStr>) -> Self {
        self.command.env_remove(name);
        self
    }

    /// Sets the folder in which the job starts.
    pub fn current_dir(mut self, folder: impl AsRef<Path>) -> Self {
        self.command.current_dir(folder);
        self
    }

    /// Gives the job a standard input, which is otherwise empty.
    pub fn stdin(mut self, stream: impl Into<Stdio>) -> Self {
        self.streams[0] = Some(stream.into());
        self
    }

    /// Sends the standard output to `stream`, and not to the [`Outcome`].
    pub fn stdout(mut self, stream: impl Into<Stdio>) -> Self {
        self.streams[1] = Some(stream.into());
        self
    }

    /// Sends the standard error to `stream`, and not to the [`Outcome`].
    pub fn stderr(mut self, stream: impl Into<Stdio>) -> Self {
        self.streams[2] = Some(stream.into());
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
    pub fn spawn(self) -> Running {
        Running::start(self.command, self.streams, self.limit)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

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
