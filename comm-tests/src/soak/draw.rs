//! Random calls. Ranks that start from one seed draw the same.

use comm_api::{DType, ReduceOp};

use crate::reference::array::Array;
use crate::reference::is_defined;
use crate::reference::operation::Operation;
use crate::reference::values::{Values, mix};

/// A stream of random numbers.
#[derive(Clone, Debug)]
pub struct Dice(u64);

impl Dice {
    /// The stream of this seed.
    pub fn new(seed: u64) -> Self {
        Self(mix(seed))
    }

    /// Any number.
    pub fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(1);
        mix(self.0)
    }

    /// A number from 0 to `bound - 1`.
    pub fn below(&mut self, bound: usize) -> usize {
        (self.roll() % bound as u64) as usize
    }

    /// One of `choices`.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A length that is mostly tiny, and otherwise of any magnitude up to `longest`.
    pub(super) fn length(&mut self, longest: usize) -> usize {
        let halvings = self.below(longest.max(1).ilog2() as usize + 1);
        let bound = if self.below(16) == 0 { longest >> halvings } else { longest.min(6) };
        self.below(bound + 1)
    }
}

/// One call of a group, with every rank's input.
#[derive(Clone, Debug)]
pub(super) struct Call {
    pub operation: Operation,
    pub inputs: Vec<Array>,
    pub label: String,
}

impl Call {
    /// Draws a call that `is_wanted`, with inputs of up to about `longest` elements.
    pub fn draw(
        dice: &mut Dice,
        ranks: usize,
        longest: usize,
        is_wanted: impl Fn(&Operation) -> bool,
    ) -> Self {
        loop {
            let dtype = dice.pick(DType::ALL);
            let (operation, shapes) = draw_shapes(dice, ranks, longest);
            if !is_wanted(&operation) || operation.op().is_some_and(|op| !is_defined(dtype, op)) {
                continue;
            }
            let values = match operation.op() {
                Some(ReduceOp::Prod) => Values::Factors,
                Some(ReduceOp::Sum | ReduceOp::Avg) => {
                    dice.pick(&[Values::Whole, Values::Cancelling])
                }
                _ => Values::Bits,
            };
            let inputs =
                shapes.iter().map(|shape| values.generate(dtype, shape, ranks, dice.roll()));
            let inputs = inputs.collect();
            return Self { operation, inputs, label: dice.pick(&["", "", "a", "b"]).to_owned() };
        }
    }

    /// The call of a rank that is at odds with the others, and whether it is invalid in itself.
    pub fn spoiled(&self, dice: &mut Dice) -> (Self, bool) {
        use Operation::*;
        let (mut call, ranks) = (self.clone(), self.inputs.len());
        let only_the_root_s_input_counts =
            matches!(self.operation, Barrier | BroadcastTensor { .. } | BroadcastVec { .. });
        let mut change_inputs = |change: fn(&Array) -> Array| {
            call.inputs = self.inputs.iter().map(change).collect();
        };
        match dice.below(5) {
            0 if !only_the_root_s_input_counts => change_inputs(|input| {
                Array::blank(
                    if input.dtype == DType::I32 { DType::U32 } else { DType::I32 },
                    &input.shape,
                )
            }),
            1 if !only_the_root_s_input_counts && self.inputs.iter().all(|i| i.count() > 0) => {
                change_inputs(|input| input.cycled(0, &[&input.shape[..], &[3]].concat()));
            }
            2 if self.operation != Barrier => call.operation = Barrier,
            3 => return (Self { operation: Broadcast { root: ranks }, ..call }, true),
            _ => call.label += "'",
        }
        (call, false)
    }
}

/// An operation, and a shape for each rank's input that suits it.
fn draw_shapes(dice: &mut Dice, ranks: usize, longest: usize) -> (Operation, Vec<Vec<usize>>) {
    use Operation::*;
    let (op, root) = (dice.pick(ReduceOp::ALL), dice.below(ranks));
    let mut shape: Vec<usize> = (0..=dice.below(3)).map(|_| dice.pick(&[1, 1, 2, 3])).collect();
    let dim = dice.below(shape.len());
    let room = longest / shape.iter().product::<usize>() / ranks;
    let along = |dim: usize, len: usize| {
        let mut shape = shape.clone();
        shape[dim] = len;
        shape
    };
    let uneven = |dice: &mut Dice| (0..ranks).map(|_| dice.length(room)).collect::<Vec<_>>();
    let operation = match dice.below(25) {
        0 => {
            let sizes = uneven(dice);
            let shapes = vec![along(dim, sizes.iter().sum()); ranks];
            return (ReduceScatterSplit { op, dim, sizes }, shapes);
        }
        1 => {
            let shapes = uneven(dice).into_iter().map(|len| along(dim, len));
            return (AllGatherCat { dim }, shapes.collect());
        }
        2 => {
            let sizes: Vec<_> = (0..ranks).map(|_| uneven(dice)).collect();
            let shapes = sizes.iter().map(|sent| along(0, sent.iter().sum())).collect();
            return (AllToAllSplit { sizes }, shapes);
        }
        3 => Barrier,
        4 => AllReduceInto(op),
        5 => Reduce { op, root },
        6 => ReduceScatterBase(op),
        7 => Broadcast { root },
        8 => BroadcastTensor { root },
        9 => BroadcastVec { root },
        10 => AllGatherBase,
        11 => AllGatherInPlace,
        12 => Gather { root },
        13 => Scatter { root },
        14 => AllToAll,
        15 => Send,
        16 => RecvTensor,
        17 => SendRecv { shift: root },
        18 => Exchange,
        19 => Scan(op),
        20 => ExclusiveScan(op),
        _ => AllReduce(op),
    };
    shape[dim] = dice.length(room * ranks);
    if matches!(operation, ReduceScatterBase(_) | Scatter { .. } | AllToAll | Exchange) {
        shape[0] = shape[0].next_multiple_of(ranks);
    }
    (operation, vec![shape; ranks])
}
