//! Locks that survive a panic elsewhere.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use spin::mutex::SpinMutex;
pub(crate) use spin::mutex::SpinMutexGuard as SpinGuard;

/// Locks `mutex` even if it is poisoned, so that one thread's panic does not make another thread
/// panic.
#[inline]
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A lock for state that every call touches, but that threads seldom compete for. Unlocking never
/// has to wake a thread, so a lock and an unlock together cost one atomic read-modify-write, where
/// a `Mutex` costs two.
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

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }

    pub fn is_locked(&self) -> bool {
        self.0.is_locked()
    }

    /// Waits for the lock. After a short spin it sleeps between attempts, since the holder may be
    /// waiting for this thread's core.
    #[cold]
    fn contend(&self) -> SpinGuard<'_, T> {
        let mut spins_left = 200;
        loop {
            if let Some(guard) = self.0.try_lock() {
                return guard;
            }
            if spins_left > 0 {
                spins_left -= 1;
                std::hint::spin_loop();
            } else {
                std::thread::sleep(Duration::from_micros(20));
            }
        }
    }
}
