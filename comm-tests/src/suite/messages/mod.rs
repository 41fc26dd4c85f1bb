//! Sends and receives: their overlap, their matching, their scopes and their dropped handles, and random programs.

mod dropped;
mod matching;
mod model;
mod overlap;
mod random;
mod scopes;
mod synchronous;

use comm_api::prelude::*;
use comm_api::{MessageInfo, Result};

use super::case::{Program, Ranks};
use super::cases::Cases;
use super::context::Context;
use crate::reference::array::Array;
use crate::reference::values::Values;

/// Eager on every path, and a rendezvous on every path.
const SHORT: usize = 24;
const LONG: usize = (1 << 20) + 1;

pub(super) fn add(cases: &mut Cases) {
    overlap::add(cases);
    matching::add(cases);
    scopes::add(cases);
    dropped::add(cases);
    synchronous::add(cases);
    random::add(cases);
}

/// The barrier keeps the next case's messages from this one's receives from any rank.
fn add_program(cases: &mut Cases, name: &str, ranks: Ranks, program: Program) {
    let run = move |cx: &mut Context| program(cx).and_then(|()| cx.comm.barrier());
    cases.add_closure(format!("usage/messages/{name}"), ranks, run);
}

/// Bytes that tell one message from another. Their period is a prime, so a misplaced piece shows.
fn payload(sender: usize, number: usize, len: usize) -> Array {
    let seed = (sender << 32 | number) as u64;
    Values::Bits.generate(DType::U8, &[len.clamp(1, 509)], 1, seed).cycled(0, &[len])
}

/// Probes until there is a message.
fn arrival(comm: &AnyCommunicator, src: Option<usize>) -> Result<MessageInfo> {
    crate::harness::eventually("a message to probe", || comm.probe(src).transpose())
}

impl Context {
    /// The ranks before and after this one, in a ring.
    fn neighbours(&self) -> (usize, usize) {
        let (rank, ranks) = (self.comm.rank(), self.comm.size());
        ((rank + ranks - 1) % ranks, (rank + 1) % ranks)
    }

    /// This rank's [`payload`] of that number.
    fn message(&self, number: usize, len: usize) -> Result<Tensor> {
        let mut message = payload(self.comm.rank(), number, len).to_tensor(self.device)?;
        self.share_one(&mut message, (number + len) as u64).map(|()| message)
    }

    fn room(&self, len: usize) -> Result<Tensor> {
        self.blank(DType::U8, &[len])
    }
}
