//! Warnings, which must reach the user whether or not the program logs.

use std::io::Write;
use std::panic::catch_unwind;

use tracing::Level;

use super::is_exiting;

/// Warns through `tracing` or, if no subscriber takes the warning, on stderr. It never unwinds.
pub fn warn(message: &str) {
    _ = try_warn(message).map_err(std::mem::forget);
}

/// As [`warn`], but returns the subscriber's panic.
pub(crate) fn try_warn(message: &str) -> std::thread::Result<()> {
    let taken = catch_unwind(|| {
        let takes = !is_exiting() && tracing::event_enabled!(target: "comm", Level::WARN);
        takes.then(|| tracing::warn!(target: "comm", "{message}"))
    });
    if !matches!(taken, Ok(Some(()))) {
        _ = std::io::stderr().write_all(format!("comm: warning: {message}\n").as_bytes());
    }
    taken.map(drop)
}
