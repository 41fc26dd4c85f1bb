//! Everything in this crate that depends on the operating system. `linux` and `portable` have the
//! same items, and `build.rs` picks one.

#[cfg_attr(linux, path = "linux.rs")]
#[cfg_attr(not(linux), path = "portable.rs")]
mod system;

use std::fmt::Display;

use comm_core::{Error, ErrorKind, Result};

pub(crate) use system::{
    JOINS_PROCESSES, allow_descriptors, marks_of, network_namespace, read_about, set_mark,
};

/// Fails on a system where processes cannot form a world. `why_needed` says what has asked for one.
pub(crate) fn require_processes(why_needed: impl Display) -> Result<()> {
    if JOINS_PROCESSES {
        return Ok(());
    }
    let cause = format!(
        "{why_needed}, but a job of several processes needs Linux; on this system, run one \
         process, run the ranks as threads with `launch`, or give `connect_over` a transport"
    );
    Err(Error::new(ErrorKind::Unsupported, cause))
}
