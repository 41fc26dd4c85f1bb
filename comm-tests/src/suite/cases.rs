//! Collects cases, and names them.

use comm_api::{DType, Result};

use super::case::{Body, Case, Mode, Program, Ranks};
use super::context::Context;
use super::given::Given;
use super::grid::Generated;
use crate::reference::operation::Operation;

/// The cases for a world of some size, as they are collected.
pub(super) struct Cases {
    pub ranks: usize,
    pub reproducible: bool,
    cases: Vec<Case>,
}

impl Cases {
    pub fn new(ranks: usize, reproducible: bool) -> Self {
        Self { ranks, reproducible, cases: Vec::new() }
    }

    pub fn add(&mut self, case: Case) {
        self.cases.push(case);
    }

    pub fn add_program(&mut self, name: &str, ranks: Ranks, program: Program) {
        self.add_closure(name.to_owned(), ranks, program);
    }

    pub fn add_closure(
        &mut self,
        name: String,
        ranks: Ranks,
        program: impl Fn(&mut Context) -> Result<()> + 'static,
    ) {
        self.add(Case::new(name, ranks, Body::Program(Box::new(program))));
    }

    /// Adds a case blocking and, if its operation is tried so, started and with the handle dropped.
    pub fn add_in_every_mode(&mut self, case: Case) {
        let modes = match &*case.body {
            Body::Given(Given { operation, .. }) | Body::Generated(Generated { operation, .. })
                if operation.is_tried_in_every_mode() =>
            {
                Mode::ALL
            }
            Body::Refusal(refusal) => refusal.modes(),
            _ => &[Mode::Blocking],
        };
        self.add_in_modes(case, modes);
    }

    pub fn add_in_modes(&mut self, case: Case, modes: &[Mode]) {
        for &mode in modes {
            self.add(Case { name: format!("{}/{}", case.name, mode.name()), mode, ..case.clone() });
        }
    }

    pub fn into_vec(self) -> Vec<Case> {
        self.cases
    }
}

/// The part of a name that describes a call, such as `reduce/f32/sum/root1/4x15`.
pub(super) fn call_name(operation: &Operation, dtype: DType, shape: &[usize]) -> String {
    let op = operation.op().map_or(String::new(), |op| format!("/{op}"));
    let argument = match *operation {
        Operation::Reduce { root, .. }
        | Operation::Broadcast { root }
        | Operation::BroadcastTensor { root }
        | Operation::BroadcastVec { root }
        | Operation::Gather { root }
        | Operation::Scatter { root }
        | Operation::JittorReduce { root, .. }
        | Operation::JittorBroadcast { root } => format!("/root{root}"),
        Operation::AllGatherCat { dim } | Operation::ReduceScatterSplit { dim, .. } => {
            format!("/dim{dim}")
        }
        Operation::GatherCat { dim, root } | Operation::ScatterSplit { dim, root, .. } => {
            format!("/dim{dim}/root{root}")
        }
        _ => String::new(),
    };
    let dims: Vec<_> = shape.iter().map(usize::to_string).collect();
    let shape = if dims.is_empty() { "scalar".to_owned() } else { dims.join("x") };
    format!("{}/{dtype}{op}{argument}/{shape}", operation.name())
}
