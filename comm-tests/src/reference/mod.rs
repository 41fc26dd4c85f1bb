//! A plain sequential model of every operation. It shares no arithmetic with the library, down to
//! the conversions of f16, bf16 and fp8.
//!
//! The suite checks it against torch and Jittor. `fold` derives the tolerance.

pub(crate) mod array;
mod fold;
mod identity;
pub(crate) mod number;
pub(crate) mod operation;
pub(crate) mod values;

use comm_api::{BackendKind, ReduceOp};

pub use fold::{is_defined, reduce};

use crate::reference::array::Array;
use crate::reference::operation::Operation;
use crate::suite::driver::Output;
use number::Number;

/// The suite's inputs repeat after this many elements, so that a long buffer costs only a copy to make
/// and to predict. It is a prime, so a chunk that lands in the wrong place does not fall in step.
pub(crate) const PERIOD: usize = 509;

/// What is promised of a float `Sum`, `Prod` or `Avg`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// The bits of a left fold in rank order.
    Reproducible,
    /// Any order, with narrower floats held in f32 and rounded once.
    Cpu,
    /// Any order, rounded to the dtype at every step.
    Nccl,
}

impl Rounding {
    /// The promise of a backend.
    pub fn of(backend: BackendKind, reproducible: bool) -> Self {
        match backend {
            _ if reproducible => Self::Reproducible,
            BackendKind::Nccl => Self::Nccl,
            _ => Self::Cpu,
        }
    }
}

/// What one rank's output should be.
#[derive(Clone, Debug)]
pub struct Expected {
    /// The elements.
    pub array: Array,
    /// For each component, as an f64, how far its value may be off. `None` means the same bits.
    pub slack: Option<Array>,
    /// The sizes that an uneven operation returns.
    pub sizes: Vec<usize>,
}

impl From<Array> for Expected {
    fn from(array: Array) -> Self {
        Self { array, slack: None, sizes: Vec::new() }
    }
}

impl Expected {
    /// Says what is wrong with `found`, naming the first wrong element.
    pub fn check(&self, found: &Output) -> Result<(), String> {
        let (want, got) = (&self.array, &found.array);
        if (want.dtype, &want.shape) != (got.dtype, &got.shape) {
            let [want, got] = [want, got].map(|array| format!("{} {:?}", array.dtype, array.shape));
            return Err(format!("expected {want}, found {got}"));
        }
        if self.sizes != found.sizes {
            return Err(format!("expected sizes {:?}, found {:?}", self.sizes, found.sizes));
        }
        if want.bytes == got.bytes {
            return Ok(());
        }
        let slack = |at| self.slack.as_ref().map(|slack| f64::from_bits(slack.bits(at)));
        let is_near = |at| match (Number::of(want.dtype), slack(at)) {
            (Number::Float(format), Some(slack)) => {
                let (a, b) = (format.decode(want.bits(at)), format.decode(got.bits(at)));
                (a.is_nan() && b.is_nan()) || (a - b).abs() <= slack
            }
            _ => false,
        };
        let is_wrong = |&at: &usize| want.bits(at) != got.bits(at) && !is_near(at);
        let Some(at) = self.unrepeated(got).find(is_wrong) else { return Ok(()) };
        let within = slack(at).map_or(String::new(), |slack| format!(" within {slack:.1e}"));
        let (expected, found) = (want.show(at), got.show(at));
        let (count, total) = ((0..want.components()).filter(is_wrong).count(), want.components());
        let at = at / (total / want.count());
        Err(format!(
            "element {at}: expected {expected}{within}, found {found} ({count} of {total} are wrong)"
        ))
    }

    /// The components, less each period whose expected values, tolerances and `found` values all
    /// equal those of the period before, and which is therefore just as right or wrong.
    fn unrepeated<'a>(&'a self, found: &'a Array) -> impl Iterator<Item = usize> {
        let (count, total) = (found.count(), found.components());
        let arrays = [Some(&self.array), self.slack.as_ref(), Some(found)];
        let end = move |start: usize| count.min(start + PERIOD);
        let is_repeat = move |start: usize| {
            arrays.iter().flatten().all(|array| {
                let size = array.bytes.len() / count;
                let (earlier, rest) = array.bytes[..end(start) * size].split_at(start * size);
                start > 0 && earlier[(start - PERIOD) * size..].starts_with(rest)
            })
        };
        let starts = (0..count).step_by(PERIOD).filter(move |&start| !is_repeat(start));
        starts.flat_map(move |start| start * (total / count)..end(start) * (total / count))
    }

    /// Rearranges the elements, and their tolerances with them.
    pub fn map(&self, change: impl Fn(&Array) -> Array) -> Self {
        let (array, slack) = (change(&self.array), self.slack.as_ref().map(&change));
        Self { array, slack, sizes: self.sizes.clone() }
    }
}

/// What `rank` should get from `operation`, given every rank's input.
pub fn expected(operation: &Operation, inputs: &[Array], rank: usize, how: Rounding) -> Expected {
    let ranks = inputs.len();
    let untouched = || operation.initial_output(&inputs[rank], rank, ranks);
    let from_each = |take: &dyn Fn(usize, &Array) -> Array| {
        let parts: Vec<_> =
            inputs.iter().enumerate().map(|(src, input)| take(src, input)).collect();
        Array::concat(&parts, 0)
    };
    let share = |total: Expected| share_of(operation, total, &inputs[rank], rank, ranks);

    Expected::from(match *operation {
        Operation::JittorAllReduce(ReduceOp::Avg)
        | Operation::JittorReduce { op: ReduceOp::Avg, .. }
            if !inputs[0].dtype.is_float() =>
        {
            return share(
                fold::float_mean(&reduce(inputs, ReduceOp::Sum, how).array, ranks).into(),
            );
        }
        Operation::AllReduce(op)
        | Operation::AllReduceInto(op)
        | Operation::Reduce { op, .. }
        | Operation::ReduceScatterBase(op)
        | Operation::ReduceScatterSplit { op, .. }
        | Operation::JittorAllReduce(op)
        | Operation::JittorReduce { op, .. } => return share(reduce(inputs, op, how)),
        Operation::AllGatherCat { dim } => {
            let sizes = inputs.iter().map(|input| input.shape[dim]).collect();
            return Expected { sizes, ..Array::concat(inputs, dim).into() };
        }
        Operation::AllToAllSplit { ref sizes } => {
            let array = from_each(&|src, input| {
                input.narrow(0, sizes[src][..rank].iter().sum(), sizes[src][rank])
            });
            return Expected {
                sizes: sizes.iter().map(|sent| sent[rank]).collect(),
                ..array.into()
            };
        }
        Operation::AllToAllSplitInto { ref sizes, room } => {
            let rows =
                expected(&Operation::AllToAllSplit { sizes: sizes.clone() }, inputs, rank, how);
            let filled = rows.array.shape[0];
            let rest = untouched().narrow(0, filled, room - filled);
            return rows.map(|rows| Array::concat(&[rows.clone(), rest.clone()], 0));
        }
        Operation::GatherCat { dim, root } if rank == root => {
            return expected(&Operation::AllGatherCat { dim }, inputs, rank, how);
        }
        Operation::ScatterSplit { dim, ref sizes, root } => {
            inputs[root].narrow(dim, sizes[..rank].iter().sum(), sizes[rank])
        }
        Operation::Scan(op) => reduce(&inputs[..=rank], op, Rounding::Reproducible).array,
        Operation::ExclusiveScan(op) if rank == 0 => identity::of(op, &inputs[0]),
        Operation::ExclusiveScan(op) => reduce(&inputs[..rank], op, Rounding::Reproducible).array,
        Operation::Barrier | Operation::GatherCat { .. } => untouched(),
        Operation::Broadcast { root }
        | Operation::BroadcastTensor { root }
        | Operation::JittorBroadcast { root } => inputs[root].clone(),
        Operation::BroadcastVec { root } => inputs[root].clone().reshaped(&[inputs[root].count()]),
        Operation::Gather { root } if rank != root => untouched(),
        Operation::AllGatherBase | Operation::AllGatherInPlace | Operation::Gather { .. } => {
            Array::concat(inputs, 0)
        }
        Operation::Scatter { root } => inputs[root].part(rank, ranks),
        Operation::AllToAll | Operation::Exchange => from_each(&|_, input| input.part(rank, ranks)),
        Operation::Send | Operation::RecvTensor if rank == 0 => untouched(),
        Operation::Send | Operation::RecvTensor => inputs[rank - 1].clone(),
        Operation::SendRecv { shift } => inputs[(rank + ranks - shift % ranks) % ranks].clone(),
    })
}

/// What a rank, whose own input is `input`, gets of a reduction's `total`.
pub(crate) fn share_of(
    operation: &Operation,
    total: Expected,
    input: &Array,
    rank: usize,
    ranks: usize,
) -> Expected {
    match *operation {
        Operation::Reduce { root, .. } if rank != root => input.clone().into(),
        Operation::JittorReduce { root, .. } if rank != root => {
            Array { bytes: vec![0; total.array.bytes.len()], ..total.array }.into()
        }
        Operation::ReduceScatterBase(_) => total.map(|array| array.part(rank, ranks)),
        Operation::ReduceScatterSplit { dim, ref sizes, .. } => {
            total.map(|array| array.narrow(dim, sizes[..rank].iter().sum(), sizes[rank]))
        }
        _ => total,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_element_is_found_in_any_period() {
        let count = 3 * PERIOD + 7;
        let near = vec![1.25f32; count];
        let check = |want: &[f32], slack: &[f64], found: &[f32]| {
            let expected = Expected { slack: Some(Array::of(slack)), ..Array::of(want).into() };
            expected.check(&Array::of(found).into())
        };
        let (want, slack) = (vec![1f32; count], vec![0.5f64; count]);
        assert_eq!(check(&want, &slack, &near), Ok(()));
        for at in [0, PERIOD - 1, PERIOD, 2 * PERIOD + 3, count - 1] {
            let (mut far, mut tight) = (near.clone(), slack.clone());
            (far[at], tight[at]) = (2.0, 0.0);
            for outcome in [
                check(&want, &slack, &far),
                check(&far, &slack, &near),
                check(&want, &tight, &near),
            ] {
                assert!(outcome.unwrap_err().starts_with(&format!("element {at}:")));
            }
        }
    }
}
