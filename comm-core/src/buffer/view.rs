//! Borrowed memory with a shape.

use std::marker::PhantomData;

use super::{Buffer, BufferMut, BytesMut, Input, Layout, Output, Source, Target, element_count};
use crate::base::{DType, Device, ElementType, Error, Plain, Result};
use crate::gpu::{BoxedBuffer, DeviceBuffer, Gpu};

/// A pointer to contiguous elements that someone else owns. Whoever makes a `RawView` promises that
/// the pointer is valid.
#[derive(Clone, Debug)]
struct RawView {
    data: *mut u8,
    layout: Layout<'static>,
    gpu: Option<&'static Gpu>,
}

// SAFETY: a `RawView` stands for a shared or exclusive borrow of plain bytes.
unsafe impl Send for RawView {}
// SAFETY: a `RawView` stands for a borrow of plain bytes, and writing to the bytes needs a
// `&mut ViewMut`.
unsafe impl Sync for RawView {}

impl RawView {
    fn new(data: *mut u8, dtype: ElementType, shape: &[usize], device: Device) -> Result<Self> {
        let count = element_count(dtype, shape)?;
        let gpu = match device {
            Device::Cpu => None,
            Device::Cuda(ordinal) => Some(Gpu::get(ordinal)?),
        };
        // Frameworks give an empty tensor a null pointer, but even an empty Rust slice needs a
        // pointer that is not null.
        let data = if count == 0 { std::ptr::dangling_mut::<u64>().cast() } else { data };
        if data.is_null() || !data.addr().is_multiple_of(dtype.dtype().alignment()) {
            return Err(Error::invalid(format!("{data:p} is null, or not aligned for {dtype}")));
        }
        Ok(Self { data, layout: Layout { dtype, count, shape: Some(shape.to_vec().into()) }, gpu })
    }

    /// The elements as a buffer on a GPU, or `None` if they are in host memory.
    fn on_device(&self) -> Option<BoxedBuffer<'_>> {
        let gpu = self.gpu?;
        // SAFETY: whoever made the view vouched for these bytes, and for the work queued on them.
        Some(unsafe { DeviceBuffer::raw(gpu, self.data.addr() as u64, self.layout.bytes()) })
    }

    fn layout(&self) -> Layout<'_> {
        Layout::new(self.layout.dtype, self.layout.count, self.layout.shape.as_deref())
    }

    fn lend(&self) -> Input<'_> {
        if let Some(buffer) = self.on_device() {
            return Input { layout: self.layout(), memory: Source::Device(buffer) };
        }
        // SAFETY: the view that holds `self` borrows these bytes, and `new` ruled out null.
        let bytes = unsafe { std::slice::from_raw_parts(self.data, self.layout.bytes()) };
        Input { layout: self.layout(), memory: Source::Host(bytes) }
    }
}

/// A slice with a shape, so that ranks check the shape too and receivers can learn it.
///
/// ```
/// # use comm_api::{View, prelude::*};
/// comm_api::launch(2, |comm| match comm.rank() {
///     0 => comm.send(&View::new(&[1u8, 2, 3, 4, 5, 6], &[2, 3])?, 1),
///     _ => Ok(assert_eq!(comm.recv_tensor(0)?.shape(), [2, 3])),
/// })?;
/// # comm_api::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct View<'a>(RawView, PhantomData<&'a [u8]>);

/// A [`View`] that a call can write.
#[derive(Debug)]
pub struct ViewMut<'a>(RawView, PhantomData<&'a mut [u8]>);

impl<'a> View<'a> {
    /// Fails unless `shape` has as many elements as the slice.
    pub fn new<T: Plain>(elements: &'a [T], shape: &[usize]) -> Result<Self> {
        let data = elements.as_ptr().cast_mut().cast();
        let dtype = ElementType::of::<T>();
        Layout::check_shape(dtype, elements.len(), shape)?;
        Ok(Self(RawView::new(data, dtype, shape, Device::Cpu)?, PhantomData))
    }

    /// Views another framework's memory. Fails if `data` is null or misaligned, or `dtype` is
    /// `Struct`.
    ///
    /// On a GPU, a call assumes that the memory is used on its communicator's stream, or on the
    /// default stream if the communicator has none.
    ///
    /// # Safety
    ///
    /// `data` must point to the contiguous, initialised elements of `shape` on `device`. They must
    /// stay allocated and unchanged for `'a`, and on a GPU until the work queued on them is done.
    pub unsafe fn from_raw_parts(
        data: *const u8,
        dtype: DType,
        shape: &[usize],
        device: Device,
    ) -> Result<Self> {
        Ok(Self(
            RawView::new(data.cast_mut(), ElementType::named(dtype)?, shape, device)?,
            PhantomData,
        ))
    }
}

impl<'a> ViewMut<'a> {
    /// Fails unless `shape` has as many elements as the slice.
    pub fn new<T: Plain>(elements: &'a mut [T], shape: &[usize]) -> Result<Self> {
        let data = elements.as_mut_ptr().cast();
        let dtype = ElementType::of::<T>();
        Layout::check_shape(dtype, elements.len(), shape)?;
        Ok(Self(RawView::new(data, dtype, shape, Device::Cpu)?, PhantomData))
    }

    /// Views another framework's memory. Fails if `data` is null or misaligned, or `dtype` is
    /// `Struct`.
    ///
    /// # Safety
    ///
    /// As for [`View::from_raw_parts`], and nothing else may read the elements in that time.
    pub unsafe fn from_raw_parts(
        data: *mut u8,
        dtype: DType,
        shape: &[usize],
        device: Device,
    ) -> Result<Self> {
        Ok(Self(RawView::new(data, ElementType::named(dtype)?, shape, device)?, PhantomData))
    }
}

impl Buffer for View<'_> {
    fn lend(&self) -> Result<Input<'_>> {
        Ok(self.0.lend())
    }
}

impl Buffer for ViewMut<'_> {
    fn lend(&self) -> Result<Input<'_>> {
        Ok(self.0.lend())
    }
}

impl BufferMut for ViewMut<'_> {
    fn lend_mut(&mut self) -> Result<Output<'_>> {
        let layout = self.0.layout();
        if let Some(buffer) = self.0.on_device() {
            return Ok(Output { layout, memory: Target::Device(buffer) });
        }
        // SAFETY: `self` borrows these bytes exclusively, and `BytesMut` leaves them valid.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.0.data, layout.bytes()) };
        let memory = Target::Host(BytesMut::of_dtype(bytes, layout.dtype));
        Ok(Output { layout, memory })
    }
}
