//! Converts 16-bit gradients to and from the f32 of their bucket, on the host.

use half::slice::HalfFloatSliceExt;

use crate::compose::{BufferInfo, CopyRange, copy_ranges};
use crate::{AnyCommunicator, Buffer, DType, Result, Tensor, bf16, f16};

pub(super) fn widens(from: DType, to: DType) -> bool {
    matches!((from, to), (DType::BF16 | DType::F16, DType::F32))
}

pub(super) fn widen(comm: &AnyCommunicator, gradient: &(impl Buffer + ?Sized)) -> Result<Tensor> {
    let info = BufferInfo::of(gradient)?;
    let all = CopyRange { to: 0, from: 0, count: info.count() };
    let narrow = on_host(comm, gradient, info.dtype(), all)?;
    let mut wide = Tensor::zeros(DType::F32, &[all.count])?;
    match info.dtype() {
        DType::F16 => narrow.as_slice::<f16>()?.convert_to_f32_slice(wide.as_mut_slice()?),
        _ => narrow.as_slice::<bf16>()?.convert_to_f32_slice(wide.as_mut_slice()?),
    }
    Ok(wide)
}

/// `range` of `bucket`, rounded to the nearest `dtype`.
pub(super) fn narrow(
    comm: &AnyCommunicator,
    bucket: &Tensor,
    range: CopyRange,
    dtype: DType,
) -> Result<Tensor> {
    let wide = on_host(comm, bucket, DType::F32, range)?;
    let mut narrow = Tensor::zeros(dtype, &[range.count])?;
    match dtype {
        DType::F16 => narrow.as_mut_slice::<f16>()?.convert_from_f32_slice(wide.as_slice()?),
        _ => narrow.as_mut_slice::<bf16>()?.convert_from_f32_slice(wide.as_slice()?),
    }
    Ok(narrow)
}

fn on_host(
    comm: &AnyCommunicator,
    buffer: &(impl Buffer + ?Sized),
    dtype: DType,
    range: CopyRange,
) -> Result<Tensor> {
    let mut copy = Tensor::zeros(dtype, &[range.count])?;
    copy_ranges(Some(comm), &mut copy, buffer, &[range]).map(|()| copy)
}
