//! Finds, signals and reaps this process's children.
//!
//! A subreaper adopts every descendant whose parent has ended, whatever its group or session. So
//! killing children until none is left kills all descendants. Only children, and the groups that
//! they lead, are ever signalled. A child's id cannot be reused until the child is reaped, and only
//! one thread reaps, so a signal never reaches an unrelated process.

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
        match self.0.terminating_signal() {
            Some(signal) => signal_code(signal),
            None => self.0.exit_status().unwrap_or(1) as u8,
        }
    }
}

/// The status that a shell reports for a process that `signal` has killed.
pub fn signal_code(signal: i32) -> u8 {
    128 + signal as u8
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(signal) = self.0.terminating_signal() else {
            return write!(f, "exited with status {}", self.code());
        };
        match signal_name(signal) {
            Some(name) => write!(f, "was killed by {name}"),
            None => write!(f, "was killed by signal {signal}"),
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
    match wait(WaitOptions::NOHANG) {
        Ok(Some((pid, status))) => Some((pid, Exit(status))),
        // No child has ended, or there is none.
        Ok(None) | Err(_) => None,
    }
}

/// Signals a child, and the process group that it leads, if any.
pub fn signal(child: Pid, signal: Signal) {
    if kill_process_group(child, signal).is_err() {
        // The child leads no group, so signal the child alone. That fails only if the child now
        // runs as another user.
        _ = kill_process(child, signal);
    }
}

/// Kills and reaps all descendants that this process may signal. The `known` children are killed
/// even if `/proc` does not show them.
pub fn kill_all(known: &[Pid]) {
    let mut children = known.to_vec();
    loop {
        // Each pass finds the orphans of the children that the last pass has killed.
        children.extend(list());
        // Kill each child's process group, and also the child directly, in case the child has left
        // that group. A child that cannot be killed is dropped from the list, since waiting for
        // that child could hang.
        children.retain(|&child| {
            let _ = kill_process_group(child, Signal::KILL);
            kill_process(child, Signal::KILL).is_ok()
        });
        if children.is_empty() {
            return;
        }
        for child in children.drain(..) {
            // This fails only if the child was listed twice and is already reaped.
            let _ = retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
        }
    }
}

/// The children that `/proc` shows, adopted ones included.
pub fn list() -> Vec<Pid> {
    if !exist() {
        return Vec::new();
    }
    let Some(own) = ProcessIds::read(Path::new("/proc/self")) else { return Vec::new() };
    let Ok(entries) = fs::read_dir("/proc") else { return Vec::new() };
    // `/proc` may belong to an outer PID namespace, where processes have other ids. A child is
    // recognised by its parent's id there, but must be signalled by its id in our own namespace.
    let own_level = own.by_namespace.len() - 1;
    let own_id_in_proc = own.by_namespace[0];
    let mut children = Vec::new();
    for entry in entries.flatten() {
        if let Some(other) = ProcessIds::read(&entry.path())
            && other.parent == own_id_in_proc
            && let Some(&id) = other.by_namespace.get(own_level)
            && let Some(child) = Pid::from_raw(id)
        {
            children.push(child);
        }
    }
    children
}

/// What `/proc/PID/status` says about a process's ids.
struct ProcessIds {
    /// The parent's id, in the PID namespace of `/proc`.
    parent: i32,
    /// The process's own id in each PID namespace, from that of `/proc` inward. It is never empty.
    by_namespace: Vec<i32>,
}

impl ProcessIds {
    fn read(process: &Path) -> Option<Self> {
        let status = fs::read(process.join("status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let field = |name| {
            let line = status.lines().find_map(|line| line.strip_prefix(name))?;
            let ids: Vec<i32> =
                line.split_whitespace().map(|id| id.parse().ok()).collect::<Option<_>>()?;
            if ids.is_empty() { None } else { Some(ids) }
        };
        let parent = field("PPid:")?[0];
        let by_namespace = field("NSpid:").or_else(|| field("Pid:"))?;
        Some(Self { parent, by_namespace })
    }
}
