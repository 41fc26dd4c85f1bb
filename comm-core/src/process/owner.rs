//! Tells a process from its forked children, which inherit its communicators but are not its rank.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::os::cleared_on_fork;
use crate::base::{Error, ErrorKind, Result};

/// Identifies the process that made something, by its *generation*: a number that is never 0, and
/// that differs from those of all its ancestors. Process ids would not do, because they repeat
/// across PID namespaces and reading one is a system call.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    /// The atomic that holds the running process's generation. A fork resets the atomic to 0.
    running: &'static AtomicU64,
    pub(super) generation: u64,
}

impl Owner {
    /// This process.
    pub fn current() -> Self {
        // A forked child inherits this counter, so it never gets the generation of an ancestor.
        static GENERATIONS: AtomicU64 = AtomicU64::new(1);
        let running = cleared_on_fork();
        if running.load(Relaxed) == 0 {
            // This process has no generation yet. If threads race to give it one, the first wins.
            let generation = GENERATIONS.fetch_add(1, Relaxed);
            _ = running.compare_exchange(0, generation, Relaxed, Relaxed);
        }
        Self { running, generation: running.load(Relaxed) }
    }

    /// Returns true in the process that made this `Owner`, and false in a forked child.
    #[inline]
    pub fn is_current(self) -> bool {
        self.running.load(Relaxed) == self.generation
    }

    /// Fails in a forked child.
    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_current() { Ok(()) } else { Err(forked()) }
    }
}

#[cold]
fn forked() -> Error {
    let cause = "this process is a forked child, and the communicator belongs to its parent; \
                 make the call in the process that made the communicator";
    Error::new(ErrorKind::Unsupported, cause)
}

/// An `Arc` whose value is never dropped in a forked child. Dropping it there could tell the peers
/// that the parent has left, or wait for a lock held by a thread that was not forked.
pub(crate) struct ProcessArc<T> {
    pub arc: Arc<T>,
    pub owner: Owner,
}

impl<T> ProcessArc<T> {
    pub fn new(value: T) -> Self {
        Self { arc: Arc::new(value), owner: Owner::current() }
    }

    /// The value, unless this is a forked child.
    #[inline]
    pub fn get(&self) -> Result<&T> {
        self.owner.check().map(|()| &*self.arc)
    }
}

impl<T> Clone for ProcessArc<T> {
    fn clone(&self) -> Self {
        Self { arc: self.arc.clone(), owner: self.owner }
    }
}

/// Unlike `get`, dereferencing skips the check for a forked child. Use it only for the parts of the
/// value that never change.
impl<T> Deref for ProcessArc<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.arc
    }
}

impl<T> Drop for ProcessArc<T> {
    fn drop(&mut self) {
        if !self.owner.is_current() {
            // Leak a reference, so that the count never reaches 0.
            std::mem::forget(self.arc.clone());
        }
    }
}
