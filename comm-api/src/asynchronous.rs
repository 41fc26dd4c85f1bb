//! The nonblocking (`start_*`) calls as an async trait, which works behind `dyn` and which users
//! can implement.

use std::pin::Pin;

use async_trait::async_trait;

use crate::{Communicator, Error, ErrorKind, ReduceOp, Result, Tensor};

/// The "Cancel safety" section of each kind of call.
macro_rules! cancel_safety {
    (receive) => {
        cancel_safety!("If the future is dropped, no message is lost: the next receive takes it.")
    };
    (send) => {
        cancel_safety!(
            "If the future is dropped, the message is still sent, so do not send it again. A failure that nobody \
             sees fails the job."
        )
    };
    (collective) => {
        cancel_safety!(
            "If the future is dropped, the call goes on and its result is lost. A failure that nobody sees fails \
             the job."
        )
    };
    ($rule:literal) => {
        concat!(
            "\n# Cancel safety\n\n",
            $rule,
            " To keep the call across a `select!`, [await `&mut future`](AsyncCommunicator#cancel-safety)."
        )
    };
}

/// The nonblocking (`start_*`) calls of [`Communicator`], on [`Tensor`]s, as a trait that a service
/// can hold behind `dyn` and implement itself, with `#[async_trait]`, for a mock or a wrapper. It
/// needs no particular executor.
///
/// Every `Communicator` implements this trait. On a `Communicator`, a call takes its place in the
/// order of calls when the method is called, not when the future is first polled. A send or a
/// collective also goes on if its future is dropped. So `join!`, `select!` and timeouts cannot put
/// the ranks out of step. Buffers come back in argument order.
///
/// In your own implementation, a provided method that you leave out fails with `Unsupported`.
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
///
/// # Cancel safety
///
/// The rules are those of [`Work`](crate::Work#cancel-safety). A dropped receive loses no message,
/// so it is safe to put a timeout on a receive. A dropped collective loses its result, so keep its
/// future across a `select!`:
///
/// ```
/// # use comm_api::{AsyncCommunicator, prelude::*};
/// # use std::time::Duration;
/// # comm_api::launch(2, |comm| {
/// # tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
/// let mut future = comm.all_reduce_async(Tensor::from_vec(vec![1u32], &[])?, ReduceOp::Sum);
/// let sum = loop {
///     tokio::select! {
///         sum = &mut future => break sum?,
///         () = tokio::time::sleep(Duration::from_secs(1)) => println!("still waiting"),
///     }
/// };
/// assert_eq!(sum.as_slice::<u32>()?, [2]);
/// # comm_api::Result::Ok(()) }) }).unwrap();
/// ```
#[async_trait]
pub trait AsyncCommunicator: Send + Sync {
    /// As [`Communicator::rank`]. The name differs so that both traits can be in scope.
    fn group_rank(&self) -> usize;

    /// As [`Communicator::size`].
    fn group_size(&self) -> usize;

    /// As [`Communicator::barrier`].
    #[doc = cancel_safety!(collective)]
    async fn barrier_async(&self) -> Result<()>;

    /// As [`Communicator::all_reduce`].
    #[doc = cancel_safety!(collective)]
    async fn all_reduce_async(&self, data: Tensor, op: ReduceOp) -> Result<Tensor>;

    /// As [`Communicator::broadcast`].
    #[doc = cancel_safety!(collective)]
    async fn broadcast_async(&self, data: Tensor, root: usize) -> Result<Tensor>;

    /// As [`Communicator::broadcast_tensor`].
    #[doc = cancel_safety!(collective)]
    async fn broadcast_tensor_async(&self, tensor: Option<Tensor>, root: usize) -> Result<Tensor>;

    /// As [`Communicator::all_gather_base`].
    #[doc = cancel_safety!(collective)]
    async fn all_gather_base_async(&self, out: Tensor, input: Tensor) -> Result<(Tensor, Tensor)>;

    /// As [`Communicator::reduce_scatter_base`].
    #[doc = cancel_safety!(collective)]
    async fn reduce_scatter_base_async(
        &self,
        out: Tensor,
        input: Tensor,
        op: ReduceOp,
    ) -> Result<(Tensor, Tensor)>;

    /// As [`Communicator::send`].
    #[doc = cancel_safety!(send)]
    async fn send_async(&self, input: Tensor, dst: usize) -> Result<Tensor>;

    /// As [`Communicator::recv`].
    #[doc = cancel_safety!(receive)]
    async fn recv_async(&self, out: Tensor, src: usize) -> Result<Tensor>;

    /// As [`Communicator::recv_tensor`].
    #[doc = cancel_safety!(receive)]
    async fn recv_tensor_async(&self, src: usize) -> Result<Tensor>;

    /// As [`Communicator::start_all_reduce_into`].
    #[doc = cancel_safety!(collective)]
    async fn all_reduce_into_async(
        &self,
        out: Tensor,
        input: Tensor,
        op: ReduceOp,
    ) -> Result<(Tensor, Tensor)> {
        unsupported("all_reduce_into_async", (out, input, op))
    }

    /// As [`Communicator::start_reduce`].
    #[doc = cancel_safety!(collective)]
    async fn reduce_async(&self, data: Tensor, op: ReduceOp, root: usize) -> Result<Tensor> {
        unsupported("reduce_async", (data, op, root))
    }

    /// As [`Communicator::start_scan`].
    #[doc = cancel_safety!(collective)]
    async fn scan_async(&self, data: Tensor, op: ReduceOp) -> Result<Tensor> {
        unsupported("scan_async", (data, op))
    }

    /// As [`Communicator::start_exclusive_scan`].
    #[doc = cancel_safety!(collective)]
    async fn exclusive_scan_async(&self, data: Tensor, op: ReduceOp) -> Result<Tensor> {
        unsupported("exclusive_scan_async", (data, op))
    }

    /// As [`Communicator::start_all_gather_in_place`].
    #[doc = cancel_safety!(collective)]
    async fn all_gather_in_place_async(&self, data: Tensor) -> Result<Tensor> {
        unsupported("all_gather_in_place_async", data)
    }

    /// As [`Communicator::start_gather`].
    #[doc = cancel_safety!(collective)]
    async fn gather_async(
        &self,
        out: Tensor,
        input: Tensor,
        root: usize,
    ) -> Result<(Tensor, Tensor)> {
        unsupported("gather_async", (out, input, root))
    }

    /// As [`Communicator::start_scatter`].
    #[doc = cancel_safety!(collective)]
    async fn scatter_async(
        &self,
        out: Tensor,
        input: Tensor,
        root: usize,
    ) -> Result<(Tensor, Tensor)> {
        unsupported("scatter_async", (out, input, root))
    }

    /// As [`Communicator::start_all_to_all`].
    #[doc = cancel_safety!(collective)]
    async fn all_to_all_async(&self, out: Tensor, input: Tensor) -> Result<(Tensor, Tensor)> {
        unsupported("all_to_all_async", (out, input))
    }

    /// As [`Communicator::start_all_gather_cat`].
    #[doc = cancel_safety!(collective)]
    async fn all_gather_cat_async(&self, input: Tensor, dim: usize) -> Result<(Joined, Tensor)> {
        unsupported("all_gather_cat_async", (input, dim))
    }

    /// As [`Communicator::start_gather_cat`].
    #[doc = cancel_safety!(collective)]
    async fn gather_cat_async(
        &self,
        input: Tensor,
        dim: usize,
        root: usize,
    ) -> Result<(Option<Joined>, Tensor)> {
        unsupported("gather_cat_async", (input, dim, root))
    }

    /// As [`Communicator::start_scatter_split`].
    #[doc = cancel_safety!(collective)]
    async fn scatter_split_async(
        &self,
        input: Tensor,
        dim: usize,
        sizes: Vec<usize>,
        root: usize,
    ) -> Result<(Tensor, Tensor)> {
        unsupported("scatter_split_async", (input, dim, sizes, root))
    }

    /// As [`Communicator::start_reduce_scatter_split`].
    #[doc = cancel_safety!(collective)]
    async fn reduce_scatter_split_async(
        &self,
        input: Tensor,
        dim: usize,
        sizes: Vec<usize>,
        op: ReduceOp,
    ) -> Result<(Tensor, Tensor)> {
        unsupported("reduce_scatter_split_async", (input, dim, sizes, op))
    }

    /// As [`Communicator::start_all_to_all_split`].
    #[doc = cancel_safety!(collective)]
    async fn all_to_all_split_async(
        &self,
        input: Tensor,
        sizes: Vec<usize>,
    ) -> Result<(Joined, Tensor)> {
        unsupported("all_to_all_split_async", (input, sizes))
    }

    /// As [`Communicator::start_all_to_all_split_into`].
    #[doc = cancel_safety!(collective)]
    async fn all_to_all_split_into_async(
        &self,
        out: Tensor,
        input: Tensor,
        sizes: Vec<usize>,
    ) -> Result<(Vec<usize>, Tensor, Tensor)> {
        unsupported("all_to_all_split_into_async", (out, input, sizes))
    }
}

/// The parts from every rank, and their lengths.
type Joined = (Tensor, Vec<usize>);

fn unsupported<T>(name: &str, _arguments: impl Sized) -> Result<T> {
    let cause = format!("this `AsyncCommunicator` does not implement `{name}`");
    Err(Error::new(ErrorKind::Unsupported, cause))
}

type Boxed<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// Implements methods that start their call at once. The body of an `#[async_trait]` method would
/// run only when its future is first polled, so this macro writes out the signatures that
/// `#[async_trait]` would generate. An argument that is marked `as &` is passed to the `start_*`
/// method by reference.
macro_rules! started_at_the_call {
    ($($name:ident = $start:ident($($argument:ident: $type:ty $(as $borrow:tt)?),*)
        -> $output:ty;)*) => {$(
        fn $name<'this, 'future>(&'this self, $($argument: $type),*) -> Boxed<'future, $output>
        where
            'this: 'future,
            Self: 'future,
        {
            Box::pin(self.$start($($($borrow)? $argument),*))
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
        all_reduce_into_async =
            start_all_reduce_into(out: Tensor, input: Tensor, op: ReduceOp) -> (Tensor, Tensor);
        reduce_async = start_reduce(data: Tensor, op: ReduceOp, root: usize) -> Tensor;
        scan_async = start_scan(data: Tensor, op: ReduceOp) -> Tensor;
        exclusive_scan_async = start_exclusive_scan(data: Tensor, op: ReduceOp) -> Tensor;
        all_gather_in_place_async = start_all_gather_in_place(data: Tensor) -> Tensor;
        gather_async = start_gather(out: Tensor, input: Tensor, root: usize) -> (Tensor, Tensor);
        scatter_async = start_scatter(out: Tensor, input: Tensor, root: usize) -> (Tensor, Tensor);
        all_to_all_async = start_all_to_all(out: Tensor, input: Tensor) -> (Tensor, Tensor);
        all_gather_cat_async = start_all_gather_cat(input: Tensor, dim: usize) -> (Joined, Tensor);
        gather_cat_async =
            start_gather_cat(input: Tensor, dim: usize, root: usize) -> (Option<Joined>, Tensor);
        scatter_split_async =
            start_scatter_split(input: Tensor, dim: usize, sizes: Vec<usize> as &, root: usize)
            -> (Tensor, Tensor);
        reduce_scatter_split_async =
            start_reduce_scatter_split(input: Tensor, dim: usize, sizes: Vec<usize> as &, op: ReduceOp)
            -> (Tensor, Tensor);
        all_to_all_split_async =
            start_all_to_all_split(input: Tensor, sizes: Vec<usize> as &) -> (Joined, Tensor);
        all_to_all_split_into_async =
            start_all_to_all_split_into(out: Tensor, input: Tensor, sizes: Vec<usize> as &)
            -> (Vec<usize>, Tensor, Tensor);
        send_async = start_send(input: Tensor, dst: usize) -> Tensor;
        recv_async = start_recv(out: Tensor, src: usize) -> Tensor;
        recv_tensor_async = start_recv_tensor(src: usize) -> Tensor;
    }
}
