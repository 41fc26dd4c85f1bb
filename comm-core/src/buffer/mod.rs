//! What users can pass to a call, and the form in which a call borrows it.

#[allow(unsafe_code)]
mod bytes;
mod layout;
#[cfg(feature = "ndarray")]
mod ndarray;
mod operands;
mod place;
mod std_types;
mod storage;
mod tensor;
#[allow(unsafe_code)]
mod view;

pub(crate) use bytes::BytesMut;
pub(crate) use layout::{Layout, element_count};
pub(crate) use operands::{Operands, Readable, Rows, Writable};
pub(crate) use place::Place;
pub(crate) use storage::{Storage, zeroed};
pub use tensor::Tensor;
pub use view::{View, ViewMut};

use crate::base::Result;
#[cfg(feature = "cuda")]
use crate::gpu::Lent;

/// Elements that a call can read.
///
/// Scalars, slices, arrays, `Vec`s, [`Tensor`], [`View`] and [`ViewMut`] are buffers; so are
/// references, `Box`es and `Arc`s of them and, by feature, `ndarray` arrays and cudarc's slices.
///
/// Slices, arrays and `Vec`s have no shape, and match any shape of the same count. Two buffers that
/// have shapes must match exactly. Dtypes are never converted. The trait is sealed.
pub trait Buffer {
    // Sealed, since no other crate can name or make an `Input`.
    #[doc(hidden)]
    fn lend(&self) -> Result<Input<'_>>;
}

/// A [`Buffer`] that a call can write.
pub trait BufferMut: Buffer {
    #[doc(hidden)]
    fn lend_mut(&mut self) -> Result<Output<'_>>;
}

/// A buffer that is lent to a call for reading.
pub struct Input<'a> {
    pub(crate) layout: Layout<'a>,
    pub(crate) memory: Source<'a>,
}

pub(crate) enum Source<'a> {
    Host(&'a [u8]),
    /// A copy, in logical order, of elements that are not contiguous.
    #[cfg(feature = "ndarray")]
    Packed(Storage),
    #[cfg(feature = "cuda")]
    Device(Box<Lent<'a>>),
}

impl Source<'_> {
    #[inline]
    pub(crate) fn bytes(&self) -> Readable<'_> {
        match self {
            Self::Host(bytes) => Readable::Host(bytes),
            #[cfg(feature = "ndarray")]
            Self::Packed(storage) => Readable::Host(storage.bytes()),
            #[cfg(feature = "cuda")]
            Self::Device(lent) => Readable::Device(lent),
        }
    }
}

/// A buffer that is lent to a call for writing.
pub struct Output<'a> {
    pub(crate) layout: Layout<'a>,
    pub(crate) memory: Target<'a>,
}

pub(crate) enum Target<'a> {
    Host(BytesMut<'a>),
    /// A copy, in logical order, that is written back when dropped.
    #[cfg(feature = "ndarray")]
    Packed(Box<dyn AsMut<[u8]> + 'a>),
    #[cfg(feature = "cuda")]
    Device(Box<Lent<'a>>),
}

impl Target<'_> {
    #[inline]
    pub(crate) fn bytes(&mut self) -> Writable<'_> {
        match self {
            Self::Host(bytes) => Writable::Host(bytes.get()),
            #[cfg(feature = "ndarray")]
            Self::Packed(packed) => Writable::Host((**packed).as_mut()),
            #[cfg(feature = "cuda")]
            Self::Device(lent) => Writable::Device(lent),
        }
    }
}

#[cfg(feature = "cuda")]
impl<'a> Input<'a> {
    #[inline]
    pub(crate) fn on_device(&self) -> Option<&Lent<'a>> {
        if let Source::Device(lent) = &self.memory { Some(lent) } else { None }
    }
}

#[cfg(feature = "cuda")]
impl<'a> Output<'a> {
    #[inline]
    pub(crate) fn on_device(&self) -> Option<&Lent<'a>> {
        if let Target::Device(lent) = &self.memory { Some(lent) } else { None }
    }
}
