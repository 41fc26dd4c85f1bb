//! Linear layers that are split by their outputs or by their inputs.

use std::ops::Range;

use candle_core::{Module, Result, Tensor};
use candle_nn::Linear;
use comm_api::ReduceOp;

use super::partition::{Part, Partition, Split};
use crate::{Checkpoint, Comm, Shard};

/// A linear layer of which each rank has some output features. Its input is the same on all ranks,
/// and its output is this rank's features. Only its backward pass communicates.
///
/// Neighbouring ranks may hold the same features, as they do a [shared key-value
/// head](super::Heads). The gradient of those weights is summed over them, so their copies stay
/// equal.
#[derive(Clone, Debug)]
pub struct ColumnParallelLinear {
    comm: Comm,
    own: Linear,
    partition: Partition,
}

impl ColumnParallelLinear {
    /// Takes the rows `outputs` of the layer's weight and bias.
    pub fn new(
        comm: &Comm,
        weight: Tensor,
        bias: Option<Tensor>,
        outputs: Range<usize>,
    ) -> Result<Self> {
        Self::of(comm.clone(), Ok(Part { weight, bias, range: outputs, total: None }))
    }

    /// Reads the rows `outputs` of `NAME.weight` and, if there is one, of `NAME.bias`.
    pub fn load(comm: &Comm, from: &Checkpoint, name: &str, outputs: Range<usize>) -> Result<Self> {
        Self::of(comm.labeled(name), read(from, name, 0, outputs))
    }

    fn of(comm: Comm, part: Result<Part>) -> Result<Self> {
        let (partition, part) =
            Partition::agree(&comm, "ColumnParallelLinear", part, Split::OverlappingRows)?;
        Ok(Self { comm, own: Linear::new(part.weight, part.bias), partition })
    }

    /// This rank's weight, and then its bias.
    pub fn shards(&self) -> Vec<Shard> {
        let counted = self.partition.repeated..self.partition.own.len();
        let mut shards = vec![Shard::counting(self.own.weight(), counted.clone())];
        if let Some(bias) = self.own.bias() {
            shards.push(Shard::counting(bias, counted));
        }
        shards
    }

    /// Returns `parameter`, joined to the graph so that its gradient is summed with other ranks'
    /// gradients for the same rows.
    fn shared(&self, parameter: &Tensor) -> Result<Tensor> {
        let Partition { own, total, .. } = self.partition.clone();
        self.comm.identity("ColumnParallelLinear", parameter, move |comm, gradient| {
            // Place this rank's rows in a gradient of the whole layer, sum that over the ranks, and
            // take this rank's rows back out.
            let whole = gradient.pad_with_zeros(0, own.start, total - own.end);
            let whole = comm.or_refuse("ColumnParallelLinear", whole)?;
            comm.all_reduce(&whole, ReduceOp::Sum)?.narrow(0, own.start, own.len())
        })
    }
}

impl Module for ColumnParallelLinear {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let input = self.comm.copy_to(input)?;
        if !self.partition.overlaps {
            return self.own.forward(&input);
        }
        let bias = self.own.bias().map(|bias| self.shared(bias)).transpose()?;
        Linear::new(self.shared(self.own.weight())?, bias).forward(&input)
    }
}

/// A linear layer of which each rank has some input features. Its input is this rank's features, as
/// a [`ColumnParallelLinear`] gives them, and an all-reduce makes its output the same on all ranks.
#[derive(Clone, Debug)]
pub struct RowParallelLinear {
    comm: Comm,
    own: Linear,
    bias: Option<Tensor>,
}

impl RowParallelLinear {
    /// Takes the columns `inputs` of the layer's weight, and its whole bias.
    pub fn new(
        comm: &Comm,
        weight: Tensor,
        bias: Option<Tensor>,
        inputs: Range<usize>,
    ) -> Result<Self> {
        Self::of(comm.clone(), Ok(Part { weight, bias, range: inputs, total: None }))
    }

    /// Reads the columns `inputs` of `NAME.weight` and, if there is one, all of `NAME.bias`.
    pub fn load(comm: &Comm, from: &Checkpoint, name: &str, inputs: Range<usize>) -> Result<Self> {
        Self::of(comm.labeled(name), read(from, name, 1, inputs))
    }

    fn of(comm: Comm, part: Result<Part>) -> Result<Self> {
        let (_, part) = Partition::agree(&comm, "RowParallelLinear", part, Split::Columns)?;
        Ok(Self { comm, own: Linear::new(part.weight, None), bias: part.bias })
    }

    /// This rank's weight, and then the bias.
    pub fn shards(&self) -> Vec<Shard> {
        let mut shards = vec![Shard::split(self.own.weight())];
        if let Some(bias) = &self.bias {
            shards.push(Shard::replicated(&self.comm, bias));
        }
        shards
    }
}

impl Module for RowParallelLinear {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let partial = self.comm.or_refuse("RowParallelLinear", self.own.forward(input))?;
        let sum = self.comm.reduce_from(&partial)?;
        match &self.bias {
            Some(bias) => sum.broadcast_add(bias),
            None => Ok(sum),
        }
    }
}

/// Reads the part `range` along `dim` of a layer's weight, and the bias for the rows that it has.
pub(super) fn read(from: &Checkpoint, name: &str, dim: usize, range: Range<usize>) -> Result<Part> {
    let weight_name = format!("{name}.weight");
    let bias_name = format!("{name}.bias");
    let total = from.shape(&weight_name)?.get(dim).copied();
    let weight = from.narrow(&weight_name, dim, range.clone())?;
    let bias = if !from.contains(&bias_name) {
        None
    } else if dim == 0 {
        Some(from.narrow(&bias_name, 0, range.clone())?)
    } else {
        Some(from.get(&bias_name)?)
    };
    Ok(Part { weight, bias, range, total })
}
