//! Tells a process from its forked children, which inherit its communicators but are not its rank.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::sys::cleared_on_fork;
use crate::base::{Error, ErrorKind, Result};

/// The process that made something. Process ids would not do: they repeat across PID namespaces, and
/// reading one is a system call.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    /// The running process's generation, or 0 until it has asked for one.
    running: &'static AtomicU64,
    pub(super) generation: u64,
}

impl Owner {
    /// This process.
    pub fn current() -> Self {
        // A child inherits the count, so its generation is none of its ancestors'.
        static GENERATIONS: AtomicU64 = AtomicU64::new(1);
        let running = cleared_on_fork();
        if running.load(Relaxed) == 0 {
            _ = running.compare_exchange(0, GENERATIONS.fetch_add(1, Relaxed), Relaxed, Relaxed);
        }
        Self { running, generation: running.load(Relaxed) }
    }

    /// Whether it is the running process.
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

/// An `Arc` that a forked child leaks, since dropping the value there would speak for the parent or
/// wait for a lock whose holder was not forked.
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

/// For the parts that never change, which a child may read.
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
            std::mem::forget(self.arc.clone());
        }
    }
}
