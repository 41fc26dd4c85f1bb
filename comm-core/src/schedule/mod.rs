//! The collectives between machines, as sends and receives over any [`Wire`].
//!
//! Every call opens with the `agreement`, an all-gather in logarithmic steps that carries small calls
//! whole. Larger ones go on with the patterns of `circulant` and `tree`, which take logarithmic steps
//! and move the least bytes for any number of ranks. They run across machines (`topology`), between calls of
//! each machine's own engine, so that each byte crosses the network as few times as it can.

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

use crate::backend::{Buffers, Call, Parts, Pattern, Scratch, Verdict, boundaries};
use crate::base::{Error, Result};
use crate::kernel::Reducer;

pub use agreement::AGREEMENT_BYTES;
pub use topology::Topology;

/// The most that a rank packs or accumulates at a time, which bounds the library's memory.
const WINDOW: usize = 2 << 20;

/// Ordered, reliable transfers between the ranks of a group.
pub trait Wire {
    /// The wire's own buffers of [`AGREEMENT_BYTES`]: the message to send, and the one received.
    fn agreement_buffers(&mut self) -> (&mut [u8], &[u8]);

    /// Sends `len` bytes of the first buffer, receives a message of any length into the second, or both.
    /// Unlike `transfer`, it may be used before the peers are known to have entered the call.
    fn swap_agreement(&mut self, to: Option<usize>, len: usize, from: Option<usize>) -> Result<()>;

    /// Says, before the agreement, that this call is too long for it to carry. So from now on a peer may
    /// begin a transfer to this rank.
    fn expect_transfers(&mut self) -> Result<()> {
        Ok(())
    }

    /// Makes all these transfers at once. Both ends give the same length; empty ones are skipped.
    fn transfer(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> Result<()>;

    /// As `transfer`, between machines, while this machine's ranks make these calls in order. A wire on which
    /// each rank is a machine is given none.
    fn transfer_during(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
        meanwhile: &mut [LocalCall<'_>],
    ) -> Result<()> {
        match meanwhile {
            [] => self.transfer(sends, receives),
            _ => Err(Error::backend("the ranks of this machine share no memory")),
        }
    }
}

/// A collective of the ranks on one machine, which count in their order in the group.
pub type LocalCall<'a> = (Pattern<'a>, Buffers<'a>);

/// Runs one rank's collectives, and keeps their scratch memory between calls.
pub struct Scheduler {
    topology: Topology,
    reducer: Reducer,
    offsets: agreement::InputOffsets,
    packed: Scratch,
    arriving: Scratch,
    stages: reductions::Stages,
}

/// One collective on one rank.
struct Execution<'a> {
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
        let (reducer, offsets, packed, arriving, stages) = Default::default();
        Self { topology, reducer, offsets, packed, arriving, stages }
    }

    /// Agrees on `call` and runs it.
    pub fn run(&mut self, wire: &mut dyn Wire, call: &Call, data: Buffers) -> Result<Verdict> {
        let Self { topology, reducer, offsets, packed, arriving, stages } = self;
        let (rank, size) = (topology.rank, topology.all.len());
        let mut run = Execution { wire, call, topology, reducer, arriving, rank, size };
        let offsets = offsets.of(&run, &data);
        if offsets.is_none() {
            run.wire.expect_transfers()?;
        }
        if run.agree(offsets, &data)? == Verdict::Differ {
            return Ok(Verdict::Differ);
        }
        if let Some(offsets) = offsets {
            run.finish_small(offsets, data);
            return Ok(Verdict::Done);
        }
        match call.pattern {
            Pattern::Barrier => Ok(()),
            Pattern::AllReduce(reduction) => run.reduce(reduction, None, data, (packed, stages)),
            Pattern::Reduce { reduction, root } => {
                run.reduce(reduction, Some(root), data, (packed, stages))
            }
            Pattern::ReduceScatter(reduction, parts) => {
                run.reduce_scatter(reduction, parts, data, packed)
            }
            Pattern::Broadcast { root } => run.broadcast(root, data.output),
            Pattern::AllGather(parts) => run.all_gather(parts, data, packed),
            Pattern::Gather { root } => run.gather(root, data, packed),
            Pattern::Scatter { root } => run.scatter(root, data, packed),
            Pattern::AllToAll { send, recv, longest } => {
                run.all_to_all(data, &|to| send.range(to), &|from| recv.range(from), longest)
            }
        }
        .map(|()| Verdict::Done)
    }
}

/// The ranks that run one phase of a collective, and this rank's index among them.
#[derive(Clone, Copy)]
struct Team<'a> {
    ranks: &'a [usize],
    me: usize,
}

/// The boundaries of `parts` parts of `count` elements of `size` bytes. Only the first `filled` parts
/// get any, and they differ by one element at most.
fn even_parts(count: usize, size: usize, filled: usize, parts: usize) -> Vec<usize> {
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
