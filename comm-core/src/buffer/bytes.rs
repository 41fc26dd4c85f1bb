//! Typed elements seen as writable bytes, and bytes seen as elements.

use crate::base::{DType, ElementType, Plain};

/// A slice of elements, seen as writable bytes. If the elements are bools, dropping this sets each
/// byte to 0 or 1, so that they are valid whatever was written.
pub(crate) struct BytesMut<'a> {
    bytes: &'a mut [u8],
    /// The length of `bytes` if they are bools, and otherwise 0. This field is a `usize` and not a
    /// `bool` for speed. A `bool` would be stored as one byte and then loaded as part of a whole
    /// word when the struct moves. That stalls the CPU, and costs about 5% of a small call's time.
    bools: usize,
}

impl<'a> BytesMut<'a> {
    #[inline]
    pub(crate) fn new<T: Plain>(elements: &'a mut [T]) -> Self {
        let len = size_of_val(elements);
        // SAFETY: the bytes are those of one exclusive borrow, and `Plain` types have no padding.
        // Any bits are a valid element except for `bool`, which `drop` sets to 0 or 1 before the
        // borrow ends. A user can leak a `BytesMut` inside a `Transfer`, which skips `drop`, but
        // only before a call has written to the bytes. A call owns every `BytesMut` that it writes
        // to, and drops that `BytesMut` on every path, unwinding included.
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

    /// Returns the plain bytes, or `None` if they are bools, which need this wrapper to stay valid.
    pub(crate) fn into_plain(mut self) -> Option<&'a mut [u8]> {
        // Nothing has been written yet, so the drop has no bools to normalise.
        let bytes = std::mem::take(&mut self.bytes);
        if self.bools == 0 { Some(bytes) } else { None }
    }
}

impl Drop for BytesMut<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.bools > 0 {
            for byte in self.bytes.iter_mut() {
                *byte = u8::from(*byte != 0);
            }
        }
    }
}

/// Returns how many `T`s `bytes` hold. Returns `None` if they are misaligned or not a whole number
/// of `T`s, or if `T` is `bool`.
fn count_of<T: Plain>(bytes: &[u8]) -> Option<usize> {
    let fits =
        bytes.as_ptr().cast::<T>().is_aligned() && bytes.len().is_multiple_of(size_of::<T>());
    if !fits || ElementType::of::<T>() == DType::Bool {
        return None;
    }
    Some(bytes.len() / size_of::<T>())
}

/// `bytes` as `T`s, unless they are misaligned or `T` is `bool`.
pub(super) fn as_elements<T: Plain>(bytes: &[u8]) -> Option<&[T]> {
    if bytes.is_empty() {
        return Some(&[]);
    }
    let count = count_of::<T>(bytes)?;
    // SAFETY: `count_of` has checked the alignment and the length. Any bits are a valid `T`, since
    // a `Plain` type other than `bool` is a `Pod`.
    Some(unsafe { std::slice::from_raw_parts(bytes.as_ptr().cast(), count) })
}

/// The mutable form of [`as_elements`].
pub(super) fn as_elements_mut<T: Plain>(bytes: &mut [u8]) -> Option<&mut [T]> {
    if bytes.is_empty() {
        return Some(&mut []);
    }
    let count = count_of::<T>(bytes)?;
    // SAFETY: `count_of` has checked the alignment and the length, and that `T` is a `Pod`. So any
    // bits are a valid `T`, and writing a `T` leaves no uninitialised padding.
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
