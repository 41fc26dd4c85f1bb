//! Adds and converts elements within one rank, on the host or a GPU.
//!
//! If both buffers are on one GPU, a kernel does the work there. Otherwise the CPU does the work,
//! on a copy in host memory if necessary.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::copy::{CopyRange, check_ranges, copy_ranges};
use super::{AnyCommunicator, Sealed};
use crate::base::{DType, Error, ReduceOp, Result};
use crate::buffer::{Buffer, BufferMut, Input, Output, Tensor};
use crate::gpu::{CallBuffers, KernelCall, Span};
use crate::kernel::{Operand, Reducer, Reduction};

/// Adds `input` to the elements of `sums` that start at index `at`, as [`ReduceOp::Sum`] would.
///
/// Streams and errors are as in [`copy_ranges`]. Within one GPU, the sum is only queued.
///
/// ```
/// # use comm_api::{compose::add_into, prelude::*};
/// comm_api::launch(1, |comm| {
///     let mut sums = Tensor::from_vec(vec![1f32, 2.0, 3.0], &[3])?;
///     add_into(&comm, &mut sums, 1, &[10f32, 20.0])?;
///     assert_eq!(sums.as_slice::<f32>()?, [1.0, 12.0, 23.0]);
///     comm_api::Result::Ok(())
/// })?;
/// # comm_api::Result::Ok(())
/// ```
pub fn add_into(
    comm: &AnyCommunicator,
    sums: &mut Tensor,
    at: usize,
    input: &(impl Buffer + ?Sized),
) -> Result<()> {
    let terms = input.lend()?;
    let dtype = terms.layout.dtype;
    let count = terms.layout.count;
    let range = CopyRange { to: at, from: 0, count };
    check_ranges(&sums.layout(), &terms.layout, &[range])?;
    let reduction = Reduction::new(dtype, ReduceOp::Sum, 2)?;
    let bytes = at * dtype.size()..(at + count) * dtype.size();
    let add = |sums: &mut [u8], terms: &[u8]| {
        Reducer::default().fold(reduction, sums, None, [Operand::Output, Operand::Bytes(terms)]);
    };
    if let (Some(sums), Some(terms)) = (sums.plain_bytes_mut(), terms.memory.bytes().host()) {
        add(&mut sums[bytes], terms);
        return Ok(());
    }
    let is_queued = try_on_the_gpu(comm, &sums.lend_mut()?, &terms, |sums, terms| {
        let out = sums.slice(bytes);
        KernelCall::Fold { reduction, out, first: out, rest: terms }
    })?;
    if is_queued {
        return Ok(());
    }

    // Copy both operands into one tensor on the host, add them there, and copy the sums back.
    let comm = Some(comm);
    let mut both = Tensor::zeroed(dtype, &[2, count])?;
    copy_ranges(comm, &mut both, sums, &[CopyRange { to: 0, from: at, count }])?;
    copy_ranges(comm, &mut both, input, &[CopyRange { to: count, from: 0, count }])?;
    if let Some(bytes) = both.lend_mut()?.memory.bytes().host() {
        let (sums, terms) = bytes.split_at_mut(bytes.len() / 2);
        add(sums, terms);
    }
    copy_ranges(comm, sums, &both, &[range])
}

/// Converts `range` of `input` into `out`. The conversion is from f16 or bf16 to f32, or from f32
/// to f16 or bf16, rounding to the nearest value.
///
/// Streams and errors are as in [`copy_ranges`]. Within one GPU, the conversion is only queued.
///
/// ```
/// # use comm_api::{bf16, compose::{CopyRange, convert_range}};
/// comm_api::launch(1, |comm| {
///     let mut narrow = [bf16::ZERO; 2];
///     convert_range(&comm, &mut narrow, &[1f32, 257.0], CopyRange { to: 0, from: 1, count: 1 })?;
///     assert_eq!(narrow.map(f32::from), [256.0, 0.0]);
///     comm_api::Result::Ok(())
/// })?;
/// # comm_api::Result::Ok(())
/// ```
pub fn convert_range(
    comm: &AnyCommunicator,
    out: &mut (impl BufferMut + ?Sized),
    input: &(impl Buffer + ?Sized),
    range: CopyRange,
) -> Result<()> {
    let target = out.lend_mut()?;
    let source = input.lend()?;
    let to = target.layout.dtype.dtype();
    let from = source.layout.dtype.dtype();
    let is_16_bit = |dtype| matches!(dtype, DType::F16 | DType::BF16);
    if !(is_16_bit(from) && to == DType::F32 || from == DType::F32 && is_16_bit(to)) {
        return Err(Error::invalid(format!(
            "{from} cannot be converted to {to}: one must be f32, and the other f16 or bf16"
        )));
    }
    if !range.fits(&target.layout, &source.layout) {
        let cause = format!("{range:?} of {} does not fit {}", source.layout, target.layout);
        return Err(Error::invalid(cause));
    }

    let count = range.count;
    let is_queued = try_on_the_gpu(comm, &target, &source, |out, input| {
        let out = out.slice(range.to * to.size()..(range.to + count) * to.size());
        let input = input.slice(range.from * from.size()..(range.from + count) * from.size());
        if to == DType::F32 {
            KernelCall::Widen { narrow: from, out, input }
        } else {
            KernelCall::Narrow { narrow: to, out, input }
        }
    })?;
    if is_queued {
        return Ok(());
    }
    drop(target);

    // No kernel could do it, so convert a copy on the host.
    let mut given = Tensor::zeros(from, &[count])?;
    copy_ranges(Some(comm), &mut given, input, &[CopyRange { to: 0, ..range }])?;
    let converted = convert_on_the_host(&given, to)?;
    copy_ranges(Some(comm), out, &converted, &[CopyRange { from: 0, ..range }])
}

fn convert_on_the_host(given: &Tensor, to: DType) -> Result<Tensor> {
    let mut out = Tensor::zeros(to, given.shape())?;
    match (given.dtype(), to) {
        (DType::F16, _) => given.as_slice::<f16>()?.convert_to_f32_slice(out.as_mut_slice()?),
        (DType::BF16, _) => given.as_slice::<bf16>()?.convert_to_f32_slice(out.as_mut_slice()?),
        (_, DType::F16) => out.as_mut_slice::<f16>()?.convert_from_f32_slice(given.as_slice()?),
        _ => out.as_mut_slice::<bf16>()?.convert_from_f32_slice(given.as_slice()?),
    }
    Ok(out)
}

/// If `out` and `input` are on one GPU on which the library's kernels work, queues the kernel that
/// `call` describes and returns true. Otherwise returns false.
fn try_on_the_gpu(
    comm: &AnyCommunicator,
    out: &Output<'_>,
    input: &Input<'_>,
    call: impl for<'a> FnOnce(Span<'a>, Span<'a>) -> KernelCall<'a>,
) -> Result<bool> {
    let (Some(target), Some(source)) = (out.on_device(), input.on_device()) else {
        return Ok(false);
    };
    let on_gpu = CallBuffers::new(comm.handle().options.stream.as_ref(), [target, source])?;
    on_gpu.refuse_capture("a copy between buffers")?;
    let Ok(stream) = on_gpu.stream() else { return Ok(false) };
    let Ok(kernels) = stream.gpu().kernels() else { return Ok(false) };
    on_gpu.queue_local(&stream, || kernels.launch(call(target.span(), source.span()), &stream))?;
    Ok(true)
}
