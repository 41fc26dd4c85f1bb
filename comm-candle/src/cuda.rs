//! Views of candle's CUDA storage. cudarc's own views are not used, because they have no shape for
//! the ranks to compare.
//!
//! Calls on these views must be made on the device's stream, as `Comm::on` arranges.

use candle_core::backend::BackendStorage;
use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{DevicePtr, DevicePtrMut};
use candle_core::{CudaStorage, Layout, Result};
use comm_api::{Device, View, ViewMut};

use crate::storage::{comm_dtype, dtypes, no_such_storage, span};

pub(crate) fn read<T>(
    storage: &CudaStorage,
    layout: &Layout,
    call: impl FnOnce(&View<'_>) -> Result<T>,
) -> Result<T> {
    let dtype = comm_dtype(storage.dtype())?;
    let stream = storage.device.cuda_stream();
    let device = Device::Cuda(stream.context().ordinal());
    macro_rules! view {
        ($($name:ident),*) => { match &storage.slice {
            $(CudaStorageSlice::$name(all) => {
                let elements = all.try_slice(span(layout)?).ok_or_else(no_such_storage)?;
                // When the guard is dropped, it tells cudarc that the stream has read the elements.
                let (address, _guard) = elements.device_ptr(&stream);
                // SAFETY: `elements` are the layout's, and are borrowed until `call` has queued its
                // work on `stream`. cudarc orders later writes, and the freeing, after that stream.
                let view = unsafe { View::from_raw_parts(address as _, dtype, layout.dims(), device) };
                call(&view?)
            })*
            _ => Err(no_such_storage()),
        }};
    }
    dtypes!(view)
}

pub(crate) fn write<T>(
    storage: &mut CudaStorage,
    layout: &Layout,
    call: impl FnOnce(&mut ViewMut<'_>) -> Result<T>,
) -> Result<T> {
    let dtype = comm_dtype(storage.dtype())?;
    let stream = storage.device.cuda_stream();
    let device = Device::Cuda(stream.context().ordinal());
    macro_rules! view {
        ($($name:ident),*) => { match &mut storage.slice {
            $(CudaStorageSlice::$name(all) => {
                let mut elements = all.try_slice_mut(span(layout)?).ok_or_else(no_such_storage)?;
                let (address, _guard) = elements.device_ptr_mut(&stream);
                // SAFETY: `elements` are the layout's, and are borrowed exclusively until `call`
                // has queued its work on `stream`. cudarc orders later uses, and the freeing, after
                // that stream.
                let view = unsafe { ViewMut::from_raw_parts(address as _, dtype, layout.dims(), device) };
                call(&mut view?)
            })*
            _ => Err(no_such_storage()),
        }};
    }
    dtypes!(view)
}
