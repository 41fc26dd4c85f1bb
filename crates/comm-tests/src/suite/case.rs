//! What a case is, and how one that makes a single call is run in each mode.

use std::rc::Rc;

use comm_api::prelude::*;
use comm_api::{Device, Result};

use super::Options;
use super::context::Context;
use super::grid::Generated;
use super::recorded::Oracle;
use super::refusals::Refusal;
use super::reproducible::Repeated;
use crate::array::Array;
use crate::driver::{self, Buffers, Output};
use crate::operation::Operation;
use crate::reference::number::Number;
use crate::reference::{self, Expected, Rounding};
use crate::values::mix;

#[derive(Clone)]
pub(super) struct Case {
    pub name: String,
    pub ranks: Ranks,
    pub needs: Option<Need>,
    mode: Mode,
    body: Rc<Body>,
}

/// The ranks that a case runs on.
#[derive(Clone, Copy)]
pub(super) enum Ranks {
    /// The whole world, if it has this many.
    AtLeast(usize),
    /// Groups of exactly this many. Ranks left over sit the case out.
    Groups(usize),
}

/// What else a case cannot run without.
#[derive(Clone, Copy)]
pub(super) enum Need {
    CpuRounding,
    Reproducible,
    Huge,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Blocking,
    Started,
    /// Some ranks drop their handle at once. The others must still get the right result.
    Dropped,
}

impl Mode {
    pub const ALL: &[Self] = &[Self::Blocking, Self::Started, Self::Dropped];

    fn name(self) -> &'static str {
        match self {
            Self::Blocking => "blocking",
            Self::Started => "started",
            Self::Dropped => "dropped",
        }
    }
}

pub(super) type Program = fn(&mut Context) -> Result<()>;

pub(super) enum Body {
    Given(Given),
    Generated(Generated),
    Repeated(Repeated),
    Refusal(Box<Refusal>),
    Program(Program),
}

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

impl Case {
    pub fn new(name: String, ranks: Ranks, body: Body) -> Self {
        Self { name, ranks, needs: None, mode: Mode::Blocking, body: Rc::new(body) }
    }

    pub fn needing(self, need: Need) -> Self {
        Self { needs: Some(need), ..self }
    }

    /// A number that depends only on the name, so a case is the same alone as in a full run.
    pub fn seed(&self) -> u64 {
        self.name.bytes().fold(0, |seed, byte| mix(seed ^ u64::from(byte)))
    }

    pub fn reason_to_skip(&self, ranks: usize, how: Rounding, options: &Options) -> Option<String> {
        let (Ranks::AtLeast(least) | Ranks::Groups(least)) = self.ranks;
        match self.needs {
            _ if ranks < least => Some(format!("needs {least} ranks")),
            Some(Need::CpuRounding) if how == Rounding::Nccl => {
                Some("NCCL rounds half types at every step, except with --reproducible".into())
            }
            Some(Need::Reproducible) if how != Rounding::Reproducible => {
                Some("needs --reproducible".into())
            }
            Some(Need::Huge) if !options.huge => Some("needs --huge, and 7 GiB on a rank".into()),
            _ => None,
        }
    }

    pub fn run(&self, cx: &mut Context) -> Result<()> {
        match &*self.body {
            Body::Given(given) => {
                let expected = given.expected(cx.comm.rank(), cx.rounding);
                self.call(cx, &given.operation, &given.inputs[cx.comm.rank()], &expected)
            }
            Body::Generated(generated) => {
                let (input, expected) = generated.prepare(cx, self.seed());
                self.call(cx, &generated.operation, &input, &expected)
            }
            Body::Repeated(repeated) => {
                let (input, expected) = repeated.prepare(cx.comm.rank());
                self.call(cx, &repeated.operation, &input, &expected)
            }
            Body::Refusal(refusal) => refusal.run(cx, self.mode),
            Body::Program(program) => program(cx),
        }
    }

    fn call(
        &self,
        cx: &mut Context,
        operation: &Operation,
        input: &Array,
        expected: &Expected,
    ) -> Result<()> {
        let (comm, rank, ranks) = cx.parts();
        let mut buffers = Buffers::new(&comm, operation, input, cx.device)?;
        let (out, output) = if self.mode == Mode::Blocking {
            let output = driver::call(&comm, operation, &mut buffers)?;
            if Array::from_tensor(&buffers.input)? != *input {
                cx.fault("the call changed its input");
            }
            (buffers.out, output)
        } else {
            let started = driver::start(&comm, operation, buffers);
            // One rank drops its handle, or all but one do.
            let (chosen, alone) = (self.seed() as usize / 2 % ranks, self.seed() & 1 == 0);
            let drops = self.mode == Mode::Dropped && (rank == chosen) == alone;
            let kept = (!drops).then_some(started);
            if self.mode == Mode::Dropped {
                // This call agrees only if the dropped one kept its place.
                cx.expect_usable()?;
            }
            let Some(started) = kept else { return Ok(()) };
            let out = started.wait()?;
            let output = Array::from_tensor(&out)?.into();
            (out, output)
        };

        if let Err(what) = expected.check(&output) {
            cx.fault(what);
        }
        if (out.device() == Device::Cpu) != (cx.device == Device::Cpu) {
            cx.fault(format!("the result is on {}, not {}", out.device(), cx.device));
        }
        let is_shared = matches!(
            operation,
            Operation::AllReduce(_) | Operation::AllReduceInto(_) | Operation::JittorAllReduce(_)
        );
        if is_shared && expected.slack.is_some() && self.mode != Mode::Dropped {
            expect_same_bits_as_rank_0(cx, &output)?;
        }
        Ok(())
    }

    #[cfg(test)]
    pub fn given(&self) -> Option<&Given> {
        if let Body::Given(given) = &*self.body { Some(given) } else { None }
    }
}

/// A result that may round in any order must still be the same on every rank.
fn expect_same_bits_as_rank_0(cx: &mut Context, output: &Output) -> Result<()> {
    let mut first = output.array.to_tensor(Device::Cpu)?;
    cx.comm.broadcast(&mut first, 0)?;
    if let Err(what) = Expected::from(Array::from_tensor(&first)?).check(output) {
        cx.fault(format!("differs from rank 0 at {what}"));
    }
    Ok(())
}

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
        self.add(Case::new(name.to_owned(), ranks, Body::Program(program)));
    }

    /// Adds a case blocking and, if its operation can start, started and with the handle dropped.
    pub fn add_in_every_mode(&mut self, case: Case) {
        let modes = match &*case.body {
            Body::Given(Given { operation, .. }) | Body::Generated(Generated { operation, .. })
                if operation.can_start() =>
            {
                Mode::ALL
            }
            Body::Refusal(refusal) => refusal.modes(),
            _ => &[Mode::Blocking],
        };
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
        _ => String::new(),
    };
    let dims: Vec<_> = shape.iter().map(usize::to_string).collect();
    let shape = if dims.is_empty() { "scalar".to_owned() } else { dims.join("x") };
    format!("{}/{dtype}{op}{argument}/{shape}", operation.name())
}
