//! `AsyncCommunicator`, and `Work` as a future, under tokio.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use comm_api::prelude::*;
use comm_api::{AsyncCommunicator, ErrorKind, Result};
use tokio::runtime::Builder;

use crate::on_threads;

/// Runs `body` for each rank as a task of one runtime. With one thread for all of them, a call that
/// blocked would never let the other ranks make theirs.
fn as_tasks<F>(ranks: usize, threads: usize, body: impl Fn(AnyCommunicator) -> F + Sync)
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let runtime =
        Builder::new_multi_thread().worker_threads(threads).enable_time().build().unwrap();
    on_threads(ranks, |comm| {
        let task = runtime.spawn(body(comm));
        let limited = async { tokio::time::timeout(Duration::from_secs(60), task).await };
        runtime.block_on(limited).expect("the task was never woken").unwrap()
    });
}

fn tensor(values: &[i32]) -> Tensor {
    Tensor::from_vec(values.to_vec(), &[values.len()]).unwrap()
}

fn values(tensor: Tensor) -> Vec<i32> {
    tensor.into_vec().unwrap()
}

async fn every_call(comm: Arc<dyn AsyncCommunicator>) -> Result<()> {
    let rank = comm.group_rank() as i32;
    assert_eq!(comm.group_size(), 3);
    comm.barrier_async().await?;
    assert_eq!(values(comm.all_reduce_async(tensor(&[rank, 2]), ReduceOp::Sum).await?), [3, 6]);
    assert_eq!(values(comm.broadcast_async(tensor(&[rank]), 2).await?), [2]);
    let given = (rank == 1).then(|| tensor(&[4, 5]));
    assert_eq!(values(comm.broadcast_tensor_async(given, 1).await?), [4, 5]);

    let (out, input) = comm.all_gather_base_async(tensor(&[9; 3]), tensor(&[rank])).await?;
    assert_eq!((values(out), values(input)), (vec![0, 1, 2], vec![rank]));
    let (out, input) =
        comm.reduce_scatter_base_async(tensor(&[9]), tensor(&[0, 1, 2]), ReduceOp::Sum).await?;
    assert_eq!((values(out), values(input)), (vec![3 * rank], vec![0, 1, 2]));

    match rank {
        0 => assert_eq!(values(comm.recv_async(tensor(&[0]), 2).await?), [7]),
        1 => assert_eq!(values(comm.recv_tensor_async(2).await?), [8, 9]),
        _ => {
            assert_eq!(values(comm.send_async(tensor(&[7]), 0).await?), [7]);
            comm.send_async(tensor(&[8, 9]), 1).await?;
        }
    }
    let error = comm.broadcast_async(tensor(&[0]), rank as usize).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Mismatch);
    Ok(())
}

#[test]
fn every_call_works_behind_dyn() {
    for threads in [1, 2] {
        as_tasks(3, threads, |comm| every_call(Arc::new(comm)));
    }
}

/// The methods that an implementation may leave out.
async fn provided_calls(comm: Arc<dyn AsyncCommunicator>) -> Result<()> {
    let (rank, sum, blank) = (comm.group_rank(), ReduceOp::Sum, |len| tensor(&vec![9; len]));
    let (own, pair) = (|| tensor(&[[3, 5][rank]]), || tensor(&[[1, 2], [3, 4]][rank]));
    let found = [
        comm.all_reduce_into_async(blank(1), own(), sum).await?.0,
        comm.reduce_async(own(), sum, 0).await?,
        comm.scan_async(own(), sum).await?,
        comm.exclusive_scan_async(own(), sum).await?,
        comm.all_gather_in_place_async(pair()).await?,
        comm.gather_async(blank(2), own(), 1).await?.0,
        comm.scatter_async(blank(1), pair(), 1).await?.0,
        comm.all_to_all_async(blank(2), pair()).await?.0,
        comm.all_gather_cat_async(own(), 0).await?.0.0,
        comm.gather_cat_async(own(), 0, 1).await?.0.map_or(blank(0), |(all, _)| all),
        comm.scatter_split_async(pair(), 0, vec![0, 2], 1).await?.0,
        comm.reduce_scatter_split_async(pair(), 0, vec![2, 0], sum).await?.0,
        comm.all_to_all_split_async(own(), vec![1, 0]).await?.0.0,
        comm.all_to_all_split_into_async(blank(3), own(), vec![0, 1]).await?.1,
    ];
    let expected: [[&[i32]; 2]; 14] = [
        [&[8], &[8]],
        [&[8], &[5]],
        [&[3], &[8]],
        [&[0], &[3]],
        [&[1, 4], &[1, 4]],
        [&[9, 9], &[3, 5]],
        [&[3], &[4]],
        [&[1, 3], &[2, 4]],
        [&[3, 5], &[3, 5]],
        [&[], &[3, 5]],
        [&[], &[3, 4]],
        [&[4, 6], &[]],
        [&[3, 5], &[]],
        [&[9, 9, 9], &[3, 5, 9]],
    ];
    assert_eq!(found.map(values), expected.map(|ranks| ranks[rank]));
    Ok(())
}

#[test]
fn provided_calls_work_on_a_communicator_and_fail_where_left_out() {
    as_tasks(2, 1, |comm| async {
        let error = provided_calls(Arc::new(Wrapper(comm.clone()))).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("all_reduce_into_async"), "{error}");
        provided_calls(Arc::new(comm)).await
    });
}

#[test]
fn a_call_starts_before_it_is_polled() {
    as_tasks(2, 1, |comm| async move {
        let start = |value| comm.all_reduce_async(tensor(&[value]), ReduceOp::Sum);
        let (first, second, third) = (start(1), start(10), start(100));
        if comm.rank() == 0 {
            drop(first);
            assert_eq!((values(third.await?), values(second.await?)), (vec![200], vec![20]));
        } else {
            let (first, second, third) = tokio::try_join!(first, second, third)?;
            assert_eq!([first, second, third].map(values), [[2], [20], [200]]);
        }
        Ok(())
    });
}

#[test]
fn a_call_outlives_a_timeout_and_can_move_to_another_task() {
    as_tasks(2, 2, |comm| async move {
        let side = tokio::task::block_in_place(|| comm.duplicate())?;
        if comm.rank() == 1 {
            side.barrier_async().await?;
            return comm.start_send([5u8], 0).await.map(drop);
        }
        let mut work = comm.start_recv([0u8], 1);
        assert!(tokio::time::timeout(Duration::from_millis(5), &mut work).await.is_err());
        let moved = tokio::spawn(work);
        side.barrier_async().await?;
        assert_eq!(moved.await.unwrap()?, [5]);
        Ok(())
    });
}

/// A user's own implementation.
struct Wrapper(AnyCommunicator);

#[async_trait]
impl AsyncCommunicator for Wrapper {
    fn group_rank(&self) -> usize {
        self.0.rank()
    }

    fn group_size(&self) -> usize {
        self.0.size()
    }

    async fn barrier_async(&self) -> Result<()> {
        self.0.start_barrier().await
    }

    async fn all_reduce_async(&self, data: Tensor, op: ReduceOp) -> Result<Tensor> {
        self.0.start_all_reduce(data, op).await
    }

    async fn broadcast_async(&self, data: Tensor, root: usize) -> Result<Tensor> {
        self.0.start_broadcast(data, root).await
    }

    async fn broadcast_tensor_async(&self, tensor: Option<Tensor>, root: usize) -> Result<Tensor> {
        self.0.start_broadcast_tensor(tensor, root).await
    }

    async fn all_gather_base_async(&self, out: Tensor, input: Tensor) -> Result<(Tensor, Tensor)> {
        self.0.start_all_gather_base(out, input).await
    }

    async fn reduce_scatter_base_async(
        &self,
        out: Tensor,
        input: Tensor,
        op: ReduceOp,
    ) -> Result<(Tensor, Tensor)> {
        self.0.start_reduce_scatter_base(out, input, op).await
    }

    async fn send_async(&self, input: Tensor, dst: usize) -> Result<Tensor> {
        self.0.start_send(input, dst).await
    }

    async fn recv_async(&self, out: Tensor, src: usize) -> Result<Tensor> {
        self.0.start_recv(out, src).await
    }

    async fn recv_tensor_async(&self, src: usize) -> Result<Tensor> {
        self.0.start_recv_tensor(src).await
    }
}

#[test]
fn users_can_implement_the_trait() {
    as_tasks(3, 1, |comm| every_call(Arc::new(Wrapper(comm))));
}
