//! This process's ancestors, as `/proc` shows them.
//!
//! A launcher's variables are inherited by everything below it, so the variables alone cannot
//! say which of two launchers is inside the other. The process tree can.

use super::environment::Environment;
use crate::os;

/// Far deeper than any real chain of launchers and wrappers.
const MAX_DEPTH: usize = 64;

#[derive(Default)]
pub(super) struct Ancestor {
    /// The process id as `/proc` shows it. In a PID namespace, that may differ from what `getppid`
    /// returns.
    pub pid: u32,
    /// The first 15 bytes of its program's name.
    pub name: String,
    /// The process's variables. This is empty if they cannot be read, as for another user's daemon.
    pub environment: Environment,
}

impl Ancestor {
    /// Returns true if this ancestor is known to be in another network namespace than this process.
    pub fn is_in_other_network(&self) -> bool {
        match (os::network_namespace("self"), os::network_namespace(&self.pid.to_string())) {
            (Some(own), Some(its)) => own != its,
            _ => false,
        }
    }
}

/// The parent, its parent, and so on.
pub(super) fn ancestors() -> Vec<Ancestor> {
    let parent_of = |process: &str| status(process, "PPid:")?.parse::<u32>().ok();
    let mut ancestors = Vec::new();
    let mut next = parent_of("self");
    // The process at the top of the tree has 0 for its parent.
    while let Some(pid) = next
        && pid != 0
        && ancestors.len() < MAX_DEPTH
    {
        let process = pid.to_string();
        // An ancestor may have exited or belong to another user. What cannot be read is left empty.
        let block = os::read_about(&process, "environ").unwrap_or_default();
        let name = status(&process, "Name:").unwrap_or_default();
        ancestors.push(Ancestor { pid, name, environment: Environment::from_block(&block) });
        next = parent_of(&process);
    }
    ancestors
}

/// The nearest ancestor that is a proxy of Hydra, which is MPICH's `mpiexec`. Hydra runs one proxy
/// on each machine, and the proxy starts that machine's ranks.
pub(super) fn hydra_proxy(ancestors: &[Ancestor]) -> Option<&Ancestor> {
    ancestors.iter().find(|ancestor| ancestor.name.contains("pmi_proxy"))
}

/// Reads one field of `/proc/PROCESS/status`.
fn status(process: &str, field: &str) -> Option<String> {
    let status = os::read_about(process, "status")?;
    let text = String::from_utf8_lossy(&status);
    let value = text.lines().find_map(|line| line.strip_prefix(field))?;
    Some(value.trim().into())
}
