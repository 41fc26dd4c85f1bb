//! Reproducible mode against torch's left fold, at lengths that take every algorithm.
//!
//! An element's result may not depend on its place or on the buffer's length, so the answer for
//! recorded inputs repeated end to end is the recorded answer repeated.

use std::rc::Rc;

use super::case::{Body, Case, Need, Ranks};
use super::cases::{Cases, call_name};
use super::given::Given;
use crate::reference::array::Array;
use crate::reference::operation::Operation;
use crate::reference::{self, Expected};

/// A recorded fold, repeated to some length.
pub(super) struct Repeated {
    pub operation: Operation,
    recorded: Rc<(Vec<Array>, Array)>,
    length: usize,
}

impl Repeated {
    /// This rank's input, and what it should get.
    pub fn prepare(&self, rank: usize) -> (Array, Expected) {
        let (inputs, answer) = &*self.recorded;
        let [input, total] = [&inputs[rank], answer].map(|array| array.cycled(0, &[self.length]));
        let expected =
            reference::share_of(&self.operation, total.into(), &input, rank, inputs.len());
        (input, expected)
    }
}

/// Adds the cases for one recorded all-reduce of torch's fold.
pub(super) fn add(cases: &mut Cases, given: &Given) {
    let (Operation::AllReduce(op), [Some(answer)]) = (&given.operation, &given.answers[..]) else {
        return;
    };
    let (op, ranks) = (*op, given.inputs.len());
    let recorded = Rc::new((given.inputs.clone(), answer.clone()));
    for part in [1, 13, 777, 9001, 70_001] {
        let reduce = Operation::Reduce { op, root: part % ranks };
        for operation in [Operation::AllReduce(op), reduce, Operation::ReduceScatterBase(op)] {
            let scatters = matches!(operation, Operation::ReduceScatterBase(_));
            let length = if scatters { part * ranks } else { part };
            let name = format!("reproducible/{}", call_name(&operation, answer.dtype, &[part]));
            let body = Body::Repeated(Repeated { operation, recorded: recorded.clone(), length });
            cases.add(Case::new(name, Ranks::Groups(ranks), body).needing(Need::Reproducible));
        }
    }
}
