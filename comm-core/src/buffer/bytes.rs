//! Typed elements seen as writable bytes, and bytes seen as elements.

use crate::base::{DType, ElementType, Plain};

/// The bytes of a slice of elements. Whatever is written, the elements are valid after the drop.
pub(crate) struct BytesMut<'a> {
    bytes: &'a mut [u8],
    /// How many of them are bools: all or none. A flag would be stored as a byte and moved as a word,
    /// which stalls the CPU for a twentieth of a small call.
    bools: usize,
}

impl<'a> BytesMut<'a> {
    #[inline]
    pub(crate) fn new<T: Plain>(elements: &'a mut [T]) -> Self {
        let len = size_of_val(elements);
        // SAFETY: the bytes are those of one exclusive borrow, and `Plain` types have no padding. Any
        // bits are a valid element except for `bool`, which `drop` sets to 0 or 1 before the borrow ends.
        // A user can leak a `BytesMut` inside a `Transfer`, but only before a call has written to it:
        // a call owns each one that it writes, and drops it on every path, unwinding included.
        let bytes = unsafe { std::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), len) };
        Self::of_dtype(bytes, ElementType::of::<T>())
    }

    #[inline]
    pub(crate) fn of_dtype(bytes: &'a mut [u8], dtype: ElementType) -> Self {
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

/// How many `T`s `bytes` are, unless they are misaligned or `T` is `bool`.
fn count_of<T: Plain>(bytes: &[u8]) -> Option<usize> {
    let fits =
        bytes.as_ptr().cast::<T>().is_aligned() && bytes.len().is_multiple_of(size_of::<T>());
    (fits && ElementType::of::<T>() != DType::Bool).then(|| bytes.len() / size_of::<T>())
}

/// `bytes` as `T`s, unless they are misaligned or `T` is `bool`.
pub(super) fn as_elements<T: Plain>(bytes: &[u8]) -> Option<&[T]> {
    if bytes.is_empty() {
        return Some(&[]);
    }
    // SAFETY: they are aligned and this many, and a `Plain` type other than `bool` is a `Pod`.
    count_of::<T>(bytes)
        .map(|count| unsafe { std::slice::from_raw_parts(bytes.as_ptr().cast(), count) })
}

/// As [`as_elements`], to write.
pub(super) fn as_elements_mut<T: Plain>(bytes: &mut [u8]) -> Option<&mut [T]> {
    if bytes.is_empty() {
        return Some(&mut []);
    }
    let count = count_of::<T>(bytes)?;
    // SAFETY: as in `as_elements`; and a `Pod` has no padding, so writing one leaves valid bytes.
    Some(unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), count) })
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
