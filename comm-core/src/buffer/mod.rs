//! What users can pass to a call, and the form in which a call borrows it.

#[allow(unsafe_code)]
mod bytes;
#[cfg(feature = "cuda")]
mod cudarc;
mod info;
mod layout;
mod memory;
#[cfg(feature = "ndarray")]
mod ndarray;
mod placement;
mod std_types;
mod storage;
mod tensor;
#[allow(unsafe_code)]
mod view;

pub(crate) use bytes::BytesMut;
pub use info::BufferInfo;
pub(crate) use layout::{Layout, element_count};
pub(crate) use memory::{Readable, Writable};
pub(crate) use placement::Placement;
pub use storage::SharedBytes;
pub(crate) use storage::{Storage, zeroed};
pub use tensor::Tensor;
pub use view::{View, ViewMut};

use crate::base::Result;
use crate::gpu::{BoxedBuffer, DeviceBuffer, Stream};

/// Elements that a call can read.
///
/// Scalars, slices, arrays, `Vec`s, [`Tensor`], [`View`] and [`ViewMut`] are buffers; so are
/// references, `Box`es and `Arc`s of them and, by feature, `ndarray` arrays and cudarc's slices.
/// A scalar is an [`Element`](crate::Element); the others hold any [`Plain`](crate::Plain) type.
///
/// Slices, arrays and `Vec`s have no shape, and match any shape of the same count. Two buffers that
/// have shapes must match exactly. Dtypes are never converted. The trait is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer",
    label = "a call cannot read this",
    note = "pass a number, a `Tensor`, or a slice, array or `Vec` of numbers, `bool`s or `bytemuck::Pod` structs",
    note = "for one `Pod` struct, pass `std::slice::from_ref(&value)`, or `[value]` to a started call",
    note = "for text, pass its bytes; `ndarray` arrays need the feature `ndarray`, and cudarc's slices `cuda`"
)]
pub trait Buffer {
    // This method seals the trait, since no other crate can name or make an `Input`.
    #[doc(hidden)]
    fn lend(&self) -> Result<Input<'_>>;

    // The buffer's own stream, if it is on a GPU. A nonblocking (`start_*`) call reads this on the
    // caller's thread, before a worker thread borrows the buffer.
    #[doc(hidden)]
    fn stream_for_calls(&self) -> Option<Stream> {
        None
    }
}

/// A [`Buffer`] that a call can write.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer that a call can write",
    label = "a call cannot write this",
    note = "pass a number, a `Tensor`, or a slice, array or `Vec` of numbers, `bool`s or `bytemuck::Pod` structs",
    note = "for one `Pod` struct, pass `std::slice::from_mut(&mut value)`, or `[value]` to a started call",
    note = "`&T`, `Arc` and `View` are read-only; `ndarray` arrays need the feature `ndarray`, and cudarc's slices `cuda`"
)]
pub trait BufferMut: Buffer {
    #[doc(hidden)]
    fn lend_mut(&mut self) -> Result<Output<'_>>;
}

/// A buffer that a call has borrowed for reading.
pub struct Input<'a> {
    pub(crate) layout: Layout<'a>,
    pub(crate) memory: Source<'a>,
}

pub(crate) enum Source<'a> {
    Host(&'a [u8]),
    /// A copy, in logical order, of elements that are not contiguous.
    #[cfg(feature = "ndarray")]
    Packed(Storage),
    Device(BoxedBuffer<'a>),
}

impl Source<'_> {
    #[inline]
    pub(crate) fn bytes(&self) -> Readable<'_> {
        match self {
            Self::Host(bytes) => Readable::Host(bytes),
            #[cfg(feature = "ndarray")]
            Self::Packed(storage) => Readable::Host(storage.bytes()),
            Self::Device(buffer) => Readable::Device(buffer),
        }
    }
}

/// A buffer that a call has borrowed for writing.
pub struct Output<'a> {
    pub(crate) layout: Layout<'a>,
    pub(crate) memory: Target<'a>,
}

pub(crate) enum Target<'a> {
    Host(BytesMut<'a>),
    /// A copy, in logical order, that is written back when dropped.
    #[cfg(feature = "ndarray")]
    Packed(Box<dyn AsMut<[u8]> + 'a>),
    Device(BoxedBuffer<'a>),
}

impl Target<'_> {
    #[inline]
    pub(crate) fn bytes(&mut self) -> Writable<'_> {
        match self {
            Self::Host(bytes) => Writable::Host(bytes.get()),
            #[cfg(feature = "ndarray")]
            Self::Packed(packed) => Writable::Host((**packed).as_mut()),
            Self::Device(buffer) => Writable::Device(buffer),
        }
    }
}

impl<'a> Input<'a> {
    #[inline]
    pub(crate) fn on_device(&self) -> Option<&DeviceBuffer<'a>> {
        if let Source::Device(buffer) = &self.memory { Some(buffer) } else { None }
    }
}

impl<'a> Output<'a> {
    /// Wraps GPU memory that safe code can later read as elements. The buffer is told its dtype, so
    /// that it can keep bools valid.
    fn typed(layout: Layout<'a>, mut buffer: BoxedBuffer<'a>) -> Self {
        buffer.set_dtype(layout.dtype);
        Self { layout, memory: Target::Device(buffer) }
    }

    #[inline]
    pub(crate) fn on_device(&self) -> Option<&DeviceBuffer<'a>> {
        if let Target::Device(buffer) = &self.memory { Some(buffer) } else { None }
    }
}
