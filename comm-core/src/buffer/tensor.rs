//! An owned buffer whose dtype and shape are known at run time.

use std::fmt;
use std::sync::Arc;

use super::{
    Buffer, BufferMut, BytesMut, Input, Layout, Output, SharedBytes, Source, Storage, Target,
    element_count, zeroed,
};
use crate::base::{DType, Device, ElementType, Error, Plain, Result};
use crate::gpu::{DeviceMemory, Gpu, Stream};

/// An owned, contiguous, row-major buffer with a run-time dtype, shape and device. A tensor does no
/// arithmetic. Operations return a tensor when the receiver learns the size of the result from its
/// peers.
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
    pub(super) dtype: ElementType,
    shape: Vec<usize>,
    pub(super) memory: Memory,
}

#[derive(Clone)]
pub(super) enum Memory {
    Host(Storage),
    /// GPU memory is shared between clones until one of them is written, because a copy on a GPU
    /// can fail and `clone` cannot.
    Device(Arc<DeviceMemory>),
}

impl Tensor {
    /// Takes `elements`, without a copy. Fails unless `shape` has exactly that many elements.
    pub fn from_vec<T: Plain + Send + Sync>(elements: Vec<T>, shape: &[usize]) -> Result<Self> {
        let dtype = ElementType::of::<T>();
        Layout::check_shape(dtype, elements.len(), shape)?;
        Ok(Self { dtype, shape: shape.to_vec(), memory: Memory::Host(Storage::new(elements)) })
    }

    /// Zeros in host memory. Fails if the size overflows or cannot be allocated, and for
    /// [`DType::Struct`], which needs [`from_vec`](Self::from_vec).
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::zeroed(ElementType::named(dtype)?, shape)
    }

    pub(crate) fn zeroed(dtype: ElementType, shape: &[usize]) -> Result<Self> {
        let storage = Storage::zeros(dtype, element_count(dtype, shape)?)?;
        Ok(Self { dtype, shape: shape.to_vec(), memory: Memory::Host(storage) })
    }

    /// Makes a tensor of zeros in shared memory from `allocate`, which is given a length in bytes.
    /// It uses the heap if `allocate` returns `None`, and for bools.
    pub(crate) fn zeroed_in(
        dtype: ElementType,
        shape: &[usize],
        allocate: impl FnOnce(usize) -> Option<Box<dyn SharedBytes>>,
    ) -> Result<Self> {
        let len = element_count(dtype, shape)? * dtype.size();
        let shared = if dtype == DType::Bool { None } else { allocate(len) };
        let Some(bytes) = shared else { return Self::zeroed(dtype, shape) };
        Ok(Self { dtype, shape: shape.to_vec(), memory: Memory::Host(Storage::shared(bytes)) })
    }

    /// The same elements in another shape, with no copy, on any device. Fails unless `shape` has
    /// the same number of elements.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// comm_api::launch(2, |comm| {
    ///     let (all, _) = comm.all_gather_cat(&[comm.rank(); 3], 0)?;
    ///     Ok(assert_eq!(all.reshape(&[2, 3])?.shape(), [2, 3]))
    /// })?;
    /// # comm_api::Result::Ok(())
    /// ```
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        Layout::check_shape(self.dtype, self.layout().count, shape)?;
        Ok(Self { shape: shape.to_vec(), ..self })
    }

    /// The length along each dimension. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype.dtype()
    }

    /// The size of one element, in bytes. Unlike [`DType::size`], this is right for a struct too.
    pub fn element_size(&self) -> usize {
        self.dtype.size()
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        self.device_memory().map_or(Device::Cpu, |memory| memory.gpu().device())
    }

    /// The elements. Fails unless they are `T`s in host memory. Structs are known only by their
    /// size.
    pub fn as_slice<T: Plain>(&self) -> Result<&[T]> {
        match &self.memory {
            Memory::Host(storage) if self.holds::<T>() => storage.get().ok_or_else(misaligned::<T>),
            _ => Err(access_error::<T>(self.dtype, self.device())),
        }
    }

    /// The elements, to write. Fails unless they are `T`s in host memory.
    pub fn as_mut_slice<T: Plain>(&mut self) -> Result<&mut [T]> {
        self.storage_of::<T>()?.get_mut().ok_or_else(misaligned::<T>)
    }

    /// Copies the elements into a `Vec`. Fails unless they are `T`s. On a GPU it first waits for
    /// the work that is queued on them, and fails if that work has failed.
    pub fn to_vec<T: Plain>(&self) -> Result<Vec<T>> {
        if !self.holds::<T>() {
            return Err(access_error::<T>(self.dtype, self.device()));
        }
        let mut elements = zeroed(self.layout().count)?;
        match &self.memory {
            Memory::Host(storage) => {
                BytesMut::new(&mut elements).get().copy_from_slice(storage.bytes())
            }
            Memory::Device(memory) => memory.download(BytesMut::new(&mut elements).get())?,
        }
        Ok(elements)
    }

    /// Turns the tensor into a `Vec`. Fails unless the elements are `T`s.
    ///
    /// There is no copy if the tensor already holds a `Vec<T>`. The elements are copied if the
    /// tensor is on a GPU, came from [`alloc`](crate::Communicator::alloc), or was made from
    /// another Rust type. A tensor of structs, `usize`s or `isize`s that a call has returned is
    /// copied too.
    pub fn into_vec<T: Plain>(mut self) -> Result<Vec<T>> {
        match self.storage().and_then(Storage::vec_mut) {
            Some(elements) => Ok(std::mem::take(elements)),
            None => self.to_vec(),
        }
    }

    /// A copy on `device`. A GPU needs the `cuda` feature.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        if device == self.device() {
            return Ok(self.clone());
        }
        match (&self.memory, device) {
            (Memory::Host(storage), Device::Cuda(ordinal)) => {
                let gpu = Gpu::get(ordinal)?;
                let bytes = storage.bytes();
                let memory = DeviceMemory::new(&gpu.default_stream(), bytes.len())?;
                gpu.upload(memory.span(), bytes)?;
                Ok(Self::on_device(self.dtype, &self.shape, memory))
            }
            (Memory::Device(memory), Device::Cpu) => {
                let mut storage = Storage::zeros(self.dtype, self.layout().count)?;
                memory.download(storage.bytes_mut().get())?;
                Ok(Self { memory: Memory::Host(storage), shape: self.shape.clone(), ..*self })
            }
            // From one GPU to another, the copy goes through host memory.
            _ => self.to_device(Device::Cpu)?.to_device(device),
        }
    }

    /// As `to_device`, with no copy if the tensor is already on `device`.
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

    fn holds<T: Plain>(&self) -> bool {
        self.dtype == ElementType::of::<T>()
    }

    /// Returns the storage. Fails unless the elements are `T`s in host memory.
    fn storage_of<T: Plain>(&mut self) -> Result<&mut Storage> {
        let dtype = self.dtype;
        let device = self.device();
        match self.storage() {
            Some(storage) if dtype == ElementType::of::<T>() => Ok(storage),
            _ => Err(access_error::<T>(dtype, device)),
        }
    }

    /// The bytes, if they are in host memory and any bits are valid for the dtype.
    pub(crate) fn plain_bytes_mut(&mut self) -> Option<&mut [u8]> {
        self.storage()?.plain_bytes_mut()
    }

    #[inline]
    pub(crate) fn layout(&self) -> Layout<'_> {
        Layout::new(self.dtype, self.shape.iter().product(), Some(&self.shape))
    }

    /// An empty tensor, used as a placeholder until a nonblocking call has its result.
    pub(crate) fn empty() -> Self {
        let memory = Memory::Host(Storage::new::<u8>(Vec::new()));
        Self { dtype: DType::U8.into(), shape: vec![0], memory }
    }

    pub(crate) fn on_device(dtype: ElementType, shape: &[usize], memory: DeviceMemory) -> Self {
        Self { dtype, shape: shape.to_vec(), memory: Memory::Device(Arc::new(memory)) }
    }

    pub(crate) fn device_memory(&self) -> Option<&DeviceMemory> {
        if let Memory::Device(memory) = &self.memory { Some(memory) } else { None }
    }
}

/// Returns `memory` for writing. If a clone of the tensor shares the memory, `memory` is first
/// replaced with a private copy.
pub(super) fn unshare(memory: &mut Arc<DeviceMemory>) -> Result<&mut DeviceMemory> {
    if Arc::get_mut(memory).is_none() {
        let copy = memory.lend().and_then(|shared| DeviceMemory::copy_of(&shared, None))?;
        *memory = Arc::new(copy);
    }
    Arc::get_mut(memory).ok_or_else(|| Error::backend("a new tensor is already shared"))
}

/// The error for a request for `T`s in host memory, from a tensor that has `dtype` and is on
/// `device`.
pub(super) fn access_error<T: Plain>(dtype: ElementType, device: Device) -> Error {
    let wanted = ElementType::of::<T>();
    if wanted == dtype {
        Error::invalid(format!("the tensor is on {device}: copy it with `to_device` first"))
    } else {
        Error::invalid(format!("the tensor holds {dtype}, not {wanted}"))
    }
}

fn misaligned<T>() -> Error {
    let name = std::any::type_name::<T>();
    Error::invalid(format!("the tensor is not aligned for {name}: copy it with `to_vec`"))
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

    fn stream_for_calls(&self) -> Option<Stream> {
        self.device_memory().map(|memory| Stream(memory.raw_stream()))
    }
}

impl BufferMut for Tensor {
    #[inline]
    fn lend_mut(&mut self) -> Result<Output<'_>> {
        let layout = Layout::new(self.dtype, self.shape.iter().product(), Some(&self.shape));
        let memory = match &mut self.memory {
            Memory::Host(storage) => Target::Host(match self.dtype.dtype() {
                DType::Bool => storage.bytes_mut(),
                // `plain_bytes_mut` is faster, and returns `None` only for bools.
                _ => BytesMut::new(storage.plain_bytes_mut().unwrap_or_default()),
            }),
            Memory::Device(memory) => {
                return Ok(Output::typed(layout, unshare(memory)?.lend_mut()?));
            }
        };
        Ok(Output { layout, memory })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(256))]
    struct Aligned([u8; 256]);

    #[test]
    fn structs_of_a_known_size_are_aligned_for_any_type_of_it() {
        for count in 0..8 {
            let mut tensor = Tensor::zeroed(ElementType::of::<[u8; 256]>(), &[count]).unwrap();
            tensor.as_mut_slice().unwrap().fill(Aligned([7; 256]));
            assert_eq!(
                tensor.clone().as_slice::<Aligned>().unwrap(),
                vec![Aligned([7; 256]); count]
            );
            assert_eq!(tensor.into_vec::<[u8; 256]>().unwrap(), vec![[7; 256]; count]);
        }
    }

    #[test]
    fn structs_that_were_given_as_another_type_are_read_only_if_aligned() {
        let tensors = [(); 8].map(|()| Tensor::from_vec(vec![[7u8; 256]], &[1]).unwrap());
        for tensor in tensors {
            let is_aligned = tensor.as_slice::<[u8; 256]>().unwrap().as_ptr().addr() % 256 == 0;
            assert_eq!(tensor.as_slice::<Aligned>().is_ok(), is_aligned);
            assert_eq!(tensor.into_vec::<Aligned>().unwrap(), [Aligned([7; 256])]);
        }
    }

    #[test]
    fn a_struct_is_no_other_dtype_and_needs_a_size() {
        let mut bytes = Tensor::from_vec(vec![[2u8]], &[1]).unwrap();
        let error = bytes.as_mut_slice::<bool>().unwrap_err();
        assert_eq!(error.to_string(), "the tensor holds struct(1 byte), not bool");
        assert!(bytes.into_vec::<u8>().is_err());
        assert!(Tensor::zeros(DType::Struct, &[1]).unwrap_err().to_string().contains("how large"));
    }
}
