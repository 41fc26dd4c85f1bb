//! Lends candle's memory to `comm-api` as buffers, and makes candle's tensors of its results.

use std::cell::Cell;

use candle_core::backend::BackendDevice;
use candle_core::cpu_backend::CpuDevice;
use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, DType, Device, DeviceLocation, InplaceOp1, Layout, Result, Shape, Storage, Tensor,
};
use comm_api::compose::{BufferInfo, CopyRange, copy_ranges};
use comm_api::{AnyCommunicator, View, ViewMut};

use crate::Comm;
use crate::error::{Wrap, invalid};

/// Calls the macro `$with` on the dtypes that both libraries have, whose names are the same in
/// both.
macro_rules! dtypes {
    ($with:ident) => {
        $with!(U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3)
    };
}
#[cfg(feature = "cuda")]
pub(crate) use dtypes;

pub(crate) fn comm_dtype(dtype: DType) -> Result<comm_api::DType> {
    macro_rules! convert {
        ($($name:ident),*) => { match dtype {
            $(DType::$name => Ok(comm_api::DType::$name),)*
            _ => Err(invalid(format!("{dtype:?} tensors cannot be sent: convert them first"))),
        }};
    }
    dtypes!(convert)
}

fn candle_dtype(dtype: comm_api::DType) -> Result<DType> {
    macro_rules! convert {
        ($($name:ident),*) => { match dtype {
            $(comm_api::DType::$name => Ok(DType::$name),)*
            _ => Err(invalid(format!("a tensor of {dtype} has arrived, and candle has no such dtype"))),
        }};
    }
    dtypes!(convert)
}

pub(crate) fn comm_device(device: &Device) -> Result<comm_api::Device> {
    match device.location() {
        DeviceLocation::Cpu => Ok(comm_api::Device::Cpu),
        DeviceLocation::Cuda { gpu_id } if cfg!(feature = "cuda") => {
            Ok(comm_api::Device::Cuda(gpu_id))
        }
        _ => Err(unsupported_device()),
    }
}

pub(crate) fn unsupported_device() -> candle_core::Error {
    invalid("a tensor must be on the CPU or, with comm-candle's feature `cuda`, on a CUDA device")
}

pub(crate) fn no_such_storage() -> candle_core::Error {
    invalid("the tensor's storage does not hold its elements in a dtype that can be sent")
}

/// Converts `tensor` to f64. E4M3 goes through f32, because candle's direct conversion recurses
/// without end.
pub(crate) fn to_f64(tensor: &Tensor) -> Result<Tensor> {
    match tensor.dtype() {
        DType::F8E4M3 => tensor.to_dtype(DType::F32)?.to_dtype(DType::F64),
        _ => tensor.to_dtype(DType::F64),
    }
}

/// The dtype in which to sum many values of the float `dtype`.
pub(crate) fn at_least_f32(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}

/// Returns `tensor` detached from its graph, and copied if it is not contiguous. Fails if its dtype
/// or device cannot be sent.
pub(crate) fn prepare(tensor: &Tensor) -> Result<Tensor> {
    comm_dtype(tensor.dtype())?;
    comm_device(tensor.device())?;
    tensor.detach().contiguous()
}

/// Where a contiguous tensor's elements lie in its storage.
pub(crate) fn span(layout: &Layout) -> Result<std::ops::Range<usize>> {
    // An empty slice of a tensor may start past the end of its storage.
    if layout.shape().elem_count() == 0 {
        return Ok(0..0);
    }
    match layout.contiguous_offsets() {
        Some((start, end)) => Ok(start..end),
        None => Err(invalid("a tensor that is written in place must be contiguous")),
    }
}

/// Gives `call` the elements of a tensor that [`prepare`] has returned.
pub(crate) fn read<T>(tensor: &Tensor, call: impl FnOnce(&View<'_>) -> Result<T>) -> Result<T> {
    let (storage, layout) = tensor.storage_and_layout();
    macro_rules! view {
        ($($name:ident),*) => { match &*storage {
            $(Storage::Cpu(CpuStorage::$name(all)) => {
                let elements = all.get(span(layout)?).ok_or_else(no_such_storage)?;
                call(&View::new(elements, layout.dims())?)
            })*
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => crate::cuda::read(storage, layout, call),
            _ => Err(no_such_storage()),
        }};
    }
    dtypes!(view)
}

fn write_host<T>(
    storage: &mut CpuStorage,
    layout: &Layout,
    call: impl FnOnce(&mut ViewMut<'_>) -> Result<T>,
) -> Result<T> {
    macro_rules! view {
        ($($name:ident),*) => { match storage {
            $(CpuStorage::$name(all) => {
                let elements = all.get_mut(span(layout)?).ok_or_else(no_such_storage)?;
                call(&mut ViewMut::new(elements, layout.dims())?)
            })*
            _ => Err(no_such_storage()),
        }};
    }
    dtypes!(view)
}

/// Lets `call` overwrite `tensor`. An outer error means that `call` never ran. An inner error is
/// the error that `call` returned.
pub(crate) fn write(
    tensor: &Tensor,
    call: impl FnOnce(&mut ViewMut<'_>) -> Result<()>,
) -> Result<Result<()>> {
    comm_dtype(tensor.dtype())?;
    comm_device(tensor.device())?;
    let op = Overwrite { call: Cell::new(Some(call)), result: Cell::new(Ok(())) };
    tensor.inplace_op1(&op)?;
    Ok(op.result.into_inner())
}

/// An in-place op is candle's only way to give write access to a tensor's storage.
struct Overwrite<F> {
    call: Cell<Option<F>>,
    result: Cell<Result<()>>,
}

impl<F: FnOnce(&mut ViewMut<'_>) -> Result<()>> Overwrite<F> {
    fn run(&self, view: &mut ViewMut<'_>) -> Result<()> {
        if let Some(call) = self.call.take() {
            self.result.set(call(view));
        }
        Ok(())
    }
}

impl<F: FnOnce(&mut ViewMut<'_>) -> Result<()>> InplaceOp1 for Overwrite<F> {
    fn name(&self) -> &'static str {
        "a collective"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        write_host(storage, layout, |view| self.run(view))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &mut candle_core::CudaStorage, layout: &Layout) -> Result<()> {
        crate::cuda::write(storage, layout, |view| self.run(view))
    }
}

/// Copies `tensor` for a nonblocking call to own. It needs a copy because candle may overwrite the
/// tensor while the call is in flight.
pub(crate) fn snapshot(comm: &AnyCommunicator, tensor: &Tensor) -> Result<comm_api::Tensor> {
    read(&prepare(tensor)?, |view| {
        let mut copy = BufferInfo::of(view).and_then(|info| info.allocate(tensor.dims()))?;
        copy_ranges(Some(comm), &mut copy, view, &[everything(tensor.dims())])?;
        Ok(copy)
    })
}

/// Copies `ranges` of elements from `input` into `out`, which must be contiguous. A copy between
/// GPU tensors is queued on their stream, and does not pass through the host.
pub(crate) fn copy(comm: &Comm, out: &Tensor, input: &Tensor, ranges: &[CopyRange]) -> Result<()> {
    let device = if out.device().is_cpu() { input.device() } else { out.device() };
    let comm = comm.on(device);
    let input = prepare(input)?;
    write(out, |out| read(&input, |view| copy_ranges(Some(&comm), out, view, ranges).wrap()))?
}

fn everything(dims: &[usize]) -> CopyRange {
    CopyRange { to: 0, from: 0, count: dims.iter().product() }
}

/// A result's memory, before it becomes a tensor.
pub(crate) struct Output {
    pub storage: Storage,
    pub shape: Shape,
}

impl Output {
    pub fn zeros(dims: &[usize], dtype: DType, device: &Device) -> Result<Self> {
        // `BufferInfo::new` is called only to reject a size that overflows, which candle does not
        // check.
        BufferInfo::new(comm_dtype(dtype)?, dims, comm_api::Device::Cpu)?;
        let shape = Shape::from(dims);
        let storage = match device {
            Device::Cpu => Storage::Cpu(CpuDevice.zeros_impl(&shape, dtype)?),
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => Storage::Cuda(device.zeros_impl(&shape, dtype)?),
            _ => return Err(unsupported_device()),
        };
        Ok(Self { storage, shape })
    }

    pub fn copy_of(comm: &AnyCommunicator, tensor: &Tensor) -> Result<Self> {
        Self::copy_to(comm, tensor, tensor.device())
    }

    pub fn copy_to(comm: &AnyCommunicator, tensor: &Tensor, device: &Device) -> Result<Self> {
        let tensor = prepare(tensor)?;
        let all = [everything(tensor.dims())];
        let mut copy = Self::zeros(tensor.dims(), tensor.dtype(), device)?;
        copy.write(|out| read(&tensor, |view| copy_ranges(Some(comm), out, view, &all).wrap()))?;
        Ok(copy)
    }

    /// Takes over a result that `comm` has allocated. candle cannot take ownership of GPU memory,
    /// so a result on a GPU is copied.
    pub fn adopt(
        comm: &AnyCommunicator,
        result: comm_api::Tensor,
        device: &Device,
    ) -> Result<Self> {
        let dtype = candle_dtype(result.dtype())?;
        let dims = result.shape().to_vec();
        if device.is_cpu() {
            macro_rules! take {
                ($($name:ident),*) => { match dtype {
                    $(DType::$name => CpuStorage::$name(result.into_vec()?),)*
                    _ => return Err(no_such_storage()),
                }};
            }
            return Ok(Self { storage: Storage::Cpu(dtypes!(take)), shape: dims.into() });
        }
        let mut output = Self::zeros(&dims, dtype, device)?;
        output.write(|out| copy_ranges(Some(comm), out, &result, &[everything(&dims)]).wrap())?;
        Ok(output)
    }

    pub fn write<T>(&mut self, call: impl FnOnce(&mut ViewMut<'_>) -> Result<T>) -> Result<T> {
        let layout = Layout::contiguous(&self.shape);
        match &mut self.storage {
            Storage::Cpu(storage) => write_host(storage, &layout, call),
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => crate::cuda::write(storage, &layout, call),
            _ => Err(unsupported_device()),
        }
    }

    /// The bytes of a result on the CPU.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        macro_rules! bytes {
            ($($name:ident),*) => { match &mut self.storage {
                $(Storage::Cpu(CpuStorage::$name(all)) => Ok(bytemuck::cast_slice_mut(all)),)*
                _ => Err(no_such_storage()),
            }};
        }
        dtypes!(bytes)
    }

    pub fn into_tensor(self) -> Tensor {
        Tensor::from_storage(self.storage, self.shape, BackpropOp::none(), false)
    }
}
