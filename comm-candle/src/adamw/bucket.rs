//! Moves the gradients and weights of several variables in one collective.
//!
//! A bucket is a matrix with one row for each rank. Row `r` has rank `r`'s share of each of the
//! bucket's variables, padded to the longest share of that variable. So a reduce-scatter gives a
//! rank its shares of the gradients, and an all-gather of the rows gives it all the weights. The
//! matrix exists only during those calls.

use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor};
use comm_api::ReduceOp;
use comm_api::compose::CopyRange;
use comm_api::parallel::shares;

use super::parameter::Parameter;
use crate::Comm;
use crate::storage::copy;

/// The most elements in a bucket, unless one variable has more.
const CAPACITY: usize = 1 << 20;

/// Variables that are sent in the same collective. A bucket has at least one variable, and all its
/// variables have the same dtype.
#[derive(Debug, Default)]
pub(super) struct Bucket {
    members: Vec<Member>,
    /// The length of a row.
    width: usize,
}

#[derive(Debug)]
struct Member {
    /// The variable's index among the parameters.
    index: usize,
    /// The column at which the variable's share starts in each row.
    column: usize,
}

impl Bucket {
    /// Packs into buckets the parameters whose index `is_included` accepts. That function must give
    /// the same answers on all ranks.
    pub fn pack(
        comm: &Comm,
        parameters: &[Parameter],
        is_included: impl Fn(usize) -> bool,
    ) -> Vec<Self> {
        let mut buckets = Vec::<Self>::new();
        // For each dtype, the index of the bucket that is being filled.
        let mut filling = HashMap::<DType, usize>::new();
        for (index, parameter) in parameters.iter().enumerate() {
            let width = parameter.variable.elem_count().div_ceil(comm.size());
            if width == 0 || !is_included(index) {
                continue;
            }
            let dtype = parameter.variable.dtype();
            let has_room = |&at: &usize| (buckets[at].width + width) * comm.size() <= CAPACITY;
            if !filling.get(&dtype).is_some_and(has_room) {
                filling.insert(dtype, buckets.len());
                buckets.push(Self::default());
            }
            let bucket = &mut buckets[filling[&dtype]];
            bucket.members.push(Member { index, column: bucket.width });
            bucket.width += width;
        }
        buckets
    }

    /// Averages the bucket's gradients over the ranks with a reduce-scatter, and adds this rank's
    /// share of each mean to the parameter's accumulated gradient.
    pub fn reduce(
        &self,
        comm: &Comm,
        parameters: &mut [Parameter],
        grads: &GradStore,
    ) -> Result<()> {
        let matrix = self.gradients(comm, parameters, grads);
        let matrix = comm.or_refuse("ShardedAdamW::accumulate", matrix)?;
        let row = comm.reduce_scatter(&matrix, 0, ReduceOp::Avg)?;
        for member in &self.members {
            let parameter = &mut parameters[member.index];
            let Some(state) = &mut parameter.state else { continue };
            let mean = row.narrow(0, member.column, parameter.own.len())?;
            state.gradient = Some(match state.gradient.take() {
                Some(sum) => (sum + mean)?,
                None => mean,
            });
        }
        Ok(())
    }

    /// This rank's gradients as a flat matrix, with zeros for variables that have no gradient on
    /// this rank.
    fn gradients(
        &self,
        comm: &Comm,
        parameters: &[Parameter],
        grads: &GradStore,
    ) -> Result<Tensor> {
        let first = &parameters[self.members[0].index];
        let dtype = first.state_dtype();
        let matrix = Tensor::zeros(comm.size() * self.width, dtype, first.variable.device())?;
        for member in &self.members {
            if let Some(gradient) = grads.get(&parameters[member.index].variable) {
                let ranges = self.ranges_into_matrix(comm, member, gradient);
                copy(comm, &matrix, &gradient.detach().to_dtype(dtype)?, &ranges)?;
            }
        }
        Ok(matrix)
    }

    /// Overwrites the variables with all ranks' new shares. `update` computes this rank's share of
    /// a parameter, or returns `None` if that share is empty.
    pub fn gather(
        &self,
        comm: &Comm,
        parameters: &mut [Parameter],
        update: impl FnMut(&mut Parameter) -> Result<Option<Tensor>>,
    ) -> Result<()> {
        let row = self.updated_row(comm, parameters, update);
        let row = comm.or_refuse("ShardedAdamW::step", row)?;
        let matrix = comm.all_gather_stack(&row)?;
        drop(row);
        for member in &self.members {
            let variable = &parameters[member.index].variable;
            let mut ranges = self.ranges_into_matrix(comm, member, variable);
            // These copies go the other way, from the matrix to the variable.
            for range in &mut ranges {
                std::mem::swap(&mut range.to, &mut range.from);
            }
            copy(comm, variable, &matrix, &ranges)?;
        }
        Ok(())
    }

    /// This rank's row of the matrix, with the new shares that `update` computes.
    fn updated_row(
        &self,
        comm: &Comm,
        parameters: &mut [Parameter],
        mut update: impl FnMut(&mut Parameter) -> Result<Option<Tensor>>,
    ) -> Result<Tensor> {
        let first = &parameters[self.members[0].index].variable;
        let row = Tensor::zeros(self.width, first.dtype(), first.device())?;
        for member in &self.members {
            if let Some(share) = update(&mut parameters[member.index])? {
                let all = CopyRange { to: member.column, from: 0, count: share.elem_count() };
                copy(comm, &row, &share, &[all])?;
            }
        }
        Ok(row)
    }

    /// The copies that put each rank's share of `whole` in that rank's row.
    fn ranges_into_matrix(&self, comm: &Comm, member: &Member, whole: &Tensor) -> Vec<CopyRange> {
        let mut ranges = Vec::new();
        for (rank, share) in shares(comm.raw(), whole.elem_count()).into_iter().enumerate() {
            let to = rank * self.width + member.column;
            ranges.push(CopyRange { to, from: share.start, count: share.len() });
        }
        ranges
    }
}
