//! Cases whose inputs and answers are spelled out.

use super::recorded::Oracle;
use crate::reference::array::Array;
use crate::reference::number::Number;
use crate::reference::operation::Operation;
use crate::reference::{self, Expected, Rounding};

/// A call whose inputs and answers are spelled out.
pub(super) struct Given {
    pub operation: Operation,
    pub inputs: Vec<Array>,
    /// One for each rank, or one for all. Where there is none, the reference answers.
    pub answers: Vec<Option<Array>>,
    /// With no oracle, the answers hold to the bit on every backend.
    pub oracle: Option<Oracle>,
}

impl Given {
    pub fn expected(&self, rank: usize, rounding: Rounding) -> Expected {
        // An oracle with an order of its own is only near the reproducible result.
        let rounding = match (self.oracle, rounding) {
            (Some(Oracle::Gloo | Oracle::Jittor), Rounding::Reproducible) => Rounding::Cpu,
            _ => rounding,
        };
        let modelled = reference::expected(&self.operation, &self.inputs, rank, rounding);
        let Some(array) = self.answers[rank % self.answers.len()].clone() else { return modelled };
        let slack = match (self.oracle, Number::of(array.dtype)) {
            (None, _) => None,
            // The mean of integers: Jittor rounds 1/n and the product, and we round the quotient.
            (Some(Oracle::Jittor), Number::Float(format)) if !self.inputs[0].dtype.is_float() => {
                let slack = |at| 3.0 * format.roundoff() * format.decode(array.bits(at)).abs();
                Some(Array::of(&(0..array.count()).map(slack).collect::<Vec<_>>()))
            }
            _ => modelled.slack,
        };
        Expected { array, slack, sizes: modelled.sizes }
    }
}
