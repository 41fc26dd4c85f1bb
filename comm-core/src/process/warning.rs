//! Warnings, which must reach the user whether or not the program logs.

use std::io::Write;

/// Warns through `tracing` or, if nothing listens there, on stderr.
pub fn warn(message: &str) {
    if tracing::dispatcher::get_default(|to| to.is::<tracing::subscriber::NoSubscriber>()) {
        _ = std::io::stderr().write_all(format!("comm: warning: {message}\n").as_bytes());
    } else {
        tracing::warn!(target: "comm", "{message}");
    }
}
