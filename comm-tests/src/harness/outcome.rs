//! How a job ended, and assertions about it.

use std::fmt;
use std::process::ExitStatus;
use std::time::Duration;

/// How a job ended. Its `Display` shows everything, for an assertion's message.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub(super) command: String,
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
    /// The launcher's exit code, or `None` if it was killed or passed its limit.
    pub fn code(&self) -> Option<i32> {
        self.status?.code()
    }

    /// The standard output as JSON.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(error) => panic!("{error}: {self}"),
        }
    }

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

    /// Panics unless each of `texts` is in either output.
    #[track_caller]
    pub fn assert_prints_all(&self, texts: &[&str]) -> &Self {
        for text in texts {
            self.assert_prints(text);
        }
        self
    }

    /// Panics unless the job failed, with no panic of its own, and printed each of `texts`.
    #[track_caller]
    pub fn assert_error(&self, texts: &[&str]) -> &Self {
        assert!(!self.stderr.contains("panicked"), "{self}");
        self.assert_failure().assert_prints_all(texts)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { command, status, stdout, stderr, elapsed } = self;
        let end = status.map_or("passed its time limit".into(), |status| status.to_string());
        write!(f, "{command}\n{end} after {elapsed:.1?}\n-- stdout\n{stdout}-- stderr\n{stderr}")
    }
}
