//! The methods of a scope. The communicator's own `start_*` methods call these, on an unscoped
//! `Scope`.

use super::interface::Communicator;
use super::scope::{Lists, Scope, Scoped};
use crate::base::{Plain, ReduceOp};
use crate::buffer::{Buffer, BufferMut, Tensor};
use crate::message::{Destination, Lent, LentList};
use crate::record::Operation;
use crate::session::{Collective, Prefix};

/// The sender's rank in the result of a receive from any rank, until a message has been received.
const NO_SOURCE: usize = usize::MAX;

impl<'scope> Scope<'scope, '_> {
    /// The same scope, for calls with this [tag](Communicator::tagged).
    pub fn tagged(&self, tag: u32) -> Self {
        self.with_handle(self.handle.with(|options| options.tag = tag))
    }

    /// The same scope, for calls on another communicator or on a clone with other options.
    pub fn on(&self, comm: &impl Communicator) -> Self {
        self.with_handle(comm.handle().clone())
    }

    /// As [`Communicator::start_send`].
    pub fn start_send<B: Buffer + Send + 'scope>(&self, input: B, dst: usize) -> Scoped<'scope, B> {
        self.start_transfers(
            self.handle.message_intent(Operation::Send, None, Some(dst)),
            input,
            |input| Ok(LentList::One(Lent::send(input, dst)?)),
            |_, _| Destination::default(),
        )
    }

    /// As [`Communicator::start_recv`].
    pub fn start_recv<B: BufferMut + Send + 'scope>(
        &self,
        out: B,
        src: usize,
    ) -> Scoped<'scope, B> {
        self.start_transfers(
            self.handle.message_intent(Operation::Recv, Some(src), None),
            out,
            |out| Ok(LentList::One(Lent::recv(out, Some(src))?)),
            |out, _| Destination { buffer: Some(out), ..Destination::default() },
        )
    }

    /// As [`Communicator::start_recv_any`].
    pub fn start_recv_any<B: BufferMut + Send + 'scope>(
        &self,
        out: B,
    ) -> Scoped<'scope, (B, usize)> {
        self.start_transfers(
            self.handle.message_intent(Operation::Recv, None, None),
            (out, NO_SOURCE),
            |(out, _)| Ok(LentList::One(Lent::recv(out, None)?)),
            |(out, source), _| Destination {
                buffer: Some(out),
                tensor: None,
                source: Some(source),
            },
        )
    }

    /// As [`Communicator::start_recv_tensor`].
    pub fn start_recv_tensor(&self, src: usize) -> Scoped<'scope, Tensor> {
        self.start_transfers(
            self.handle.message_intent(Operation::RecvTensor, Some(src), None),
            Tensor::empty(),
            |_| Ok(LentList::One(Lent::RecvTensor(Some(src)))),
            |tensor, _| Destination { tensor: Some(tensor), ..Destination::default() },
        )
    }

    /// As [`Communicator::start_recv_tensor_any`].
    pub fn start_recv_tensor_any(&self) -> Scoped<'scope, (Tensor, usize)> {
        self.start_transfers(
            self.handle.message_intent(Operation::RecvTensor, None, None),
            (Tensor::empty(), NO_SOURCE),
            |_| Ok(LentList::One(Lent::RecvTensor(None))),
            |(tensor, source), _| Destination {
                buffer: None,
                tensor: Some(tensor),
                source: Some(source),
            },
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
            self.handle.message_intent(Operation::SendRecv, Some(src), Some(dst)),
            (out, input),
            |(out, input)| {
                Ok(LentList::Many(vec![Lent::send(input, dst)?, Lent::recv(out, Some(src))?]))
            },
            |(out, _), _| Destination { buffer: Some(out), ..Destination::default() },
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
            self.handle.message_intent(Operation::Exchange, None, None),
            (receives, sends),
            |(receives, sends)| {
                // The receives come first, so that a receive's position among the transfers is also
                // its index in `receives`. The closure below relies on that.
                let mut transfers = Vec::with_capacity(receives.len() + sends.len());
                for (out, src) in receives {
                    transfers.push(Lent::recv(out, Some(*src))?);
                }
                for (input, dst) in sends {
                    transfers.push(Lent::send(input, *dst)?);
                }
                Ok(LentList::Many(transfers))
            },
            |(receives, _), position| match receives.get(position) {
                Some((out, _)) => Destination { buffer: Some(out), ..Destination::default() },
                None => Destination::default(),
            },
        )
    }

    /// As [`Communicator::start_barrier`].
    pub fn start_barrier(&self) -> Scoped<'scope, ()> {
        self.start(&[], Operation::Barrier.intent(), (), |session, ()| session.barrier())
    }

    /// As [`Communicator::start_all_reduce`].
    pub fn start_all_reduce<B: BufferMut + Send + 'scope>(
        &self,
        data: B,
        op: ReduceOp,
    ) -> Scoped<'scope, B> {
        let streams = [data.stream_for_calls()];
        let intent = Operation::AllReduce.intent().op(op);
        self.start(&streams, intent, data, move |session, data| {
            session.all_reduce(data.lend_mut()?, op)
        })
    }

    /// As [`Communicator::start_broadcast`].
    pub fn start_broadcast<B: BufferMut + Send + 'scope>(
        &self,
        data: B,
        root: usize,
    ) -> Scoped<'scope, B> {
        let streams = [data.stream_for_calls()];
        let intent = Operation::Broadcast.intent().root(root);
        self.start(&streams, intent, data, move |session, data| {
            session.broadcast(data.lend_mut()?, root)
        })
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
            move |session, slot| {
                *slot = Some(session.broadcast_tensor(slot, root)?);
                Ok(())
            },
        )
    }

    /// As [`Communicator::start_all_gather_base`].
    pub fn start_all_gather_base<O, I>(&self, out: O, input: I) -> Scoped<'scope, (O, I)>
    where
        O: BufferMut + Send + 'scope,
        I: Buffer + Send + 'scope,
    {
        let streams = [out.stream_for_calls(), input.stream_for_calls()];
        self.start(
            &streams,
            Operation::AllGather.intent(),
            (out, input),
            |session, (out, input)| session.all_gather(out.lend_mut()?, I::lend(input)?),
        )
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
            move |session, (out, input)| {
                session.reduce_scatter(out.lend_mut()?, I::lend(input)?, op)
            },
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
            move |session, (out, input)| {
                session.all_reduce_into(out.lend_mut()?, I::lend(input)?, op)
            },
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
        self.start(&streams, intent, data, move |session, data| {
            session.reduce(data.lend_mut()?, op, root)
        })
    }

    /// As [`Communicator::start_scan`].
    pub fn start_scan<B: BufferMut + Send + 'scope>(
        &self,
        data: B,
        op: ReduceOp,
    ) -> Scoped<'scope, B> {
        let streams = [data.stream_for_calls()];
        let intent = Operation::Scan.intent().op(op);
        self.start(&streams, intent, data, move |session, data| {
            session.scan(data.lend_mut()?, op, Prefix::Inclusive)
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
        self.start(&streams, intent, data, move |session, data| {
            session.scan(data.lend_mut()?, op, Prefix::Exclusive)
        })
    }

    /// As [`Communicator::start_broadcast_vec`].
    pub fn start_broadcast_vec<T: Plain + Send>(
        &self,
        data: Vec<T>,
        root: usize,
    ) -> Scoped<'scope, Vec<T>> {
        let intent = Operation::BroadcastVec.intent().root(root);
        self.start(&[], intent, data, move |session, data| session.broadcast_vec(data, root))
    }

    /// As [`Communicator::start_all_gather_in_place`].
    pub fn start_all_gather_in_place<B: BufferMut + Send + 'scope>(
        &self,
        data: B,
    ) -> Scoped<'scope, B> {
        let streams = [data.stream_for_calls()];
        let intent = Operation::AllGather.intent();
        self.start(&streams, intent, data, |session, data| {
            session.all_gather_in_place(data.lend_mut()?)
        })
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
            move |session, (out, input)| session.gather(out.lend_mut(), I::lend(input)?, root),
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
            move |session, (out, input)| session.scatter(out.lend_mut()?, I::lend(input), root),
        )
    }

    /// As [`Communicator::start_all_to_all`].
    pub fn start_all_to_all<O, I>(&self, out: O, input: I) -> Scoped<'scope, (O, I)>
    where
        O: BufferMut + Send + 'scope,
        I: Buffer + Send + 'scope,
    {
        let streams = [out.stream_for_calls(), input.stream_for_calls()];
        self.start(&streams, Operation::AllToAll.intent(), (out, input), |session, (out, input)| {
            session.all_to_all(out.lend_mut()?, I::lend(input)?)
        })
    }

    /// As [`Communicator::start_coalesce`].
    pub fn start_coalesce<B: Send + 'scope>(
        &self,
        buffers: B,
        list: impl FnOnce(&mut B) -> Vec<Collective<'_>> + Send + 'scope,
    ) -> Scoped<'scope, B> {
        let intent = Operation::Coalesce.intent();
        self.start(&[], intent, buffers, |session, buffers| {
            let list = session.make_list(|| list(buffers))?;
            session.coalesce(list)
        })
    }

    /// As [`Communicator::start_all_gather_cat`].
    pub fn start_all_gather_cat<I: Buffer + Send + 'scope>(
        &self,
        input: I,
        dim: usize,
    ) -> Scoped<'scope, ((Tensor, Vec<usize>), I)> {
        let streams = [input.stream_for_calls()];
        // The collective overwrites this with the concatenated tensor and each rank's size.
        let placeholder = (Tensor::empty(), Vec::new());
        let result = (placeholder, input);
        self.start(
            &streams,
            Operation::AllGatherCat.intent(),
            result,
            move |session, (slot, input)| {
                *slot = session.all_gather_cat(I::lend(input)?, dim)?;
                Ok(())
            },
        )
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
        self.start(&streams, intent, (None, input), move |session, (slot, input)| {
            *slot = session.gather_cat(I::lend(input)?, dim, root)?;
            Ok(())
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
        let intent = Operation::ScatterSplit.intent().root(root);
        let sizes = sizes.to_vec();
        self.start(&streams, intent, (Tensor::empty(), input), move |session, (slot, input)| {
            *slot = session.scatter_split(I::lend(input), dim, &sizes, root)?;
            Ok(())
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
        let intent = Operation::ReduceScatterSplit.intent().op(op);
        let sizes = sizes.to_vec();
        self.start(&streams, intent, (Tensor::empty(), input), move |session, (slot, input)| {
            *slot = session.reduce_scatter_split(I::lend(input)?, dim, &sizes, op)?;
            Ok(())
        })
    }

    /// As [`Communicator::start_all_to_all_split`].
    pub fn start_all_to_all_split<I: Buffer + Send + 'scope>(
        &self,
        input: I,
        sizes: &[usize],
    ) -> Scoped<'scope, ((Tensor, Vec<usize>), I)> {
        let streams = [input.stream_for_calls()];
        let result = ((Tensor::empty(), Vec::new()), input);
        let sizes = sizes.to_vec();
        self.start(
            &streams,
            Operation::AllToAllSplit.intent(),
            result,
            move |session, (slot, input)| {
                *slot = session.all_to_all_split(I::lend(input)?, &sizes)?;
                Ok(())
            },
        )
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
        let intent = Operation::AllToAllSplit.intent();
        let sizes = sizes.to_vec();
        self.start(
            &streams,
            intent,
            (Vec::new(), out, input),
            move |session, (slot, out, input)| {
                *slot = session.all_to_all_split_into(out.lend_mut()?, I::lend(input)?, &sizes)?;
                Ok(())
            },
        )
    }
}
