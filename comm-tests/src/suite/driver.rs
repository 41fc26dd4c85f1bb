//! Makes the calls that an [`Operation`] stands for.

use comm_api::prelude::*;
use comm_api::{Collective, Device, Result, Transfer, jittor};

use crate::reference::array::{Array, with_element};
use crate::reference::operation::Operation;

/// What one rank got.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    /// Its output buffer after the call, or the tensor that the call returned.
    pub array: Array,
    /// The sizes that an uneven operation returned.
    pub sizes: Vec<usize>,
}

impl From<Array> for Output {
    fn from(array: Array) -> Self {
        Self { array, sizes: Vec::new() }
    }
}

/// One rank's buffers for a call.
#[derive(Debug)]
pub struct Buffers {
    /// What the call reads.
    pub input: Tensor,
    /// What it writes, works on in place, or replaces with the tensor that it returns.
    pub out: Tensor,
}

impl Buffers {
    /// The buffers on `device` that this rank needs for `operation`.
    pub fn new(
        comm: &impl Communicator,
        operation: &Operation,
        input: &Array,
        device: Device,
    ) -> Result<Self> {
        let out = operation.initial_output(input, comm.rank(), comm.size());
        Ok(Self { input: input.to_tensor(device)?, out: out.to_tensor(device)? })
    }
}

/// Makes the blocking call. The buffers remain, even after an error.
pub fn call(
    comm: &impl Communicator,
    operation: &Operation,
    Buffers { input, out }: &mut Buffers,
) -> Result<Output> {
    let (rank, ranks, mut sizes) = (comm.rank(), comm.size(), Vec::new());
    let input = &*input;
    match *operation {
        Operation::Barrier => comm.barrier()?,
        Operation::AllReduce(op) => comm.all_reduce(out, op)?,
        Operation::AllReduceInto(op) => comm.all_reduce_into(out, input, op)?,
        Operation::Reduce { op, root } => comm.reduce(out, op, root)?,
        Operation::ReduceScatterBase(op) => comm.reduce_scatter_base(out, input, op)?,
        Operation::ReduceScatterSplit { op, dim, ref sizes } => {
            *out = comm.reduce_scatter_split(input, dim, sizes, op)?;
        }
        Operation::Broadcast { root } => comm.broadcast(out, root)?,
        Operation::BroadcastTensor { root } => {
            *out = comm.broadcast_tensor((rank == root).then(|| input.clone()), root)?;
        }
        Operation::BroadcastVec { root } => with_element!(out.dtype(), T => {
            let mut elements = out.to_vec::<T>()?;
            comm.broadcast_vec(&mut elements, root)?;
            *out = Array::of_dtype(input.dtype(), &elements).to_tensor(input.device())?;
        }),
        Operation::AllGatherBase => comm.all_gather_base(out, input)?,
        Operation::AllGatherInPlace => comm.all_gather_in_place(out)?,
        Operation::AllGatherCat { dim } => (*out, sizes) = comm.all_gather_cat(input, dim)?,
        Operation::Gather { root } => comm.gather(out, input, root)?,
        Operation::Scatter { root } => comm.scatter(out, input, root)?,
        Operation::AllToAll => comm.all_to_all(out, input)?,
        Operation::AllToAllSplit { sizes: ref rows } => {
            (*out, sizes) = comm.all_to_all_split(input, &rows[rank])?;
        }
        Operation::AllToAllSplitInto { sizes: ref rows, .. } => {
            sizes = comm.all_to_all_split_into(out, input, &rows[rank])?;
        }
        Operation::GatherCat { dim, root } => {
            if let Some(gathered) = comm.gather_cat(input, dim, root)? {
                (*out, sizes) = gathered;
            }
        }
        Operation::ScatterSplit { dim, ref sizes, root } => {
            *out = comm.scatter_split(input, dim, sizes, root)?;
        }
        Operation::Scan(op) => comm.scan(out, op)?,
        Operation::ExclusiveScan(op) => comm.exclusive_scan(out, op)?,
        Operation::Send | Operation::RecvTensor => {
            match rank.checked_sub(1) {
                Some(src) if *operation == Operation::Send => comm.recv(out, src)?,
                Some(src) => *out = comm.recv_tensor(src)?,
                None => {}
            }
            if rank + 1 < ranks {
                comm.send(input, rank + 1)?;
            }
        }
        Operation::SendRecv { shift } => {
            let (src, dst) = ((rank + ranks - shift % ranks) % ranks, (rank + shift) % ranks);
            comm.send_recv(out, src, input, dst)?;
        }
        Operation::Exchange => *out = exchange_parts(comm, out, input)?,
        Operation::JittorAllReduce(op) => *out = jittor::all_reduce(comm, input, op)?,
        Operation::JittorReduce { op, root } => *out = jittor::reduce(comm, input, op, root)?,
        Operation::JittorBroadcast { root } => *out = jittor::broadcast(comm, input, root)?,
    }
    Ok(Output { array: Array::from_tensor(out)?, sizes })
}

/// The call as an entry of a list. The operation must [be able to be one](Operation::can_coalesce).
pub fn entry<'a>(operation: &Operation, Buffers { input, out }: &'a mut Buffers) -> Collective<'a> {
    match *operation {
        Operation::AllReduce(op) => Collective::all_reduce(out, op),
        Operation::AllReduceInto(op) => Collective::all_reduce_into(out, input, op),
        Operation::Reduce { op, root } => Collective::reduce(out, op, root),
        Operation::ReduceScatterBase(op) => Collective::reduce_scatter_base(out, input, op),
        Operation::Broadcast { root } => Collective::broadcast(out, root),
        Operation::AllGatherBase => Collective::all_gather_base(out, input),
        Operation::AllGatherInPlace => Collective::all_gather_in_place(out),
        Operation::Gather { root } => Collective::gather(out, input, root),
        Operation::Scatter { root } => Collective::scatter(out, input, root),
        Operation::AllToAll => Collective::all_to_all(out, input),
        _ => panic!("{} cannot be coalesced", operation.name()),
    }
}

/// Sends each rank its part of `input` and receives its part of `out`, all at once.
fn exchange_parts(comm: &impl Communicator, out: &Tensor, input: &Tensor) -> Result<Tensor> {
    let parts = |whole: &Tensor| -> Result<Vec<Tensor>> {
        let array = Array::from_tensor(whole)?;
        (0..comm.size()).map(|at| array.part(at, comm.size()).to_tensor(whole.device())).collect()
    };
    let (sent, mut received) = (parts(input)?, parts(out)?);
    let sends = sent.iter().enumerate().map(|(dst, part)| Transfer::send(part, dst));
    let receives = received.iter_mut().enumerate().map(|(src, part)| Transfer::recv(part, src));
    comm.exchange(sends.chain(receives.rev()))?;
    let received: Vec<_> = received.iter().map(Array::from_tensor).collect::<Result<_>>()?;
    Array::concat(&received, 0).to_tensor(out.device())
}

/// The output buffer of a started call, and the sizes that an uneven one returned.
pub type Finished = (Tensor, Vec<usize>);

/// An operation in flight. If it is dropped, the operation still runs.
pub struct Started(Box<dyn FnOnce() -> Result<Finished> + Send>);

impl Started {
    /// Waits for it.
    pub fn wait(self) -> Result<Finished> {
        self.0()
    }
}

/// A receive that takes its message even if it is dropped, so that the ranks stay in step.
struct Receive(Option<Work<Tensor>>);

impl Receive {
    fn started(work: Work<Tensor>) -> Started {
        let mut receive = Self(Some(work));
        Started(Box::new(move || Ok((receive.wait()?, Vec::new()))))
    }

    fn wait(&mut self) -> Result<Tensor> {
        self.0.take().expect("one wait").wait()
    }
}

impl Drop for Receive {
    fn drop(&mut self) {
        if let Some(work) = self.0.take() {
            work.detach();
        }
    }
}

/// Makes the `start_*` call. The operation must [have one](Operation::can_start).
pub fn start(comm: &impl Communicator, operation: &Operation, buffers: Buffers) -> Started {
    fn then<B: Send + 'static>(
        work: Work<B>,
        output: impl FnOnce(B) -> Tensor + Send + 'static,
    ) -> Started {
        with_sizes(work, |result| (output(result), Vec::new()))
    }
    fn with_sizes<B: Send + 'static>(
        work: Work<B>,
        output: impl FnOnce(B) -> Finished + Send + 'static,
    ) -> Started {
        Started(Box::new(|| work.wait().map(output)))
    }
    let (Buffers { input, out }, rank) = (buffers, comm.rank());
    match *operation {
        Operation::Barrier => then(comm.start_barrier(), |()| out),
        Operation::AllReduce(op) => then(comm.start_all_reduce(out, op), |data| data),
        Operation::Broadcast { root } => then(comm.start_broadcast(out, root), |data| data),
        Operation::BroadcastTensor { root } => {
            then(comm.start_broadcast_tensor((rank == root).then_some(input), root), |data| data)
        }
        Operation::AllGatherBase => then(comm.start_all_gather_base(out, input), |(out, _)| out),
        Operation::ReduceScatterBase(op) => {
            then(comm.start_reduce_scatter_base(out, input, op), |(out, _)| out)
        }
        Operation::AllReduceInto(op) => {
            then(comm.start_all_reduce_into(out, input, op), |(o, _)| o)
        }
        Operation::Reduce { op, root } => then(comm.start_reduce(out, op, root), |data| data),
        Operation::Scan(op) => then(comm.start_scan(out, op), |data| data),
        Operation::ExclusiveScan(op) => then(comm.start_exclusive_scan(out, op), |data| data),
        Operation::AllGatherInPlace => then(comm.start_all_gather_in_place(out), |data| data),
        Operation::Gather { root } => then(comm.start_gather(out, input, root), |(out, _)| out),
        Operation::Scatter { root } => then(comm.start_scatter(out, input, root), |(out, _)| out),
        Operation::AllToAll => then(comm.start_all_to_all(out, input), |(out, _)| out),
        Operation::BroadcastVec { root } => with_element!(out.dtype(), T => {
            let work = out.to_vec::<T>().map(|elements| comm.start_broadcast_vec(elements, root));
            Started(Box::new(move || {
                let array = Array::of_dtype(out.dtype(), &work?.wait()?);
                Ok((array.to_tensor(out.device())?, Vec::new()))
            }))
        }),
        Operation::AllGatherCat { dim } => {
            with_sizes(comm.start_all_gather_cat(input, dim), |(result, _)| result)
        }
        Operation::GatherCat { dim, root } => {
            let work = comm.start_gather_cat(input, dim, root);
            with_sizes(work, |(result, _)| result.unwrap_or((out, Vec::new())))
        }
        Operation::ScatterSplit { dim, ref sizes, root } => {
            then(comm.start_scatter_split(input, dim, sizes, root), |(piece, _)| piece)
        }
        Operation::ReduceScatterSplit { op, dim, ref sizes } => {
            then(comm.start_reduce_scatter_split(input, dim, sizes, op), |(piece, _)| piece)
        }
        Operation::AllToAllSplit { ref sizes } => {
            with_sizes(comm.start_all_to_all_split(input, &sizes[rank]), |(result, _)| result)
        }
        Operation::AllToAllSplitInto { ref sizes, .. } => {
            let work = comm.start_all_to_all_split_into(out, input, &sizes[rank]);
            with_sizes(work, |(sizes, out, _)| (out, sizes))
        }
        Operation::Send | Operation::RecvTensor => {
            let receive = match rank.checked_sub(1) {
                Some(src) if *operation == Operation::Send => {
                    Receive::started(comm.start_recv(out, src))
                }
                Some(src) => Receive::started(comm.start_recv_tensor(src)),
                None => Started(Box::new(|| Ok((out, Vec::new())))),
            };
            let send = (rank + 1 < comm.size()).then(|| comm.start_send(input, rank + 1));
            Started(Box::new(|| send.map(Work::wait).transpose().and(receive.wait())))
        }
        _ => panic!("{} has no started form", operation.name()),
    }
}
