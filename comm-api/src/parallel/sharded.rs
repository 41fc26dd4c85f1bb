//! A flat buffer of parameters, split among ranks.

use std::ops::Range;

use super::{allocate, even_part, invalid, shares};
use crate::compose::{BufferInfo, CopyRange, copy_ranges, refuse};
use crate::{AnyCommunicator, Buffer, Communicator, Device, ReduceOp, Result, Tensor};

/// This rank's shard of a flat buffer of parameters, as in ZeRO. A rank keeps optimizer state only
/// for its shard, and holds the whole buffer only while it uses it.
///
/// The buffer may have any length. There is no padding: shards differ by at most one element, and
/// some are empty if there are more ranks than elements.
///
/// ```
/// # use comm_api::{parallel::ShardedParameters, prelude::*};
/// comm_api::launch(2, |comm| {
///     let loaded = if comm.rank() == 0 { vec![1f32, 2.0, 3.0] } else { vec![] };
///     let mut parameters = ShardedParameters::scatter(&comm, &loaded, 0)?;
///     assert_eq!(parameters.range(), [0..2, 2..3][comm.rank()]);
///
///     let gradients = vec![comm.rank() as f32; 3];
///     let mean = parameters.reduce_scatter(&gradients, ReduceOp::Avg)?;
///     let shard = parameters.shard_mut().as_mut_slice::<f32>()?;
///     shard.iter_mut().zip(mean.as_slice::<f32>()?).for_each(|(value, step)| *value -= step);
///
///     assert_eq!(parameters.gather()?.as_slice::<f32>()?, [0.5, 1.5, 2.5]);
///     comm_api::Result::Ok(())
/// })?;
/// # comm_api::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct ShardedParameters {
    comm: AnyCommunicator,
    shard: Tensor,
    /// The length of each rank's shard.
    sizes: Vec<usize>,
}

impl ShardedParameters {
    /// Shards `root`'s one-dimensional `whole`. What other ranks pass is ignored: they learn the
    /// length and dtype, and get their shards on the same kind of device.
    ///
    /// All later calls carry `comm`'s label, which tells several sets of parameters apart.
    pub fn scatter(
        comm: &impl Communicator,
        whole: &(impl Buffer + ?Sized),
        root: usize,
    ) -> Result<Self> {
        let comm = comm.to_any();
        let refused = |error| refuse(&comm, "ShardedParameters::scatter", error);
        // The root first broadcasts a tensor of shape [length, 0]. That tensor has no elements, but
        // tells the other ranks the length, dtype and device of `whole`.
        let header = if comm.rank() == root {
            let info = flat(whole).map_err(refused)?;
            Some(info.allocate(&[info.count(), 0]).map_err(refused)?)
        } else {
            None
        };
        let header = comm.broadcast_tensor(header, root)?;

        let length = header.shape().first().copied().unwrap_or(0);
        let sizes: Vec<_> = shares(&comm, length).iter().map(Range::len).collect();
        // The scatter is an all-to-all in which only the root sends.
        let (shard, _) = if comm.rank() == root {
            comm.all_to_all_split(whole, &sizes)?
        } else {
            // The other ranks pass an empty tensor with the root's dtype and kind of device.
            let info = BufferInfo::of(&header).map_err(refused)?;
            let nothing = info.allocate(&[0]).map_err(refused)?;
            comm.all_to_all_split(&nothing, &vec![0; comm.size()])?
        };
        Ok(Self::holding(comm, shard, sizes))
    }

    /// Joins the ranks' one-dimensional pieces, in rank order, and shards the result. The pieces
    /// may have any lengths, including 0, so a checkpoint can resume on any number of ranks. No
    /// rank ever holds more than its own piece and its own shard.
    ///
    /// ```
    /// # use comm_api::{parallel::ShardedParameters, prelude::*};
    /// let saved_by_two: [&[f32]; 2] = [&[1.0, 2.0, 3.0], &[4.0, 5.0, 6.0]];
    /// comm_api::launch(3, |comm| {
    ///     let piece = saved_by_two.get(comm.rank()).copied().unwrap_or_default();
    ///     let parameters = ShardedParameters::from_shard(&comm, piece)?;
    ///     let expected = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]][comm.rank()];
    ///     Ok(assert_eq!(parameters.shard().as_slice::<f32>()?, expected))
    /// })?;
    /// # comm_api::Result::Ok(())
    /// ```
    pub fn from_shard(comm: &impl Communicator, piece: &(impl Buffer + ?Sized)) -> Result<Self> {
        let comm = comm.to_any();
        let refused = |error| refuse(&comm, "ShardedParameters::from_shard", error);
        let count = flat(piece).map_err(refused)?.count();
        let mut counts = vec![0usize; comm.size()];
        comm.all_gather_base(&mut counts, &count)?;

        let sum = |counts: &[usize]| counts.iter().copied().fold(0, usize::saturating_add);
        let shares = shares(&comm, sum(&counts));
        // This rank's piece covers `start..end` of the whole buffer. Each rank is sent the part of
        // the piece that overlaps that rank's share.
        let start = sum(&counts[..comm.rank()]);
        let end = start.saturating_add(count);
        let overlap = |share: &Range<usize>| (share.start.max(start)..share.end.min(end)).len();
        let send_counts: Vec<_> = shares.iter().map(overlap).collect();
        let (shard, _) = comm.all_to_all_split(piece, &send_counts)?;
        Ok(Self::holding(comm, shard, shares.iter().map(Range::len).collect()))
    }

    /// Builds the value from this rank's `shard` and the `sizes` of all ranks' shards.
    fn holding(comm: AnyCommunicator, mut shard: Tensor, sizes: Vec<usize>) -> Self {
        // Every `gather` is faster if the shard is in shared memory. If the copy fails, as when
        // shared memory is full, the shard stays in ordinary memory.
        if shard.device() == Device::Cpu
            && let Ok(shared) = copy_to_shared_memory(&comm, &shard)
        {
            shard = shared;
        }
        Self { comm, shard, sizes }
    }

    /// Where this rank's shard lies in the whole buffer.
    pub fn range(&self) -> Range<usize> {
        even_part(self.sizes.iter().sum(), self.comm.size(), self.comm.rank())
    }

    /// This rank's shard.
    pub fn shard(&self) -> &Tensor {
        &self.shard
    }

    /// This rank's shard, for the optimizer to update. It must keep its shape.
    pub fn shard_mut(&mut self) -> &mut Tensor {
        &mut self.shard
    }

    /// Returns the whole buffer on every rank, on the shard's device.
    pub fn gather(&self) -> Result<Tensor> {
        let shape = self.shard.shape();
        let expected = [self.sizes[self.comm.rank()]];
        if shape != expected {
            let cause = format!("the shard has shape {shape:?}, but must keep {expected:?}");
            let error = invalid(cause);
            return Err(refuse(&self.comm, "ShardedParameters::gather", error));
        }
        let (whole, _) = self.comm.all_gather_cat(&self.shard, 0)?;
        Ok(whole)
    }

    /// Reduces all ranks' `gradients` of the whole buffer, and returns the part of the result that
    /// belongs to this rank's shard. The gradients may have another dtype and device than the
    /// parameters. They move fastest from a tensor that [`alloc`](Communicator::alloc) has given.
    pub fn reduce_scatter(
        &self,
        gradients: &(impl Buffer + ?Sized),
        op: ReduceOp,
    ) -> Result<Tensor> {
        let refused = |error| refuse(&self.comm, "ShardedParameters::reduce_scatter", error);
        let given = flat(gradients).map_err(refused)?.count();
        let length: usize = self.sizes.iter().sum();
        if given != length {
            let cause = format!("there are {given} gradients for {length} parameters");
            return Err(refused(invalid(cause)));
        }
        self.comm.reduce_scatter_split(gradients, 0, &self.sizes, op)
    }
}

fn copy_to_shared_memory(comm: &AnyCommunicator, shard: &Tensor) -> Result<Tensor> {
    let info = BufferInfo::of(shard)?;
    let mut copy = allocate(comm, &info, info.count())?;
    copy_ranges(
        Some(comm),
        &mut copy,
        shard,
        &[CopyRange { to: 0, from: 0, count: info.count() }],
    )?;
    Ok(copy)
}

/// Describes a buffer, which must have one dimension.
fn flat(buffer: &(impl Buffer + ?Sized)) -> Result<BufferInfo> {
    let info = BufferInfo::of(buffer)?;
    match info.shape() {
        [_] => Ok(info),
        shape => Err(invalid(format!("the buffer must be flat, but has shape {shape:?}"))),
    }
}
