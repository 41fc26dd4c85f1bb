//! Collectives as steps over a [`Wire`].
//!
//! Every call opens with the `agreement`, an all-gather in ⌈log₂ n⌉ steps that carries small calls
//! whole. Larger ones go on with the patterns of `circulant` and `tree`, which take logarithmic steps
//! and move the least bytes for any number of ranks. They run within each machine and then across
//! machines (`topology`), so that each byte crosses the network as few times as it can.

mod agreement;
mod all_to_all;
mod circulant;
mod copies;
#[cfg(test)]
mod cost;
mod reductions;
#[cfg(test)]
mod tests;
mod topology;
mod tree;

use std::ops::Range;

use comm_core::Result;
use comm_core::backend::{Buffers, Call, Parts, Pattern, Scratch, Verdict, boundaries};
use comm_core::kernel::Reducer;

pub use agreement::GREETING_BYTES;
pub use topology::Topology;

/// The most that a rank packs or accumulates at a time, which bounds the library's memory.
const WINDOW: usize = 2 << 20;

/// Ordered, reliable transfers between the ranks of a group.
pub trait Wire {
    /// Two buffers of [`GREETING_BYTES`] that the wire owns: one to send and one received.
    fn greetings(&mut self) -> (&mut [u8], &[u8]);

    /// Sends the first `len` bytes of the one greeting, and receives the other, of any length. Unlike
    /// `transfer`, it may be used before the peers are known to have arrived.
    fn greet(&mut self, to: usize, len: usize, from: usize) -> Result<()>;

    /// Makes all these transfers at once. Each has the length of its counterpart; empty ones are skipped.
    fn transfer(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> Result<()>;
}

/// One rank's means of running collectives.
pub struct Scheduler {
    topology: Topology,
    reducer: Reducer,
    packed: Scratch,
    arriving: Scratch,
    result: Scratch,
}

/// One collective on one rank.
struct Run<'a> {
    wire: &'a mut dyn Wire,
    call: &'a Call<'a>,
    topology: &'a Topology,
    reducer: &'a mut Reducer,
    arriving: &'a mut Scratch,
    rank: usize,
    size: usize,
}

impl Scheduler {
    /// For one rank of a group.
    pub fn new(topology: Topology) -> Self {
        let (reducer, packed, arriving, result) = Default::default();
        Self { topology, reducer, packed, arriving, result }
    }

    /// Agrees on `call` and runs it.
    pub fn run(&mut self, wire: &mut dyn Wire, call: &Call, data: Buffers) -> Result<Verdict> {
        let Self { topology, reducer, packed, arriving, result } = self;
        let (rank, size) = (topology.rank, topology.all.len());
        let mut run = Run { wire, call, topology, reducer, arriving, rank, size };
        let shares = agreement::Shares::of(&run, &data);
        if run.agree(shares.as_ref(), &data)? == Verdict::Differ {
            return Ok(Verdict::Differ);
        }
        if let Some(shares) = shares {
            run.finish_small(&shares, data);
            return Ok(Verdict::Done);
        }
        match call.pattern {
            Pattern::Barrier => Ok(()),
            Pattern::AllReduce(reduction) => run.reduce(reduction, None, data, packed, result),
            Pattern::Reduce { reduction, root } => {
                run.reduce(reduction, Some(root), data, packed, result)
            }
            Pattern::ReduceScatter(reduction, parts) => {
                run.reduce_scatter(reduction, parts, data, packed)
            }
            Pattern::Broadcast { root } => run.broadcast(root, data.output),
            Pattern::AllGather(parts) => run.all_gather(parts, data, packed),
            Pattern::Gather { root } => run.gather(root, data, packed),
            Pattern::Scatter { root } => run.scatter(root, data, packed),
            Pattern::AllToAll { send, recv, longest } => {
                let input = (data.input.unwrap_or_default(), &|to| send.range(to));
                let output = (data.output, &|from| recv.range(from));
                run.all_to_all((input.0, input.1), (output.0, output.1), longest)
            }
        }?;
        Ok(Verdict::Done)
    }
}

impl Run<'_> {
    /// How much of each of `ways` parts goes in one window.
    fn piece(&self, ways: usize) -> usize {
        self.call.piece(WINDOW, ways)
    }
}

/// Some ranks that work together, and the place of this one among them.
#[derive(Clone, Copy)]
struct Team<'a> {
    ranks: &'a [usize],
    me: usize,
}

/// The boundaries of `parts` parts of `count` elements of `size` bytes. Only the first `filled` parts
/// get any, and they differ by one element at most.
fn cut(count: usize, size: usize, filled: usize, parts: usize) -> Vec<usize> {
    let (each, extra) = (count / filled, count % filled);
    (0..=parts)
        .map(|part| part.min(filled))
        .map(|part| (part * each + part.min(extra)) * size)
        .collect()
}

/// `len` bytes cut into windows of `piece`.
fn windows(len: usize, piece: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(piece).map(move |skip| Parts::Even(len).window(0, skip, piece))
}
