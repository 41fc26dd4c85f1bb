//! What a case is, and how one that makes a single call is run in each mode.

use std::rc::Rc;

use comm_api::prelude::*;
use comm_api::{Collective, Device, Result};

use super::Options;
use super::context::Context;
use super::given::Given;
use super::grid::Generated;
use super::refusals::Refusal;
use super::reproducible::Repeated;
use crate::reference::array::Array;
use crate::reference::operation::Operation;
use crate::reference::values::mix;
use crate::reference::{Expected, Rounding};
use crate::suite::driver::{self, Buffers, Output};

#[derive(Clone)]
pub(super) struct Case {
    pub name: String,
    pub ranks: Ranks,
    pub needs: Option<Need>,
    pub mode: Mode,
    pub body: Rc<Body>,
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
    /// Between two other entries of a coalesced list.
    Coalesced,
}

impl Mode {
    /// All but `Coalesced`.
    pub const ALL: &[Self] = &[Self::Blocking, Self::Started, Self::Dropped];

    pub fn name(self) -> &'static str {
        match self {
            Self::Blocking => "blocking",
            Self::Started => "started",
            Self::Dropped => "dropped",
            Self::Coalesced => "coalesced",
        }
    }
}

pub(super) type Program = fn(&mut Context) -> Result<()>;

pub(super) type Closure = dyn Fn(&mut Context) -> Result<()>;

pub(super) enum Body {
    Given(Given),
    Generated(Generated),
    Repeated(Repeated),
    Refusal(Box<Refusal>),
    Program(Box<Closure>),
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
        cx.share(&mut buffers, self.seed())?;
        let (out, output) = if matches!(self.mode, Mode::Blocking | Mode::Coalesced) {
            let output = match self.mode {
                Mode::Coalesced => coalesce(cx, &comm, operation, &mut buffers)?,
                _ => driver::call(&comm, operation, &mut buffers)?,
            };
            if Array::from_tensor(&buffers.input)? != *input {
                cx.fail("the call changed its input");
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
            let (out, sizes) = started.wait()?;
            let output = Output { array: Array::from_tensor(&out)?, sizes };
            (out, output)
        };

        if let Err(what) = expected.check(&output) {
            cx.fail(what);
        }
        if (out.device() == Device::Cpu) != (cx.device == Device::Cpu) {
            cx.fail(format!("the result is on {}, not {}", out.device(), cx.device));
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

/// Makes the call as entry 1 of a list, and checks that the other two ran, or on an error did not.
pub(super) fn coalesce(
    cx: &mut Context,
    comm: &AnyCommunicator,
    operation: &Operation,
    buffers: &mut Buffers,
) -> Result<Output> {
    let (rank, last) = (comm.rank() as u32, comm.size() as u32 - 1);
    let (mut before, mut after) = (cx.tensor(&[rank, 9, 8])?, cx.tensor(&[i64::from(rank)])?);
    let outcome = comm.coalesce([
        Collective::all_reduce(&mut before, ReduceOp::Max),
        driver::entry(operation, buffers),
        Collective::broadcast(&mut after, last as usize),
    ]);
    let from = if outcome.is_ok() { last } else { rank };
    cx.expect(&before, &[from, 9, 8])?;
    cx.expect(&after, &[i64::from(from)])?;
    outcome.and_then(|()| Array::from_tensor(&buffers.out)).map(Output::from)
}

/// A result that may round in any order must still be the same on every rank.
fn expect_same_bits_as_rank_0(cx: &mut Context, output: &Output) -> Result<()> {
    let mut first = output.array.to_tensor(Device::Cpu)?;
    cx.comm.broadcast(&mut first, 0)?;
    if let Err(what) = Expected::from(Array::from_tensor(&first)?).check(output) {
        cx.fail(format!("differs from rank 0 at {what}"));
    }
    Ok(())
}
