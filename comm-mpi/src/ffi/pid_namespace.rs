//! Keeps MPI's own shared memory from failing when each rank has its own PID namespace.
//!
//! All ranks then have the same process id. Open MPI takes a peer's segment for its own and
//! crashes, and UCX looks for that segment in its own `/proc/PID/fd`. Turning those features off
//! costs nothing, since our own shared memory carries the data within a machine.

use std::{env, fs};

/// With these settings, Open MPI 4 and 5 prefer any other transport to shared memory, and UCX opens
/// its segments by name.
const DEFAULTS: [(&str, &str); 3] = [
    ("OMPI_MCA_btl_vader_exclusivity", "0"),
    ("OMPI_MCA_btl_sm_exclusivity", "0"),
    ("UCX_POSIX_USE_PROC_LINK", "n"),
];

/// If this rank has its own PID namespace and MPI has not started yet, sets each of the
/// [`DEFAULTS`] that the user has not set.
pub fn prepare_for_pid_namespace() {
    if !super::process::is_initialized() && is_own_pid_namespace() {
        let unset = DEFAULTS.into_iter().filter(|(name, _)| env::var_os(name).is_none());
        super::environment::add_variables(unset);
    }
}

/// Returns true if this rank may have a PID namespace to itself, and not one that it shares with
/// the launcher.
fn is_own_pid_namespace() -> bool {
    // A file that cannot be read counts as empty, and so gives no sign of a separate namespace.
    let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();

    // If /proc belongs to an outer namespace, the `NSpid` line lists more than one process id.
    for line in read("/proc/self/status").lines() {
        if let Some(ids) = line.strip_prefix("NSpid:")
            && ids.split_whitespace().count() > 1
        {
            return true;
        }
    }
    // If process 1 of the namespace has a launcher's rank variable in its environment, it was
    // started by the launcher. So the launcher is outside the namespace.
    let sets_a_rank = |variable: &str| {
        ["PMIX_RANK=", "PMI_RANK=", "PMI_ID="].iter().any(|name| variable.starts_with(name))
    };
    read("/proc/1/environ").split('\0').any(sets_a_rank)
}
