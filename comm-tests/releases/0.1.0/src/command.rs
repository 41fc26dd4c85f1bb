//! Runs `commctl` and this program's ranks, and checks what they print.

use std::process::{Command, Output};

/// `commctl` with these space-separated arguments.
pub fn commctl(args: &str) -> Command {
    let mut command = Command::new(std::env::var_os("COMMCTL").expect("COMMCTL is set"));
    command.args(args.split_whitespace());
    command
}

/// Has `launcher` start this program as ranks that play `role`.
pub fn playing(mut launcher: Command, role: &str) -> Command {
    launcher.arg(std::env::current_exe().unwrap()).args(["rank", role]);
    launcher
}

pub struct Printed {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Printed {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

impl Printed {
    #[track_caller]
    pub fn says(self, words: &[&str]) -> Self {
        let all = format!("{}{}", self.stdout, self.stderr);
        assert!(words.iter().all(|word| all.contains(word)), "not all of {words:?} in:\n{all}");
        self
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

#[track_caller]
pub fn succeeds(command: &mut Command) -> Printed {
    let out = Printed::from(command.output().unwrap());
    assert_eq!(out.code, Some(0), "{command:?}\n{}{}", out.stdout, out.stderr);
    out
}

#[track_caller]
pub fn fails(command: &mut Command) -> Printed {
    let out = Printed::from(command.output().unwrap());
    assert_ne!(out.code, Some(0), "{command:?}\n{}{}", out.stdout, out.stderr);
    out
}
