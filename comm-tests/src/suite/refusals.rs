//! Calls that must be refused: bad arguments on one rank or on all, and ranks that disagree.
//!
//! Each case spoils a good call. Every rank must get an error that names the cause, no buffer may
//! change, and the next call must work.

use comm_api::prelude::*;
use comm_api::{ErrorKind, Result};

use super::case::{Body, Case, Mode, Ranks, coalesce};
use super::cases::Cases;
use super::composed::{scans, uneven};
use super::context::Context;
use super::defects::{Attempt, Defect, INVALID, MISMATCHED, UNDEFINED, root_of};
use super::grid::{IN_BRIEF, moves, reductions};
use crate::reference::operation::Operation;
use crate::reference::values::Values;
use crate::suite::driver::{self, Buffers};

#[derive(Clone, Copy, PartialEq)]
enum Culprit {
    /// The last rank has invalid arguments. It is also the root, whose buffers all count.
    One,
    /// Every rank has.
    All,
    /// The last rank makes a valid call of its own.
    Mismatched,
}

pub(super) struct Refusal {
    operation: Operation,
    /// One for each rank, or one for all.
    shapes: Vec<Vec<usize>>,
    dtype: DType,
    defect: &'static Defect,
    culprit: Culprit,
}

/// One good call of every collective, on a matrix, with the last rank as root and 0 as `dim`.
fn good_calls(ranks: usize) -> Vec<(Operation, Vec<Vec<usize>>)> {
    use Operation::*;
    let (op, shape) = (ReduceOp::Sum, vec![2, 3]);
    let mut calls = [
        reductions(op, &shape, ranks, 0),
        moves(&shape, ranks, 0),
        scans(op, &shape),
        uneven(&shape, ranks, 0),
    ]
    .concat();
    calls.retain(|(call, _)| call.is_collective());
    let others =
        [Barrier, JittorAllReduce(op), JittorReduce { op, root: 0 }, JittorBroadcast { root: 0 }];
    calls.extend(others.map(|call| (call, vec![shape.clone()])));
    calls.iter_mut().filter_map(|(call, _)| root_of(call)).for_each(|root| *root = ranks - 1);
    calls
}

pub(super) fn add(cases: &mut Cases) {
    let ranks = cases.ranks;
    // `elements` tries the other dtypes, in one operation.
    let dtypes = || DType::ALL.iter().filter(|dtype| !IN_BRIEF.contains(dtype));
    let undefined = UNDEFINED.iter().flat_map(|defect| dtypes().map(move |&t| (defect, t)));
    let invalid = (INVALID.iter().map(|defect| (defect, DType::I32))).chain(undefined);
    let defects: Vec<_> = (invalid
        .flat_map(|defect| [(defect, Culprit::One), (defect, Culprit::All)]))
    .chain(MISMATCHED.iter().map(|defect| ((defect, DType::I32), Culprit::Mismatched)))
    .collect();

    let calls = [1, 2].map(|least| good_calls(ranks.max(least)));
    // A world of one lists the cases that need two ranks too, to count them as skipped.
    for ((defect, dtype), culprit) in defects {
        let (who, least) = match culprit {
            Culprit::All => ("every_rank", 1),
            Culprit::One => ("one_rank", 2),
            Culprit::Mismatched => ("disagreement", 2),
        };
        for (operation, shapes) in calls[least - 1].iter().cloned() {
            // A scan checks its op as the other reductions do, so one dtype is enough.
            if operation.name().ends_with("scan") && ![DType::I32, DType::F32].contains(&dtype) {
                continue;
            }
            let name = format!("refuse/{who}/{}/{}/{dtype}", defect.name, operation.name());
            let refusal = Refusal { operation, shapes, dtype, defect, culprit };
            if (defect.change)(&mut refusal.good(0), ranks.max(least)).is_some() {
                let body = Body::Refusal(Box::new(refusal));
                cases.add_in_every_mode(Case::new(name, Ranks::AtLeast(least), body));
            }
        }
    }
}

impl Refusal {
    /// No case drops its handle, since an error that nothing waits for would fail the job.
    pub fn modes(&self) -> &'static [Mode] {
        use Operation::*;
        let is_started = self.operation.is_tried_in_every_mode()
            || (self.operation.can_start() && self.defect.name == "label");
        // Between them, these two have every kind of argument.
        let is_listed = matches!(self.operation, ReduceScatterBase(_) | Scatter { .. })
            && self.dtype == DType::I32
            && self.culprit != Culprit::All
            && self.defect.name != "operation";
        match (is_started, is_listed) {
            (true, true) => &[Mode::Blocking, Mode::Started, Mode::Coalesced],
            (false, true) => &[Mode::Blocking, Mode::Coalesced],
            (true, false) => &[Mode::Blocking, Mode::Started],
            (false, false) => &[Mode::Blocking],
        }
    }

    fn good(&self, rank: usize) -> Attempt {
        let (operation, shape) =
            (self.operation.clone(), self.shapes[rank % self.shapes.len()].clone());
        Attempt { operation, dtype: self.dtype, shape, label: String::new(), spoil_out: None }
    }

    pub fn run(&self, cx: &mut Context, mode: Mode) -> Result<()> {
        let (comm, rank, ranks) = cx.parts();
        let spoils = self.culprit == Culprit::All || rank == ranks - 1;
        let mut spoiled = self.good(if spoils { rank } else { ranks - 1 });
        let words = (self.defect.change)(&mut spoiled, ranks).expect("a defect that applies");
        // Only the root looks at these arguments, so only it can refuse them.
        let only_root_can_tell = match self.operation {
            Operation::Gather { .. } | Operation::Scatter { .. } => spoiled.spoil_out.is_some(),
            Operation::ScatterSplit { .. } => {
                ["sizes", "dim"].iter().any(|argument| self.defect.name.contains(argument))
            }
            _ => false,
        };
        let kind = match self.culprit {
            Culprit::All if !only_root_can_tell => ErrorKind::InvalidArgument,
            Culprit::All | Culprit::One if rank == ranks - 1 => ErrorKind::InvalidArgument,
            _ => ErrorKind::Mismatch,
        };

        let call = if spoils { spoiled } else { self.good(rank) };
        let input =
            Values::Bits.generate(call.dtype, &[61], ranks, rank as u64).cycled(0, &call.shape);
        let out = call.operation.initial_output(&input, rank, ranks);
        let out = call.spoil_out.unwrap_or(|out| out)(out);
        let mut buffers =
            Buffers { input: input.to_tensor(cx.device)?, out: out.to_tensor(cx.device)? };
        cx.share(&mut buffers, (input.count() + call.label.len() + mode as usize) as u64)?;
        let comm = comm.labeled(&call.label);
        let result = match mode {
            Mode::Blocking | Mode::Coalesced => {
                let result = match mode {
                    Mode::Coalesced => coalesce(cx, &comm, &call.operation, &mut buffers),
                    _ => driver::call(&comm, &call.operation, &mut buffers),
                };
                cx.expect_array(&buffers.input, input)?;
                cx.expect_array(&buffers.out, out)?;
                result.map(drop)
            }
            _ => driver::start(&comm, &call.operation, buffers).wait().map(drop),
        };
        // Of two ranks that differ, neither is the odd one out.
        if let Err(error) = &result
            && kind == ErrorKind::Mismatch
            && (ranks > 2 || self.culprit != Culprit::Mismatched)
        {
            cx.expect_eq(error.ranks(), &[ranks - 1]);
        }
        cx.expect_error(result, kind, &words);
        cx.expect_usable()
    }
}
