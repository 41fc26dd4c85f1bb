//! An owned buffer whose dtype and shape are known at run time.

use std::fmt;

use super::{Buffer, BufferMut, Input, Layout, Output, Source, Storage, Target, element_count};
use crate::{DType, Device, Element, Error, ErrorKind, Result};

/// An owned, contiguous, row-major buffer with a run-time dtype, shape and device. It does no
/// arithmetic: it is what the negotiating operations return.
///
/// ```
/// # use comm_api::prelude::*;
/// let tensor = Tensor::from_vec(vec![1i32, 2, 3, 4, 5, 6], &[2, 3])?;
/// assert_eq!((tensor.dtype(), tensor.shape()), (DType::I32, &[2, 3][..]));
/// assert!(tensor.as_slice::<f32>().is_err()); // dtypes are never converted
/// # comm_api::Result::Ok(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    storage: Storage,
}

impl Tensor {
    /// Takes `elements`, without a copy. Fails unless `shape` has that many.
    pub fn from_vec<T: Element>(elements: Vec<T>, shape: &[usize]) -> Result<Self> {
        Layout::check_shape(T::DTYPE, elements.len(), shape)?;
        Ok(Self { dtype: T::DTYPE, shape: shape.to_vec(), storage: Storage::new(elements) })
    }

    /// Zeros in host memory. Fails if the size overflows or cannot be allocated.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let storage = dtype.zeros(element_count(dtype, shape)?)?;
        Ok(Self { dtype, shape: shape.to_vec(), storage })
    }

    /// The length along each dimension. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        Device::Cpu
    }

    /// The elements. Fails unless they are `T`s in host memory.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.storage.get().map(Vec::as_slice).ok_or_else(|| wrong_type::<T>(self.dtype))
    }

    /// The elements, to write. Fails unless they are `T`s in host memory.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.storage.get_mut().map(Vec::as_mut_slice).ok_or_else(|| wrong_type::<T>(self.dtype))
    }

    /// A copy of the elements in host memory. Fails unless they are `T`s.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.as_slice().map(<[T]>::to_vec)
    }

    /// The elements, without a copy if they are in host memory. Fails unless they are `T`s.
    pub fn into_vec<T: Element>(mut self) -> Result<Vec<T>> {
        self.storage.get_mut().map(std::mem::take).ok_or_else(|| wrong_type::<T>(self.dtype))
    }

    /// A copy on `device`.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        match device {
            Device::Cpu => Ok(self.clone()),
            Device::Cuda(_) => Err(Error::new(
                ErrorKind::Unsupported,
                format!("a tensor on {device} needs comm-api's `cuda` feature"),
            )),
        }
    }

    /// The bytes, if any bits are valid for the dtype.
    pub(crate) fn plain_bytes_mut(&mut self) -> Option<&mut [u8]> {
        self.storage.bytes_mut().into_plain()
    }

    pub(crate) fn layout(&self) -> Layout<'_> {
        Layout::new(self.dtype, self.shape.iter().product(), Some(&self.shape))
    }
}

fn wrong_type<T: Element>(dtype: DType) -> Error {
    Error::invalid(format!("the tensor holds {dtype}, not {}", T::DTYPE))
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?} on {})", self.dtype, self.shape, self.device())
    }
}

impl Buffer for Tensor {
    fn lend(&self) -> Result<Input<'_>> {
        Ok(Input { layout: self.layout(), memory: Source::Host(self.storage.bytes()) })
    }
}

impl BufferMut for Tensor {
    fn lend_mut(&mut self) -> Result<Output<'_>> {
        let layout = Layout::new(self.dtype, self.shape.iter().product(), Some(&self.shape));
        Ok(Output { layout, memory: Target::Host(self.storage.bytes_mut()) })
    }
}
