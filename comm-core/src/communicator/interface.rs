//! The `Communicator` trait. Each method lends its buffers to the handle, and nothing more.

use std::fmt::{Debug, Display};
use std::time::Duration;

use super::handle::Handle;
use super::messages::MessageInfo;
use super::scope::{Lists, Scope};
use super::work::Work;
use crate::base::{BackendKind, DType, Device, Error, Plain, ReduceOp, Result};
use crate::buffer::{Buffer, BufferMut, Tensor};
use crate::gpu::Stream;
use crate::message::Transfer;
use crate::record::{Label, Metrics, Operation, Totals};
use crate::session::{Collective, Prefix};

/// Seals [`Communicator`]: `comm-api` does not export it.
pub trait Sealed {
    #[doc(hidden)]
    fn handle(&self) -> &Handle;
    #[doc(hidden)]
    fn from_handle(handle: Handle) -> Self;
}

/// A communicator on whichever backend the job chose.
#[derive(Clone, Debug)]
pub struct AnyCommunicator(Handle);

impl Sealed for AnyCommunicator {
    #[inline]
    fn handle(&self) -> &Handle {
        &self.0
    }

    fn from_handle(handle: Handle) -> Self {
        Self(handle)
    }
}

impl Communicator for AnyCommunicator {}

/// One rank's end of a group of ranks. The examples here run on two ranks.
///
/// | to | blocking | started | with uneven or unknown sizes |
/// |---|---|---|---|
/// | reduce on every rank | [`all_reduce`](Self::all_reduce), [`all_reduce_into`](Self::all_reduce_into) | [`start_all_reduce`](Self::start_all_reduce), [`start_all_reduce_into`](Self::start_all_reduce_into) | |
/// | copy one rank's data to all | [`broadcast`](Self::broadcast) | [`start_broadcast`](Self::start_broadcast) | [`broadcast_tensor`](Self::broadcast_tensor), [`broadcast_vec`](Self::broadcast_vec) |
/// | give every rank all ranks' parts | [`all_gather_base`](Self::all_gather_base), [`all_gather_in_place`](Self::all_gather_in_place) | [`start_all_gather_base`](Self::start_all_gather_base), [`start_all_gather_in_place`](Self::start_all_gather_in_place) | [`all_gather_cat`](Self::all_gather_cat) |
/// | reduce, and give each rank a part | [`reduce_scatter_base`](Self::reduce_scatter_base) | [`start_reduce_scatter_base`](Self::start_reduce_scatter_base) | [`reduce_scatter_split`](Self::reduce_scatter_split) |
/// | send and receive | [`send`](Self::send), [`recv`](Self::recv), [`recv_any`](Self::recv_any) | [`start_send`](Self::start_send), [`start_recv`](Self::start_recv), [`start_recv_any`](Self::start_recv_any) | [`recv_tensor`](Self::recv_tensor), [`recv_tensor_any`](Self::recv_tensor_any), [`probe`](Self::probe) |
/// | send and receive at once | [`send_recv`](Self::send_recv), [`send_recv_in_place`](Self::send_recv_in_place), [`exchange`](Self::exchange) | [`start_send_recv`](Self::start_send_recv), [`start_exchange`](Self::start_exchange) | |
/// | wait for all ranks | [`barrier`](Self::barrier) | [`start_barrier`](Self::start_barrier) | |
/// | reduce on one rank | [`reduce`](Self::reduce) | [`start_reduce`](Self::start_reduce) | |
/// | collect parts on one rank | [`gather`](Self::gather) | [`start_gather`](Self::start_gather) | [`gather_cat`](Self::gather_cat) |
/// | deal out one rank's parts | [`scatter`](Self::scatter) | [`start_scatter`](Self::start_scatter) | [`scatter_split`](Self::scatter_split) |
/// | send each rank a part | [`all_to_all`](Self::all_to_all) | [`start_all_to_all`](Self::start_all_to_all) | [`all_to_all_split`](Self::all_to_all_split), [`all_to_all_split_into`](Self::all_to_all_split_into) |
/// | reduce over the ranks so far | [`scan`](Self::scan), [`exclusive_scan`](Self::exclusive_scan) | [`start_scan`](Self::start_scan), [`start_exclusive_scan`](Self::start_exclusive_scan) | |
/// | make several collectives as one | [`coalesce`](Self::coalesce) | [`start_coalesce`](Self::start_coalesce) | |
/// | make a new communicator | [`split`](Self::split), [`split_by_machine`](Self::split_by_machine), [`group`](Self::group), [`duplicate`](Self::duplicate) | [`start_split`](Self::start_split), [`start_duplicate`](Self::start_duplicate) | |
///
/// Each form in the last column but `probe` can be started too, as `start_` and its name. Besides
/// these:
///
/// | to | use |
/// |---|---|
/// | start calls on borrowed buffers, or wait for all started calls | [`scope`](Self::scope), [`synchronize`](Self::synchronize) |
/// | get a clone with other options | [`tagged`](Self::tagged), [`synchronous`](Self::synchronous), [`labeled`](Self::labeled), [`with_timeout`](Self::with_timeout), [`with_warn_after`](Self::with_warn_after), [`on_stream`](Self::on_stream) |
/// | ask about the communicator | [`rank`](Self::rank), [`size`](Self::size), [`local_rank`](Self::local_rank), [`world_ranks`](Self::world_ranks), [`backend`](Self::backend), [`device`](Self::device), [`metrics`](Self::metrics) |
/// | allocate the buffers that move fastest | [`alloc`](Self::alloc) |
/// | give up | [`abort`](Self::abort) |
///
/// **Arguments.** Outputs come first, as in torch. Ranks count within the communicator.
///
/// **Order.** A communicator's collectives run in call order, blocking and started alike, and every
/// rank must make the same ones in the same order. Clones share that order, so threads that make
/// collectives at the same time each need a [`duplicate`](Self::duplicate).
///
/// **Messages** match by sender and tag, in the order sent, against receives in the order made.
/// None waits for another message, or for a collective.
///
/// **Cancel safety.** Every `start_*` call gives a [`Work`], which [says what dropping it
/// does](Work#cancel-safety).
///
/// **Errors.** A collective first has the ranks compare operation, label, dtype, length, shape,
/// reduce op and root. If they differ, all get `Mismatch`; a rank whose own arguments are wrong
/// gets `InvalidArgument`. No buffer has changed then, and the communicator still works. After
/// `Timeout`, `PeerLost` or `Backend`, outputs hold valid but unspecified values and further calls
/// fail at once. A panic that passes through a call, as from a `tracing` subscriber, ends the
/// communicator likewise.
///
/// **Fork.** A communicator belongs to the process that made it. In a forked child every call fails
/// with `Unsupported`, and `abort`, drop and exit do nothing to the job.
pub trait Communicator: Sealed + Clone + Debug + Send + Sync + 'static {
    /// This rank's index, from 0 to `size() - 1`.
    fn rank(&self) -> usize {
        self.handle().shared.rank
    }

    /// The number of ranks.
    fn size(&self) -> usize {
        self.handle().shared.size()
    }

    /// This rank's index among the job's ranks on its machine. A split does not change it.
    fn local_rank(&self) -> usize {
        self.handle().shared.member.local_rank
    }

    /// For each rank of this communicator, its rank in the whole job.
    fn world_ranks(&self) -> &[usize] {
        &self.handle().shared.group.world_ranks
    }

    /// The backend that moves the data.
    fn backend(&self) -> BackendKind {
        self.handle().shared.group.backend
    }

    /// The communicator's device. On NCCL that is its GPU. On another backend it is the device
    /// given to `Config::device`, or else `Cpu`. Buffers may be elsewhere, and are then staged.
    fn device(&self) -> Device {
        self.handle().shared.device
    }

    /// This communicator, with its backend's type erased.
    fn to_any(&self) -> AnyCommunicator {
        AnyCommunicator(self.handle().clone())
    }

    /// A clone whose calls carry `label`. Ranks must agree on the label, and it names the calls in
    /// errors, metrics and traces. An empty label means no label.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let error = comm.labeled(["a", "b"][comm.rank()]).barrier().unwrap_err();
    /// assert!(error.to_string().contains(r#"rank 0 has "a", rank 1 has "b""#));
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn labeled(&self, label: &str) -> Self {
        Self::from_handle(self.handle().with(|options| options.label = Label::new(label)))
    }

    /// A clone whose sends carry `tag`, and whose receives take only messages that have it. The
    /// default tag is 0. Collectives ignore it.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let (loss, step) = (comm.tagged(1), comm.tagged(2));
    /// if comm.rank() == 0 {
    ///     loss.send(&0.5f32, 1)?;
    ///     return step.send(&7u64, 1);
    /// }
    /// assert_eq!(step.recv_tensor(0)?.dtype(), DType::U64);
    /// assert_eq!(loss.recv_tensor(0)?.dtype(), DType::F32);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn tagged(&self, tag: u32) -> Self {
        Self::from_handle(self.handle().with(|options| options.tag = tag))
    }

    /// A clone whose sends end only once a receive has matched them, however short they are. A
    /// [`probe`](Self::probe) is no match, and neither is a receive that the message does not fit.
    /// Receives and collectives are unchanged.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// if comm.rank() == 0 {
    ///     let send = comm.synchronous().start_send(7u8, 1);
    ///     assert!(!send.is_done()); // rank 1 receives only after the barrier
    ///     comm.barrier()?;
    ///     send.wait()?;
    /// } else {
    ///     comm.barrier()?;
    ///     comm.recv(&mut 0u8, 0)?;
    /// }
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias("MPI_Ssend", "MPI_Issend"))]
    fn synchronous(&self) -> Self {
        Self::from_handle(self.handle().with(|options| options.is_synchronous = true))
    }

    /// A clone whose calls fail with `Timeout` once they have waited this long with no progress.
    /// `None` is no deadline, for a server that idles.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// comm.with_timeout(std::time::Duration::from_secs(30)).barrier()?;
    /// comm.with_timeout(None).barrier()?;
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Self {
        Self::from_handle(self.handle().with(|options| options.timeout = timeout.into()))
    }

    /// A clone whose calls warn of a stall after this long. `None` turns the warning off, for a
    /// wait that is expected, such as an idle server's. Communicators that are split from the clone
    /// inherit the setting.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let idle = comm.with_timeout(None).with_warn_after(None);
    /// idle.broadcast(&mut [0u8; 4], 0)?; // waits in silence for the next request
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn with_warn_after(&self, warn_after: impl Into<Option<Duration>>) -> Self {
        Self::from_handle(self.handle().with(|options| options.warn_after = warn_after.into()))
    }

    /// A clone that orders its calls on GPU buffers on `stream`, and with NCCL queues them there.
    /// Without this, a call uses the stream of its first GPU buffer, or the default stream if that
    /// buffer is a raw view.
    ///
    /// ```no_run
    /// # use comm_api::{Stream, prelude::*};
    /// # fn f(comm: AnyCommunicator, side: Stream, mut gradients: Tensor) -> comm_api::Result<()> {
    /// comm.on_stream(side).all_reduce(&mut gradients, ReduceOp::Avg)?;
    /// # Ok(()) }
    /// ```
    fn on_stream(&self, stream: Stream) -> Self {
        Self::from_handle(self.handle().with(|options| options.stream = Some(stream)))
    }

    /// Calls, bytes and time by label and operation, for this communicator and its clones.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// comm.labeled("grad").all_reduce(&mut [0f32; 8], ReduceOp::Sum)?;
    /// assert_eq!(comm.metrics().get("grad", "all_reduce").unwrap().bytes, 32);
    /// println!("{}", comm.metrics());
    /// comm.reset_metrics();
    /// assert!(comm.metrics().is_empty());
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn metrics(&self) -> Metrics {
        // `get` fails in a forked child, which then reports no metrics.
        self.handle()
            .shared
            .get()
            .map(|shared| shared.with_totals(Totals::read))
            .unwrap_or_default()
    }

    /// Sets the [`metrics`](Self::metrics) back to nothing.
    fn reset_metrics(&self) {
        if let Ok(shared) = self.handle().shared.get() {
            shared.with_totals(|totals| *totals = Totals::default());
        }
    }

    /// Gives up on this communicator, from any thread. Its calls on this rank fail with `Backend`,
    /// including calls that are already waiting. Peers that need this rank get `PeerLost` with
    /// `reason`.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// if comm.rank() == 1 {
    ///     comm.abort("the loss is NaN");
    /// }
    /// assert!(comm.barrier().unwrap_err().to_string().contains("the loss is NaN"));
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn abort(&self, reason: impl Display) {
        let handle = self.handle();
        let rank = self.rank();
        let cause = handle.ending_on_panic(&"abort", || format!("rank {rank} aborted: {reason}"));
        let error = Error::backend(cause).with_ranks([rank]);
        if let Ok(shared) = handle.shared.get() {
            shared.note_seen(&shared.fail(error));
        }
    }

    /// Returns once every rank has called it.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// comm.barrier()?;
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn barrier(&self) -> Result<()> {
        self.handle().call(Operation::Barrier.intent(), |session| session.barrier())
    }

    /// Replaces `data` on every rank with the reduction of all ranks' `data`.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut data = [comm.rank() as f32, 4.0];
    /// comm.all_reduce(&mut data, ReduceOp::Avg)?;
    /// assert_eq!(data, [0.5, 4.0]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn all_reduce(&self, data: &mut (impl BufferMut + ?Sized), op: ReduceOp) -> Result<()> {
        self.handle().call(Operation::AllReduce.intent().op(op), |session| {
            session.all_reduce(data.lend_mut()?, op)
        })
    }

    /// Writes the reduction of all ranks' `input` to `out` on every rank.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut total = 0u64;
    /// comm.all_reduce_into(&mut total, &21u64, ReduceOp::Sum)?;
    /// assert_eq!(total, 42);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn all_reduce_into(
        &self,
        out: &mut (impl BufferMut + ?Sized),
        input: &(impl Buffer + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        let intent = Operation::AllReduce.intent().op(op);
        self.handle()
            .call(intent, |session| session.all_reduce_into(out.lend_mut()?, input.lend()?, op))
    }

    /// Replaces `data` on `root` with the reduction of all ranks' `data`. On the other ranks,
    /// `data` is untouched.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut data = [comm.rank() as i32 + 1];
    /// comm.reduce(&mut data, ReduceOp::Sum, 0)?;
    /// assert_eq!(data, [[3], [2]][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn reduce(
        &self,
        data: &mut (impl BufferMut + ?Sized),
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        let intent = Operation::Reduce.intent().op(op).root(root);
        self.handle().call(intent, |session| session.reduce(data.lend_mut()?, op, root))
    }

    /// Replaces `data` on each rank with the reduction of the `data` of that rank and all lower
    /// ranks. The reduction is a left fold in rank order, with bit-identical results on every
    /// backend. `Avg` is the running mean.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut data = [comm.rank() as u32 + 3];
    /// comm.scan(&mut data, ReduceOp::Sum)?;
    /// assert_eq!(data, [[3], [7]][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias("inclusive_scan", "prefix_sum"))]
    fn scan(&self, data: &mut (impl BufferMut + ?Sized), op: ReduceOp) -> Result<()> {
        let intent = Operation::Scan.intent().op(op);
        self.handle().call(intent, |session| session.scan(data.lend_mut()?, op, Prefix::Inclusive))
    }

    /// As [`scan`](Self::scan), but a rank's result leaves out its own `data`. Rank 0 gets the
    /// identity of `op`: 0 for `Sum` and `Avg`, 1 for `Prod`, the dtype's least value for `Max`,
    /// and so on.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut first_row = [5u64, 8][comm.rank()]; // this rank's number of rows
    /// comm.exclusive_scan(&mut first_row, ReduceOp::Sum)?;
    /// assert_eq!(first_row, [0, 5][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "exscan")]
    fn exclusive_scan(&self, data: &mut (impl BufferMut + ?Sized), op: ReduceOp) -> Result<()> {
        let intent = Operation::ExclusiveScan.intent().op(op);
        self.handle().call(intent, |session| session.scan(data.lend_mut()?, op, Prefix::Exclusive))
    }

    /// Replaces `data` on every rank with `root`'s.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut data = [comm.rank() as u8; 3];
    /// comm.broadcast(&mut data, 1)?;
    /// assert_eq!(data, [1, 1, 1]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn broadcast(&self, data: &mut (impl BufferMut + ?Sized), root: usize) -> Result<()> {
        self.handle().call(Operation::Broadcast.intent().root(root), |session| {
            session.broadcast(data.lend_mut()?, root)
        })
    }

    /// Fills `out` with every rank's `input`, in rank order. If both buffers have shapes, `out`
    /// must have the shape of the inputs stacked, or concatenated along the first dimension.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut out = [0u32; 4];
    /// comm.all_gather_base(&mut out, &[comm.rank() as u32; 2])?;
    /// assert_eq!(out, [0, 0, 1, 1]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias("all_gather", "all_gather_into_tensor", "all_gather_single"))]
    fn all_gather_base(
        &self,
        out: &mut (impl BufferMut + ?Sized),
        input: &(impl Buffer + ?Sized),
    ) -> Result<()> {
        self.handle().call(Operation::AllGather.intent(), |session| {
            session.all_gather(out.lend_mut()?, input.lend()?)
        })
    }

    /// As [`all_gather_base`](Self::all_gather_base), where each rank has filled its own part of
    /// `data`.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut data = [0u32; 2];
    /// data[comm.rank()] = 7 + comm.rank() as u32;
    /// comm.all_gather_in_place(&mut data)?;
    /// assert_eq!(data, [7, 8]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn all_gather_in_place(&self, data: &mut (impl BufferMut + ?Sized)) -> Result<()> {
        self.handle().call(Operation::AllGather.intent(), |session| {
            session.all_gather_in_place(data.lend_mut()?)
        })
    }

    /// Reduces all ranks' `input`, and writes the part of the result that is this rank's to `out`.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut out = [0i64; 2];
    /// comm.reduce_scatter_base(&mut out, &[1i64, 2, 3, 4], ReduceOp::Sum)?;
    /// assert_eq!(out, [[2, 4], [6, 8]][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"))]
    fn reduce_scatter_base(
        &self,
        out: &mut (impl BufferMut + ?Sized),
        input: &(impl Buffer + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        let intent = Operation::ReduceScatter.intent().op(op);
        self.handle()
            .call(intent, |session| session.reduce_scatter(out.lend_mut()?, input.lend()?, op))
    }

    /// Fills `out` on `root` with every rank's `input`. On other ranks `out` is ignored.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut out = vec![0u64; [2, 0][comm.rank()]];
    /// comm.gather(&mut out, &(comm.rank() as u64 + 5), 0)?;
    /// assert_eq!(out, [&[5, 6][..], &[]][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn gather(
        &self,
        out: &mut (impl BufferMut + ?Sized),
        input: &(impl Buffer + ?Sized),
        root: usize,
    ) -> Result<()> {
        let intent = Operation::Gather.intent().root(root);
        self.handle().call(intent, |session| session.gather(out.lend_mut(), input.lend()?, root))
    }

    /// Writes this rank's part of `root`'s `input` to `out`. On other ranks `input` is ignored.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut out = 0u64;
    /// comm.scatter(&mut out, [&[5u64, 6][..], &[]][comm.rank()], 0)?;
    /// assert_eq!(out, [5, 6][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn scatter(
        &self,
        out: &mut (impl BufferMut + ?Sized),
        input: &(impl Buffer + ?Sized),
        root: usize,
    ) -> Result<()> {
        let intent = Operation::Scatter.intent().root(root);
        self.handle().call(intent, |session| session.scatter(out.lend_mut()?, input.lend(), root))
    }

    /// Cuts `input` into equal parts. Part `j` of rank `i` becomes part `i` of rank `j`'s `out`.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut out = [0u8; 2];
    /// comm.all_to_all(&mut out, &[[1u8, 2], [3, 4]][comm.rank()])?;
    /// assert_eq!(out, [[1, 3], [2, 4]][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "all_to_all_single")]
    fn all_to_all(
        &self,
        out: &mut (impl BufferMut + ?Sized),
        input: &(impl Buffer + ?Sized),
    ) -> Result<()> {
        self.handle().call(Operation::AllToAll.intent(), |session| {
            session.all_to_all(out.lend_mut()?, input.lend()?)
        })
    }

    /// Runs several collectives as one call. The ranks compare their whole lists before any buffer
    /// is written. On NCCL, the collectives on GPU buffers are one launch. Small collectives on the
    /// host share one round of communication.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// use comm_api::Collective;
    /// let (mut loss, mut steps) = (comm.rank() as f32, [0u64; 2]);
    /// comm.coalesce([
    ///     Collective::all_reduce(&mut loss, ReduceOp::Avg),
    ///     Collective::all_gather_base(&mut steps, &(comm.rank() as u64 + 7)),
    /// ])?;
    /// assert_eq!((loss, steps), (0.5, [7, 8]));
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias("all_reduce_coalesced", "all_gather_coalesced", "coalescing_manager"))]
    fn coalesce<'a>(&self, collectives: impl IntoIterator<Item = Collective<'a>>) -> Result<()> {
        // The user's iterator runs before the turn is taken, in case it uses this communicator.
        let list = self.handle().ending_on_panic(&"coalesce", || collectives.into_iter().collect());
        self.handle().call(Operation::Coalesce.intent(), |session| session.coalesce(list))
    }

    /// Sends `input`, with its dtype and shape, to `dst`. It may wait for the receive, so two ranks
    /// that both send first use [`start_send`](Self::start_send) or [`send_recv`](Self::send_recv).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// match comm.rank() {
    ///     0 => comm.send(&[1.5f32], 1)?,
    ///     _ => assert_eq!(comm.recv_tensor(0)?.as_slice::<f32>()?, [1.5]),
    /// }
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn send(&self, input: &(impl Buffer + ?Sized), dst: usize) -> Result<()> {
        self.handle().send(input.lend(), dst)
    }

    /// Receives `src`'s next message with this [tag](Self::tagged). If it does not match `out`, the
    /// call fails with `Mismatch`, `out` is untouched, and the message waits for the next receive.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut out = [0i16; 2];
    /// if comm.rank() == 0 {
    ///     comm.send(&[4i16, 5], 1)?;
    /// } else {
    ///     assert!(comm.recv(&mut out[..1], 0).is_err());
    ///     comm.recv(&mut out, 0)?;
    ///     assert_eq!(out, [4, 5]);
    /// }
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn recv(&self, out: &mut (impl BufferMut + ?Sized), src: usize) -> Result<()> {
        self.handle().recv(out.lend_mut(), Some(src)).map(drop)
    }

    /// As [`recv`](Self::recv), for the earliest message to arrive from any rank. Returns its
    /// sender. It fails with `PeerLost` once any rank has failed, or all the others have left.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut result = 0f64;
    /// match comm.rank() {
    ///     0 => assert_eq!((comm.recv_any(&mut result)?, result), (1, 2.5)),
    ///     _ => comm.send(&2.5f64, 0)?,
    /// }
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "MPI_ANY_SOURCE")]
    fn recv_any(&self, out: &mut (impl BufferMut + ?Sized)) -> Result<usize> {
        self.handle().recv(out.lend_mut(), None)
    }

    /// Describes the message that a receive from `src`, or with `None` from any rank, would take
    /// now. It never waits, and leaves the message where it is. If there is no message and a
    /// possible sender has failed, the call fails with `PeerLost`.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// if comm.rank() == 1 {
    ///     return comm.send(&[1i32, 2, 3], 0);
    /// }
    /// let message = loop {
    ///     match comm.probe(None)? {
    ///         Some(message) => break message,
    ///         None => std::thread::yield_now(), // or do other work
    ///     }
    /// };
    /// assert_eq!((message.src, message.dtype), (1, DType::I32));
    /// comm.recv(&mut vec![0i32; message.shape[0]], message.src)?;
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "MPI_Iprobe")]
    fn probe(&self, src: impl Into<Option<usize>>) -> Result<Option<MessageInfo>> {
        self.handle().probe(src.into())
    }

    /// Receives from `src` and sends to `dst` at once. Either may be this rank.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let (peer, mut out) = (1 - comm.rank(), 0u64);
    /// comm.send_recv(&mut out, peer, &(comm.rank() as u64), peer)?;
    /// assert_eq!(out, peer as u64);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn send_recv(
        &self,
        out: &mut (impl BufferMut + ?Sized),
        src: usize,
        input: &(impl Buffer + ?Sized),
        dst: usize,
    ) -> Result<()> {
        self.handle().send_recv(out.lend_mut(), src, input.lend(), dst)
    }

    /// Sends `data` to `dst`, and replaces it with `src`'s message. It makes a copy to send.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let (peer, mut data) = (1 - comm.rank(), [comm.rank(); 2]);
    /// comm.send_recv_in_place(&mut data, peer, peer)?;
    /// assert_eq!(data, [peer; 2]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "MPI_Sendrecv_replace")]
    fn send_recv_in_place(
        &self,
        data: &mut (impl BufferMut + ?Sized),
        src: usize,
        dst: usize,
    ) -> Result<()> {
        let input = self.handle().snapshot(data);
        self.send_recv(data, src, &input, dst)
    }

    /// Runs any number of sends and receives at once. The sends and receives between two ranks pair
    /// up in order. If a message does not fit its receive, that message and the same peer's later
    /// messages wait for the next call. The other transfers still complete.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// use comm_api::Transfer;
    /// let (peer, mut step, mut loss) = (1 - comm.rank(), 0u64, 0f32);
    /// comm.exchange([
    ///     Transfer::send(&7u64, peer),
    ///     Transfer::send(&0.25f32, peer),
    ///     Transfer::recv(&mut step, peer),
    ///     Transfer::recv(&mut loss, peer),
    /// ])?;
    /// assert_eq!((step, loss), (7, 0.25));
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "batch_isend_irecv")]
    fn exchange<'a>(&self, transfers: impl IntoIterator<Item = Transfer<'a>>) -> Result<()> {
        // The user's iterator runs here, and may panic.
        let lend = || transfers.into_iter().map(|transfer| transfer.lent).collect();
        self.handle().exchange(self.handle().ending_on_panic(&"exchange", lend))
    }

    /// Returns `root`'s tensor on every rank. Only `root` needs to know its shape and dtype; what
    /// other ranks pass is ignored.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let tensor = (comm.rank() == 0).then(|| Tensor::zeros(DType::BF16, &[4, 2])).transpose()?;
    /// let tensor = comm.broadcast_tensor(tensor, 0)?;
    /// assert_eq!((tensor.dtype(), tensor.shape()), (DType::BF16, &[4, 2][..]));
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn broadcast_tensor(&self, mut tensor: Option<Tensor>, root: usize) -> Result<Tensor> {
        let intent = Operation::BroadcastTensor.intent().root(root);
        self.handle().call(intent, |session| session.broadcast_tensor(&mut tensor, root))
    }

    /// Replaces `data` on every rank with `root`'s, whatever its length.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut name = [b"run-7".to_vec(), vec![]][comm.rank()].clone();
    /// comm.broadcast_vec(&mut name, 0)?;
    /// assert_eq!(name, b"run-7");
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn broadcast_vec<T: Plain>(&self, data: &mut Vec<T>, root: usize) -> Result<()> {
        self.handle().call(Operation::BroadcastVec.intent().root(root), |session| {
            session.broadcast_vec(data, root)
        })
    }

    /// Receives `src`'s next message, whatever its dtype and shape. A buffer with no shape arrives
    /// with one dimension.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// match comm.rank() {
    ///     0 => comm.send(&Tensor::zeros(DType::I8, &[3, 5])?, 1)?,
    ///     _ => assert_eq!(comm.recv_tensor(0)?.shape(), [3, 5]),
    /// }
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn recv_tensor(&self, src: usize) -> Result<Tensor> {
        self.handle().recv_tensor(Some(src)).map(|(tensor, _)| tensor)
    }

    /// As [`recv_tensor`](Self::recv_tensor), from any rank. Also returns the sender.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// if comm.rank() == 1 {
    ///     return comm.send(&[1u8, 2], 0);
    /// }
    /// let (tensor, src) = comm.recv_tensor_any()?;
    /// assert_eq!((tensor.shape(), src), (&[2][..], 1));
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn recv_tensor_any(&self) -> Result<(Tensor, usize)> {
        self.handle().recv_tensor(None)
    }

    /// Concatenates every rank's `input` along `dim`, where lengths may differ or be 0. Also
    /// returns each rank's length there.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let (all, sizes) = comm.all_gather_cat([&[1u8, 2][..], &[3]][comm.rank()], 0)?;
    /// assert_eq!((all.to_vec::<u8>()?, sizes), (vec![1, 2, 3], vec![2, 1]));
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn all_gather_cat(
        &self,
        input: &(impl Buffer + ?Sized),
        dim: usize,
    ) -> Result<(Tensor, Vec<usize>)> {
        self.handle().call(Operation::AllGatherCat.intent(), |session| {
            session.all_gather_cat(input.lend()?, dim)
        })
    }

    /// Reduces all ranks' `input`, cuts the result into `sizes` along `dim`, and returns this
    /// rank's piece. It is the adjoint of [`all_gather_cat`](Self::all_gather_cat).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let piece = comm.reduce_scatter_split(&[1u8, 2, 3], 0, &[2, 1], ReduceOp::Sum)?;
    /// assert_eq!(piece.as_slice::<u8>()?, [&[2, 4][..], &[6]][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn reduce_scatter_split(
        &self,
        input: &(impl Buffer + ?Sized),
        dim: usize,
        sizes: &[usize],
        op: ReduceOp,
    ) -> Result<Tensor> {
        let intent = Operation::ReduceScatterSplit.intent().op(op);
        self.handle()
            .call(intent, |session| session.reduce_scatter_split(input.lend()?, dim, sizes, op))
    }

    /// Sends the next `sizes[j]` rows of `input` to each rank `j`. Returns the rows received, in
    /// rank order, and how many came from each rank.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let (rows, sizes) = comm.all_to_all_split(&[1u8, 2, 3], &[2, 1])?;
    /// assert_eq!(rows.as_slice::<u8>()?, [&[1, 2, 1, 2][..], &[3, 3]][comm.rank()]);
    /// assert_eq!(sizes, [[2, 2], [1, 1]][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn all_to_all_split(
        &self,
        input: &(impl Buffer + ?Sized),
        sizes: &[usize],
    ) -> Result<(Tensor, Vec<usize>)> {
        self.handle().call(Operation::AllToAllSplit.intent(), |session| {
            session.all_to_all_split(input.lend()?, sizes)
        })
    }

    /// As [`all_to_all_split`](Self::all_to_all_split), but the rows go to the start of `out`, and
    /// the rest of `out` is untouched. Returns how many rows came from each rank. If the rows do
    /// not fit, this rank gets `InvalidArgument` and the others `Mismatch`.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut out = [0u8; 5];
    /// let sizes = comm.all_to_all_split_into(&mut out, &[1u8, 2, 3], &[2, 1])?;
    /// assert_eq!(out, [[1, 2, 1, 2, 0], [3, 3, 0, 0, 0]][comm.rank()]);
    /// assert_eq!(sizes, [[2, 2], [1, 1]][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "alltoallv")]
    fn all_to_all_split_into(
        &self,
        out: &mut (impl BufferMut + ?Sized),
        input: &(impl Buffer + ?Sized),
        sizes: &[usize],
    ) -> Result<Vec<usize>> {
        let intent = Operation::AllToAllSplit.intent();
        self.handle().call(intent, |session| {
            session.all_to_all_split_into(out.lend_mut()?, input.lend()?, sizes)
        })
    }

    /// As [`all_gather_cat`](Self::all_gather_cat), but only `root` gets the result. The others get
    /// `None`.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// match comm.gather_cat([&[1u8, 2][..], &[3]][comm.rank()], 0, 1)? {
    ///     Some((all, sizes)) => assert_eq!((all.to_vec::<u8>()?, sizes), (vec![1, 2, 3], vec![2, 1])),
    ///     None => assert_eq!(comm.rank(), 0),
    /// }
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "gatherv")]
    fn gather_cat(
        &self,
        input: &(impl Buffer + ?Sized),
        dim: usize,
        root: usize,
    ) -> Result<Option<(Tensor, Vec<usize>)>> {
        let intent = Operation::GatherCat.intent().root(root);
        self.handle().call(intent, |session| session.gather_cat(input.lend()?, dim, root))
    }

    /// Cuts `root`'s `input` into `sizes` along `dim`, and returns this rank's piece. The other
    /// ranks need not know its dtype or shape: their `input`, `dim` and `sizes` are ignored.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let piece = match comm.rank() {
    ///     0 => comm.scatter_split(&[1u8, 2, 3], 0, &[2, 1], 0)?,
    ///     _ => comm.scatter_split(&[0u8; 0], 0, &[], 0)?,
    /// };
    /// assert_eq!(piece.as_slice::<u8>()?, [&[1, 2][..], &[3]][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "scatterv")]
    fn scatter_split(
        &self,
        input: &(impl Buffer + ?Sized),
        dim: usize,
        sizes: &[usize],
        root: usize,
    ) -> Result<Tensor> {
        let intent = Operation::ScatterSplit.intent().root(root);
        self.handle().call(intent, |session| session.scatter_split(input.lend(), dim, sizes, root))
    }

    /// Makes a communicator of the ranks that give the same `color`, ordered by `key` and then by
    /// rank. Every rank must call this, and a rank that gives `None` gets no communicator. The new
    /// communicator inherits the settings and this clone's deadline.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let reversed = comm.split(Some(0), 1 - comm.rank())?.unwrap();
    /// assert_eq!(reversed.world_ranks(), [1, 0]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "new_group")]
    fn split(&self, color: Option<usize>, key: usize) -> Result<Option<Self>> {
        let shared =
            self.handle().call(Operation::Split.intent(), |session| session.split(color, key))?;
        Ok(shared.map(Handle::new).map(Self::from_handle))
    }

    /// A new communicator of the ranks of this one that share this rank's machine, in their present
    /// order. Every rank must call it.
    ///
    /// Ranks share a machine if they share memory. So containers that cannot do that count as
    /// separate machines, and so does each rank of a transport of your own.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let machine = comm.split_by_machine()?;
    /// if machine.rank() == 0 {
    ///     // One rank on each machine fetches the data set.
    /// }
    /// machine.barrier()?;
    /// assert_eq!(machine.world_ranks(), [0, 1]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias("MPI_Comm_split_type", "MPI_COMM_TYPE_SHARED"))]
    fn split_by_machine(&self) -> Result<Self> {
        let shared =
            self.handle().call(Operation::Split.intent(), |session| session.split_by_machine())?;
        Ok(Self::from_handle(Handle::new(shared)))
    }

    /// Makes a communicator of the listed ranks, in the list's order. Only the listed ranks call
    /// this, each with the same list. The new communicator inherits settings as with
    /// [`split`](Self::split).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(3, |comm| {
    /// if comm.rank() != 1 {
    ///     assert_eq!(comm.group(&[2, 0])?.world_ranks(), [2, 0]);
    /// }
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "MPI_Comm_create_group")]
    fn group(&self, ranks: &[usize]) -> Result<Self> {
        let shared =
            self.handle().call(Operation::Group.intent(), |session| session.group(ranks))?;
        Ok(Self::from_handle(Handle::new(shared)))
    }

    /// Makes a communicator of the same ranks whose calls are ordered separately, for use on
    /// another thread.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let other = comm.duplicate()?;
    /// let thread = std::thread::spawn(move || other.barrier());
    /// comm.barrier()?;
    /// thread.join().unwrap()?;
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn duplicate(&self) -> Result<Self> {
        let shared =
            self.handle().call(Operation::Duplicate.intent(), |session| session.duplicate())?;
        Ok(Self::from_handle(Handle::new(shared)))
    }

    /// Zeros on this communicator's [`device`](Self::device), in the memory that it moves fastest.
    /// No other rank takes part.
    ///
    /// On the CPU, that is memory which the machine's other ranks can map. If every rank of a
    /// collective passes such a tensor, or a slice of one, the ranks work on the tensors in place
    /// with no staging copy. Any mixture with other buffers works too, and gives the same result.
    /// Allocating costs system calls, so keep the tensor between steps. A clone of the tensor is in
    /// ordinary memory.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let mut grads = comm.alloc(DType::F32, &[1 << 16])?;
    /// grads.as_mut_slice::<f32>()?.fill(comm.rank() as f32);
    /// comm.all_reduce(&mut grads, ReduceOp::Avg)?;
    /// assert_eq!(grads.as_slice::<f32>()?[9], 0.5);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn alloc(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.handle().alloc(dtype, shape)
    }

    /// Waits for all of this rank's earlier calls, started or queued on a GPU. Peers need not call
    /// it.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let work = comm.start_barrier();
    /// comm.synchronize()?;
    /// work.wait()?;
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn synchronize(&self) -> Result<()> {
        self.handle().synchronize()
    }

    /// Runs `body`, whose started calls may borrow their buffers, and then waits for all those
    /// calls. Returns the error of `body`, or else the first error of a call whose result nobody
    /// has taken. If `body` fails or panics, its unmatched receives are cancelled first.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let (peer, mut cells) = (1 - comm.rank(), [0.0, comm.rank() as f64 + 1.0, 5.0]);
    /// let (halo, own) = cells.split_at_mut(1);
    /// let interior = comm.scope(|scope| {
    ///     scope.start_recv(halo, peer);
    ///     scope.start_send(&own[..1], peer);
    ///     Ok(own.iter().sum::<f64>()) // while the messages move
    /// })?;
    /// assert_eq!(cells[0] + interior, 8.0);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    ///
    /// A buffer is borrowed until the scope ends, whatever becomes of its `Work`:
    ///
    /// ```compile_fail,E0499
    /// # use comm_api::prelude::*;
    /// # fn f(comm: AnyCommunicator, mut data: Vec<f32>) {
    /// comm.scope(|scope| {
    ///     std::mem::forget(scope.start_recv(&mut data, 0));
    ///     Ok(data.clear())
    /// });
    /// # }
    /// ```
    ///
    /// So it must outlive the scope:
    ///
    /// ```compile_fail,E0597
    /// # use comm_api::prelude::*;
    /// # fn f(comm: AnyCommunicator) {
    /// comm.scope(|scope| {
    ///     let data = [1.0f32; 4];
    ///     scope.start_send(&data, 0);
    ///     Ok(())
    /// });
    /// # }
    /// ```
    ///
    /// Neither a `Work` nor the scope can leave:
    ///
    /// ```compile_fail
    /// # use comm_api::prelude::*;
    /// # fn f(comm: AnyCommunicator, data: &mut [f32]) {
    /// let work = comm.scope(|scope| Ok(scope.start_recv(data, 0)));
    /// # }
    /// ```
    ///
    /// ```compile_fail,E0521
    /// # use comm_api::prelude::*;
    /// # fn f(comm: AnyCommunicator) {
    /// let mut kept = None;
    /// comm.scope(|scope| Ok(kept = Some(scope.tagged(1))));
    /// # }
    /// ```
    fn scope<'env, T>(
        &self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        self.handle().scope(body)
    }

    /// Starts a [`barrier`](Self::barrier). Like every started collective, it takes its place in
    /// the order now, runs in the background, and reports any error through its [`Work`].
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// comm.start_barrier().wait()?;
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_barrier(&self) -> Work<()> {
        self.handle().unscoped().start_barrier()
    }

    /// Starts an [`all_reduce`](Self::all_reduce).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// assert_eq!(comm.start_all_reduce(vec![3u8], ReduceOp::Prod).wait()?, [9]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_all_reduce<B: BufferMut + Send + 'static>(&self, data: B, op: ReduceOp) -> Work<B> {
        self.handle().unscoped().start_all_reduce(data, op)
    }

    /// Starts a [`broadcast`](Self::broadcast).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// assert_eq!(comm.start_broadcast(comm.rank() as u64, 1).wait()?, 1);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_broadcast<B: BufferMut + Send + 'static>(&self, data: B, root: usize) -> Work<B> {
        self.handle().unscoped().start_broadcast(data, root)
    }

    /// Starts a [`broadcast_tensor`](Self::broadcast_tensor).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let tensor = (comm.rank() == 0).then(|| Tensor::zeros(DType::F64, &[3])).transpose()?;
    /// assert_eq!(comm.start_broadcast_tensor(tensor, 0).wait()?.shape(), [3]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_broadcast_tensor(&self, tensor: Option<Tensor>, root: usize) -> Work<Tensor> {
        self.handle().unscoped().start_broadcast_tensor(tensor, root)
    }

    /// Starts an [`all_gather_base`](Self::all_gather_base).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let (out, _input) = comm.start_all_gather_base([0u64; 2], comm.rank() as u64).wait()?;
    /// assert_eq!(out, [0, 1]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_all_gather_base<O, I>(&self, out: O, input: I) -> Work<(O, I)>
    where
        O: BufferMut + Send + 'static,
        I: Buffer + Send + 'static,
    {
        self.handle().unscoped().start_all_gather_base(out, input)
    }

    /// Starts a [`reduce_scatter_base`](Self::reduce_scatter_base).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let (out, _input) = comm.start_reduce_scatter_base(0i32, [1i32, 2], ReduceOp::Sum).wait()?;
    /// assert_eq!(out, [2, 4][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_reduce_scatter_base<O, I>(&self, out: O, input: I, op: ReduceOp) -> Work<(O, I)>
    where
        O: BufferMut + Send + 'static,
        I: Buffer + Send + 'static,
    {
        self.handle().unscoped().start_reduce_scatter_base(out, input, op)
    }

    /// Starts an [`all_reduce_into`](Self::all_reduce_into).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let (total, _input) = comm.start_all_reduce_into(0u64, 21u64, ReduceOp::Sum).wait()?;
    /// assert_eq!(total, 42);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_all_reduce_into<O, I>(&self, out: O, input: I, op: ReduceOp) -> Work<(O, I)>
    where
        O: BufferMut + Send + 'static,
        I: Buffer + Send + 'static,
    {
        self.handle().unscoped().start_all_reduce_into(out, input, op)
    }

    /// Starts a [`reduce`](Self::reduce).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// assert_eq!(comm.start_reduce(3u8, ReduceOp::Sum, 1).wait()?, [3, 6][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_reduce<B: BufferMut + Send + 'static>(
        &self,
        data: B,
        op: ReduceOp,
        root: usize,
    ) -> Work<B> {
        self.handle().unscoped().start_reduce(data, op, root)
    }

    /// Starts a [`scan`](Self::scan).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// assert_eq!(comm.start_scan(3u8, ReduceOp::Prod).wait()?, [3, 9][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_scan<B: BufferMut + Send + 'static>(&self, data: B, op: ReduceOp) -> Work<B> {
        self.handle().unscoped().start_scan(data, op)
    }

    /// Starts an [`exclusive_scan`](Self::exclusive_scan).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// assert_eq!(comm.start_exclusive_scan(3u8, ReduceOp::Prod).wait()?, [1, 3][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_exclusive_scan<B: BufferMut + Send + 'static>(
        &self,
        data: B,
        op: ReduceOp,
    ) -> Work<B> {
        self.handle().unscoped().start_exclusive_scan(data, op)
    }

    /// Starts a [`broadcast_vec`](Self::broadcast_vec).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// assert_eq!(comm.start_broadcast_vec(vec![7u8; 2 * comm.rank()], 1).wait()?, [7, 7]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_broadcast_vec<T: Plain + Send>(&self, data: Vec<T>, root: usize) -> Work<Vec<T>> {
        self.handle().unscoped().start_broadcast_vec(data, root)
    }

    /// Starts an [`all_gather_in_place`](Self::all_gather_in_place).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// assert_eq!(comm.start_all_gather_in_place([comm.rank() as u8; 2]).wait()?, [0, 1]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_all_gather_in_place<B: BufferMut + Send + 'static>(&self, data: B) -> Work<B> {
        self.handle().unscoped().start_all_gather_in_place(data)
    }

    /// Starts a [`gather`](Self::gather).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let (out, _input) = comm.start_gather([0u8; 2], comm.rank() as u8 + 5, 0).wait()?;
    /// assert_eq!(out, [[5, 6], [0, 0]][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_gather<O, I>(&self, out: O, input: I, root: usize) -> Work<(O, I)>
    where
        O: BufferMut + Send + 'static,
        I: Buffer + Send + 'static,
    {
        self.handle().unscoped().start_gather(out, input, root)
    }

    /// Starts a [`scatter`](Self::scatter).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let (out, _input) = comm.start_scatter(0u8, [5u8, 6], 0).wait()?;
    /// assert_eq!(out, [5, 6][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_scatter<O, I>(&self, out: O, input: I, root: usize) -> Work<(O, I)>
    where
        O: BufferMut + Send + 'static,
        I: Buffer + Send + 'static,
    {
        self.handle().unscoped().start_scatter(out, input, root)
    }

    /// Starts an [`all_to_all`](Self::all_to_all).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let (out, _input) = comm.start_all_to_all([0u8; 2], [[1u8, 2], [3, 4]][comm.rank()]).wait()?;
    /// assert_eq!(out, [[1, 3], [2, 4]][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_all_to_all<O, I>(&self, out: O, input: I) -> Work<(O, I)>
    where
        O: BufferMut + Send + 'static,
        I: Buffer + Send + 'static,
    {
        self.handle().unscoped().start_all_to_all(out, input)
    }

    /// Starts a [`coalesce`](Self::coalesce) of the collectives that `list` makes from `buffers`.
    /// `list` runs during the call's turn, so it must not wait for this communicator.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// use comm_api::Collective;
    /// let work = comm.start_coalesce(vec![vec![1f32, 2.0], vec![3.0]], |gradients| {
    ///     gradients.iter_mut().map(|each| Collective::all_reduce(each, ReduceOp::Sum)).collect()
    /// });
    /// assert_eq!(work.wait()?, [&[2.0, 4.0][..], &[6.0]]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_coalesce<B: Send + 'static>(
        &self,
        buffers: B,
        list: impl FnOnce(&mut B) -> Vec<Collective<'_>> + Send + 'static,
    ) -> Work<B> {
        self.handle().unscoped().start_coalesce(buffers, list)
    }

    /// Starts an [`all_gather_cat`](Self::all_gather_cat). Like each started call that has both a
    /// result and buffers, it gives the result and then the buffers. If the call fails, the result
    /// is empty.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let ((all, sizes), _input) = comm.start_all_gather_cat(vec![7u8; comm.rank() + 1], 0).wait()?;
    /// assert_eq!((all.shape(), sizes), (&[3][..], vec![1, 2]));
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_all_gather_cat<I: Buffer + Send + 'static>(
        &self,
        input: I,
        dim: usize,
    ) -> Work<((Tensor, Vec<usize>), I)> {
        self.handle().unscoped().start_all_gather_cat(input, dim)
    }

    /// Starts a [`gather_cat`](Self::gather_cat).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let (all, _input) = comm.start_gather_cat(vec![7u8; comm.rank() + 1], 0, 0).wait()?;
    /// assert_eq!(all.map(|(_, sizes)| sizes), [Some(vec![1, 2]), None][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[allow(clippy::type_complexity)]
    fn start_gather_cat<I: Buffer + Send + 'static>(
        &self,
        input: I,
        dim: usize,
        root: usize,
    ) -> Work<(Option<(Tensor, Vec<usize>)>, I)> {
        self.handle().unscoped().start_gather_cat(input, dim, root)
    }

    /// Starts a [`scatter_split`](Self::scatter_split).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let (piece, _input) = comm.start_scatter_split([1u8, 2, 3], 0, &[2, 1], 0).wait()?;
    /// assert_eq!(piece.as_slice::<u8>()?, [&[1, 2][..], &[3]][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_scatter_split<I: Buffer + Send + 'static>(
        &self,
        input: I,
        dim: usize,
        sizes: &[usize],
        root: usize,
    ) -> Work<(Tensor, I)> {
        self.handle().unscoped().start_scatter_split(input, dim, sizes, root)
    }

    /// Starts a [`reduce_scatter_split`](Self::reduce_scatter_split).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let work = comm.start_reduce_scatter_split([1u8, 2, 3], 0, &[2, 1], ReduceOp::Sum);
    /// assert_eq!(work.wait()?.0.as_slice::<u8>()?, [&[2, 4][..], &[6]][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_reduce_scatter_split<I: Buffer + Send + 'static>(
        &self,
        input: I,
        dim: usize,
        sizes: &[usize],
        op: ReduceOp,
    ) -> Work<(Tensor, I)> {
        self.handle().unscoped().start_reduce_scatter_split(input, dim, sizes, op)
    }

    /// Starts an [`all_to_all_split`](Self::all_to_all_split).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let ((rows, _sizes), _input) = comm.start_all_to_all_split([1u8, 2, 3], &[2, 1]).wait()?;
    /// assert_eq!(rows.as_slice::<u8>()?, [&[1, 2, 1, 2][..], &[3, 3]][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_all_to_all_split<I: Buffer + Send + 'static>(
        &self,
        input: I,
        sizes: &[usize],
    ) -> Work<((Tensor, Vec<usize>), I)> {
        self.handle().unscoped().start_all_to_all_split(input, sizes)
    }

    /// Starts an [`all_to_all_split_into`](Self::all_to_all_split_into).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let work = comm.start_all_to_all_split_into([0u8; 4], [1u8, 2, 3], &[2, 1]);
    /// let (sizes, out, _input) = work.wait()?;
    /// assert_eq!(out[..sizes[0] + sizes[1]], *[&[1, 2, 1, 2][..], &[3, 3]][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_all_to_all_split_into<O, I>(
        &self,
        out: O,
        input: I,
        sizes: &[usize],
    ) -> Work<(Vec<usize>, O, I)>
    where
        O: BufferMut + Send + 'static,
        I: Buffer + Send + 'static,
    {
        self.handle().unscoped().start_all_to_all_split_into(out, input, sizes)
    }

    /// Starts a [`split`](Self::split).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let alone = comm.start_split(Some(comm.rank()), 0).wait()?.unwrap();
    /// assert_eq!(alone.world_ranks(), [comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_split(&self, color: Option<usize>, key: usize) -> Work<Option<Self>> {
        self.handle().unscoped().start(
            &[],
            Operation::Split.intent(),
            None,
            move |session, slot| {
                *slot = session.split(color, key)?.map(Handle::new).map(Self::from_handle);
                Ok(())
            },
        )
    }

    /// Starts a [`duplicate`](Self::duplicate).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// comm.start_duplicate().wait()?.barrier()?;
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_duplicate(&self) -> Work<Self> {
        self.handle().unscoped().start_with(
            &[],
            Operation::Duplicate.intent(),
            None,
            |session, slot| {
                *slot = Some(Self::from_handle(Handle::new(session.duplicate()?)));
                Ok(())
            },
        )
    }

    /// Starts a [`send`](Self::send). It moves by itself, and holds up no other call.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// match comm.rank() {
    ///     0 => drop(comm.start_send(vec![1u8, 2], 1)), // it is sent all the same
    ///     _ => assert_eq!(comm.recv_tensor(0)?.shape(), [2]),
    /// }
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_send<B: Buffer + Send + 'static>(&self, input: B, dst: usize) -> Work<B> {
        self.handle().unscoped().start_send(input, dst)
    }

    /// Starts a [`recv`](Self::recv). It moves by itself, and holds up no other call. If its
    /// [`Work`] is dropped, the message is left for the next receive.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// match comm.rank() {
    ///     0 => comm.send(&[1u8, 2], 1)?,
    ///     _ => assert_eq!(comm.start_recv([0u8; 2], 0).wait()?, [1, 2]),
    /// }
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_recv<B: BufferMut + Send + 'static>(&self, out: B, src: usize) -> Work<B> {
        self.handle().unscoped().start_recv(out, src)
    }

    /// Starts a [`recv_tensor`](Self::recv_tensor).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// match comm.rank() {
    ///     0 => comm.send(&true, 1)?,
    ///     _ => assert_eq!(comm.start_recv_tensor(0).wait()?.dtype(), DType::Bool),
    /// }
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_recv_tensor(&self, src: usize) -> Work<Tensor> {
        self.handle().unscoped().start_recv_tensor(src)
    }

    /// Starts a [`recv_any`](Self::recv_any). If the buffer comes back with no message, as after a
    /// cancellation, the sender's rank is given as `usize::MAX`.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let (peer, work) = (1 - comm.rank(), comm.start_recv_any(0u8));
    /// comm.send(&7u8, peer)?;
    /// assert_eq!(work.wait()?, (7, peer));
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_recv_any<B: BufferMut + Send + 'static>(&self, out: B) -> Work<(B, usize)> {
        self.handle().unscoped().start_recv_any(out)
    }

    /// Starts a [`recv_tensor_any`](Self::recv_tensor_any).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let work = comm.start_recv_tensor_any();
    /// comm.send(&[1u8, 2], 1 - comm.rank())?;
    /// assert_eq!(work.wait()?.0.shape(), [2]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_recv_tensor_any(&self) -> Work<(Tensor, usize)> {
        self.handle().unscoped().start_recv_tensor_any()
    }

    /// Starts a [`send_recv`](Self::send_recv).
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let peer = 1 - comm.rank();
    /// assert_eq!(comm.start_send_recv(0, peer, comm.rank(), peer).wait()?, (peer, comm.rank()));
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_send_recv<O, I>(&self, out: O, src: usize, input: I, dst: usize) -> Work<(O, I)>
    where
        O: BufferMut + Send + 'static,
        I: Buffer + Send + 'static,
    {
        self.handle().unscoped().start_send_recv(out, src, input, dst)
    }

    /// Starts an [`exchange`](Self::exchange) of these buffers, each with its peer.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let peer = 1 - comm.rank();
    /// let work = comm.start_exchange(vec![(0u8, peer); 2], vec![(3u8, peer), (4, peer)]);
    /// assert_eq!(work.wait()?.0, [(3, peer), (4, peer)]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn start_exchange<O, I>(
        &self,
        receives: Vec<(O, usize)>,
        sends: Vec<(I, usize)>,
    ) -> Work<Lists<O, I>>
    where
        O: BufferMut + Send + 'static,
        I: Buffer + Send + 'static,
    {
        self.handle().unscoped().start_exchange(receives, sends)
    }
}
