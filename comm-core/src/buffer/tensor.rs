//! An owned buffer whose dtype and shape are known at run time.

use std::fmt;
use std::sync::Arc;

use super::{
    Buffer, BufferMut, BytesMut, Input, Layout, Output, Source, Storage, Target, element_count,
};
use crate::base::{DType, Device, Element, Error, Result};
use crate::gpu::{DeviceMemory, Gpu};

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
    pub(super) memory: Memory,
}

#[derive(Clone)]
pub(super) enum Memory {
    Host(Storage),
    /// Clones share it until one is written, because a copy on a GPU can fail and `clone` cannot.
    Device(Arc<DeviceMemory>),
}

impl Tensor {
    /// Takes `elements`, without a copy. Fails unless `shape` has that many.
    pub fn from_vec<T: Element>(elements: Vec<T>, shape: &[usize]) -> Result<Self> {
        Layout::check_shape(T::DTYPE, elements.len(), shape)?;
        let memory = Memory::Host(Storage::new(elements));
        Ok(Self { dtype: T::DTYPE, shape: shape.to_vec(), memory })
    }

    /// Zeros in host memory. Fails if the size overflows or cannot be allocated.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let storage = Storage::zeros(dtype, element_count(dtype, shape)?)?;
        Ok(Self { dtype, shape: shape.to_vec(), memory: Memory::Host(storage) })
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
        self.device_memory().map_or(Device::Cpu, |memory| memory.gpu().device())
    }

    /// The elements. Fails unless they are `T`s in host memory.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        let elements = match &self.memory {
            Memory::Host(storage) => storage.get().map(Vec::as_slice),
            Memory::Device(_) => None,
        };
        elements.ok_or_else(|| access_error::<T>(self.dtype, self.device()))
    }

    /// The elements, to write. Fails unless they are `T`s in host memory.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.elements().map(Vec::as_mut_slice)
    }

    /// A copy of the elements in host memory. Fails unless they are `T`s. From a GPU, it waits for the
    /// work that is queued on them.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        match self.device() {
            Device::Cuda(_) if self.dtype == T::DTYPE => self.to_device(Device::Cpu)?.into_vec(),
            _ => self.as_slice().map(<[T]>::to_vec),
        }
    }

    /// The elements, without a copy if they are in host memory. Fails unless they are `T`s.
    pub fn into_vec<T: Element>(mut self) -> Result<Vec<T>> {
        match self.device() {
            Device::Cpu => self.elements().map(std::mem::take),
            Device::Cuda(_) => self.to_vec(),
        }
    }

    /// A copy on `device`. A GPU needs the `cuda` feature.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        if device == self.device() {
            return Ok(self.clone());
        }
        match (&self.memory, device) {
            (Memory::Host(storage), Device::Cuda(ordinal)) => {
                let (gpu, bytes) = (Gpu::get(ordinal)?, storage.bytes());
                let memory = DeviceMemory::new(&gpu.default_stream(), bytes.len())?;
                gpu.upload(memory.span(), bytes)?;
                Ok(Self::on_device(self.dtype, &self.shape, memory))
            }
            (Memory::Device(memory), Device::Cpu) => {
                let mut storage = Storage::zeros(self.dtype, self.layout().count)?;
                memory.download(storage.bytes_mut().get())?;
                Ok(Self { memory: Memory::Host(storage), shape: self.shape.clone(), ..*self })
            }
            _ => self.to_device(Device::Cpu)?.to_device(device),
        }
    }

    /// As `to_device`, with no copy if it is there already.
    #[doc(hidden)]
    pub fn into_device(self, device: Device) -> Result<Self> {
        if device == self.device() { Ok(self) } else { self.to_device(device) }
    }

    fn storage(&mut self) -> Option<&mut Storage> {
        match &mut self.memory {
            Memory::Host(storage) => Some(storage),
            Memory::Device(_) => None,
        }
    }

    fn elements<T: Element>(&mut self) -> Result<&mut Vec<T>> {
        let (dtype, device) = (self.dtype, self.device());
        self.storage().and_then(Storage::get_mut).ok_or_else(|| access_error::<T>(dtype, device))
    }

    /// The bytes, if they are in host memory and any bits are valid for the dtype.
    pub(crate) fn plain_bytes_mut(&mut self) -> Option<&mut [u8]> {
        self.storage()?.plain_bytes_mut()
    }

    #[inline]
    pub(crate) fn layout(&self) -> Layout<'_> {
        Layout::new(self.dtype, self.shape.iter().product(), Some(&self.shape))
    }

    pub(crate) fn on_device(dtype: DType, shape: &[usize], memory: DeviceMemory) -> Self {
        Self { dtype, shape: shape.to_vec(), memory: Memory::Device(Arc::new(memory)) }
    }

    pub(crate) fn device_memory(&self) -> Option<&DeviceMemory> {
        if let Memory::Device(memory) = &self.memory { Some(memory) } else { None }
    }
}

pub(super) fn unshare(memory: &mut Arc<DeviceMemory>) -> Result<&mut DeviceMemory> {
    if Arc::get_mut(memory).is_none() {
        let copy = memory.lend().and_then(|shared| DeviceMemory::copy_of(&shared, None))?;
        *memory = Arc::new(copy);
    }
    Arc::get_mut(memory).ok_or_else(|| Error::backend("a new tensor is already shared"))
}

/// Why the elements of a tensor of `dtype` on `device` are not the `T`s that were asked for.
pub(super) fn access_error<T: Element>(dtype: DType, device: Device) -> Error {
    Error::invalid(match dtype == T::DTYPE {
        true => format!("the tensor is on {device}: copy it with `to_device` first"),
        false => format!("the tensor holds {dtype}, not {}", T::DTYPE),
    })
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?} on {})", self.dtype, self.shape, self.device())
    }
}

impl Buffer for Tensor {
    #[inline]
    fn lend(&self) -> Result<Input<'_>> {
        let memory = match &self.memory {
            Memory::Host(storage) => Source::Host(storage.bytes()),
            Memory::Device(memory) => Source::Device(memory.lend()?),
        };
        Ok(Input { layout: self.layout(), memory })
    }
}

impl BufferMut for Tensor {
    #[inline]
    fn lend_mut(&mut self) -> Result<Output<'_>> {
        let layout = Layout::new(self.dtype, self.shape.iter().product(), Some(&self.shape));
        let memory = match &mut self.memory {
            Memory::Host(storage) => Target::Host(match self.dtype {
                DType::Bool => storage.bytes_mut(),
                dtype => BytesMut::of_dtype(storage.plain_bytes_mut().unwrap_or_default(), dtype),
            }),
            Memory::Device(memory) => Target::Device(unshare(memory)?.lend_mut()?),
        };
        Ok(Output { layout, memory })
    }
}
