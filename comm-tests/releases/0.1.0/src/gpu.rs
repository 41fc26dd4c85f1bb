//! Buffers and streams on a GPU, on 3 ranks.

use comm_api::prelude::*;
use comm_api::{Device, Result, Stream};
use cudarc::driver::CudaContext;

pub fn check(comm: &impl Communicator) -> Result<()> {
    let (device, own) = (Device::Cuda(comm.rank()), comm.rank() as f32);
    let stream = CudaContext::new(comm.rank()).unwrap().new_stream().unwrap();
    let on_stream = comm.on_stream(Stream::from(stream.clone()));

    let mut slice = stream.clone_htod(&[own, 1.0, 10.0]).unwrap();
    on_stream.all_reduce(&mut slice, ReduceOp::Sum)?;
    on_stream.all_reduce(&mut slice.slice_mut(1..), ReduceOp::Sum)?;
    let mut tensor = Tensor::zeros(DType::F32, &[3])?.to_device(device)?;
    on_stream.all_gather_base(&mut tensor, &slice.slice(2..))?;
    comm.synchronize()?;
    let result = stream.clone_dtoh(&slice).unwrap();
    stream.synchronize().unwrap();
    assert_eq!(result, [3.0, 9.0, 90.0]);
    assert_eq!((tensor.device(), tensor.to_vec::<f32>()?), (device, vec![90.0; 3]));

    stream.memcpy_htod(&[own, 2.0, 3.0], &mut tensor.as_cuda_view_mut::<f32>()?).unwrap();
    // SAFETY: null is the device's default stream, which is never destroyed.
    let default = unsafe { Stream::from_raw(std::ptr::null_mut(), device) }?;
    comm.on_stream(default).all_reduce(&mut tensor, ReduceOp::Max)?;
    let result = stream.clone_dtoh(&tensor.as_cuda_view::<f32>()?).unwrap();
    stream.synchronize().unwrap();
    assert_eq!(result, [2.0, 2.0, 3.0]);
    Ok(())
}
