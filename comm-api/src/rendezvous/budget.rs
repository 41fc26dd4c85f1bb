//! A limit on the memory that a server holds for its clients.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Counts the bytes in use, and refuses to reserve more than `limit`.
pub(super) struct Budget {
    limit: usize,
    /// The bytes that are charged now. No other data depends on this count, so relaxed ordering is
    /// enough.
    used: Arc<AtomicUsize>,
}

/// Bytes that are reserved from a [`Budget`]. Dropping the charge returns them to the budget.
pub(super) struct Charge {
    bytes: usize,
    used: Arc<AtomicUsize>,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: Arc::default() }
    }

    /// Reserves `bytes`. Returns `None` if that would exceed the limit.
    pub fn charge(&self, bytes: usize) -> Option<Charge> {
        let add = |used: usize| used.checked_add(bytes).filter(|&total| total <= self.limit);
        self.used.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(Charge { bytes, used: self.used.clone() })
    }

    /// Charges `bytes` even if that exceeds the limit. Use it only for a value that is about to
    /// replace a larger one.
    pub fn charge_anyway(&self, bytes: usize) -> Charge {
        self.used.fetch_add(bytes, Relaxed);
        Charge { bytes, used: self.used.clone() }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Relaxed);
    }
}
