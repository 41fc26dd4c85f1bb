//! Starts every thread of the library's own.

use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use super::{Owner, unless_it_panics};
use crate::base::{Error, Result};

/// Starts the thread `comm-NAME`, which ends when `body` returns.
pub fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    start(Builder::new(), name, body)
}

/// As [`spawn`], with a stack of this many bytes.
pub fn spawn_with_stack<T: Send + 'static>(
    name: &str,
    stack_bytes: usize,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    start(Builder::new().stack_size(stack_bytes), name, body)
}

fn start<T: Send + 'static>(
    builder: Builder,
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    // The first use of `Owner::current` also pins this library against `dlclose`, which would unmap
    // the thread's code.
    Owner::current();
    builder.name(format!("comm-{name}")).spawn(body).map_err(|cause| {
        Error::backend(format!("cannot start the thread comm-{name}: {cause}"))
            .with_note("raise the limit on threads (`ulimit -u`, or the container's pids limit)")
            .with_source(cause)
    })
}

/// Starts a thread that runs `round` every `period`, until `round` returns false. A panic in a
/// round does not stop the thread. The thread also keeps running during the exit hooks, since a
/// hook may wait for the thread's work.
pub fn spawn_periodic(
    name: &str,
    period: Duration,
    mut round: impl FnMut() -> bool + Send + 'static,
) -> Result<()> {
    let rounds = move || {
        loop {
            std::thread::sleep(period);
            // A round that panics gives no answer, and the thread carries on.
            let goes_on = unless_it_panics(&mut round).unwrap_or(true);
            if !goes_on {
                break;
            }
        }
    };
    spawn(name, rounds).map(drop)
}
