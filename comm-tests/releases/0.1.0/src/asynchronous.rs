//! `AsyncCommunicator`, through a program's own implementation of it, and `Work` as a future.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use comm_api::prelude::*;
use comm_api::{AsyncCommunicator, Result};

/// A new required method would break this.
struct Forwarder(Arc<dyn AsyncCommunicator>);

#[async_trait::async_trait]
impl AsyncCommunicator for Forwarder {
    fn group_rank(&self) -> usize {
        self.0.group_rank()
    }
    fn group_size(&self) -> usize {
        self.0.group_size()
    }
    async fn barrier_async(&self) -> Result<()> {
        self.0.barrier_async().await
    }
    async fn all_reduce_async(&self, data: Tensor, op: ReduceOp) -> Result<Tensor> {
        self.0.all_reduce_async(data, op).await
    }
    async fn broadcast_async(&self, data: Tensor, root: usize) -> Result<Tensor> {
        self.0.broadcast_async(data, root).await
    }
    async fn broadcast_tensor_async(&self, tensor: Option<Tensor>, root: usize) -> Result<Tensor> {
        self.0.broadcast_tensor_async(tensor, root).await
    }
    async fn all_gather_base_async(&self, out: Tensor, input: Tensor) -> Result<(Tensor, Tensor)> {
        self.0.all_gather_base_async(out, input).await
    }
    async fn reduce_scatter_base_async(
        &self,
        out: Tensor,
        input: Tensor,
        op: ReduceOp,
    ) -> Result<(Tensor, Tensor)> {
        self.0.reduce_scatter_base_async(out, input, op).await
    }
    async fn send_async(&self, input: Tensor, dst: usize) -> Result<Tensor> {
        self.0.send_async(input, dst).await
    }
    async fn recv_async(&self, out: Tensor, src: usize) -> Result<Tensor> {
        self.0.recv_async(out, src).await
    }
    async fn recv_tensor_async(&self, src: usize) -> Result<Tensor> {
        self.0.recv_tensor_async(src).await
    }
}

pub fn check(comm: &impl Communicator) -> Result<()> {
    block_on(async {
        assert_eq!(comm.start_all_reduce([2u8], ReduceOp::Prod).await?, [8]);
        let rank = comm.rank();
        let comm = Forwarder(Arc::new(comm.clone()));
        assert_eq!((comm.group_rank(), comm.group_size()), (rank, 3));
        let own = || Tensor::from_vec(vec![rank as i32 + 1], &[1]);
        let list = |tensor: Tensor| tensor.into_vec::<i32>();
        comm.barrier_async().await?;
        assert_eq!(list(comm.all_reduce_async(own()?, ReduceOp::Sum).await?)?, [6]);
        assert_eq!(list(comm.broadcast_async(own()?, 1).await?)?, [2]);
        assert_eq!(list(comm.broadcast_tensor_async(Some(own()?), 2).await?)?, [3]);
        let (all, _) = comm.all_gather_base_async(Tensor::zeros(DType::I32, &[3])?, own()?).await?;
        let (part, all) = comm.reduce_scatter_base_async(own()?, all, ReduceOp::Sum).await?;
        assert_eq!((list(all)?, list(part)?), (vec![1, 2, 3], vec![3 * rank as i32 + 3]));
        if rank == 2 {
            comm.send_async(comm.send_async(own()?, 0).await?, 0).await?;
        } else if rank == 0 {
            assert_eq!(list(comm.recv_async(own()?, 2).await?)?, [3]);
            assert_eq!(list(comm.recv_tensor_async(2).await?)?, [3]);
        }
        Ok(())
    })
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (Box::pin(future), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}
