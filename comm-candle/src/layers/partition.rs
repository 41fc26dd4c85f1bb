//! Which rows or columns of a weight each rank holds.

use std::ops::Range;

use candle_core::{Result, Tensor};
use comm_api::Communicator;

use crate::Comm;
use crate::error::invalid;

#[derive(Clone, Debug)]
pub(super) struct Partition {
    pub own: Range<usize>,
    pub total: usize,
    /// How many of the first of `own` the rank before holds too.
    pub repeated: usize,
    /// Whether any two ranks hold the same.
    pub overlaps: bool,
}

/// What a rank brings to a layer.
pub(super) struct Part {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub range: Range<usize>,
    /// The whole's length, where a checkpoint tells it.
    pub total: Option<usize>,
}

impl Part {
    /// `dim` is the weight's dimension that is split.
    fn check(self, dim: usize) -> Result<Self> {
        let (weight, range) = (self.weight.dims(), &self.range);
        if range.is_empty() {
            return Err(invalid(format!("its part {range:?} is empty: use fewer ranks")));
        }
        if weight.len() != 2 || weight[dim] != range.len() {
            let length = range.len();
            return Err(invalid(format!(
                "the part {range:?} needs a matrix with {length} along dim {dim}, not shape {weight:?}"
            )));
        }
        match self.bias.as_ref().map(Tensor::dims).filter(|bias| *bias != &weight[..1]) {
            Some(bias) => Err(invalid(format!(
                "a bias of shape {bias:?} does not fit a weight of {weight:?}"
            ))),
            None => Ok(self),
        }
    }
}

impl Partition {
    /// Fails on every rank unless each has a part, and the parts cover the whole in rank order.
    pub fn agree(
        comm: &Comm,
        layer: &str,
        part: Result<Part>,
        dim: usize,
        may_overlap: bool,
    ) -> Result<(Self, Part)> {
        let part = comm.or_refuse(layer, part.and_then(|part| part.check(dim)))?;
        let own = [part.range.start, part.range.end, part.total.unwrap_or(0)];
        let mut all = vec![0; 3 * comm.size()];
        comm.raw().all_gather_base(&mut all, &own)?;

        let ranges: Vec<_> = all.chunks(3).map(|it| it[0]..it[1]).collect();
        let total = all.iter().copied().max().unwrap_or(0);
        let pairs = || ranges.iter().zip(&ranges[1..]);
        let overlaps = pairs().any(|(a, b)| b.start < a.end);
        let in_order = pairs().all(|(a, b)| (a.start..=a.end).contains(&b.start) && a.end <= b.end);
        let covered = ranges[0].start == 0 && ranges[comm.size() - 1].end == total;
        if !in_order || !covered || overlaps && !may_overlap {
            let once = if may_overlap { "" } else { " once" };
            return Err(invalid(format!(
                "the ranks' parts {ranges:?} of a {layer} do not cover 0..{total}{once}, in order"
            )));
        }
        let before = comm.rank().checked_sub(1).map_or(0, |rank| ranges[rank].end);
        let repeated = before - part.range.start;
        Ok((Self { own: part.range.clone(), total, repeated, overlaps }, part))
    }
}
