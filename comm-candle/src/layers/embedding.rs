//! An embedding that is split by token, and the arg-max and cross-entropy over its logits.

use std::ops::Range;

use candle_core::{D, DType, Module, Result, Tensor};
use candle_nn::Linear;
use comm_api::ReduceOp;

use super::linear::read;
use super::partition::{Part, Partition, Split};
use crate::error::invalid;
use crate::storage::{at_least_f32, to_f64};
use crate::{Checkpoint, Comm, Shard};

/// An embedding whose tokens are split among the ranks. Its `forward` takes the same ids on every
/// rank, and returns the same vectors on every rank. It can also serve as a language model's head,
/// tied or not.
#[derive(Clone, Debug)]
pub struct VocabParallelEmbedding {
    comm: Comm,
    weight: Tensor,
    partition: Partition,
}

impl VocabParallelEmbedding {
    /// Takes the rows `tokens` of the embedding's weight.
    pub fn new(comm: &Comm, weight: Tensor, tokens: Range<usize>) -> Result<Self> {
        Self::of(comm.clone(), Ok(Part { weight, bias: None, range: tokens, total: None }))
    }

    /// Reads this rank's [`share`](Comm::share) of the rows of `NAME.weight`.
    pub fn load(comm: &Comm, from: &Checkpoint, name: &str) -> Result<Self> {
        Self::of(comm.labeled(name), Self::read_share(comm, from, name))
    }

    fn read_share(comm: &Comm, from: &Checkpoint, name: &str) -> Result<Part> {
        let shape = from.shape(&format!("{name}.weight"))?;
        let tokens = shape.first().copied().unwrap_or(0);
        let part = read(from, name, 0, comm.share(tokens))?;
        if part.bias.is_some() {
            return Err(invalid(format!("{name:?} has a bias")));
        }
        Ok(part)
    }

    /// Makes the layer, after the ranks have checked that their parts fit together. `part` is a
    /// `Result`, so that a rank which could not read its part makes the other ranks fail too.
    fn of(comm: Comm, part: Result<Part>) -> Result<Self> {
        let (partition, part) =
            Partition::agree(&comm, "VocabParallelEmbedding", part, Split::Rows)?;
        Ok(Self { comm, weight: part.weight, partition })
    }

    /// This rank's weight.
    pub fn shards(&self) -> Vec<Shard> {
        vec![Shard::split(&self.weight)]
    }

    /// The logits of this rank's tokens, for a `hidden` that is the same on all ranks.
    /// [`Comm::gather_from`] makes them whole.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        Linear::new(self.weight.clone(), None).forward(&self.comm.copy_to(hidden)?)
    }

    /// The token ids, as u32, of the greatest [`logits`](Self::logits) across all ranks, along the
    /// last dimension. Each rank sends only its best candidate for each row. As in torch, a tie
    /// goes to the lowest id, and NaN counts as the greatest value.
    pub fn argmax(&self, logits: &Tensor) -> Result<Tensor> {
        let own = self.comm.or_refuse("argmax", self.best(&logits.detach()))?;
        let all = self.comm.all_gather_stack(&own)?.to_vec3::<f64>()?;
        self.comm.synchronize()?;
        // For each rank and row, `all` has the greatest value and its id.
        const VALUE: usize = 0;
        const ID: usize = 1;
        let winner = |row: usize| {
            let mut best = &all[0][row];
            for of_rank in &all[1..] {
                let next = &of_rank[row];
                let stays_best = best[VALUE].is_nan() || best[VALUE] >= next[VALUE];
                if !stays_best {
                    best = next;
                }
            }
            best[ID] as u32
        };
        let ids = (0..own.dim(0)?).map(winner).collect();
        Tensor::from_vec(ids, &logits.dims()[..logits.rank() - 1], logits.device())
    }

    /// Each row's greatest value and that value's token id, in f64. candle's own arg-max is not
    /// used, because it ignores NaN.
    fn best(&self, logits: &Tensor) -> Result<Tensor> {
        let Range { start, end } = self.partition.own;
        let rows = self.rows(logits)?;
        // `nans` is NaN for a row that contains a NaN, and otherwise 0. Adding `nans` makes NaN the
        // row's greatest value.
        let is_nan = rows.ne(&rows)?;
        let nans = is_nan.where_cond(&rows, &rows.zeros_like()?)?.sum_keepdim(D::Minus1)?;
        let greatest = (rows.max_keepdim(D::Minus1)? + nans)?;

        // An element wins if it equals the greatest value or is NaN. The other elements get the id
        // `u32::MAX`, so the minimum id is the first winner's.
        let wins = (rows.broadcast_eq(&greatest)? + is_nan)?;
        let ids = Tensor::arange(start as u32, end as u32, rows.device())?;
        let none = Tensor::new(u32::MAX, rows.device())?.broadcast_as(rows.shape())?;
        let first =
            wins.where_cond(&ids.broadcast_as(rows.shape())?, &none)?.min_keepdim(D::Minus1)?;
        Tensor::cat(&[to_f64(&greatest)?, to_f64(&first)?], 1)
    }

    /// The cross-entropy for each of `targets`, computed from this rank's [`logits`](Self::logits).
    /// The result has the shape of `targets`. The targets and the result are the same on all ranks.
    /// Take the result's `mean_all`, or weight it to leave tokens out.
    ///
    /// Only three numbers for each target are sent, so no rank holds the whole vocabulary's logits.
    /// The result is f32, or f64 for f64 logits.
    #[doc(alias = "vocab_parallel_cross_entropy")]
    pub fn cross_entropy(&self, logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
        const CALL: &str = "cross_entropy";
        let rows = self.comm.or_refuse(CALL, self.rows_for(logits, targets))?;
        // Subtracting any value from a row leaves the loss and the gradient unchanged. Subtracting
        // the greatest keeps the exponentials finite.
        let greatest = self.comm.or_refuse(CALL, rows.detach().max_keepdim(1))?;
        let greatest = self.comm.all_reduce(&greatest, ReduceOp::Max)?;

        // For each row, this rank contributes the sum of its exponentials, and the target's logit
        // if this rank holds the target token.
        let own_terms = || {
            let shifted = rows.broadcast_sub(&greatest)?;
            let places = self.places(targets)?;
            let picked = shifted.gather(&places.rows.unsqueeze(1)?, 1)?.squeeze(1)?;
            let picked = places.is_own.where_cond(&picked, &picked.zeros_like()?)?;
            Tensor::stack(&[shifted.exp()?.sum(1)?, picked], 0)
        };
        let terms = self.comm.reduce_from(&self.comm.or_refuse(CALL, own_terms())?)?;
        let sum_of_exponentials = terms.get(0)?;
        let target_logit = terms.get(1)?;
        (sum_of_exponentials.log()? - target_logit)?.reshape(targets.shape())
    }

    /// `logits` as a matrix with one row for each of `targets`, in at least f32.
    fn rows_for(&self, logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let rows = self.rows(logits)?;
        if &logits.dims()[..logits.rank() - 1] != targets.dims() {
            return Err(invalid(format!(
                "logits of shape {:?} do not fit targets of shape {:?}",
                logits.dims(),
                targets.dims()
            )));
        }
        rows.to_dtype(at_least_f32(rows.dtype()))
    }

    /// `logits` as a matrix with one column for each of this rank's tokens.
    fn rows(&self, logits: &Tensor) -> Result<Tensor> {
        let Range { start, end } = self.partition.own;
        if logits.dims().last() != Some(&(end - start)) {
            let shape = logits.dims();
            return Err(invalid(format!(
                "logits of shape {shape:?} are not of the tokens {start}..{end}"
            )));
        }
        logits.reshape(((), end - start))
    }

    /// Finds which of `ids` are this rank's tokens, and their rows in its weight.
    fn places(&self, ids: &Tensor) -> Result<Places> {
        let Partition { own, total, .. } = &self.partition;
        if !ids.dtype().is_int() {
            return Err(invalid(format!("token ids must be integers, not {:?}", ids.dtype())));
        }
        let mut rows = Vec::new();
        let mut is_own = Vec::new();
        for id in ids.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()? {
            let Some(id) = usize::try_from(id).ok().filter(|id| id < total) else {
                return Err(invalid(format!("token {id} is not in a vocabulary of {total}")));
            };
            rows.push(if own.contains(&id) { (id - own.start) as u32 } else { 0 });
            is_own.push(u8::from(own.contains(&id)));
        }
        let device = self.weight.device();
        Ok(Places { rows: Tensor::new(rows, device)?, is_own: Tensor::new(is_own, device)? })
    }

    /// The vectors of this rank's tokens among `ids`, and zeros for the others.
    fn own_vectors(&self, ids: &Tensor) -> Result<Tensor> {
        let places = self.places(ids)?;
        let vectors = self.weight.index_select(&places.rows, 0)?;
        let is_own = places.is_own.unsqueeze(1)?.broadcast_as(vectors.shape())?;
        let shape = [ids.dims(), &self.weight.dims()[1..]].concat();
        is_own.where_cond(&vectors, &vectors.zeros_like()?)?.reshape(shape)
    }
}

/// Where a flat list of tokens lies in this rank's weight.
struct Places {
    /// Each token's row, or 0 for a token that another rank has.
    rows: Tensor,
    is_own: Tensor,
}

impl Module for VocabParallelEmbedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let own = self.comm.or_refuse("VocabParallelEmbedding", self.own_vectors(ids))?;
        self.comm.reduce_from(&own)
    }
}
