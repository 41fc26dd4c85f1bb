//! Errors that say which of the system's limits a job has reached.

use std::io;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Error, Result, anyhow};
use rustix::io::Errno;

pub fn spawn_thread<T: Send + 'static>(
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    thread::Builder::new().spawn(body).map_err(with_limit).context("cannot start a thread")
}

/// Names the limit behind a failure to make a process, a thread or a pipe.
pub fn with_limit(error: io::Error) -> Error {
    match Errno::from_io_error(&error) {
        Some(Errno::AGAIN) => {
            anyhow!("{error}; raise the limit on processes and threads (ulimit -u)")
        }
        Some(Errno::MFILE) => anyhow!("{error}; raise the limit on open files (ulimit -n)"),
        _ => error.into(),
    }
}
