//! What users can pass to a call, and the form in which a call borrows it.

mod bytes;
mod copy;
mod layout;
#[cfg(feature = "ndarray")]
mod ndarray;
mod snapshot;
mod std_types;
mod storage;
mod tensor;
mod view;

pub(crate) use bytes::BytesMut;
pub use copy::{Contents, Run, copy_runs};
pub(crate) use layout::{Layout, element_count};
pub use snapshot::Snapshot;
pub(crate) use storage::{Storage, zeroed};
pub use tensor::Tensor;
pub use view::{View, ViewMut};

use crate::Result;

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
}

impl Source<'_> {
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Host(bytes) => bytes,
            #[cfg(feature = "ndarray")]
            Self::Packed(storage) => storage.bytes(),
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
}

impl Target<'_> {
    #[inline]
    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Host(bytes) => bytes.get(),
            #[cfg(feature = "ndarray")]
            Self::Packed(packed) => (**packed).as_mut(),
        }
    }
}
