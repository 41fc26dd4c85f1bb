//! Which rows or columns of a weight each rank holds.

use std::ops::Range;

use candle_core::{Result, Tensor};
use comm_api::Communicator;

use crate::Comm;
use crate::error::invalid;

/// How a weight is split among the ranks.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Split {
    Rows,
    /// By rows, where neighbouring ranks may hold some of the same rows.
    OverlappingRows,
    Columns,
}

/// This rank's rows or columns, and how they relate to the other ranks'.
#[derive(Clone, Debug)]
pub(super) struct Partition {
    pub own: Range<usize>,
    pub total: usize,
    /// How many rows at the start of `own` are also held by the previous rank.
    pub repeated: usize,
    /// True if any row is held by two ranks.
    pub overlaps: bool,
}

/// What a rank brings to a layer.
pub(super) struct Part {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub range: Range<usize>,
    /// The length of the whole weight along the split dimension, if a checkpoint has given it.
    pub total: Option<usize>,
}

impl Part {
    /// Checks that the weight and the bias fit the range. `dim` is the dimension that is split.
    fn check(self, dim: usize) -> Result<Self> {
        let weight = self.weight.dims();
        let range = &self.range;
        if range.is_empty() {
            return Err(invalid(format!("its part {range:?} is empty: use fewer ranks")));
        }
        if weight.len() != 2 || weight[dim] != range.len() {
            let length = range.len();
            return Err(invalid(format!(
                "the part {range:?} needs a matrix with {length} along dim {dim}, not shape {weight:?}"
            )));
        }
        if let Some(bias) = &self.bias
            && bias.dims() != &weight[..1]
        {
            let bias = bias.dims();
            return Err(invalid(format!(
                "a bias of shape {bias:?} does not fit a weight of {weight:?}"
            )));
        }
        Ok(self)
    }
}

impl Partition {
    /// Gathers the ranks' ranges, and returns this rank's partition together with its checked
    /// `part`. Fails on every rank unless each rank has a valid part, and the parts cover the whole
    /// weight in rank order.
    pub fn agree(
        comm: &Comm,
        layer: &str,
        part: Result<Part>,
        split: Split,
    ) -> Result<(Self, Part)> {
        let dim = if split == Split::Columns { 1 } else { 0 };
        let may_overlap = split == Split::OverlappingRows;
        let part = comm.or_refuse(layer, part.and_then(|part| part.check(dim)))?;
        let own = [part.range.start, part.range.end, part.total.unwrap_or(0)];
        let mut all = vec![0; 3 * comm.size()];
        comm.raw().all_gather_base(&mut all, &own)?;

        let (records, _) = all.as_chunks();
        let ranges: Vec<_> = records.iter().map(|&[start, end, _total]| start..end).collect();
        // The whole length is the checkpoint's `total` if any rank knows it, and otherwise the
        // greatest `end`. The maximum of all the gathered numbers gives both cases.
        let total = all.iter().copied().max().unwrap_or(0);
        let neighbours = || ranges.iter().zip(&ranges[1..]);
        let overlaps = neighbours().any(|(a, b)| b.start < a.end);
        let in_order =
            neighbours().all(|(a, b)| (a.start..=a.end).contains(&b.start) && a.end <= b.end);
        let covered = ranges[0].start == 0 && ranges[comm.size() - 1].end == total;
        if !in_order || !covered || (overlaps && !may_overlap) {
            let once = if may_overlap { "" } else { " once" };
            return Err(invalid(format!(
                "the ranks' parts {ranges:?} of a {layer} do not cover 0..{total}{once}, in order"
            )));
        }
        let previous_end = if comm.rank() == 0 { 0 } else { ranges[comm.rank() - 1].end };
        let repeated = previous_end - part.range.start;
        Ok((Self { own: part.range.clone(), total, repeated, overlaps }, part))
    }
}
