//! This process's ancestors, as `/proc` shows them.
//!
//! A launcher's variables are inherited by everything below it, so the variables alone cannot
//! say which of two launchers is inside the other. The process tree can.

use std::fs;

use super::environment::Environment;

/// Far deeper than any real chain of launchers and wrappers.
const MAX_DEPTH: usize = 64;

pub(super) struct Ancestor {
    pub pid: u32,
    /// Empty if it cannot be read, as for another user's daemon.
    pub environment: Environment,
}

/// The parent, its parent, and so on.
pub(super) fn ancestors() -> Vec<Ancestor> {
    std::iter::successors(Some(std::os::unix::process::parent_id()), |&pid| parent_of(pid))
        .take_while(|&pid| pid != 0)
        .take(MAX_DEPTH)
        .map(|pid| {
            let block = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            Ancestor { pid, environment: Environment::from_block(&block) }
        })
        .collect()
}

fn parent_of(pid: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
}
