//! A plan is the list of the library's collectives that make up one torch call. It can be run as a
//! blocking call, or started in the background.

use comm_api::prelude::*;
use comm_api::{Collective, Error, ErrorKind, Result, View, ViewMut};
use pyo3::prelude::*;

use crate::error::{bad_argument, check_rank, invalid};
use crate::memory::{Borrowed, Memory};
use crate::work::{Pending, pending, pending_with};

/// Python adds the collectives one by one, and then gives the plan to a group.
#[pyclass(module = "comm_torch._native")]
#[derive(Default)]
pub struct Plan {
    steps: Vec<Step>,
    /// A call that cannot be coalesced with others, and so is the whole plan.
    alone: Option<Call>,
    borrowed: Borrowed,
}

/// A collective that can be coalesced with others.
pub enum Step {
    AllReduce { data: ViewMut<'static>, op: ReduceOp },
    Reduce { data: ViewMut<'static>, op: ReduceOp, root: usize },
    Broadcast { data: ViewMut<'static>, root: usize },
    AllGather { out: ViewMut<'static>, input: View<'static> },
    AllGatherInPlace { data: ViewMut<'static> },
    ReduceScatter { out: ViewMut<'static>, input: View<'static>, op: ReduceOp },
    Gather { out: ViewMut<'static>, input: View<'static>, root: usize },
    Scatter { out: ViewMut<'static>, input: View<'static>, root: usize },
    AllToAll { out: ViewMut<'static>, input: View<'static> },
}

/// A finished plan.
pub enum Call {
    Barrier,
    Single(Step),
    Coalesced(Vec<Step>),
    Uneven { out: ViewMut<'static>, input: View<'static>, sent: Vec<usize>, expected: Vec<usize> },
}

fn parse_op(name: &str) -> PyResult<ReduceOp> {
    name.parse().map_err(bad_argument)
}

#[pymethods]
impl Plan {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn has_overlap(&mut self) -> bool {
        self.borrowed.has_overlap()
    }

    fn barrier(&mut self) {
        self.alone = Some(Call::Barrier);
    }

    fn all_reduce(&mut self, data: Memory, op: &str) -> PyResult<()> {
        let data = self.borrowed.output(Some(data))?;
        self.steps.push(Step::AllReduce { data, op: parse_op(op)? });
        Ok(())
    }

    fn reduce(&mut self, data: Memory, op: &str, root: i64) -> PyResult<()> {
        let data = self.borrowed.output(Some(data))?;
        self.steps.push(Step::Reduce { data, op: parse_op(op)?, root: check_rank("root", root)? });
        Ok(())
    }

    fn broadcast(&mut self, data: Memory, root: i64) -> PyResult<()> {
        let data = self.borrowed.output(Some(data))?;
        self.steps.push(Step::Broadcast { data, root: check_rank("root", root)? });
        Ok(())
    }

    fn all_gather(&mut self, out: Memory, input: Memory) -> PyResult<()> {
        let out = self.borrowed.output(Some(out))?;
        let input = self.borrowed.input(Some(input))?;
        self.steps.push(Step::AllGather { out, input });
        Ok(())
    }

    fn all_gather_in_place(&mut self, data: Memory) -> PyResult<()> {
        let data = self.borrowed.output(Some(data))?;
        self.steps.push(Step::AllGatherInPlace { data });
        Ok(())
    }

    fn reduce_scatter(&mut self, out: Memory, input: Memory, op: &str) -> PyResult<()> {
        let out = self.borrowed.output(Some(out))?;
        let input = self.borrowed.input(Some(input))?;
        self.steps.push(Step::ReduceScatter { out, input, op: parse_op(op)? });
        Ok(())
    }

    fn gather(&mut self, out: Option<Memory>, input: Memory, root: i64) -> PyResult<()> {
        let out = self.borrowed.output(out)?;
        let input = self.borrowed.input(Some(input))?;
        self.steps.push(Step::Gather { out, input, root: check_rank("root", root)? });
        Ok(())
    }

    fn scatter(&mut self, out: Memory, input: Option<Memory>, root: i64) -> PyResult<()> {
        let out = self.borrowed.output(Some(out))?;
        let input = self.borrowed.input(input)?;
        self.steps.push(Step::Scatter { out, input, root: check_rank("root", root)? });
        Ok(())
    }

    fn all_to_all(&mut self, out: Memory, input: Memory) -> PyResult<()> {
        let out = self.borrowed.output(Some(out))?;
        let input = self.borrowed.input(Some(input))?;
        self.steps.push(Step::AllToAll { out, input });
        Ok(())
    }

    /// For each rank, `sent` has the number of elements to send to it, and `expected` has the
    /// number of elements to receive from it.
    fn all_to_all_uneven(
        &mut self,
        out: Memory,
        input: Memory,
        sent: Vec<usize>,
        expected: Vec<usize>,
    ) -> PyResult<()> {
        let out = self.borrowed.output(Some(out))?;
        let input = self.borrowed.input(Some(input))?;
        self.alone = Some(Call::Uneven { out, input, sent, expected });
        Ok(())
    }
}

impl Plan {
    /// Empties the plan. Returns the call to make, and the tensors, which must be kept until that
    /// call has ended. The call is an error if a tensor that it writes overlaps another of its
    /// tensors.
    pub fn take(&mut self) -> (Result<Call>, Borrowed) {
        let Self { mut steps, alone, mut borrowed } = std::mem::take(self);
        let call = if borrowed.has_overlap() {
            Err(invalid("a tensor that it writes shares memory with another of its tensors"))
        } else if let Some(call) = alone {
            Ok(call)
        } else if steps.len() == 1 {
            Ok(Call::Single(steps.remove(0)))
        } else {
            Ok(Call::Coalesced(steps))
        };
        (call, borrowed)
    }
}

impl Call {
    pub fn run(self, comm: &AnyCommunicator) -> Result<()> {
        match self {
            Self::Barrier => comm.barrier(),
            Self::Single(mut step) => step.run(comm),
            Self::Coalesced(mut steps) => comm.coalesce(steps.iter_mut().map(Step::coalesced)),
            Self::Uneven { mut out, input, sent, expected } => {
                let arrived = comm.all_to_all_split_into(&mut out, &input, &sent)?;
                check_arrivals(comm.rank(), &arrived, &expected)
            }
        }
    }

    pub fn start(self, comm: &AnyCommunicator) -> Box<dyn Pending> {
        match self {
            Self::Barrier => pending(comm.start_barrier()),
            Self::Single(step) => step.start(comm),
            Self::Coalesced(steps) => pending(
                comm.start_coalesce(steps, |steps| steps.iter_mut().map(Step::coalesced).collect()),
            ),
            Self::Uneven { out, input, sent, expected } => {
                let rank = comm.rank();
                let work = comm.start_all_to_all_split_into(out, input, &sent);
                pending_with(work, move |(arrived, ..)| {
                    check_arrivals(rank, &arrived, &expected)?;
                    Ok(None)
                })
            }
        }
    }
}

/// Fails unless the element counts that `arrived` from each rank are the `expected` ones. In torch
/// a receiver states these counts. The library learns them from the senders instead, so they can be
/// compared only after the call.
fn check_arrivals(rank: usize, arrived: &[usize], expected: &[usize]) -> Result<()> {
    if arrived == expected {
        return Ok(());
    }
    let cause = format!(
        "all_to_all on rank {rank}: it expects {expected:?} elements from the ranks, and they sent {arrived:?}"
    );
    let differing = (0..arrived.len()).filter(|&peer| arrived.get(peer) != expected.get(peer));
    Err(Error::new(ErrorKind::Mismatch, cause).with_ranks(differing))
}

impl Step {
    fn run(&mut self, comm: &AnyCommunicator) -> Result<()> {
        match self {
            Self::AllReduce { data, op } => comm.all_reduce(data, *op),
            Self::Reduce { data, op, root } => comm.reduce(data, *op, *root),
            Self::Broadcast { data, root } => comm.broadcast(data, *root),
            Self::AllGather { out, input } => comm.all_gather_base(out, input),
            Self::AllGatherInPlace { data } => comm.all_gather_in_place(data),
            Self::ReduceScatter { out, input, op } => comm.reduce_scatter_base(out, input, *op),
            Self::Gather { out, input, root } => comm.gather(out, input, *root),
            Self::Scatter { out, input, root } => comm.scatter(out, input, *root),
            Self::AllToAll { out, input } => comm.all_to_all(out, input),
        }
    }

    fn start(self, comm: &AnyCommunicator) -> Box<dyn Pending> {
        match self {
            Self::AllReduce { data, op } => pending(comm.start_all_reduce(data, op)),
            Self::Reduce { data, op, root } => pending(comm.start_reduce(data, op, root)),
            Self::Broadcast { data, root } => pending(comm.start_broadcast(data, root)),
            Self::AllGather { out, input } => pending(comm.start_all_gather_base(out, input)),
            Self::AllGatherInPlace { data } => pending(comm.start_all_gather_in_place(data)),
            Self::ReduceScatter { out, input, op } => {
                pending(comm.start_reduce_scatter_base(out, input, op))
            }
            Self::Gather { out, input, root } => pending(comm.start_gather(out, input, root)),
            Self::Scatter { out, input, root } => pending(comm.start_scatter(out, input, root)),
            Self::AllToAll { out, input } => pending(comm.start_all_to_all(out, input)),
        }
    }

    /// Borrows this step as one of the collectives of a coalesced call.
    fn coalesced(&mut self) -> Collective<'_> {
        match self {
            Self::AllReduce { data, op } => Collective::all_reduce(data, *op),
            Self::Reduce { data, op, root } => Collective::reduce(data, *op, *root),
            Self::Broadcast { data, root } => Collective::broadcast(data, *root),
            Self::AllGather { out, input } => Collective::all_gather_base(out, input),
            Self::AllGatherInPlace { data } => Collective::all_gather_in_place(data),
            Self::ReduceScatter { out, input, op } => {
                Collective::reduce_scatter_base(out, input, *op)
            }
            Self::Gather { out, input, root } => Collective::gather(out, input, *root),
            Self::Scatter { out, input, root } => Collective::scatter(out, input, *root),
            Self::AllToAll { out, input } => Collective::all_to_all(out, input),
        }
    }
}
