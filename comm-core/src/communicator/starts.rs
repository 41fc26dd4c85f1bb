//! Every started call, once: a scope's are public, and the communicator's are these with no scope.

#[cfg(doc)]
use super::Communicator;
use super::scope::{Scope, Scoped};
use crate::base::{Plain, ReduceOp};
use crate::buffer::{Buffer, BufferMut, Tensor};
use crate::message::Lent;
use crate::record::Operation;
use crate::session::{Collective, Prefix};

/// An exchange's receives and sends, each with its peer.
pub(super) type Lists<O, I> = (Vec<(O, usize)>, Vec<(I, usize)>);

impl<'scope> Scope<'scope, '_> {
    /// As [`Communicator::start_send`].
    pub fn start_send<B: Buffer + Send + 'scope>(&self, input: B, dst: usize) -> Scoped<'scope, B> {
        let intent = self.handle.message(Operation::Send, None, Some(dst));
        self.start_transfers(
            intent,
            input,
            |input| Ok(vec![Lent::send(input, dst)?]),
            |input, _| input,
            None,
        )
    }

    /// As [`Communicator::start_recv`].
    pub fn start_recv<B: BufferMut + Send + 'scope>(
        &self,
        out: B,
        src: usize,
    ) -> Scoped<'scope, B> {
        let intent = self.handle.message(Operation::Recv, Some(src), None);
        self.start_transfers(
            intent,
            out,
            |out| Ok(vec![Lent::recv(out, Some(src))?]),
            |out, _| out,
            Some(|out, _| B::lend(out)),
        )
    }

    /// As [`Communicator::start_recv_any`].
    pub fn start_recv_any<B: BufferMut + Send + 'scope>(
        &self,
        out: B,
    ) -> Scoped<'scope, (B, usize)> {
        let intent = self.handle.message(Operation::Recv, None, None);
        self.start_transfers(
            intent,
            out,
            |out| Ok(vec![Lent::recv(out, None)?]),
            |out, got| (out, got.source),
            Some(|(out, _), _| B::lend(out)),
        )
    }

    /// As [`Communicator::start_recv_tensor`].
    pub fn start_recv_tensor(&self, src: usize) -> Scoped<'scope, Tensor> {
        let intent = self.handle.message(Operation::RecvTensor, Some(src), None);
        self.start_transfers(
            intent,
            (),
            |()| Ok(vec![Lent::RecvTensor(Some(src))]),
            |(), got| got.tensor(),
            Some(|tensor, _| tensor.lend()),
        )
    }

    /// As [`Communicator::start_recv_tensor_any`].
    pub fn start_recv_tensor_any(&self) -> Scoped<'scope, (Tensor, usize)> {
        let intent = self.handle.message(Operation::RecvTensor, None, None);
        self.start_transfers(
            intent,
            (),
            |()| Ok(vec![Lent::RecvTensor(None)]),
            |(), got| got.with_source(),
            Some(|(tensor, _), _| tensor.lend()),
        )
    }

    /// As [`Communicator::start_send_recv`].
    pub fn start_send_recv<O, I>(
        &self,
        out: O,
        src: usize,
        input: I,
        dst: usize,
    ) -> Scoped<'scope, (O, I)>
    where
        O: BufferMut + Send + 'scope,
        I: Buffer + Send + 'scope,
    {
        self.start_transfers(
            self.handle.message(Operation::SendRecv, Some(src), Some(dst)),
            (out, input),
            |(out, input)| Ok(vec![Lent::send(input, dst)?, Lent::recv(out, Some(src))?]),
            |buffers, _| buffers,
            Some(|(out, _), _| O::lend(out)),
        )
    }

    /// As [`Communicator::start_exchange`].
    pub fn start_exchange<O, I>(
        &self,
        receives: Vec<(O, usize)>,
        sends: Vec<(I, usize)>,
    ) -> Scoped<'scope, Lists<O, I>>
    where
        O: BufferMut + Send + 'scope,
        I: Buffer + Send + 'scope,
    {
        self.start_transfers(
            self.handle.message(Operation::Exchange, None, None),
            (receives, sends),
            |(receives, sends)| {
                let receives = receives.iter_mut().map(|(out, src)| Lent::recv(out, Some(*src)));
                receives.chain(sends.iter().map(|(input, dst)| Lent::send(input, *dst))).collect()
            },
            |buffers, _| buffers,
            Some(|(receives, _), position| O::lend(&receives[position].0)),
        )
    }

    /// As [`Communicator::start_barrier`].
    pub fn start_barrier(&self) -> Scoped<'scope, ()> {
        self.start(&[], Operation::Barrier.intent(), (), |s, ()| s.barrier())
    }

    /// As [`Communicator::start_all_reduce`].
    pub fn start_all_reduce<B: BufferMut + Send + 'scope>(
        &self,
        data: B,
        op: ReduceOp,
    ) -> Scoped<'scope, B> {
        let streams = [data.stream_for_calls()];
        let intent = Operation::AllReduce.intent().op(op);
        self.start(&streams, intent, data, move |s, data| s.all_reduce(data.lend_mut()?, op))
    }

    /// As [`Communicator::start_broadcast`].
    pub fn start_broadcast<B: BufferMut + Send + 'scope>(
        &self,
        data: B,
        root: usize,
    ) -> Scoped<'scope, B> {
        let streams = [data.stream_for_calls()];
        let intent = Operation::Broadcast.intent().root(root);
        self.start(&streams, intent, data, move |s, data| s.broadcast(data.lend_mut()?, root))
    }

    /// As [`Communicator::start_broadcast_tensor`].
    pub fn start_broadcast_tensor(
        &self,
        tensor: Option<Tensor>,
        root: usize,
    ) -> Scoped<'scope, Tensor> {
        let streams = [tensor.as_ref().and_then(Tensor::stream_for_calls)];
        self.start_with(
            &streams,
            Operation::BroadcastTensor.intent().root(root),
            tensor,
            move |s, slot| s.broadcast_tensor(slot, root).map(|tensor| *slot = Some(tensor)),
        )
    }

    /// As [`Communicator::start_all_gather_base`].
    pub fn start_all_gather_base<O, I>(&self, out: O, input: I) -> Scoped<'scope, (O, I)>
    where
        O: BufferMut + Send + 'scope,
        I: Buffer + Send + 'scope,
    {
        let streams = [out.stream_for_calls(), input.stream_for_calls()];
        self.start(&streams, Operation::AllGather.intent(), (out, input), |s, (out, input)| {
            s.all_gather(out.lend_mut()?, I::lend(input)?)
        })
    }

    /// As [`Communicator::start_reduce_scatter_base`].
    pub fn start_reduce_scatter_base<O, I>(
        &self,
        out: O,
        input: I,
        op: ReduceOp,
    ) -> Scoped<'scope, (O, I)>
    where
        O: BufferMut + Send + 'scope,
        I: Buffer + Send + 'scope,
    {
        let streams = [out.stream_for_calls(), input.stream_for_calls()];
        self.start(
            &streams,
            Operation::ReduceScatter.intent().op(op),
            (out, input),
            move |s, (out, input)| s.reduce_scatter(out.lend_mut()?, I::lend(input)?, op),
        )
    }

    /// As [`Communicator::start_all_reduce_into`].
    pub fn start_all_reduce_into<O, I>(
        &self,
        out: O,
        input: I,
        op: ReduceOp,
    ) -> Scoped<'scope, (O, I)>
    where
        O: BufferMut + Send + 'scope,
        I: Buffer + Send + 'scope,
    {
        let streams = [out.stream_for_calls(), input.stream_for_calls()];
        self.start(
            &streams,
            Operation::AllReduce.intent().op(op),
            (out, input),
            move |s, (out, input)| s.all_reduce_into(out.lend_mut()?, I::lend(input)?, op),
        )
    }

    /// As [`Communicator::start_reduce`].
    pub fn start_reduce<B: BufferMut + Send + 'scope>(
        &self,
        data: B,
        op: ReduceOp,
        root: usize,
    ) -> Scoped<'scope, B> {
        let streams = [data.stream_for_calls()];
        let intent = Operation::Reduce.intent().op(op).root(root);
        self.start(&streams, intent, data, move |s, data| s.reduce(data.lend_mut()?, op, root))
    }

    /// As [`Communicator::start_scan`].
    pub fn start_scan<B: BufferMut + Send + 'scope>(
        &self,
        data: B,
        op: ReduceOp,
    ) -> Scoped<'scope, B> {
        let streams = [data.stream_for_calls()];
        let intent = Operation::Scan.intent().op(op);
        self.start(&streams, intent, data, move |s, data| {
            s.scan(data.lend_mut()?, op, Prefix::Inclusive)
        })
    }

    /// As [`Communicator::start_exclusive_scan`].
    pub fn start_exclusive_scan<B: BufferMut + Send + 'scope>(
        &self,
        data: B,
        op: ReduceOp,
    ) -> Scoped<'scope, B> {
        let streams = [data.stream_for_calls()];
        let intent = Operation::ExclusiveScan.intent().op(op);
        self.start(&streams, intent, data, move |s, data| {
            s.scan(data.lend_mut()?, op, Prefix::Exclusive)
        })
    }

    /// As [`Communicator::start_broadcast_vec`].
    pub fn start_broadcast_vec<T: Plain + Send>(
        &self,
        data: Vec<T>,
        root: usize,
    ) -> Scoped<'scope, Vec<T>> {
        let intent = Operation::BroadcastVec.intent().root(root);
        self.start(&[], intent, data, move |s, data| s.broadcast_vec(data, root))
    }

    /// As [`Communicator::start_all_gather_in_place`].
    pub fn start_all_gather_in_place<B: BufferMut + Send + 'scope>(
        &self,
        data: B,
    ) -> Scoped<'scope, B> {
        let streams = [data.stream_for_calls()];
        let intent = Operation::AllGather.intent();
        self.start(&streams, intent, data, |s, data| s.all_gather_in_place(data.lend_mut()?))
    }

    /// As [`Communicator::start_gather`].
    pub fn start_gather<O, I>(&self, out: O, input: I, root: usize) -> Scoped<'scope, (O, I)>
    where
        O: BufferMut + Send + 'scope,
        I: Buffer + Send + 'scope,
    {
        let streams = [out.stream_for_calls(), input.stream_for_calls()];
        self.start(
            &streams,
            Operation::Gather.intent().root(root),
            (out, input),
            move |s, (out, input)| s.gather(out.lend_mut(), I::lend(input)?, root),
        )
    }

    /// As [`Communicator::start_scatter`].
    pub fn start_scatter<O, I>(&self, out: O, input: I, root: usize) -> Scoped<'scope, (O, I)>
    where
        O: BufferMut + Send + 'scope,
        I: Buffer + Send + 'scope,
    {
        let streams = [out.stream_for_calls(), input.stream_for_calls()];
        self.start(
            &streams,
            Operation::Scatter.intent().root(root),
            (out, input),
            move |s, (out, input)| s.scatter(out.lend_mut()?, I::lend(input), root),
        )
    }

    /// As [`Communicator::start_all_to_all`].
    pub fn start_all_to_all<O, I>(&self, out: O, input: I) -> Scoped<'scope, (O, I)>
    where
        O: BufferMut + Send + 'scope,
        I: Buffer + Send + 'scope,
    {
        let streams = [out.stream_for_calls(), input.stream_for_calls()];
        self.start(&streams, Operation::AllToAll.intent(), (out, input), |s, (out, input)| {
            s.all_to_all(out.lend_mut()?, I::lend(input)?)
        })
    }

    /// As [`Communicator::start_coalesce`].
    pub fn start_coalesce<B: Send + 'scope>(
        &self,
        buffers: B,
        list: impl FnOnce(&mut B) -> Vec<Collective<'_>> + Send + 'scope,
    ) -> Scoped<'scope, B> {
        let intent = Operation::Coalesce.intent();
        self.start(&[], intent, buffers, |s, buffers| {
            let list = s.make_list(|| list(buffers))?;
            s.coalesce(list)
        })
    }

    /// As [`Communicator::start_all_gather_cat`].
    pub fn start_all_gather_cat<I: Buffer + Send + 'scope>(
        &self,
        input: I,
        dim: usize,
    ) -> Scoped<'scope, ((Tensor, Vec<usize>), I)> {
        let streams = [input.stream_for_calls()];
        let state = ((Tensor::empty(), Vec::new()), input);
        self.start(&streams, Operation::AllGatherCat.intent(), state, move |s, (slot, input)| {
            s.all_gather_cat(I::lend(input)?, dim).map(|result| *slot = result)
        })
    }

    /// As [`Communicator::start_gather_cat`].
    #[allow(clippy::type_complexity)]
    pub fn start_gather_cat<I: Buffer + Send + 'scope>(
        &self,
        input: I,
        dim: usize,
        root: usize,
    ) -> Scoped<'scope, (Option<(Tensor, Vec<usize>)>, I)> {
        let streams = [input.stream_for_calls()];
        let intent = Operation::GatherCat.intent().root(root);
        self.start(&streams, intent, (None, input), move |s, (slot, input)| {
            s.gather_cat(I::lend(input)?, dim, root).map(|result| *slot = result)
        })
    }

    /// As [`Communicator::start_scatter_split`].
    pub fn start_scatter_split<I: Buffer + Send + 'scope>(
        &self,
        input: I,
        dim: usize,
        sizes: &[usize],
        root: usize,
    ) -> Scoped<'scope, (Tensor, I)> {
        let streams = [input.stream_for_calls()];
        let (intent, sizes) = (Operation::ScatterSplit.intent().root(root), sizes.to_vec());
        self.start(&streams, intent, (Tensor::empty(), input), move |s, (slot, input)| {
            s.scatter_split(I::lend(input), dim, &sizes, root).map(|result| *slot = result)
        })
    }

    /// As [`Communicator::start_reduce_scatter_split`].
    pub fn start_reduce_scatter_split<I: Buffer + Send + 'scope>(
        &self,
        input: I,
        dim: usize,
        sizes: &[usize],
        op: ReduceOp,
    ) -> Scoped<'scope, (Tensor, I)> {
        let streams = [input.stream_for_calls()];
        let (intent, sizes) = (Operation::ReduceScatterSplit.intent().op(op), sizes.to_vec());
        self.start(&streams, intent, (Tensor::empty(), input), move |s, (slot, input)| {
            s.reduce_scatter_split(I::lend(input)?, dim, &sizes, op).map(|result| *slot = result)
        })
    }

    /// As [`Communicator::start_all_to_all_split`].
    pub fn start_all_to_all_split<I: Buffer + Send + 'scope>(
        &self,
        input: I,
        sizes: &[usize],
    ) -> Scoped<'scope, ((Tensor, Vec<usize>), I)> {
        let streams = [input.stream_for_calls()];
        let (state, sizes) = (((Tensor::empty(), Vec::new()), input), sizes.to_vec());
        self.start(&streams, Operation::AllToAllSplit.intent(), state, move |s, (slot, input)| {
            s.all_to_all_split(I::lend(input)?, &sizes).map(|result| *slot = result)
        })
    }

    /// As [`Communicator::start_all_to_all_split_into`].
    pub fn start_all_to_all_split_into<O, I>(
        &self,
        out: O,
        input: I,
        sizes: &[usize],
    ) -> Scoped<'scope, (Vec<usize>, O, I)>
    where
        O: BufferMut + Send + 'scope,
        I: Buffer + Send + 'scope,
    {
        let streams = [out.stream_for_calls(), input.stream_for_calls()];
        let (intent, sizes) = (Operation::AllToAllSplit.intent(), sizes.to_vec());
        self.start(&streams, intent, (Vec::new(), out, input), move |s, (slot, out, input)| {
            s.all_to_all_split_into(out.lend_mut()?, I::lend(input)?, &sizes).map(|got| *slot = got)
        })
    }
}
