//! Hints that start a cache line on its way between cores before it is needed.

use crate::protocol::Word;

/// Begins to fetch the line of a word that is about to be read or, with `TO_WRITE`, to take it from the peers.
#[inline(always)]
pub(crate) fn prefetch<const TO_WRITE: bool>(_word: &impl Word) {
    // SAFETY: neither instruction changes anything, and a CPU that lacks the first skips it. The
    // intrinsic would give the first only to a build for a newer CPU.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::asm;
        let line = std::ptr::from_ref(_word).cast::<u8>();
        match TO_WRITE {
            true => asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly)),
            false => asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly)),
        }
    }
}
