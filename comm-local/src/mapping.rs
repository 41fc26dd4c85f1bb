//! A piece of the ranks' shared memory, seen as atomics and as bytes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use comm_core::base::peer_text;

use crate::os::Pages;
use crate::protocol::Word;

/// Mappings start and end on multiples of this, the largest page size that Linux commonly uses.
pub(crate) const GRANULE: usize = 64 << 10;

/// Shared memory, which starts as zeros. Each offset is used either as an atomic or as bytes. It is
/// a trait so that loom can stand in for it.
pub(crate) trait Memory {
    type Word: Word;

    fn word(&self, at: usize) -> &Self::Word;
    /// Loads 64 bits with relaxed ordering. `set_u64` is relaxed too.
    fn get_u64(&self, at: usize) -> u64;
    fn set_u64(&self, at: usize, value: u64);

    /// # Safety
    ///
    /// No rank may write these bytes while the borrow lasts.
    unsafe fn bytes(&self, at: usize, len: usize) -> &[u8];

    /// # Safety
    ///
    /// No rank may otherwise read or write these bytes while the borrow lasts.
    #[expect(clippy::mut_from_ref, reason = "the protocol, not the borrow, makes it exclusive")]
    unsafe fn bytes_mut(&self, at: usize, len: usize) -> &mut [u8];

    /// Writes `text`, cut to `len` bytes, for peers to quote in their errors. A peer that reads
    /// during the write may see a mix of the old text and the new.
    fn write_text(&self, at: usize, len: usize, text: &str) {
        let mut bytes = text.bytes().take(text.floor_char_boundary(len));
        for word in (at..at + len).step_by(8) {
            let value = u64::from_ne_bytes(std::array::from_fn(|_| bytes.next().unwrap_or(0)));
            self.set_u64(word, value);
            if value == 0 {
                break;
            }
        }
    }

    fn read_text(&self, at: usize, len: usize) -> String {
        let words = (at..at + len).step_by(8).map(|word| self.get_u64(word));
        peer_text(&words.flat_map(u64::to_ne_bytes).collect::<Vec<u8>>())
    }
}

/// Shared memory, as this process has mapped it. Its safe methods reach it only through atomics.
pub(crate) struct Mapping(Pages);

impl Mapping {
    /// Wraps `pages`.
    pub fn new(pages: Pages) -> Self {
        Self(pages)
    }

    #[inline]
    fn base(&self) -> *mut u8 {
        self.0.memory().as_ptr().cast()
    }

    #[inline]
    pub fn address(&self) -> usize {
        self.base().expose_provenance()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.memory().len()
    }

    #[inline]
    fn pointer(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at <= self.len() && len <= self.len() - at, "an offset is outside its mapping");
        self.base().wrapping_add(at)
    }

    #[inline]
    pub fn u64(&self, at: usize) -> &AtomicU64 {
        // SAFETY: `pointer` checks the bounds, the mask aligns the offset, and the memory stays
        // mapped for as long as `self` lives.
        unsafe { AtomicU64::from_ptr(self.pointer(at & !7, 8).cast()) }
    }
}

impl Memory for Mapping {
    type Word = AtomicU32;

    #[inline]
    fn word(&self, at: usize) -> &AtomicU32 {
        // SAFETY: the word is in bounds, aligned by the mask, and mapped for as long as `self`
        // lives.
        unsafe { AtomicU32::from_ptr(self.pointer(at & !3, 4).cast()) }
    }

    #[inline]
    fn get_u64(&self, at: usize) -> u64 {
        self.u64(at).load(Relaxed)
    }

    #[inline]
    fn set_u64(&self, at: usize, value: u64) {
        self.u64(at).store(value, Relaxed);
    }

    #[inline]
    unsafe fn bytes(&self, at: usize, len: usize) -> &[u8] {
        // SAFETY: the bytes are in bounds and initialised, and the caller promises that no rank
        // writes them.
        unsafe { std::slice::from_raw_parts(self.pointer(at, len), len) }
    }

    #[inline]
    unsafe fn bytes_mut(&self, at: usize, len: usize) -> &mut [u8] {
        // SAFETY: the bytes are in bounds and initialised, and the caller promises that nothing
        // else touches them.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(at, len), len) }
    }
}
