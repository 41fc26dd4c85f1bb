//! The open, `dyn`-usable form of the started calls.

use std::pin::Pin;

use async_trait::async_trait;

use crate::{Communicator, ReduceOp, Result, Tensor};

/// The started calls of [`Communicator`], on [`Tensor`]s, as a trait that a service can hold behind
/// `dyn` and implement itself, with `#[async_trait]`, for a mock or a wrapper. It needs no particular
/// executor.
///
/// Every `Communicator` implements it. There a call takes its place in the order when it is made, not
/// when its future is first polled, and dropping the future cancels nothing. So `join!`, `select!`
/// and timeouts cannot put the ranks out of step. Buffers come back in argument order.
///
/// ```
/// use comm_api::{AsyncCommunicator, prelude::*};
///
/// async fn mean(comm: &dyn AsyncCommunicator, value: f32) -> comm_api::Result<f32> {
///     let tensor = Tensor::from_vec(vec![value], &[])?;
///     Ok(comm.all_reduce_async(tensor, ReduceOp::Avg).await?.as_slice()?[0])
/// }
///
/// let means = comm_api::launch(2, |comm| {
///     let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
///     runtime.block_on(mean(&comm, comm.rank() as f32))
/// })?;
/// assert_eq!(means, [0.5, 0.5]);
/// # comm_api::Result::Ok(())
/// ```
#[async_trait]
pub trait AsyncCommunicator: Send + Sync {
    /// As [`Communicator::rank`]. The name differs so that both traits can be in scope.
    fn group_rank(&self) -> usize;

    /// As [`Communicator::size`].
    fn group_size(&self) -> usize;

    /// As [`Communicator::barrier`].
    async fn barrier_async(&self) -> Result<()>;

    /// As [`Communicator::all_reduce`].
    async fn all_reduce_async(&self, data: Tensor, op: ReduceOp) -> Result<Tensor>;

    /// As [`Communicator::broadcast`].
    async fn broadcast_async(&self, data: Tensor, root: usize) -> Result<Tensor>;

    /// As [`Communicator::broadcast_tensor`].
    async fn broadcast_tensor_async(&self, tensor: Option<Tensor>, root: usize) -> Result<Tensor>;

    /// As [`Communicator::all_gather_base`].
    async fn all_gather_base_async(&self, out: Tensor, input: Tensor) -> Result<(Tensor, Tensor)>;

    /// As [`Communicator::reduce_scatter_base`].
    async fn reduce_scatter_base_async(
        &self,
        out: Tensor,
        input: Tensor,
        op: ReduceOp,
    ) -> Result<(Tensor, Tensor)>;

    /// As [`Communicator::send`].
    async fn send_async(&self, input: Tensor, dst: usize) -> Result<Tensor>;

    /// As [`Communicator::recv`].
    async fn recv_async(&self, out: Tensor, src: usize) -> Result<Tensor>;

    /// As [`Communicator::recv_tensor`].
    async fn recv_tensor_async(&self, src: usize) -> Result<Tensor>;
}

type Boxed<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// Writes out the signatures that `#[async_trait]` would, since its bodies run only once polled.
macro_rules! started_at_the_call {
    ($($name:ident = $start:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        fn $name<'this, 'future>(&'this self, $($argument: $type),*) -> Boxed<'future, $output>
        where
            'this: 'future,
            Self: 'future,
        {
            Box::pin(self.$start($($argument),*))
        }
    )*};
}

impl<C: Communicator> AsyncCommunicator for C {
    fn group_rank(&self) -> usize {
        self.rank()
    }

    fn group_size(&self) -> usize {
        self.size()
    }

    started_at_the_call! {
        barrier_async = start_barrier() -> ();
        all_reduce_async = start_all_reduce(data: Tensor, op: ReduceOp) -> Tensor;
        broadcast_async = start_broadcast(data: Tensor, root: usize) -> Tensor;
        broadcast_tensor_async =
            start_broadcast_tensor(tensor: Option<Tensor>, root: usize) -> Tensor;
        all_gather_base_async =
            start_all_gather_base(out: Tensor, input: Tensor) -> (Tensor, Tensor);
        reduce_scatter_base_async =
            start_reduce_scatter_base(out: Tensor, input: Tensor, op: ReduceOp) -> (Tensor, Tensor);
        send_async = start_send(input: Tensor, dst: usize) -> Tensor;
        recv_async = start_recv(out: Tensor, src: usize) -> Tensor;
        recv_tensor_async = start_recv_tensor(src: usize) -> Tensor;
    }
}
