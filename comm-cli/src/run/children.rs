//! Finds, signals and reaps this process's children.
//!
//! A subreaper adopts every descendant whose parent has ended, whatever its group or session. So
//! killing children until none is left kills all descendants. Only children are ever signalled:
//! their ids cannot pass to other processes until we reap them, which one thread alone does.

use std::path::Path;
use std::{fmt, fs};

use rustix::io::{Errno, retry_on_intr};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus, getpid, kill_process,
    kill_process_group, set_child_subreaper, wait, waitid, waitpid,
};
use signal_hook::low_level::signal_name;

/// How a process ended.
#[derive(Clone, Copy)]
pub struct Exit(pub WaitStatus);

impl Exit {
    /// The status that a shell would report.
    pub fn code(self) -> u8 {
        self.0.terminating_signal().map_or(self.0.exit_status().unwrap_or(1) as u8, signal_code)
    }
}

/// The status that a shell reports for a process that `signal` has killed.
pub fn signal_code(signal: i32) -> u8 {
    128 + signal as u8
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.terminating_signal().map(|signal| signal_name(signal).ok_or(signal)) {
            Some(Ok(name)) => write!(f, "was killed by {name}"),
            Some(Err(signal)) => write!(f, "was killed by signal {signal}"),
            None => write!(f, "exited with status {}", self.code()),
        }
    }
}

/// Makes this process a subreaper. Returns whether the kernel allows it.
pub fn adopt_orphans() -> bool {
    set_child_subreaper(Some(getpid())).is_ok()
}

/// Whether there is any child, running or not.
pub fn exist() -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::All, options), Err(Errno::CHILD))
}

/// Reaps a child that has ended, if there is one.
pub fn reap() -> Option<(Pid, Exit)> {
    wait(WaitOptions::NOHANG).ok()?.map(|(pid, status)| (pid, Exit(status)))
}

/// Signals a child, and the process group that it leads, if any.
pub fn signal(child: Pid, signal: Signal) {
    // It fails only for a child that has become another user's.
    _ = kill_process_group(child, signal).or_else(|_| kill_process(child, signal));
}

/// Kills and reaps all descendants that we may signal. `known` children need no `/proc`.
pub fn kill_all(known: &[Pid]) {
    let mut children = known.to_vec();
    loop {
        children.extend(list());
        // A child that has left its own group is not reached through it.
        children.retain(|&child| {
            let _ = kill_process_group(child, Signal::KILL);
            kill_process(child, Signal::KILL).is_ok()
        });
        if children.is_empty() {
            return;
        }
        for child in children.drain(..) {
            let _ = retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
        }
    }
}

/// The children that `/proc` shows, adopted ones included.
pub fn list() -> Vec<Pid> {
    // The /proc may be that of an outer PID namespace, where processes have other ids.
    let Some((_, own)) = exist().then(|| ids(Path::new("/proc/self"))).flatten() else {
        return Vec::new();
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let children = entries.filter_map(|entry| ids(&entry.path())).filter(|it| it.0 == own[0]);
    children.filter_map(|(_, ids)| Pid::from_raw(*ids.get(own.len() - 1)?)).collect()
}

/// A process's parent, and its own id in each PID namespace from that of `/proc` inward.
fn ids(process: &Path) -> Option<(i32, Vec<i32>)> {
    let status = fs::read(process.join("status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let field = |name| {
        let line = status.lines().find_map(|line| line.strip_prefix(name))?;
        let ids = line.split_whitespace().map(|id| id.parse().ok()).collect::<Option<Vec<_>>>();
        ids.filter(|ids| !ids.is_empty())
    };
    Some((field("PPid:")?[0], field("NSpid:").or_else(|| field("Pid:"))?))
}
