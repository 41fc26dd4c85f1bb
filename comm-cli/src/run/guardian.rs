//! The process that ends a job whose `commctl` was killed outright.
//!
//! The kernel's parent-death signal reaches only our own children, and behind a wrapper script
//! the real rank is a grandchild. So a second `commctl` reads the ranks' process groups from a
//! pipe, and kills them when the pipe closes.

use std::io::{self, Write};
use std::process::{Child, Command, ExitCode, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

use super::process::in_own_session;

pub const SUBCOMMAND: &str = "run-guardian";

/// Our end of the guardian. Dropping it dismisses the guardian, which then kills nothing.
pub struct Guardian(Child);

impl Guardian {
    pub fn start() -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(SUBCOMMAND).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        in_own_session(&mut command).spawn().map(Self)
    }

    pub fn watch(&mut self, group: Pid) -> io::Result<()> {
        let pipe = self.0.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        pipe.write_all(format!("{}\n", group.as_raw_nonzero()).as_bytes())
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        // These fail only if it is gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The guardian's own `main`.
pub fn main() -> ExitCode {
    let groups: Vec<i32> = io::stdin().lines().map_while(|line| line.ok()?.parse().ok()).collect();
    // To `kill`, group 1 would mean every process.
    for group in groups.into_iter().filter(|&id| id > 1).filter_map(Pid::from_raw) {
        // It fails only if the group has ended already.
        let _ = kill_process_group(group, Signal::KILL);
    }
    ExitCode::SUCCESS
}
