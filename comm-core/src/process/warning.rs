//! Warnings, which must reach the user whether or not the program logs.

use std::io::Write;
use std::panic::catch_unwind;

use tracing::Level;

use super::is_exiting;

/// Warns through `tracing` or, if no subscriber takes the warning, on stderr. It never unwinds.
pub fn warn(message: &str) {
    if let Err(panic) = try_warn(message) {
        // Dropping the payload could panic again.
        std::mem::forget(panic);
    }
}

/// As [`warn`], but if the `tracing` subscriber panics, this returns the panic's payload.
pub(crate) fn try_warn(message: &str) -> std::thread::Result<()> {
    let was_logged = catch_unwind(|| {
        let has_subscriber = !is_exiting() && tracing::event_enabled!(target: "comm", Level::WARN);
        if has_subscriber {
            tracing::warn!(target: "comm", "{message}");
        }
        has_subscriber
    });
    // Fall back to stderr if there is no subscriber, or if the subscriber has panicked.
    if !matches!(was_logged, Ok(true)) {
        // If stderr cannot be written, there is nowhere left to report that.
        _ = std::io::stderr().write_all(format!("comm: warning: {message}\n").as_bytes());
    }
    was_logged.map(drop)
}
