//! Every public item of `comm-api` 0.1.0, with its full signature and the traits that it implements.
//!
//! This was derived from rustdoc's JSON. Nothing here runs: a break is a failure to compile.

use std::ffi::c_void;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::{Deref, Range};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::Pin;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "mpi")]
use comm_api::MpiCommunicator;
#[cfg(feature = "nccl")]
use comm_api::NcclCommunicator;
use comm_api::parallel::{Axis, GradientBuckets, Mesh, Parameter, ShardedParameters, SyncGather};
use comm_api::{
    AnyCommunicator, AsyncCommunicator, BackendKind, Buffer, BufferMut, Communicator, Config,
    DType, Device, Element, Error, ErrorKind, LocalCommunicator, Metric, Metrics, ReduceOp, Result,
    Selection, Stream, Tensor, Transfer, View, ViewMut, Work, bf16, f16,
};
#[cfg(feature = "cuda")]
use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut};
#[cfg(feature = "mpi")]
use mpi::topology::SimpleCommunicator;
#[cfg(feature = "ndarray")]
use ndarray::{ArrayBase, ArrayRef, Data, DataMut, Dimension};

/// Compiles only if, for all `[generics]`, the type has the bounds.
macro_rules! implements {
    ([$($generics:tt)*] $type:ty => $($bounds:tt)+) => {
        const _: () = {
            fn check<$($generics)*>(it: Box<$type>) -> Box<impl ?Sized + $($bounds)+> {
                it
            }
        };
    };
}

mod prelude {
    use comm_api::prelude::{
        AnyCommunicator, Buffer, BufferMut, Communicator, DType, Element, ReduceOp, Tensor, Work,
    };
}

fn floats_are_those_of_half(it: (f16, bf16)) -> (half::f16, half::bf16) {
    it
}

fn lifetimes_can_shrink<'a>(
    it: (View<'static>, ViewMut<'static>, Transfer<'static>),
) -> (View<'a>, ViewMut<'a>, Transfer<'a>) {
    it
}

mod gradient_buckets {
    use super::*;

    fn new(
        comm: &impl Communicator,
        parameters: &[Parameter],
        bucket_bytes: usize,
    ) -> Result<GradientBuckets> {
        GradientBuckets::new(comm, parameters, bucket_bytes)
    }
    fn push(
        this: &mut GradientBuckets,
        name: &str,
        gradient: &(impl Buffer + ?Sized),
    ) -> Result<()> {
        GradientBuckets::push(this, name, gradient)
    }
    fn accumulate(
        this: &mut GradientBuckets,
        name: &str,
        gradient: &(impl Buffer + ?Sized),
    ) -> Result<()> {
        GradientBuckets::accumulate(this, name, gradient)
    }
    fn finish(this: &mut GradientBuckets) -> Result<()> {
        GradientBuckets::finish(this)
    }
    fn discard(this: &mut GradientBuckets) -> Result<()> {
        GradientBuckets::discard(this)
    }
    fn read(this: &GradientBuckets, name: &str, out: &mut (impl BufferMut + ?Sized)) -> Result<()> {
        GradientBuckets::read(this, name, out)
    }
    implements!([] GradientBuckets => Send + Sync + Unpin + Debug);
}

mod sync_gather {
    use super::*;

    fn new(group: Option<&AnyCommunicator>) -> SyncGather {
        SyncGather::new(group)
    }
    fn dim(this: SyncGather, dim: usize) -> SyncGather {
        SyncGather::dim(this, dim)
    }
    fn equal_sizes(this: SyncGather, equal_sizes: bool) -> SyncGather {
        SyncGather::equal_sizes(this, equal_sizes)
    }
    fn sum_gradients(this: SyncGather, sum_gradients: bool) -> SyncGather {
        SyncGather::sum_gradients(this, sum_gradients)
    }
    fn label(this: SyncGather, label: &str) -> SyncGather {
        SyncGather::label(this, label)
    }
    fn timeout(this: SyncGather, timeout: impl Into<Option<Duration>>) -> SyncGather {
        SyncGather::timeout(this, timeout)
    }
    fn forward(this: &SyncGather, input: &(impl Buffer + ?Sized)) -> Result<(Tensor, Vec<usize>)> {
        SyncGather::forward(this, input)
    }
    fn backward(
        this: &SyncGather,
        gradient: &(impl Buffer + ?Sized),
        sizes: &[usize],
    ) -> Result<Tensor> {
        SyncGather::backward(this, gradient, sizes)
    }
    implements!([] SyncGather => Send + Sync + Unpin + Clone + Debug);
}

mod axis {
    use super::*;

    fn comm<'s>(this: &'s Axis) -> &'s AnyCommunicator {
        Axis::comm(this)
    }
    fn index(this: &Axis) -> usize {
        Axis::index(this)
    }
    fn size(this: &Axis) -> usize {
        Axis::size(this)
    }
    fn is_first(this: &Axis) -> bool {
        Axis::is_first(this)
    }
    fn is_last(this: &Axis) -> bool {
        Axis::is_last(this)
    }
    fn previous(this: &Axis) -> Option<usize> {
        Axis::previous(this)
    }
    fn next(this: &Axis) -> Option<usize> {
        Axis::next(this)
    }
    fn share(this: &Axis, total: usize) -> Range<usize> {
        Axis::share(this, total)
    }
    implements!([] Axis => Send + Sync + Unpin + Clone + Debug);
}

mod mesh {
    use super::*;

    fn new(world: &impl Communicator, axes: &[(&str, usize)]) -> Result<Mesh> {
        Mesh::new(world, axes)
    }
    fn megatron(world: &impl Communicator, dp: usize, pp: usize, tp: usize) -> Result<Mesh> {
        Mesh::megatron(world, dp, pp, tp)
    }
    fn axis<'s>(this: &'s Mesh, name: &str) -> Result<&'s Axis> {
        Mesh::axis(this, name)
    }
    fn seed(this: &Mesh, base: u64, distinct_along: &[&str]) -> Result<u64> {
        Mesh::seed(this, base, distinct_along)
    }
    implements!([] Mesh => Send + Sync + Unpin + Clone + Debug);
}

mod parameter {
    use super::*;

    fn new(name: impl Into<String>, dtype: DType, shape: &[usize]) -> Parameter {
        Parameter::new(name, dtype, shape)
    }
    fn device(this: Parameter, device: Device) -> Parameter {
        Parameter::device(this, device)
    }
    fn frozen(this: Parameter, frozen: bool) -> Parameter {
        Parameter::frozen(this, frozen)
    }
    implements!([] Parameter => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
    implements!([] Parameter => Clone + Debug + PartialEq + Eq);
}

mod sharded_parameters {
    use super::*;

    fn scatter(
        comm: &impl Communicator,
        whole: &(impl Buffer + ?Sized),
        root: usize,
    ) -> Result<ShardedParameters> {
        ShardedParameters::scatter(comm, whole, root)
    }
    fn range(this: &ShardedParameters) -> Range<usize> {
        ShardedParameters::range(this)
    }
    fn shard<'s>(this: &'s ShardedParameters) -> &'s Tensor {
        ShardedParameters::shard(this)
    }
    fn shard_mut<'s>(this: &'s mut ShardedParameters) -> &'s mut Tensor {
        ShardedParameters::shard_mut(this)
    }
    fn gather(this: &ShardedParameters) -> Result<Tensor> {
        ShardedParameters::gather(this)
    }
    fn reduce_scatter(
        this: &ShardedParameters,
        gradients: &(impl Buffer + ?Sized),
        op: ReduceOp,
    ) -> Result<Tensor> {
        ShardedParameters::reduce_scatter(this, gradients, op)
    }
    implements!([] ShardedParameters => Send + Sync + Unpin + Clone + Debug);
}

mod async_communicator {
    use super::*;

    implements!([C: AsyncCommunicator + ?Sized] C => Send + Sync);
    implements!([] dyn AsyncCommunicator => AsyncCommunicator);
    fn group_rank<C: AsyncCommunicator + ?Sized>(this: &C) -> usize {
        <C as AsyncCommunicator>::group_rank(this)
    }
    fn group_size<C: AsyncCommunicator + ?Sized>(this: &C) -> usize {
        <C as AsyncCommunicator>::group_size(this)
    }
    fn barrier_async<'life0, 'async_trait, C: AsyncCommunicator + ?Sized>(
        this: &'life0 C,
    ) -> Pin<Box<dyn Future<Output = Result<()>> + Send + 'async_trait>>
    where
        C: 'async_trait,
        'life0: 'async_trait,
    {
        <C as AsyncCommunicator>::barrier_async(this)
    }
    fn all_reduce_async<'life0, 'async_trait, C: AsyncCommunicator + ?Sized>(
        this: &'life0 C,
        data: Tensor,
        op: ReduceOp,
    ) -> Pin<Box<dyn Future<Output = Result<Tensor>> + Send + 'async_trait>>
    where
        C: 'async_trait,
        'life0: 'async_trait,
    {
        <C as AsyncCommunicator>::all_reduce_async(this, data, op)
    }
    fn broadcast_async<'life0, 'async_trait, C: AsyncCommunicator + ?Sized>(
        this: &'life0 C,
        data: Tensor,
        root: usize,
    ) -> Pin<Box<dyn Future<Output = Result<Tensor>> + Send + 'async_trait>>
    where
        C: 'async_trait,
        'life0: 'async_trait,
    {
        <C as AsyncCommunicator>::broadcast_async(this, data, root)
    }
    fn broadcast_tensor_async<'life0, 'async_trait, C: AsyncCommunicator + ?Sized>(
        this: &'life0 C,
        tensor: Option<Tensor>,
        root: usize,
    ) -> Pin<Box<dyn Future<Output = Result<Tensor>> + Send + 'async_trait>>
    where
        C: 'async_trait,
        'life0: 'async_trait,
    {
        <C as AsyncCommunicator>::broadcast_tensor_async(this, tensor, root)
    }
    fn all_gather_base_async<'life0, 'async_trait, C: AsyncCommunicator + ?Sized>(
        this: &'life0 C,
        out: Tensor,
        input: Tensor,
    ) -> Pin<Box<dyn Future<Output = Result<(Tensor, Tensor)>> + Send + 'async_trait>>
    where
        C: 'async_trait,
        'life0: 'async_trait,
    {
        <C as AsyncCommunicator>::all_gather_base_async(this, out, input)
    }
    fn reduce_scatter_base_async<'life0, 'async_trait, C: AsyncCommunicator + ?Sized>(
        this: &'life0 C,
        out: Tensor,
        input: Tensor,
        op: ReduceOp,
    ) -> Pin<Box<dyn Future<Output = Result<(Tensor, Tensor)>> + Send + 'async_trait>>
    where
        C: 'async_trait,
        'life0: 'async_trait,
    {
        <C as AsyncCommunicator>::reduce_scatter_base_async(this, out, input, op)
    }
    fn send_async<'life0, 'async_trait, C: AsyncCommunicator + ?Sized>(
        this: &'life0 C,
        input: Tensor,
        dst: usize,
    ) -> Pin<Box<dyn Future<Output = Result<Tensor>> + Send + 'async_trait>>
    where
        C: 'async_trait,
        'life0: 'async_trait,
    {
        <C as AsyncCommunicator>::send_async(this, input, dst)
    }
    fn recv_async<'life0, 'async_trait, C: AsyncCommunicator + ?Sized>(
        this: &'life0 C,
        out: Tensor,
        src: usize,
    ) -> Pin<Box<dyn Future<Output = Result<Tensor>> + Send + 'async_trait>>
    where
        C: 'async_trait,
        'life0: 'async_trait,
    {
        <C as AsyncCommunicator>::recv_async(this, out, src)
    }
    fn recv_tensor_async<'life0, 'async_trait, C: AsyncCommunicator + ?Sized>(
        this: &'life0 C,
        src: usize,
    ) -> Pin<Box<dyn Future<Output = Result<Tensor>> + Send + 'async_trait>>
    where
        C: 'async_trait,
        'life0: 'async_trait,
    {
        <C as AsyncCommunicator>::recv_tensor_async(this, src)
    }
    implements!([C: Communicator] C => AsyncCommunicator);
}

mod any_communicator {
    use super::*;

    implements!([] AnyCommunicator => Send + Sync + Unpin + Clone + Debug);
    implements!([] AnyCommunicator => Communicator);
}

mod backend_kind {
    use super::*;

    const ALL: [BackendKind; 3] = [BackendKind::Local, BackendKind::Mpi, BackendKind::Nccl];
    implements!([] BackendKind => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
    implements!([] BackendKind => Clone + Copy + Debug + PartialEq + Eq);
    implements!([] BackendKind => Hash + Display + FromStr<Err = Error>);
}

mod buffer {
    use super::*;

    implements!([] dyn Buffer => Buffer);
    #[cfg(feature = "ndarray")]
    implements!([T: Element, D: Dimension] ArrayRef<T, D> => Buffer);
    #[cfg(feature = "ndarray")]
    implements!([T: Element, S: Data<Elem = T>, D: Dimension] ArrayBase<S, D> => Buffer);
    implements!([] f16 => Buffer);
    implements!([] bf16 => Buffer);
    implements!([] f32 => Buffer);
    implements!([] f64 => Buffer);
    implements!([] i8 => Buffer);
    implements!([] i16 => Buffer);
    implements!([] i32 => Buffer);
    implements!([] i64 => Buffer);
    implements!([] u8 => Buffer);
    implements!([] u32 => Buffer);
    implements!([] u64 => Buffer);
    implements!([] bool => Buffer);
    implements!([T: Element] [T] => Buffer);
    implements!([T: Element] Vec<T> => Buffer);
    implements!([T: Element, const N: usize] [T; N] => Buffer);
    implements!([B: Buffer + ?Sized] &B => Buffer);
    implements!([B: Buffer + ?Sized] &mut B => Buffer);
    implements!([B: Buffer + ?Sized] Box<B> => Buffer);
    implements!([B: Buffer + ?Sized] Arc<B> => Buffer);
    implements!([] Tensor => Buffer);
    implements!(['a] View<'a> => Buffer);
    implements!(['a] ViewMut<'a> => Buffer);
    #[cfg(feature = "cuda")]
    implements!([T: Element] CudaSlice<T> => Buffer);
    #[cfg(feature = "cuda")]
    implements!(['a, T: Element] CudaView<'a, T> => Buffer);
    #[cfg(feature = "cuda")]
    implements!(['a, T: Element] CudaViewMut<'a, T> => Buffer);
}

mod buffer_mut {
    use super::*;

    implements!([C: BufferMut + ?Sized] C => Buffer);
    implements!([] dyn BufferMut => BufferMut);
    #[cfg(feature = "ndarray")]
    implements!([T: Element, D: Dimension] ArrayRef<T, D> => BufferMut);
    #[cfg(feature = "ndarray")]
    implements!([T: Element, S: DataMut<Elem = T>, D: Dimension] ArrayBase<S, D> => BufferMut);
    implements!([] f16 => BufferMut);
    implements!([] bf16 => BufferMut);
    implements!([] f32 => BufferMut);
    implements!([] f64 => BufferMut);
    implements!([] i8 => BufferMut);
    implements!([] i16 => BufferMut);
    implements!([] i32 => BufferMut);
    implements!([] i64 => BufferMut);
    implements!([] u8 => BufferMut);
    implements!([] u32 => BufferMut);
    implements!([] u64 => BufferMut);
    implements!([] bool => BufferMut);
    implements!([T: Element] [T] => BufferMut);
    implements!([T: Element] Vec<T> => BufferMut);
    implements!([T: Element, const N: usize] [T; N] => BufferMut);
    implements!([B: BufferMut + ?Sized] &mut B => BufferMut);
    implements!([B: BufferMut + ?Sized] Box<B> => BufferMut);
    implements!([] Tensor => BufferMut);
    implements!(['a] ViewMut<'a> => BufferMut);
    #[cfg(feature = "cuda")]
    implements!([T: Element] CudaSlice<T> => BufferMut);
    #[cfg(feature = "cuda")]
    implements!(['a, T: Element] CudaViewMut<'a, T> => BufferMut);
}

mod communicator {
    use super::*;

    implements!([C: Communicator] C => Clone + Debug + Send + Sync + 'static);
    fn rank<C: Communicator>(this: &C) -> usize {
        <C as Communicator>::rank(this)
    }
    fn size<C: Communicator>(this: &C) -> usize {
        <C as Communicator>::size(this)
    }
    fn local_rank<C: Communicator>(this: &C) -> usize {
        <C as Communicator>::local_rank(this)
    }
    fn world_ranks<'s, C: Communicator>(this: &'s C) -> &'s [usize] {
        <C as Communicator>::world_ranks(this)
    }
    fn backend<C: Communicator>(this: &C) -> BackendKind {
        <C as Communicator>::backend(this)
    }
    fn device<C: Communicator>(this: &C) -> Device {
        <C as Communicator>::device(this)
    }
    fn to_any<C: Communicator>(this: &C) -> AnyCommunicator {
        <C as Communicator>::to_any(this)
    }
    fn labeled<C: Communicator>(this: &C, label: &str) -> C {
        <C as Communicator>::labeled(this, label)
    }
    fn with_timeout<C: Communicator>(this: &C, timeout: impl Into<Option<Duration>>) -> C {
        <C as Communicator>::with_timeout(this, timeout)
    }
    fn on_stream<C: Communicator>(this: &C, stream: Stream) -> C {
        <C as Communicator>::on_stream(this, stream)
    }
    fn metrics<C: Communicator>(this: &C) -> Metrics {
        <C as Communicator>::metrics(this)
    }
    fn reset_metrics<C: Communicator>(this: &C) {
        <C as Communicator>::reset_metrics(this)
    }
    fn abort<C: Communicator>(this: &C, reason: impl Display) {
        <C as Communicator>::abort(this, reason)
    }
    fn barrier<C: Communicator>(this: &C) -> Result<()> {
        <C as Communicator>::barrier(this)
    }
    fn all_reduce<C: Communicator>(
        this: &C,
        data: &mut (impl BufferMut + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        <C as Communicator>::all_reduce(this, data, op)
    }
    fn all_reduce_into<C: Communicator>(
        this: &C,
        out: &mut (impl BufferMut + ?Sized),
        input: &(impl Buffer + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        <C as Communicator>::all_reduce_into(this, out, input, op)
    }
    fn reduce<C: Communicator>(
        this: &C,
        data: &mut (impl BufferMut + ?Sized),
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        <C as Communicator>::reduce(this, data, op, root)
    }
    fn broadcast<C: Communicator>(
        this: &C,
        data: &mut (impl BufferMut + ?Sized),
        root: usize,
    ) -> Result<()> {
        <C as Communicator>::broadcast(this, data, root)
    }
    fn all_gather_base<C: Communicator>(
        this: &C,
        out: &mut (impl BufferMut + ?Sized),
        input: &(impl Buffer + ?Sized),
    ) -> Result<()> {
        <C as Communicator>::all_gather_base(this, out, input)
    }
    fn all_gather_in_place<C: Communicator>(
        this: &C,
        data: &mut (impl BufferMut + ?Sized),
    ) -> Result<()> {
        <C as Communicator>::all_gather_in_place(this, data)
    }
    fn reduce_scatter_base<C: Communicator>(
        this: &C,
        out: &mut (impl BufferMut + ?Sized),
        input: &(impl Buffer + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        <C as Communicator>::reduce_scatter_base(this, out, input, op)
    }
    fn gather<C: Communicator>(
        this: &C,
        out: &mut (impl BufferMut + ?Sized),
        input: &(impl Buffer + ?Sized),
        root: usize,
    ) -> Result<()> {
        <C as Communicator>::gather(this, out, input, root)
    }
    fn scatter<C: Communicator>(
        this: &C,
        out: &mut (impl BufferMut + ?Sized),
        input: &(impl Buffer + ?Sized),
        root: usize,
    ) -> Result<()> {
        <C as Communicator>::scatter(this, out, input, root)
    }
    fn all_to_all<C: Communicator>(
        this: &C,
        out: &mut (impl BufferMut + ?Sized),
        input: &(impl Buffer + ?Sized),
    ) -> Result<()> {
        <C as Communicator>::all_to_all(this, out, input)
    }
    fn send<C: Communicator>(this: &C, input: &(impl Buffer + ?Sized), dst: usize) -> Result<()> {
        <C as Communicator>::send(this, input, dst)
    }
    fn recv<C: Communicator>(
        this: &C,
        out: &mut (impl BufferMut + ?Sized),
        src: usize,
    ) -> Result<()> {
        <C as Communicator>::recv(this, out, src)
    }
    fn send_recv<C: Communicator>(
        this: &C,
        out: &mut (impl BufferMut + ?Sized),
        src: usize,
        input: &(impl Buffer + ?Sized),
        dst: usize,
    ) -> Result<()> {
        <C as Communicator>::send_recv(this, out, src, input, dst)
    }
    fn exchange<'a, C: Communicator>(
        this: &C,
        transfers: impl IntoIterator<Item = Transfer<'a>>,
    ) -> Result<()> {
        <C as Communicator>::exchange(this, transfers)
    }
    fn broadcast_tensor<C: Communicator>(
        this: &C,
        tensor: Option<Tensor>,
        root: usize,
    ) -> Result<Tensor> {
        <C as Communicator>::broadcast_tensor(this, tensor, root)
    }
    fn broadcast_vec<C: Communicator, T: Element>(
        this: &C,
        data: &mut Vec<T>,
        root: usize,
    ) -> Result<()> {
        <C as Communicator>::broadcast_vec::<T>(this, data, root)
    }
    fn recv_tensor<C: Communicator>(this: &C, src: usize) -> Result<Tensor> {
        <C as Communicator>::recv_tensor(this, src)
    }
    fn all_gather_cat<C: Communicator>(
        this: &C,
        input: &(impl Buffer + ?Sized),
        dim: usize,
    ) -> Result<(Tensor, Vec<usize>)> {
        <C as Communicator>::all_gather_cat(this, input, dim)
    }
    fn reduce_scatter_split<C: Communicator>(
        this: &C,
        input: &(impl Buffer + ?Sized),
        dim: usize,
        sizes: &[usize],
        op: ReduceOp,
    ) -> Result<Tensor> {
        <C as Communicator>::reduce_scatter_split(this, input, dim, sizes, op)
    }
    fn all_to_all_split<C: Communicator>(
        this: &C,
        input: &(impl Buffer + ?Sized),
        sizes: &[usize],
    ) -> Result<(Tensor, Vec<usize>)> {
        <C as Communicator>::all_to_all_split(this, input, sizes)
    }
    fn split<C: Communicator>(this: &C, color: Option<usize>, key: usize) -> Result<Option<C>> {
        <C as Communicator>::split(this, color, key)
    }
    fn duplicate<C: Communicator>(this: &C) -> Result<C> {
        <C as Communicator>::duplicate(this)
    }
    fn synchronize<C: Communicator>(this: &C) -> Result<()> {
        <C as Communicator>::synchronize(this)
    }
    fn start_barrier<C: Communicator>(this: &C) -> Work<()> {
        <C as Communicator>::start_barrier(this)
    }
    fn start_all_reduce<C: Communicator, B: BufferMut + Send + 'static>(
        this: &C,
        data: B,
        op: ReduceOp,
    ) -> Work<B> {
        <C as Communicator>::start_all_reduce::<B>(this, data, op)
    }
    fn start_broadcast<C: Communicator, B: BufferMut + Send + 'static>(
        this: &C,
        data: B,
        root: usize,
    ) -> Work<B> {
        <C as Communicator>::start_broadcast::<B>(this, data, root)
    }
    fn start_broadcast_tensor<C: Communicator>(
        this: &C,
        tensor: Option<Tensor>,
        root: usize,
    ) -> Work<Tensor> {
        <C as Communicator>::start_broadcast_tensor(this, tensor, root)
    }
    fn start_all_gather_base<C: Communicator, O, I>(this: &C, out: O, input: I) -> Work<(O, I)>
    where
        O: BufferMut + Send + 'static,
        I: Buffer + Send + 'static,
    {
        <C as Communicator>::start_all_gather_base::<O, I>(this, out, input)
    }
    fn start_reduce_scatter_base<C: Communicator, O, I>(
        this: &C,
        out: O,
        input: I,
        op: ReduceOp,
    ) -> Work<(O, I)>
    where
        O: BufferMut + Send + 'static,
        I: Buffer + Send + 'static,
    {
        <C as Communicator>::start_reduce_scatter_base::<O, I>(this, out, input, op)
    }
    fn start_send<C: Communicator, B: Buffer + Send + 'static>(
        this: &C,
        input: B,
        dst: usize,
    ) -> Work<B> {
        <C as Communicator>::start_send::<B>(this, input, dst)
    }
    fn start_recv<C: Communicator, B: BufferMut + Send + 'static>(
        this: &C,
        out: B,
        src: usize,
    ) -> Work<B> {
        <C as Communicator>::start_recv::<B>(this, out, src)
    }
    fn start_recv_tensor<C: Communicator>(this: &C, src: usize) -> Work<Tensor> {
        <C as Communicator>::start_recv_tensor(this, src)
    }
    implements!([] AnyCommunicator => Communicator);
}

mod dtype {
    use super::*;

    const ALL: [DType; 12] = [
        DType::F16,
        DType::BF16,
        DType::F32,
        DType::F64,
        DType::I8,
        DType::I16,
        DType::I32,
        DType::I64,
        DType::U8,
        DType::U32,
        DType::U64,
        DType::Bool,
    ];
    const fn size(this: DType) -> usize {
        DType::size(this)
    }
    implements!([] DType => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
    implements!([] DType => Clone + Copy + Debug + PartialEq + Eq);
    implements!([] DType => Hash + Display + FromStr<Err = Error>);
}

mod device {
    use super::*;

    const ALL: [Device; 2] = [Device::Cpu, Device::Cuda(0usize)];
    implements!([] Device => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
    implements!([] Device => Clone + Copy + Debug + Default + PartialEq);
    implements!([] Device => Eq + Hash + Display + FromStr<Err = Error>);
}

mod element {
    use super::*;

    implements!([C: Element] C => Copy + Default + PartialEq + Debug + Send + Sync + 'static);
    const fn dtype<C: Element>() -> DType {
        C::DTYPE
    }
    implements!([] f16 => Element);
    implements!([] bf16 => Element);
    implements!([] f32 => Element);
    implements!([] f64 => Element);
    implements!([] i8 => Element);
    implements!([] i16 => Element);
    implements!([] i32 => Element);
    implements!([] i64 => Element);
    implements!([] u8 => Element);
    implements!([] u32 => Element);
    implements!([] u64 => Element);
    implements!([] bool => Element);
}

mod error {
    use super::*;

    fn kind(this: &Error) -> ErrorKind {
        Error::kind(this)
    }
    fn ranks<'s>(this: &'s Error) -> &'s [usize] {
        Error::ranks(this)
    }
    fn new(kind: ErrorKind, cause: impl Display) -> Error {
        Error::new(kind, cause)
    }
    implements!([] Error => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
    implements!([] Error => Clone + std::error::Error + Display + Debug);
}

mod error_kind {
    use super::*;

    const ALL: [ErrorKind; 7] = [
        ErrorKind::InvalidArgument,
        ErrorKind::Mismatch,
        ErrorKind::Timeout,
        ErrorKind::PeerLost,
        ErrorKind::Unsupported,
        ErrorKind::Launch,
        ErrorKind::Backend,
    ];
    implements!([] ErrorKind => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
    implements!([] ErrorKind => Clone + Copy + Debug + PartialEq + Eq);
    implements!([] ErrorKind => Hash);
}

mod metric {
    use super::*;

    fn label(it: Metric) -> String {
        it.label
    }
    fn operation(it: Metric) -> &'static str {
        it.operation
    }
    fn calls(it: Metric) -> u64 {
        it.calls
    }
    fn bytes(it: Metric) -> u64 {
        it.bytes
    }
    fn timed_calls(it: Metric) -> u64 {
        it.timed_calls
    }
    fn time(it: Metric) -> Duration {
        it.time
    }
    implements!([] Metric => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
    implements!([] Metric => Clone + Debug + PartialEq);
}

mod metrics {
    use super::*;

    fn get<'s>(this: &'s Metrics, label: &str, operation: &str) -> Option<&'s Metric> {
        Metrics::get(this, label, operation)
    }
    implements!([] Metrics => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
    implements!([] Metrics => Clone + Debug + Default + PartialEq + Deref<Target = [Metric]>);
    implements!([] Metrics => Display);
}

mod reduce_op {
    use super::*;

    const ALL: [ReduceOp; 8] = [
        ReduceOp::Sum,
        ReduceOp::Prod,
        ReduceOp::Min,
        ReduceOp::Max,
        ReduceOp::Avg,
        ReduceOp::BitAnd,
        ReduceOp::BitOr,
        ReduceOp::BitXor,
    ];
    implements!([] ReduceOp => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
    implements!([] ReduceOp => Clone + Copy + Debug + PartialEq + Eq);
    implements!([] ReduceOp => Hash + Display + FromStr<Err = Error>);
}

fn result<T>(it: Result<T>) -> std::result::Result<T, Error> {
    it
}

mod stream {
    use super::*;

    unsafe fn from_raw(stream: *mut c_void, device: Device) -> Result<Stream> {
        unsafe { Stream::from_raw(stream, device) }
    }
    #[cfg(feature = "cuda")]
    implements!([] Stream => From<Arc<CudaStream>>);
    implements!([] Stream => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
    implements!([] Stream => Clone + Debug);
}

mod tensor {
    use super::*;

    fn from_vec<T: Element>(elements: Vec<T>, shape: &[usize]) -> Result<Tensor> {
        Tensor::from_vec::<T>(elements, shape)
    }
    fn zeros(dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Tensor::zeros(dtype, shape)
    }
    fn shape<'s>(this: &'s Tensor) -> &'s [usize] {
        Tensor::shape(this)
    }
    fn dtype(this: &Tensor) -> DType {
        Tensor::dtype(this)
    }
    fn device(this: &Tensor) -> Device {
        Tensor::device(this)
    }
    fn as_slice<'s, T: Element>(this: &'s Tensor) -> Result<&'s [T]> {
        Tensor::as_slice::<T>(this)
    }
    fn as_mut_slice<'s, T: Element>(this: &'s mut Tensor) -> Result<&'s mut [T]> {
        Tensor::as_mut_slice::<T>(this)
    }
    fn to_vec<T: Element>(this: &Tensor) -> Result<Vec<T>> {
        Tensor::to_vec::<T>(this)
    }
    fn into_vec<T: Element>(this: Tensor) -> Result<Vec<T>> {
        Tensor::into_vec::<T>(this)
    }
    fn to_device(this: &Tensor, device: Device) -> Result<Tensor> {
        Tensor::to_device(this, device)
    }
    #[cfg(feature = "cuda")]
    fn as_cuda_view<'s, T: Element>(this: &'s Tensor) -> Result<CudaView<'s, T>> {
        Tensor::as_cuda_view::<T>(this)
    }
    #[cfg(feature = "cuda")]
    fn as_cuda_view_mut<'s, T: Element>(this: &'s mut Tensor) -> Result<CudaViewMut<'s, T>> {
        Tensor::as_cuda_view_mut::<T>(this)
    }
    implements!([] Tensor => Send + Sync + Unpin + Clone + Debug);
}

mod transfer {
    use super::*;

    fn send<'a>(input: &'a (impl Buffer + ?Sized), dst: usize) -> Transfer<'a> {
        <Transfer<'a>>::send(input, dst)
    }
    fn recv<'a>(out: &'a mut (impl BufferMut + ?Sized), src: usize) -> Transfer<'a> {
        <Transfer<'a>>::recv(out, src)
    }
    implements!([] Transfer<'static> => Debug);
    implements!(['a] Transfer<'a> => Unpin);
    #[cfg(all(feature = "bare", not(any(feature = "cuda", feature = "ndarray"))))]
    implements!(['a] Transfer<'a> => Send + Sync + RefUnwindSafe);
}

mod view {
    use super::*;

    fn new<'a, T: Element>(elements: &'a [T], shape: &[usize]) -> Result<View<'a>> {
        <View<'a>>::new::<T>(elements, shape)
    }
    unsafe fn from_raw_parts<'a>(
        data: *const u8,
        dtype: DType,
        shape: &[usize],
        device: Device,
    ) -> Result<View<'a>> {
        unsafe { <View<'a>>::from_raw_parts(data, dtype, shape, device) }
    }
    implements!(['a] View<'a> => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
    implements!(['a] View<'a> => Clone + Debug);
}

mod view_mut {
    use super::*;

    fn new<'a, T: Element>(elements: &'a mut [T], shape: &[usize]) -> Result<ViewMut<'a>> {
        <ViewMut<'a>>::new::<T>(elements, shape)
    }
    unsafe fn from_raw_parts<'a>(
        data: *mut u8,
        dtype: DType,
        shape: &[usize],
        device: Device,
    ) -> Result<ViewMut<'a>> {
        unsafe { <ViewMut<'a>>::from_raw_parts(data, dtype, shape, device) }
    }
    implements!(['a] ViewMut<'a> => Send + Sync + Unpin + RefUnwindSafe + Debug);
}

mod work {
    use super::*;

    fn wait<B: Send>(this: Work<B>) -> Result<B> {
        <Work<B>>::wait(this)
    }
    fn wait_or_recover<B: Send>(this: Work<B>) -> std::result::Result<B, (Error, Option<B>)> {
        <Work<B>>::wait_or_recover(this)
    }
    fn is_done<B: Send>(this: &Work<B>) -> bool {
        <Work<B>>::is_done(this)
    }
    implements!([B: Send] Work<B> => Send);
    implements!([B: Send] Work<B> => Sync);
    implements!([B] Work<B> => Unpin + UnwindSafe + RefUnwindSafe + Future<Output = Result<B>> + Debug);
}

mod config {
    use super::*;

    fn new() -> Config {
        Config::new()
    }
    fn backend(this: Config, backend: BackendKind) -> Config {
        Config::backend(this, backend)
    }
    fn device(this: Config, device: Device) -> Config {
        Config::device(this, device)
    }
    fn timeout(this: Config, timeout: impl Into<Option<Duration>>) -> Config {
        Config::timeout(this, timeout)
    }
    fn reproducible(this: Config, reproducible: bool) -> Config {
        Config::reproducible(this, reproducible)
    }
    fn check(this: Config, check: bool) -> Config {
        Config::check(this, check)
    }
    fn sample_every(this: Config, calls: u64) -> Config {
        Config::sample_every(this, calls)
    }
    implements!([] Config => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
    implements!([] Config => Clone + Debug + Default + PartialEq);
}

mod selection {
    use super::*;

    fn why_not<'s>(this: &'s Selection, backend: BackendKind) -> Option<&'s str> {
        Selection::why_not(this, backend)
    }
    implements!([] Selection => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
    implements!([] Selection => Clone + Debug + Display);
}

mod local_communicator {
    use super::*;

    implements!([] AnyCommunicator => From<LocalCommunicator>);
    implements!([] LocalCommunicator => Send + Sync + Unpin + Clone + Debug);
    implements!([] LocalCommunicator => Communicator + TryFrom<AnyCommunicator, Error = Error>);
}

#[cfg(feature = "mpi")]
mod mpi_communicator {
    use super::*;

    fn wrap(communicator: &SimpleCommunicator, config: Config) -> Result<MpiCommunicator> {
        MpiCommunicator::wrap(communicator, config)
    }
    implements!([] AnyCommunicator => From<MpiCommunicator>);
    implements!([] MpiCommunicator => Send + Sync + Unpin + Clone + Debug);
    implements!([] MpiCommunicator => Communicator + TryFrom<AnyCommunicator, Error = Error>);
}

#[cfg(feature = "nccl")]
mod nccl_communicator {
    use super::*;

    implements!([] AnyCommunicator => From<NcclCommunicator>);
    implements!([] NcclCommunicator => Send + Sync + Unpin + Clone + Debug);
    implements!([] NcclCommunicator => Communicator + TryFrom<AnyCommunicator, Error = Error>);
}

mod functions_of_jittor {
    use super::*;

    fn all_reduce(
        comm: &impl Communicator,
        input: &(impl Buffer + ?Sized),
        op: ReduceOp,
    ) -> Result<Tensor> {
        comm_api::jittor::all_reduce(comm, input, op)
    }
    fn reduce(
        comm: &impl Communicator,
        input: &(impl Buffer + ?Sized),
        op: ReduceOp,
        root: usize,
    ) -> Result<Tensor> {
        comm_api::jittor::reduce(comm, input, op, root)
    }
    fn broadcast(
        comm: &impl Communicator,
        input: &(impl Buffer + ?Sized),
        root: usize,
    ) -> Result<Tensor> {
        comm_api::jittor::broadcast(comm, input, root)
    }
}

mod functions_of_comm_api {
    use super::*;

    fn init() -> Result<AnyCommunicator> {
        comm_api::init()
    }
    fn init_with(config: Config) -> Result<AnyCommunicator> {
        comm_api::init_with(config)
    }
    fn selection() -> Option<&'static Selection> {
        comm_api::selection()
    }
    fn launch<T: Send, E: From<Error> + Send>(
        ranks: usize,
        body: impl Fn(AnyCommunicator) -> std::result::Result<T, E> + Sync,
    ) -> std::result::Result<Vec<T>, E> {
        comm_api::launch::<T, E>(ranks, body)
    }
    fn launch_with<T: Send, E: From<Error> + Send>(
        config: Config,
        ranks: usize,
        body: impl Fn(AnyCommunicator) -> std::result::Result<T, E> + Sync,
    ) -> std::result::Result<Vec<T>, E> {
        comm_api::launch_with::<T, E>(config, ranks, body)
    }
}
