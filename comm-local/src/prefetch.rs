//! Hints that start a cache line on its way between cores before it is needed.

use crate::protocol::Word;

/// Starts to fetch the cache line of a word that is about to be read. With `TO_WRITE`, it also
/// takes the line out of the other cores' caches.
#[inline(always)]
pub(crate) fn prefetch<const TO_WRITE: bool>(_word: &impl Word) {
    // SAFETY: neither instruction changes any state, and a CPU without `prefetchw` ignores it. This
    // is assembly because the intrinsic emits `prefetchw` only in a build for a newer CPU.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::asm;
        let line = std::ptr::from_ref(_word).cast::<u8>();
        if TO_WRITE {
            asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly));
        } else {
            asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly));
        }
    }
}
