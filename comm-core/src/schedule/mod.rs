//! The collectives between machines, as sends and receives over any [`Wire`].
//!
//! Every call opens with the `agreement`, an all-gather in logarithmic steps. A small call's data
//! travels inside it. Larger calls go on with the patterns in `circulant` and `tree`, which also
//! take logarithmic steps and move the least possible bytes for any number of ranks. The
//! `scheduler` picks the schedule for each call.
//!
//! Those patterns run between machines, along *rails*. Rail `i` is the `i`th rank of every machine
//! (see `topology`). Before and after them, each machine's ranks work together in shared memory, so
//! that each byte crosses the network as few times as it can.
//!
//! A large call is cut into chunks, called *windows*, which bounds its scratch memory and lets the
//! network and the shared memory work at the same time.

mod agreement;
mod all_to_all;
mod circulant;
mod copies;
#[cfg(test)]
mod cost;
mod packing;
mod reduce_scatter;
mod reductions;
mod scheduler;
#[cfg(test)]
mod tests;
mod topology;
mod tree;

use std::ops::Range;

use crate::backend::{Buffers, Call, Pattern, Scratch, boundaries};
use crate::base::{Error, Result};
use crate::kernel::Reducer;

pub use agreement::AGREEMENT_BYTES;
pub use scheduler::Scheduler;
pub use topology::Topology;

use topology::Team;

/// The most bytes that a rank packs or accumulates at a time. This limit bounds the library's
/// scratch memory.
const WINDOW: usize = 2 << 20;

/// Ordered, reliable transfers between the ranks of a group.
pub trait Wire {
    /// Returns the wire's two buffers for the agreement: the message to send, and the message
    /// received. Each has [`AGREEMENT_BYTES`].
    fn agreement_buffers(&mut self) -> (&mut [u8], &[u8]);

    /// Sends the first `len` bytes of the outgoing buffer `to` one peer, and receives a message of
    /// any length `from` another. Either may be absent. Unlike `transfer`, this may be used before
    /// the peers are known to have entered the call.
    fn swap_agreement(&mut self, to: Option<usize>, len: usize, from: Option<usize>) -> Result<()>;

    /// Called before the agreement of a call that is too large to travel inside it. From then on, a
    /// peer may begin a transfer to this rank.
    fn expect_transfers(&mut self) -> Result<()> {
        Ok(())
    }

    /// Makes all these transfers at once, each with the peer that it names. Sender and receiver
    /// give the same length. Empty transfers are skipped.
    fn transfer(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> Result<()>;

    /// As `transfer`, but the ranks of this machine also make the calls in `meanwhile`, in order,
    /// while the transfers are in flight. If each rank is a machine of its own, `meanwhile` is
    /// always empty.
    fn transfer_during(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
        meanwhile: &mut [LocalCall<'_>],
    ) -> Result<()> {
        if !meanwhile.is_empty() {
            return Err(Error::backend("the ranks of this machine share no memory"));
        }
        self.transfer(sends, receives)
    }
}

/// A collective among the group's ranks on one machine. They are numbered from 0, in the order of
/// their ranks in the group.
pub type LocalCall<'a> = (Pattern<'a>, Buffers<'a>);

/// The scratch memory of a pipeline, which overlaps the network with the work within a machine.
#[derive(Default)]
struct Stages {
    /// Double buffering for the pipeline: each buffer holds a window that is in a different stage.
    /// The two are swapped whenever the windows move on to their next stages.
    parts: [Scratch; 2],
    /// Receives a reduction's result on a rank other than the root, whose buffer must keep its
    /// input.
    result: Scratch,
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

impl Execution<'_> {
    fn send(&mut self, peer: usize, bytes: &[u8]) -> Result<()> {
        self.wire.transfer(&[(peer, bytes)], &mut [])
    }

    fn recv(&mut self, peer: usize, buffer: &mut [u8]) -> Result<()> {
        self.wire.transfer(&[], &mut [(peer, buffer)])
    }

    /// Runs collectives among this machine's ranks, in shared memory.
    fn run_on_this_machine(&mut self, calls: &mut [LocalCall<'_>]) -> Result<()> {
        if calls.is_empty() {
            return Ok(());
        }
        self.wire.transfer_during(&[], &mut [], calls)
    }
}

/// Divides `count` elements of `element_size` bytes into `parts` parts, and returns the boundaries
/// in bytes. Only the first `filled` parts get elements, and their counts differ by at most one.
fn even_parts(count: usize, element_size: usize, filled: usize, parts: usize) -> Vec<usize> {
    let each = count / filled;
    // The first `extra` parts get one more element each.
    let extra = count % filled;
    let start_of = |part: usize| (part * each + part.min(extra)) * element_size;
    // The parts after the filled ones are empty, so they all start at the end.
    (0..=parts).map(|part| start_of(part.min(filled))).collect()
}

/// Cuts `len` bytes into consecutive ranges of `piece` bytes. The last may be shorter.
fn windows(len: usize, piece: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(piece).map(move |start| start..len.min(start + piece))
}
