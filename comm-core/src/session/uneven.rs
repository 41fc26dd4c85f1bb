//! Collectives whose parts differ in length from rank to rank.

use super::Session;
use crate::backend::{Buffers, Operands, Parts, Pattern, boundaries, envelope};
use crate::base::{Error, ReduceOp, Result};
use crate::buffer::{Buffer, BufferMut, Input, Layout, Placement, Tensor};
use crate::gpu::Rows;
use crate::record::Signature;

/// A shape seen from one dimension: `outer` blocks, each of some rows of `row_bytes`.
struct AlongDim {
    dim: usize,
    /// With 0 at `dim`: what the ranks have in common.
    shape: Vec<usize>,
    rows: usize,
    outer: usize,
    row_bytes: usize,
}

impl AlongDim {
    fn new(layout: &Layout<'_>, dim: usize) -> Result<Self> {
        let mut shape = layout.dims().to_vec();
        let Some(rows) = shape.get_mut(dim).map(std::mem::take) else {
            return Err(Error::invalid(format!("dim {dim} is out of range for shape {shape:?}")));
        };
        let outer = shape[..dim].iter().product();
        let row_bytes = shape[dim + 1..].iter().product::<usize>() * layout.dtype.size();
        Ok(Self { dim, shape, rows, outer, row_bytes })
    }

    fn signature(&self, layout: &Layout<'_>, step: u8) -> Signature<'_> {
        let (dtype, shape, dim) = (Some(layout.dtype), Some(&self.shape[..]), Some(self.dim));
        Signature { dtype, shape, dim, step, ..Signature::default() }
    }

    fn check_sizes(&self, sizes: &[usize], ranks: usize) -> Result<()> {
        let (given, rows, dim) = (sizes.len(), self.rows, self.dim);
        let sum: u128 = sizes.iter().map(|&size| size as u128).sum();
        if given != ranks {
            return Err(Error::invalid(format!("there are {given} sizes for {ranks} ranks")));
        } else if sum != rows as u128 {
            let cause =
                format!("the sizes add up to {sum}, but `input` has {rows} along dim {dim}");
            return Err(Error::invalid(cause));
        }
        Ok(())
    }

    /// A tensor with room for all of `sizes`, which may have come from peers.
    fn allocate(&self, layout: &Layout<'_>, sizes: &[usize], place: &Placement) -> Result<Tensor> {
        let mut shape = self.shape.clone();
        shape[self.dim] = sizes.iter().fold(0, |sum, &size| sum.saturating_add(size));
        envelope::allocate(layout.dtype, &shape, place)
    }

    /// The byte offsets of the ranks' parts, once a tensor of their sum is known to exist.
    fn offsets(&self, sizes: &[usize]) -> Vec<usize> {
        boundaries(sizes.iter().map(|size| self.outer * self.row_bytes * size))
    }

    /// Whether the ranks' parts interleave in the whole tensor, and so must be packed for the wire.
    fn interleaves(&self) -> bool {
        self.outer > 1 && self.row_bytes > 0
    }

    /// Each rank's part, unless it is empty: in the whole tensor, and when packed by rank.
    fn parts(&self, sizes: &[usize]) -> Vec<(Rows, Rows)> {
        let (pitch, count) = (self.row_bytes * sizes.iter().sum::<usize>(), self.outer);
        let lens = sizes.iter().map(|size| size * self.row_bytes).filter(|&len| len > 0);
        let parts = lens.scan(0, |before, len| {
            let start = std::mem::replace(before, *before + len);
            let packed = Rows { start: start * count, pitch: len, len, count };
            Some((Rows { start, pitch, len, count }, packed))
        });
        parts.collect()
    }
}

fn to_size(word: u64) -> usize {
    usize::try_from(word).unwrap_or(usize::MAX)
}

impl Session<'_> {
    pub fn all_gather_cat(&mut self, input: Input<'_>, dim: usize) -> Result<(Tensor, Vec<usize>)> {
        let (layout, axis) = (&input.layout, AlongDim::new(&input.layout, dim)?);
        let mut words = vec![axis.rows as u64; self.size];
        let buffers = Buffers::in_place(bytemuck::cast_slice_mut(&mut words));
        self.round(axis.signature(layout, 0), Pattern::AllGather(Parts::Even(8)), buffers)?;

        let sizes: Vec<usize> = words.into_iter().map(to_size).collect();
        let place = self.placement_like(&input)?;
        let allocate = || axis.allocate(layout, &sizes, &place);
        let (mut whole, mut packed) = (allocate()?, axis.interleaves().then(allocate).transpose()?);
        let offsets = axis.offsets(&sizes);
        let signature = Signature { sizes: Some(&sizes), ..axis.signature(layout, 1) };
        {
            let mut out = packed.as_mut().unwrap_or(&mut whole).lend_mut()?;
            let buffers = Operands::apart(out.memory.bytes(), input.memory.bytes());
            self.round(signature, Pattern::AllGather(Parts::Uneven(&offsets)), buffers)?;
        }
        if let Some(packed) = &packed {
            self.copy_rows(&mut whole.lend_mut()?, &packed.lend()?, &axis.parts(&sizes))?;
        }
        Ok((whole, sizes))
    }

    pub fn reduce_scatter_split(
        &mut self,
        input: Input<'_>,
        dim: usize,
        sizes: &[usize],
        op: ReduceOp,
    ) -> Result<Tensor> {
        let (layout, axis) = (&input.layout, AlongDim::new(&input.layout, dim)?);
        axis.check_sizes(sizes, self.size)?;
        let reduction = self.reduction(layout, op)?;
        let place = self.placement_like(&input)?;
        let mut part = axis.allocate(layout, &sizes[self.rank..=self.rank], &place)?;
        let packed = axis.interleaves().then(|| axis.allocate(layout, sizes, &place));
        let mut packed = packed.transpose()?;
        if let Some(packed) = &mut packed {
            let rows: Vec<_> = axis.parts(sizes).into_iter().map(|(from, to)| (to, from)).collect();
            self.copy_rows(&mut packed.lend_mut()?, &input, &rows)?;
        }
        let packed = packed.as_ref().map(Tensor::lend).transpose()?;
        let source = packed.as_ref().unwrap_or(&input).memory.bytes();
        let offsets = axis.offsets(sizes);
        let signature = Signature { sizes: Some(sizes), ..axis.signature(layout, 0) };
        let pattern = Pattern::ReduceScatter(reduction, Parts::Uneven(&offsets));
        self.round(signature, pattern, Operands::apart(part.lend_mut()?.memory.bytes(), source))?;
        Ok(part)
    }

    pub fn all_to_all_split(
        &mut self,
        input: Input<'_>,
        sizes: &[usize],
    ) -> Result<(Tensor, Vec<usize>)> {
        let (layout, axis) = (&input.layout, AlongDim::new(&input.layout, 0)?);
        axis.check_sizes(sizes, self.size)?;
        // Each peer is sent its row count and this rank's longest part, which sets the number of chunks.
        let most = sizes.iter().copied().max().unwrap_or(0) as u64;
        let told: Vec<[u64; 2]> = sizes.iter().map(|&rows| [rows as u64, most]).collect();
        let mut heard = vec![[0u64; 2]; self.size];
        let pattern =
            Pattern::AllToAll { send: Parts::Even(16), recv: Parts::Even(16), longest: 16 };
        let buffers =
            Buffers::apart(bytemuck::cast_slice_mut(&mut heard), bytemuck::cast_slice(&told));
        self.round(axis.signature(layout, 0), pattern, buffers)?;

        let received: Vec<usize> = heard.iter().map(|[rows, _]| to_size(*rows)).collect();
        let most = heard.iter().flatten().copied().map(to_size).max().unwrap_or(0);
        let longest = most.saturating_mul(axis.row_bytes);
        envelope::check_negotiated(crate::base::DType::U8, longest)?;
        let mut out = axis.allocate(layout, &received, &self.placement_like(&input)?)?;
        let (send, recv) = (axis.offsets(sizes), axis.offsets(&received));
        let (send, recv) = (Parts::Uneven(&send), Parts::Uneven(&recv));
        self.round(
            Signature { sizes: Some(&[most]), ..axis.signature(layout, 1) },
            Pattern::AllToAll { send, recv, longest },
            Operands::apart(out.lend_mut()?.memory.bytes(), input.memory.bytes()),
        )?;
        Ok((out, received))
    }
}
