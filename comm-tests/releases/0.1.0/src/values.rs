//! The items that need no communicator.

use comm_api::prelude::*;
use comm_api::{
    BackendKind, Config, Device, Error, ErrorKind, Metrics, Result, Stream, View, ViewMut, bf16,
    f16,
};

pub fn check() -> Result<()> {
    dtype::<f16>(DType::F16, "f16", 2)?;
    dtype::<bf16>(DType::BF16, "bf16", 2)?;
    dtype::<f32>(DType::F32, "f32", 4)?;
    dtype::<f64>(DType::F64, "f64", 8)?;
    dtype::<i8>(DType::I8, "i8", 1)?;
    dtype::<i16>(DType::I16, "i16", 2)?;
    dtype::<i32>(DType::I32, "i32", 4)?;
    dtype::<i64>(DType::I64, "i64", 8)?;
    dtype::<u8>(DType::U8, "u8", 1)?;
    dtype::<u32>(DType::U32, "u32", 4)?;
    dtype::<u64>(DType::U64, "u64", 8)?;
    dtype::<bool>(DType::Bool, "bool", 1)?;
    for (name, dtype) in [("float32", DType::F32), ("bfloat16", DType::BF16), ("int64", DType::I64)]
    {
        assert_eq!(name.parse::<DType>()?, dtype);
    }

    use ReduceOp::*;
    for (op, name) in [(Sum, "sum"), (Prod, "prod"), (Min, "min"), (Max, "max"), (Avg, "avg")] {
        assert_eq!((op.to_string().as_str(), name.parse()?), (name, op));
    }
    for op in [BitAnd, BitOr, BitXor] {
        assert_eq!(op.to_string().parse::<ReduceOp>()?, op);
    }
    assert_eq!(("add".parse()?, "mean".parse()?), (Sum, Avg));
    use BackendKind::*;
    for (kind, name) in [(Local, "local"), (Mpi, "mpi"), (Nccl, "nccl")] {
        assert_eq!((kind.to_string().as_str(), name.parse()?), (name, kind));
    }
    for (device, name) in [(Device::default(), "cpu"), (Device::Cuda(2), "cuda:2")] {
        assert_eq!((device.to_string().as_str(), name.parse()?), (name, device));
    }
    assert_eq!("sideways".parse::<ReduceOp>().unwrap_err().kind(), ErrorKind::InvalidArgument);

    use ErrorKind::*;
    for kind in [InvalidArgument, Mismatch, Timeout, PeerLost, Unsupported, Launch, Backend] {
        let error = Error::new(kind, "no cheese").clone();
        assert_eq!(
            (error.kind(), error.ranks(), &*error.to_string()),
            (kind, &[][..], "no cheese")
        );
    }

    let mut tensor = Tensor::from_vec(vec![1i32, 2, 3, 4, 5, 6], &[2, 3])?;
    tensor.as_mut_slice::<i32>()?[5] = 60;
    let copy = tensor.clone().to_device(Device::Cpu)?;
    assert_eq!((copy.shape(), copy.dtype(), copy.device()), (&[2, 3][..], DType::I32, Device::Cpu));
    assert_eq!(copy.to_vec::<i32>()?, [1, 2, 3, 4, 5, 60]);
    assert_eq!(tensor.into_vec::<i32>()?, copy.as_slice::<i32>()?);
    assert_eq!(copy.as_slice::<f32>().unwrap_err().kind(), InvalidArgument);
    assert_eq!(Tensor::from_vec(vec![1u8], &[2]).unwrap_err().kind(), InvalidArgument);
    assert_eq!(View::new(&[1u8], &[2]).unwrap_err().kind(), InvalidArgument);
    assert_eq!(ViewMut::new(&mut [1u8], &[2]).unwrap_err().kind(), InvalidArgument);
    // SAFETY: null is the default stream, and the call is refused since the CPU has none.
    assert!(unsafe { Stream::from_raw(std::ptr::null_mut(), Device::Cpu) }.is_err());

    assert_eq!(Config::new(), Config::default());
    assert_ne!(Config::new(), Config::new().reproducible(true));
    assert!(Metrics::default().is_empty());
    Ok(())
}

fn dtype<T: Element>(dtype: DType, name: &str, size: usize) -> Result<()> {
    assert_eq!((T::DTYPE, dtype.size(), dtype.to_string().as_str()), (dtype, size, name));
    assert_eq!(name.parse::<DType>()?, dtype);
    assert_eq!(Tensor::zeros(dtype, &[2])?.as_slice::<T>()?, [T::default(); 2]);
    Ok(())
}
