//! Locks that survive a panic elsewhere.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use spin::mutex::SpinMutex;
pub(crate) use spin::mutex::SpinMutexGuard as SpinGuard;

/// Locks `mutex`, poisoned or not: one thread's panic must not become another's.
#[inline]
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A lock that every call takes, and that is seldom contended. It wakes no waiter, so it costs one
/// atomic instruction where a `Mutex` costs two.
#[derive(Default)]
pub(crate) struct SpinLock<T>(SpinMutex<T>);

impl<T> SpinLock<T> {
    pub fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.contend())
    }

    #[inline]
    pub fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        self.0.try_lock()
    }

    pub fn is_locked(&self) -> bool {
        self.0.is_locked()
    }

    /// It ends up sleeping, since the holder may be waiting for this thread's core.
    #[cold]
    fn contend(&self) -> SpinGuard<'_, T> {
        let mut spins = 0..200;
        loop {
            match (self.0.try_lock(), spins.next()) {
                (Some(guard), _) => return guard,
                (None, Some(_)) => std::hint::spin_loop(),
                (None, None) => std::thread::sleep(Duration::from_micros(20)),
            }
        }
    }
}
