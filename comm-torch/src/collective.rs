//! A collective as Python describes it, and its blocking, started and coalesced forms.

use comm_api::prelude::*;
use comm_api::{Collective, Error, ErrorKind, Result, View, ViewMut};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::error::{invalid, rank};
use crate::memory::{Borrowed, Memory};
use crate::work::{Pending, pending, pending_with};

/// The operation, output, input, reduce op and root; and for an uneven all-to-all, the counts to send and
/// to receive.
#[derive(FromPyObject)]
pub struct Description(
    PyBackedStr,
    Option<Memory>,
    Option<Memory>,
    Option<PyBackedStr>,
    i64,
    Option<(Vec<usize>, Vec<usize>)>,
);

enum Entry {
    AllReduce(ViewMut<'static>, ReduceOp),
    Reduce(ViewMut<'static>, ReduceOp, usize),
    Broadcast(ViewMut<'static>, usize),
    AllGather(ViewMut<'static>, View<'static>),
    AllGatherInPlace(ViewMut<'static>),
    ReduceScatter(ViewMut<'static>, View<'static>, ReduceOp),
    Gather(ViewMut<'static>, View<'static>, usize),
    Scatter(ViewMut<'static>, View<'static>, usize),
    AllToAll(ViewMut<'static>, View<'static>),
}

pub struct Call(Form);

enum Form {
    Barrier,
    Single(Entry),
    Coalesced(Vec<Entry>),
    Uneven { out: ViewMut<'static>, input: View<'static>, sent: Vec<usize>, expected: Vec<usize> },
}

impl Call {
    /// One description is that call, and any other number a coalesced list.
    pub fn new(descriptions: Vec<Description>, borrowed: &mut Borrowed) -> Result<Self> {
        let form = match <[_; 1]>::try_from(descriptions) {
            Ok([Description(operation, ..)]) if &*operation == "barrier" => Form::Barrier,
            Ok([Description(_, out, input, _, _, Some((sent, expected)))]) => {
                let (out, input) = (borrowed.output(out)?, borrowed.input(input)?);
                Form::Uneven { out, input, sent, expected }
            }
            Ok([one]) => Form::Single(Entry::new(one, borrowed)?),
            Err(list) => Form::Coalesced(
                list.into_iter().map(|it| Entry::new(it, borrowed)).collect::<Result<_>>()?,
            ),
        };
        borrowed.check().map(|()| Self(form))
    }

    pub fn run(self, comm: &AnyCommunicator) -> Result<()> {
        match self.0 {
            Form::Barrier => comm.barrier(),
            Form::Single(entry) => entry.run(comm),
            Form::Coalesced(mut list) => comm.coalesce(list.iter_mut().map(Entry::coalesced)),
            Form::Uneven { mut out, input, sent, expected } => {
                let arrived = comm.all_to_all_split_into(&mut out, &input, &sent)?;
                check_arrivals(comm.rank(), &arrived, &expected)
            }
        }
    }

    pub fn start(self, comm: &AnyCommunicator) -> Box<dyn Pending> {
        match self.0 {
            Form::Barrier => pending(comm.start_barrier()),
            Form::Single(entry) => entry.start(comm),
            Form::Coalesced(list) => pending(
                comm.start_coalesce(list, |list| list.iter_mut().map(Entry::coalesced).collect()),
            ),
            Form::Uneven { out, input, sent, expected } => {
                let (work, rank) =
                    (comm.start_all_to_all_split_into(out, input, &sent), comm.rank());
                pending_with(work, move |(arrived, ..)| {
                    check_arrivals(rank, &arrived, &expected).map(|()| None)
                })
            }
        }
    }
}

/// The library's receivers learn their counts, while torch's state them.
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

impl Entry {
    fn new(description: Description, borrowed: &mut Borrowed) -> Result<Self> {
        let Description(operation, out, input, op, root, _) = description;
        let (out, root) = (borrowed.output(out)?, rank("root", root)?);
        let (input, op) = (|| borrowed.input(input), || op.as_deref().unwrap_or_default().parse());
        Ok(match &*operation {
            "all_reduce" => Self::AllReduce(out, op()?),
            "reduce" => Self::Reduce(out, op()?, root),
            "broadcast" => Self::Broadcast(out, root),
            "all_gather" => Self::AllGather(out, input()?),
            "all_gather_in_place" => Self::AllGatherInPlace(out),
            "reduce_scatter" => Self::ReduceScatter(out, input()?, op()?),
            "gather" => Self::Gather(out, input()?, root),
            "scatter" => Self::Scatter(out, input()?, root),
            "all_to_all" => Self::AllToAll(out, input()?),
            other => return Err(invalid(format!("{other} is no collective"))),
        })
    }

    fn run(mut self, comm: &AnyCommunicator) -> Result<()> {
        match &mut self {
            Self::AllReduce(data, op) => comm.all_reduce(data, *op),
            Self::Reduce(data, op, root) => comm.reduce(data, *op, *root),
            Self::Broadcast(data, root) => comm.broadcast(data, *root),
            Self::AllGather(out, input) => comm.all_gather_base(out, input),
            Self::AllGatherInPlace(data) => comm.all_gather_in_place(data),
            Self::ReduceScatter(out, input, op) => comm.reduce_scatter_base(out, input, *op),
            Self::Gather(out, input, root) => comm.gather(out, input, *root),
            Self::Scatter(out, input, root) => comm.scatter(out, input, *root),
            Self::AllToAll(out, input) => comm.all_to_all(out, input),
        }
    }

    fn start(self, comm: &AnyCommunicator) -> Box<dyn Pending> {
        match self {
            Self::AllReduce(data, op) => pending(comm.start_all_reduce(data, op)),
            Self::Reduce(data, op, root) => pending(comm.start_reduce(data, op, root)),
            Self::Broadcast(data, root) => pending(comm.start_broadcast(data, root)),
            Self::AllGather(out, input) => pending(comm.start_all_gather_base(out, input)),
            Self::AllGatherInPlace(data) => pending(comm.start_all_gather_in_place(data)),
            Self::ReduceScatter(out, input, op) => {
                pending(comm.start_reduce_scatter_base(out, input, op))
            }
            Self::Gather(out, input, root) => pending(comm.start_gather(out, input, root)),
            Self::Scatter(out, input, root) => pending(comm.start_scatter(out, input, root)),
            Self::AllToAll(out, input) => pending(comm.start_all_to_all(out, input)),
        }
    }

    fn coalesced(&mut self) -> Collective<'_> {
        match self {
            Self::AllReduce(data, op) => Collective::all_reduce(data, *op),
            Self::Reduce(data, op, root) => Collective::reduce(data, *op, *root),
            Self::Broadcast(data, root) => Collective::broadcast(data, *root),
            Self::AllGather(out, input) => Collective::all_gather_base(out, input),
            Self::AllGatherInPlace(data) => Collective::all_gather_in_place(data),
            Self::ReduceScatter(out, input, op) => Collective::reduce_scatter_base(out, input, *op),
            Self::Gather(out, input, root) => Collective::gather(out, input, *root),
            Self::Scatter(out, input, root) => Collective::scatter(out, input, *root),
            Self::AllToAll(out, input) => Collective::all_to_all(out, input),
        }
    }
}
