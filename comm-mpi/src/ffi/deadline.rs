//! A deadline for the MPI calls that block, and that nothing can interrupt.

use std::io::Write;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use comm_core::Result;
use comm_core::process::spawn;

/// Starts a timer that prints `message` and aborts the process after `limit`. Dropping the returned
/// sender stops the timer.
pub fn abort_after(limit: Duration, message: String) -> Result<Sender<()>> {
    // Nothing is ever sent. Dropping the sender disconnects the channel, which ends the thread's
    // wait before its timeout.
    let (running, ended) = channel();
    let watch = move || {
        if ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
            // The abort must happen even if the message cannot be written.
            _ = std::io::stderr().write_all(format!("comm: {message}\n").as_bytes());
            std::process::abort();
        }
    };
    spawn("mpi-timer", watch)?;
    Ok(running)
}
