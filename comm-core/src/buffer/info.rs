//! What generic code can learn about any buffer.

use std::fmt;

use super::{Buffer, Layout, Placement, Tensor, element_count};
use crate::base::{DType, Device, ElementType, Result};

/// What a [`Buffer`] holds, and where. It displays as in the library's errors:
/// `6 f32 of shape [2, 3]`.
///
/// ```
/// # use comm_api::{Device, compose::BufferInfo, prelude::*};
/// let info = BufferInfo::of(&[0u8; 6])?;
/// assert_eq!((info.dtype(), info.shape(), info.device()), (DType::U8, &[6][..], Device::Cpu));
/// assert!(info.matches(&BufferInfo::new(DType::U8, &[2, 3], Device::Cpu)?));
/// assert_eq!(info.allocate(&[4, 6])?.dtype(), DType::U8);
/// # comm_api::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct BufferInfo {
    layout: Layout<'static>,
    device: Device,
}

impl BufferInfo {
    /// Describes `buffer`. Fails if a call could not read it.
    pub fn of(buffer: &(impl Buffer + ?Sized)) -> Result<Self> {
        let input = buffer.lend()?;
        let device = input.on_device().map_or(Device::Cpu, |buffer| buffer.gpu().device());
        Ok(Self { layout: input.layout.to_static(), device })
    }

    /// Describes a tensor with this dtype and shape. Fails if no such tensor can exist.
    pub fn new(dtype: DType, shape: &[usize], device: Device) -> Result<Self> {
        let dtype = ElementType::named(dtype)?;
        let count = element_count(dtype, shape)?;
        Ok(Self { layout: Layout { dtype, count, shape: Some(shape.to_vec().into()) }, device })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.layout.dtype.dtype()
    }

    /// The size of one element, in bytes. Unlike [`DType::size`], this is right for a struct too.
    pub fn element_size(&self) -> usize {
        self.layout.dtype.size()
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.layout.count
    }

    /// The length along each dimension. A buffer with no shape, such as a slice, has one dimension.
    pub fn shape(&self) -> &[usize] {
        self.layout.dims()
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Returns true if a call would accept the two buffers as matching. Their devices are not
    /// compared.
    pub fn matches(&self, other: &Self) -> bool {
        self.layout.matches(&other.layout)
    }

    /// Allocates a tensor of `shape` with this dtype and device. On a GPU the memory is not
    /// cleared, so the caller must overwrite every element.
    pub fn allocate(&self, shape: &[usize]) -> Result<Tensor> {
        element_count(self.layout.dtype, shape)?;
        match self.device {
            Device::Cuda(ordinal) => {
                Placement::Ordinal(ordinal).allocate_in_order(self.layout.dtype, shape)
            }
            Device::Cpu => Tensor::zeroed(self.layout.dtype, shape),
        }
    }
}

impl fmt::Display for BufferInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layout.fmt(f)
    }
}
