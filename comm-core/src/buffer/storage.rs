//! A `Vec` of elements whose type is known only at run time.

use std::any::Any;
use std::ops::Range;

use bytemuck::allocation::try_zeroed_vec;

use super::bytes::{BytesMut, as_elements, as_elements_mut};
use crate::base::{DType, ElementType, Error, Plain, Result, with_element};

pub(crate) struct Storage(Box<dyn Elements>);

/// The memory behind a [`Storage`].
trait Elements: Any + Send + Sync {
    fn bytes(&self) -> &[u8];
    fn bytes_mut(&mut self) -> BytesMut<'_>;
    fn plain_bytes_mut(&mut self) -> Option<&mut [u8]>;
    fn duplicate(&self) -> Storage;
}

impl<T: Plain + Send + Sync> Elements for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }

    fn bytes_mut(&mut self) -> BytesMut<'_> {
        BytesMut::new(self)
    }

    fn plain_bytes_mut(&mut self) -> Option<&mut [u8]> {
        BytesMut::new(self).into_plain()
    }

    fn duplicate(&self) -> Storage {
        Storage::new(self.clone())
    }
}

/// Structs of which only the size is known. They start at an address that suits any type of that
/// size.
struct Structs {
    room: Vec<u8>,
    alignment: usize,
}

impl Structs {
    /// The limit on the alignment, which is one page. A type's alignment divides its size, so
    /// `zeros` aligns to the largest power of two that divides the size. Without a limit, the
    /// padding for a large struct would waste too much memory.
    const MAX_ALIGNMENT: usize = 4096;

    /// Allocates `count` zeroed structs of `size` bytes, or returns `None` if memory runs out.
    fn zeros(size: usize, count: usize) -> Option<Self> {
        let alignment = (1 << size.trailing_zeros()).min(Self::MAX_ALIGNMENT);
        let len = size.checked_mul(count)?.checked_add(alignment)?;
        Some(Self { room: try_zeroed_vec(len).ok()?, alignment })
    }

    fn copy_of(bytes: &[u8], alignment: usize) -> Storage {
        let mut copy = Self { room: vec![0; bytes.len() + alignment], alignment };
        copy.get_mut().copy_from_slice(bytes);
        Storage(Box::new(copy))
    }

    /// The aligned part of `room` that holds the structs.
    fn range(&self) -> Range<usize> {
        let address = self.room.as_ptr().addr();
        let start = address.next_multiple_of(self.alignment) - address;
        start..start + self.room.len() - self.alignment
    }

    fn get_mut(&mut self) -> &mut [u8] {
        let range = self.range();
        &mut self.room[range]
    }
}

impl Elements for Structs {
    fn bytes(&self) -> &[u8] {
        &self.room[self.range()]
    }

    fn bytes_mut(&mut self) -> BytesMut<'_> {
        BytesMut::new(self.get_mut())
    }

    fn plain_bytes_mut(&mut self) -> Option<&mut [u8]> {
        Some(self.get_mut())
    }

    fn duplicate(&self) -> Storage {
        Self::copy_of(self.bytes(), self.alignment)
    }
}

/// Memory that a backend has allocated. It starts on a page.
pub trait SharedBytes: Send + Sync {
    /// The memory's bytes.
    fn get(&self) -> &[u8];
    /// The memory's bytes, for writing.
    fn get_mut(&mut self) -> &mut [u8];
}

/// Shared memory is never used for bools, since a peer could write any byte into it.
impl Elements for Box<dyn SharedBytes> {
    fn bytes(&self) -> &[u8] {
        self.get()
    }

    fn bytes_mut(&mut self) -> BytesMut<'_> {
        BytesMut::new(self.get_mut())
    }

    fn plain_bytes_mut(&mut self) -> Option<&mut [u8]> {
        Some(self.get_mut())
    }

    fn duplicate(&self) -> Storage {
        Structs::copy_of(self.get(), align_of::<u128>())
    }
}

fn out_of_memory(dtype: ElementType, count: usize) -> Error {
    Error::invalid(format!("there is not enough memory for {count} {dtype}"))
}

/// `count` zeros, or an error where `vec!` would abort.
pub(crate) fn zeroed<T: Plain>(count: usize) -> Result<Vec<T>> {
    try_zeroed_vec(count).map_err(|()| out_of_memory(ElementType::of::<T>(), count))
}

impl Storage {
    pub fn new<T: Plain + Send + Sync>(elements: Vec<T>) -> Self {
        Self(Box::new(elements))
    }

    pub fn shared(bytes: Box<dyn SharedBytes>) -> Self {
        Self(Box::new(bytes))
    }

    pub fn zeros(dtype: ElementType, count: usize) -> Result<Self> {
        with_element!(dtype.dtype(), T => zeroed::<T>(count).map(Self::new), _ => {
            let structs = Structs::zeros(dtype.size(), count);
            Ok(Self(Box::new(structs.ok_or_else(|| out_of_memory(dtype, count))?)))
        })
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> BytesMut<'_> {
        self.0.bytes_mut()
    }

    /// Returns the bytes, or `None` if they are bools. This is faster than `bytes_mut`, because the
    /// result fits in registers.
    #[inline]
    pub fn plain_bytes_mut(&mut self) -> Option<&mut [u8]> {
        self.0.plain_bytes_mut()
    }

    /// Returns the elements as `T`s, or `None` if they are not aligned for `T`. The caller has
    /// checked that they have the [`ElementType`] of `T`. They may still have been stored as
    /// another Rust type, such as `u64` for `usize`.
    pub fn get<T: Plain>(&self) -> Option<&[T]> {
        match (&*self.0 as &dyn Any).downcast_ref::<Vec<T>>() {
            Some(elements) => Some(elements.as_slice()),
            None => as_elements(self.bytes()),
        }
    }

    /// The mutable form of [`get`](Self::get).
    pub fn get_mut<T: Plain>(&mut self) -> Option<&mut [T]> {
        // The borrow checker rejects an `if let` here, so the `Vec` is looked up twice.
        if self.vec_mut::<T>().is_some() {
            return self.vec_mut().map(Vec::as_mut_slice);
        }
        as_elements_mut(self.plain_bytes_mut()?)
    }

    /// The `Vec`, if the elements were stored as `T`s.
    pub fn vec_mut<T: Plain>(&mut self) -> Option<&mut Vec<T>> {
        (&mut *self.0 as &mut dyn Any).downcast_mut()
    }
}

impl Clone for Storage {
    fn clone(&self) -> Self {
        self.0.duplicate()
    }
}
