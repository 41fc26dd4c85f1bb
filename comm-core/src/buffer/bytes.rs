//! Typed elements seen as writable bytes.

use crate::base::{DType, Element};

/// The bytes of a slice of elements. Whatever is written, the elements are valid after the drop.
pub(crate) struct BytesMut<'a> {
    bytes: &'a mut [u8],
    /// How many of them are bools: all or none. A flag would be stored as a byte and moved as a word,
    /// which stalls the CPU for a twentieth of a small call.
    bools: usize,
}

impl<'a> BytesMut<'a> {
    #[inline]
    pub(crate) fn new<T: Element>(elements: &'a mut [T]) -> Self {
        let len = size_of_val(elements);
        // SAFETY: the bytes are those of one exclusive borrow, and `Element`s have no padding. Any
        // bits are a valid element except for `bool`, which `drop` sets to 0 or 1 before the borrow ends.
        // A user can leak a `BytesMut` inside a `Transfer`, but only before a call has written to it:
        // a call owns each one that it writes, and drops it on every path, unwinding included.
        let bytes = unsafe { std::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), len) };
        Self::of_dtype(bytes, T::DTYPE)
    }

    #[inline]
    pub(crate) fn of_dtype(bytes: &'a mut [u8], dtype: DType) -> Self {
        Self { bools: if dtype == DType::Bool { bytes.len() } else { 0 }, bytes }
    }

    #[inline]
    pub(crate) fn get(&mut self) -> &mut [u8] {
        self.bytes
    }

    /// The bytes with no guard, unless they hold bools and so need one.
    pub(crate) fn into_plain(mut self) -> Option<&'a mut [u8]> {
        // Nothing has been written yet, so the drop has no bools to normalise.
        Some(std::mem::take(&mut self.bytes)).filter(|_| self.bools == 0)
    }
}

impl Drop for BytesMut<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.bools > 0 {
            self.bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_byte_becomes_a_valid_bool() {
        let mut flags = [false; 4];
        BytesMut::new(&mut flags).get().copy_from_slice(&[0, 1, 2, 255]);
        assert_eq!(bytemuck::cast_slice::<bool, u8>(&flags), [0, 1, 1, 1]);
    }
}
