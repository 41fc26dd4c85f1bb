//! A gather that gradients can flow back through.

use std::time::Duration;

use super::invalid;
use crate::compose::{BufferInfo, CopyRange, copy_ranges, refuse};
use crate::{AnyCommunicator, Buffer, Communicator, Error, ErrorKind, ReduceOp, Result, Tensor};

/// The two halves of a differentiable gather, for contrastive losses and batch statistics. The
/// forward half concatenates every rank's tensor. The backward half turns the gradient of that
/// result into the gradient of each rank's own tensor.
///
/// Results are on their input's device. The calls are labeled `LABEL/forward` and `LABEL/backward`,
/// so [`metrics`](Communicator::metrics) shows them apart.
///
/// ```
/// # use comm_api::{parallel::SyncGather, prelude::*};
/// comm_api::launch(2, |comm| {
///     let gather = SyncGather::new(Some(&comm)).label("features");
///     let (all, sizes) = gather.forward([&[1f32, 2.0][..], &[3.0]][comm.rank()])?;
///     assert_eq!(all.as_slice::<f32>()?, [1.0, 2.0, 3.0]);
///
///     let own = gather.backward(&[0.5f32, 1.0, 1.5], &sizes)?; // both ranks' losses used `all`
///     assert_eq!(own.as_slice::<f32>()?, [&[1.0, 2.0][..], &[3.0]][comm.rank()]);
///     comm_api::Result::Ok(())
/// })?;
/// # comm_api::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SyncGather {
    group: Option<AnyCommunicator>,
    dim: usize,
    equal_sizes: bool,
    sum_gradients: bool,
    label: String,
    timeout: Option<Duration>,
}

impl SyncGather {
    /// A gather over `group`. With `None`, the gather just copies its input, so the same model code
    /// also runs in a single process.
    pub fn new(group: Option<&AnyCommunicator>) -> Self {
        Self {
            group: group.cloned(),
            dim: 0,
            equal_sizes: false,
            sum_gradients: true,
            label: "gather".to_owned(),
            timeout: Some(Duration::from_secs(60)),
        }
    }

    /// The dimension to concatenate along. The default is 0.
    pub fn dim(self, dim: usize) -> Self {
        Self { dim, ..self }
    }

    /// Declares that all ranks' tensors have the same shape, so that differing shapes give a
    /// `Mismatch`. Along dimension 0, this also saves the round in which the ranks exchange their
    /// lengths. It is off by default.
    pub fn equal_sizes(self, equal_sizes: bool) -> Self {
        Self { equal_sizes, ..self }
    }

    /// Whether [`backward`](Self::backward) sums over the ranks, as it does by default. The sum is
    /// the gradient of the sum of the ranks' losses. Without it a rank gets the gradient of its own
    /// loss only, and nothing is communicated.
    pub fn sum_gradients(self, sum_gradients: bool) -> Self {
        Self { sum_gradients, ..self }
    }

    /// The name in errors, metrics and traces, on which ranks must agree. The default is `gather`.
    pub fn label(self, label: &str) -> Self {
        Self { label: label.to_owned(), ..self }
    }

    /// The deadline, in place of the group's, or `None` for none. The default is 60 s.
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: timeout.into(), ..self }
    }

    /// Returns every rank's `input` concatenated, and each rank's length along the dimension, which
    /// [`backward`](Self::backward) needs.
    pub fn forward(&self, input: &(impl Buffer + ?Sized)) -> Result<(Tensor, Vec<usize>)> {
        let Some(comm) = self.group_for("forward") else {
            // With no group, this is rank 0 of 1, whose piece is all of `input`.
            let sizes = vec![self.info(input)?.shape()[self.dim]];
            return Ok((self.piece(input, &sizes, 0, 1)?, sizes));
        };
        let gathered = if !self.equal_sizes {
            comm.all_gather_cat(input, self.dim)
        } else if self.dim == 0 {
            self.gather_equal_rows(&comm, input)
        } else {
            comm.all_gather_cat(input, self.dim)
                .and_then(|(all, sizes)| self.check_equal(all, sizes))
        };
        gathered.map_err(|error| self.explain(error, input))
    }

    /// Takes the gradient of what [`forward`](Self::forward) returned, with the `sizes` that came
    /// with it, and returns the gradient of this rank's input.
    pub fn backward(&self, gradient: &(impl Buffer + ?Sized), sizes: &[usize]) -> Result<Tensor> {
        let result = match self.group_for("backward") {
            // With no group, this is rank 0 of 1, whose piece is all of `gradient`.
            None => self.piece(gradient, sizes, 0, 1),
            Some(comm) if !self.sum_gradients => {
                self.piece(gradient, sizes, comm.rank(), comm.size())
            }
            Some(comm) => comm.reduce_scatter_split(gradient, self.dim, sizes, ReduceOp::Sum),
        };
        result.map_err(|error| self.explain(error, gradient))
    }

    /// The group, with the label and the deadline for the forward or backward `pass`.
    fn group_for(&self, pass: &str) -> Option<AnyCommunicator> {
        let label = format!("{}/{pass}", self.label);
        self.group.as_ref().map(|group| group.labeled(&label).with_timeout(self.timeout))
    }

    /// Describes a buffer. Fails if the buffer has too few dimensions for `self.dim`.
    fn info(&self, buffer: &(impl Buffer + ?Sized)) -> Result<BufferInfo> {
        let info = BufferInfo::of(buffer)?;
        let dim = self.dim;
        let shape = info.shape();
        if dim >= shape.len() {
            return Err(invalid(format!("dim {dim} is out of range for shape {shape:?}")));
        }
        Ok(info)
    }

    /// Gathers along dimension 0 in one round, since all ranks are known to have `input`'s shape.
    fn gather_equal_rows(
        &self,
        comm: &AnyCommunicator,
        input: &(impl Buffer + ?Sized),
    ) -> Result<(Tensor, Vec<usize>)> {
        // If this rank cannot make its output, `refuse` makes the peers' all-gather fail too.
        let (mut all, sizes) = self.allocate_equal_rows(input, comm.size()).map_err(|error| {
            refuse(comm, &format!("SyncGather::forward {:?}", self.label), error)
        })?;
        comm.all_gather_base(&mut all, input)?;
        Ok((all, sizes))
    }

    /// Allocates the output for `ranks` tensors of `input`'s shape, joined along dimension 0. Also
    /// returns each rank's number of rows.
    fn allocate_equal_rows(
        &self,
        input: &(impl Buffer + ?Sized),
        ranks: usize,
    ) -> Result<(Tensor, Vec<usize>)> {
        let info = self.info(input)?;
        let mut shape = info.shape().to_vec();
        let sizes = vec![shape[0]; ranks];
        shape[0] = shape[0].saturating_mul(ranks);
        Ok((info.allocate(&shape)?, sizes))
    }

    /// Returns the result of a gather unchanged, unless some rank's size differs from rank 0's.
    fn check_equal(&self, all: Tensor, sizes: Vec<usize>) -> Result<(Tensor, Vec<usize>)> {
        let odd: Vec<_> = (0..sizes.len()).filter(|&rank| sizes[rank] != sizes[0]).collect();
        if odd.is_empty() {
            return Ok((all, sizes));
        }
        let cause = format!("gather {:?} declares equal sizes, but they are {sizes:?}", self.label);
        Err(Error::new(ErrorKind::Mismatch, cause).with_ranks(odd))
    }

    /// Cuts `whole` along `self.dim` into pieces with the lengths `sizes`, and returns a copy of
    /// the piece of `rank`. Fails unless there are `ranks` sizes and they add up to the length of
    /// that dimension.
    fn piece(
        &self,
        whole: &(impl Buffer + ?Sized),
        sizes: &[usize],
        rank: usize,
        ranks: usize,
    ) -> Result<Tensor> {
        let info = self.info(whole)?;
        let mut shape = info.shape().to_vec();
        let length = shape[self.dim];
        let sum = sizes.iter().try_fold(0usize, |sum, &size| sum.checked_add(size));
        if sizes.len() != ranks || sum != Some(length) {
            return Err(invalid(format!(
                "gather {:?} needs {ranks} sizes that add up to {length}, not {sizes:?}",
                self.label
            )));
        }
        shape[self.dim] = sizes[rank];
        // `whole` has one block for each index of the dimensions before `dim`. A block has `length`
        // rows, and a row has the elements of the dimensions after `dim`. The piece takes `count`
        // consecutive elements from each block.
        let row: usize = shape[self.dim + 1..].iter().product();
        let rows_before: usize = sizes[..rank].iter().sum();
        let count = sizes[rank] * row;
        // An empty piece needs no copies, however many blocks there are.
        let blocks = if count == 0 { 0 } else { shape[..self.dim].iter().product() };
        let range = |block: usize| {
            let first_row = block * length + rows_before;
            CopyRange { to: block * count, from: first_row * row, count }
        };
        let mut piece = info.allocate(&shape)?;
        let ranges: Vec<_> = (0..blocks).map(range).collect();
        copy_ranges(self.group.as_ref(), &mut piece, whole, &ranges)?;
        Ok(piece)
    }

    /// Adds the shape of this rank's `buffer`, and the dimension of the gather, to `error`.
    fn explain(&self, error: Error, buffer: &(impl Buffer + ?Sized)) -> Error {
        let Ok(info) = BufferInfo::of(buffer) else { return error };
        let shape = info.shape();
        let dim = self.dim;
        error.with_note(format_args!("this rank has shape {shape:?}, and gathers along dim {dim}"))
    }
}
