//! This process's ancestors, as `/proc` shows them.
//!
//! A launcher's variables are inherited by everything below it, so the variables alone cannot
//! say which of two launchers is inside the other. The process tree can.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::Environment;

/// Far deeper than any real chain of launchers and wrappers.
const MAX_DEPTH: usize = 64;

#[derive(Default)]
pub(super) struct Ancestor {
    /// As `/proc` numbers it, which in a PID namespace may not be as `getppid` does.
    pub pid: u32,
    /// The first 15 bytes of its program's name.
    pub name: String,
    /// Empty if it cannot be read, as for another user's daemon.
    pub environment: Environment,
}

impl Ancestor {
    /// Whether it is known to be in another network namespace than this process.
    pub fn is_in_other_network(&self) -> bool {
        // Each namespace has its own files there, and unlike `ns/net` they are open to all.
        let id =
            |process: &str| Some(fs::metadata(format!("/proc/{process}/net/unix")).ok()?.ino());
        id("self").zip(id(&self.pid.to_string())).is_some_and(|(own, its)| own != its)
    }
}

/// The parent, its parent, and so on.
pub(super) fn ancestors() -> Vec<Ancestor> {
    let parent_of = |process: &str| status(process, "PPid:")?.parse::<u32>().ok();
    std::iter::successors(parent_of("self"), |pid| parent_of(&pid.to_string()))
        .take_while(|&pid| pid != 0)
        .take(MAX_DEPTH)
        .map(|pid| {
            let block = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            let name = status(&pid.to_string(), "Name:").unwrap_or_default();
            Ancestor { pid, name, environment: Environment::from_block(&block) }
        })
        .collect()
}

/// The nearest process that starts ranks for Hydra.
pub(super) fn hydra_proxy(ancestors: &[Ancestor]) -> Option<&Ancestor> {
    ancestors.iter().find(|ancestor| ancestor.name.contains("pmi_proxy"))
}

fn status(process: &str, field: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{process}/status")).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| Some(line.strip_prefix(field)?.trim().into()))
}
