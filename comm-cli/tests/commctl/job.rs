//! Runs a command under a time limit, and keeps what it prints.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub const COMMCTL: &str = env!("CARGO_BIN_EXE_commctl");
const LIMIT: Duration = Duration::from_secs(120);

/// `program`, with none of the settings or launchers that the tests themselves run under.
pub fn command(program: &str) -> Command {
    const OURS: [&str; 9] = [
        "COMM_",
        "SLURM",
        "OMPI_",
        "PMI",
        "TORCHELASTIC_",
        "MASTER_",
        "RANK",
        "LOCAL_",
        "WORLD_SIZE",
    ];
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if OURS.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    // On a machine with GPUs too, the tests decide which backend wins.
    command.stdin(Stdio::null()).env("CUDA_VISIBLE_DEVICES", "");
    command
}

/// `commctl` with these space-separated arguments.
pub fn commctl(args: &str) -> Command {
    let mut command = command(COMMCTL);
    command.args(args.split_whitespace());
    command
}

/// Makes `commctl doctor` the program that `launcher` starts.
pub fn doctor_under(launcher: &mut Command) -> &mut Command {
    launcher.args([COMMCTL, "doctor"])
}

/// Polls until `ready` gives a value.
#[track_caller]
pub fn eventually<T>(what: &str, mut ready: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = ready() {
            return value;
        }
        assert!(start.elapsed() < LIMIT, "gave up waiting for {what}");
        sleep(Duration::from_millis(10));
    }
}

pub struct Job {
    child: Child,
    output: TempDir,
}

impl Job {
    pub fn start(command: &mut Command) -> Self {
        let output = tempfile::tempdir().unwrap();
        let file = |name| File::options().create(true).append(true).open(output.path().join(name));
        command.stdout(file("out").unwrap()).stderr(file("err").unwrap());
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self { child, output }
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path().join(name)).unwrap()).into_owned()
    }

    /// Waits for `count` lines of output.
    pub fn lines(&self, count: usize) -> Vec<String> {
        eventually("output", || {
            let text = self.read("out");
            (text.matches('\n').count() >= count).then(|| text.lines().map(Into::into).collect())
        })
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        let status = eventually("the job to end", || self.child.try_wait().unwrap());
        Outcome { code: status.code(), stdout: self.read("out"), stderr: self.read("err") }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            // SIGTERM first, since a killed mpirun leaves its ranks behind.
            self.signal(Signal::TERM);
            sleep(Duration::from_secs(3));
            let _ = self.child.kill();
            let _ = self.child.wait();
            eprintln!("an unfinished job printed:\n{}{}", self.read("out"), self.read("err"));
        }
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts a failure that is not a panic, and that says each of `words`.
    #[track_caller]
    pub fn failed_saying(self, words: &[&str]) -> Self {
        assert_ne!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        assert!(!self.stderr.contains("panicked"), "{}", self.stderr);
        self.saying(words)
    }

    #[track_caller]
    pub fn saying(self, words: &[&str]) -> Self {
        let text = format!("{}{}", self.stdout, self.stderr);
        for word in words {
            assert!(text.contains(word), "no {word:?} in:\n{text}");
        }
        self
    }
}

#[track_caller]
pub fn run(command: &mut Command) -> Outcome {
    Job::start(command).finish()
}
