//! Jittor's forms of the collectives, on any communicator.
//!
//! They differ from torch's forms, which [`Communicator`] follows: each returns a new [`Tensor`] on
//! its input's device, the mean of integers is a float, and [`reduce`] gives zeros on all ranks but
//! the root. Unlike Jittor's own functions, these take every dtype and reduce op, and they run when
//! they are called rather than lazily.

use comm_core::communicator::Snapshot;

use crate::{Buffer, Communicator, DType, Device, Element, ReduceOp, Result, Tensor};

/// Jittor's `x.mpi_all_reduce(op)`.
///
/// `Avg` of integers is their wrapped sum divided as a float: f64 for 64-bit integers, else f32.
///
/// ```
/// # use comm_api::{jittor, prelude::*};
/// comm_api::launch(2, |comm| {
///     let input = [[1, -1], [2, -2]][comm.rank()];
///     let mean = jittor::all_reduce(&comm, &input, "mean".parse()?)?;
///     assert_eq!(mean.as_slice::<f32>()?, [1.5, -1.5]);
///     comm_api::Result::Ok(())
/// })?;
/// # comm_api::Result::Ok(())
/// ```
#[doc(alias = "mpi_all_reduce")]
pub fn all_reduce(
    comm: &impl Communicator,
    input: &(impl Buffer + ?Sized),
    op: ReduceOp,
) -> Result<Tensor> {
    reduction(comm, input, op, |data, op| comm.all_reduce(data, op))
}

/// Jittor's `x.mpi_reduce(op, root)`: the root gets what [`all_reduce`] gives, and the other ranks
/// get zeros of the same dtype and shape.
///
/// ```
/// # use comm_api::{jittor, prelude::*};
/// let sums = comm_api::launch(3, |comm| {
///     jittor::reduce(&comm, &[1, 10], ReduceOp::Sum, 1)?.into_vec::<i32>()
/// })?;
/// assert_eq!(sums, [[0, 0], [3, 30], [0, 0]]);
/// # comm_api::Result::Ok(())
/// ```
#[doc(alias = "mpi_reduce")]
pub fn reduce(
    comm: &impl Communicator,
    input: &(impl Buffer + ?Sized),
    op: ReduceOp,
    root: usize,
) -> Result<Tensor> {
    let result = reduction(comm, input, op, |data, op| comm.reduce(data, op, root))?;
    if comm.rank() == root {
        return Ok(result);
    }
    Tensor::zeros(result.dtype(), result.shape())?.into_device(result.device())
}

/// Jittor's `x.mpi_broadcast(root)`: a copy of the root's `input`. The other ranks' inputs give
/// only the dtype and shape, which must match.
///
/// ```
/// # use comm_api::{jittor, prelude::*};
/// let copies = comm_api::launch(2, |comm| {
///     jittor::broadcast(&comm, &[comm.rank() as u8 + 5], 1)?.into_vec::<u8>()
/// })?;
/// assert_eq!(copies, [[6], [6]]);
/// # comm_api::Result::Ok(())
/// ```
#[doc(alias = "mpi_broadcast")]
pub fn broadcast(
    comm: &impl Communicator,
    input: &(impl Buffer + ?Sized),
    root: usize,
) -> Result<Tensor> {
    let mut data = Snapshot::of(comm, input);
    comm.broadcast(&mut data, root)?;
    data.copy
}

/// Runs `collective` on a copy of `input`, and returns that copy. For `Avg` of integers, the ranks
/// compute the sum, and each then divides it as a float.
fn reduction(
    comm: &impl Communicator,
    input: &(impl Buffer + ?Sized),
    op: ReduceOp,
    collective: impl FnOnce(&mut Snapshot, ReduceOp) -> Result<()>,
) -> Result<Tensor> {
    let mut data = Snapshot::of(comm, input);
    // If the copy has failed, `collective` is still called, and reports that to all ranks.
    let division = match &data.copy {
        Ok(copy) if op == ReduceOp::Avg => float_division(copy.dtype()),
        _ => None,
    };
    let Some(divide) = division else {
        collective(&mut data, op)?;
        return data.copy;
    };
    // The average of integers: sum them, then divide on the CPU.
    collective(&mut data, ReduceOp::Sum)?;
    let sum = data.copy?;
    let device = sum.device();
    let mean = divide(&sum.into_device(Device::Cpu)?, comm.size())?;
    mean.into_device(device)
}

/// For an integer `dtype`, returns a function that divides a sum by a number of ranks, and gives
/// floats.
fn float_division(dtype: DType) -> Option<fn(&Tensor, usize) -> Result<Tensor>> {
    Some(match dtype {
        DType::I8 => |sum, n| map(sum, |x: i8| f32::from(x) / n as f32),
        DType::I16 => |sum, n| map(sum, |x: i16| f32::from(x) / n as f32),
        DType::I32 => |sum, n| map(sum, |x: i32| x as f32 / n as f32),
        DType::I64 => |sum, n| map(sum, |x: i64| x as f64 / n as f64),
        DType::U8 => |sum, n| map(sum, |x: u8| f32::from(x) / n as f32),
        DType::U16 => |sum, n| map(sum, |x: u16| f32::from(x) / n as f32),
        DType::U32 => |sum, n| map(sum, |x: u32| x as f32 / n as f32),
        DType::U64 => |sum, n| map(sum, |x: u64| x as f64 / n as f64),
        _ => return None,
    })
}

/// Applies `f` to each element of a host tensor, and returns the results with the same shape.
fn map<T: Element, U: Element>(tensor: &Tensor, f: impl Fn(T) -> U) -> Result<Tensor> {
    let mut mapped = Tensor::zeros(U::DTYPE, tensor.shape())?;
    for (to, &from) in mapped.as_mut_slice()?.iter_mut().zip(tensor.as_slice()?) {
        *to = f(from);
    }
    Ok(mapped)
}
