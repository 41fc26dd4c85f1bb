//! The norm of a model's gradients, wherever its parameters are kept.

use std::collections::HashSet;
use std::ops::Range;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};
use comm_api::{Communicator, ErrorKind};

use crate::Comm;
use crate::error::invalid;
use crate::storage::to_f64;

/// The part of a parameter that this rank holds. Each [layer](crate::layers) has a `shards` method
/// that lists its parts.
#[derive(Clone, Debug)]
pub struct Shard {
    tensor: Tensor,
    /// The rows that this rank counts in the norm, because no earlier rank has them. `None` means
    /// all rows.
    counted: Option<Range<usize>>,
}

impl Shard {
    /// Elements that no other rank holds.
    pub fn split(tensor: &Tensor) -> Self {
        Self { tensor: tensor.clone(), counted: None }
    }

    /// A parameter that every rank of `comm` holds whole, with the same gradient.
    pub fn replicated(comm: &Comm, tensor: &Tensor) -> Self {
        // Only rank 0 counts it.
        let counted = if comm.rank() == 0 { None } else { Some(0..0) };
        Self { tensor: tensor.clone(), counted }
    }

    /// A shard of which this rank counts only `rows` in the norm. An earlier rank counts the rest.
    pub(crate) fn counting(tensor: &Tensor, rows: Range<usize>) -> Self {
        Self { tensor: tensor.clone(), counted: Some(rows) }
    }

    /// This rank's tensor.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }
}

/// The L2 norm of the whole model's gradient. Each rank of `comm` passes the `shards` that it
/// holds. The norm is summed in f64, and is the same on all ranks. It is NaN or infinite if any
/// rank's gradients are.
pub fn grad_norm(comm: &Comm, grads: &GradStore, shards: &[Shard]) -> Result<f64> {
    Ok(squares(comm, grads, shards)?.iter().sum::<f64>().sqrt())
}

/// If the gradients' [norm](grad_norm) is above `max_norm`, scales the gradients down to that norm.
/// Returns the norm from before the scaling. If the norm is NaN or infinite, every rank gets an
/// error that names the ranks at fault, and no gradient changes.
pub fn clip_grad_norm(
    comm: &Comm,
    grads: &mut GradStore,
    shards: &[Shard],
    max_norm: f64,
) -> Result<f64> {
    comm.or_refuse("clip_grad_norm", check_max_norm(max_norm))?;
    let squares = squares(comm, grads, shards)?;
    let at_fault: Vec<_> = (0..comm.size()).filter(|&rank| !squares[rank].is_finite()).collect();
    let norm = squares.iter().sum::<f64>().sqrt();
    if !norm.is_finite() {
        let cause = format!("the gradients' norm is {norm}, from those of ranks {at_fault:?}");
        let error = comm_api::Error::new(ErrorKind::InvalidArgument, cause);
        return Err(error.with_ranks(at_fault).into());
    }
    scale(grads, shards, norm, max_norm)?;
    Ok(norm)
}

/// Each rank's sum of squares.
fn squares(comm: &Comm, grads: &GradStore, shards: &[Shard]) -> Result<Vec<f64>> {
    let own = comm.or_refuse("grad_norm", own_squares(grads, shards))?;
    let mut all = vec![0.0; comm.size()];
    comm.raw().all_gather_base(&mut all, &own)?;
    Ok(all)
}

/// The sum of the squares of the gradients that this rank counts.
pub(crate) fn own_squares(grads: &GradStore, shards: &[Shard]) -> Result<f64> {
    let mut sums = Vec::new();
    for Shard { tensor, counted } in distinct(shards) {
        let Some(gradient) = grads.get(tensor) else { continue };
        if gradient.elem_count() == 0 {
            continue;
        }
        let squares = to_f64(&gradient.detach())?.sqr()?;
        let all = squares.sum_all()?;
        sums.push(match counted {
            None => all,
            // Rows that another rank counts are multiplied by 0 rather than skipped. Finite rows
            // then add nothing, but a NaN that only this rank has still reaches the norm.
            Some(rows) if rows.is_empty() => (all * 0.0)?,
            Some(rows) => (squares.narrow(0, rows.start, rows.len())?.sum_all()? + (all * 0.0)?)?,
        });
    }
    // The sums are read only at the end, since reading a sum waits for the GPU.
    let mut total = 0.0;
    for sum in &sums {
        total += sum.to_scalar::<f64>()?;
    }
    Ok(total)
}

pub(crate) fn check_max_norm(max_norm: f64) -> Result<()> {
    if max_norm >= 0.0 {
        Ok(())
    } else {
        Err(invalid(format!("max_norm is {max_norm}, not 0 or more")))
    }
}

/// The shards without repeats. A tied weight is listed by each layer that uses it, but has only one
/// gradient.
fn distinct(shards: &[Shard]) -> impl Iterator<Item = &Shard> {
    let mut seen = HashSet::new();
    shards.iter().filter(move |shard| seen.insert(shard.tensor.id()))
}

/// Scales the gradients down from `norm` to `max_norm`, if `norm` is larger.
pub(crate) fn scale(
    grads: &mut GradStore,
    shards: &[Shard],
    norm: f64,
    max_norm: f64,
) -> Result<()> {
    if norm <= max_norm {
        return Ok(());
    }
    for parameter in distinct(shards).map(Shard::tensor) {
        if let Some(gradient) = grads.get(parameter) {
            grads.insert(parameter, (gradient.detach() * (max_norm / norm))?);
        }
    }
    Ok(())
}
