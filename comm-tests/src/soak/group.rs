//! The steps that a program takes on one group.

use comm_api::prelude::*;
use comm_api::{Device, Error, ErrorKind};

use super::draw::{Call, Dice};
use super::{Fault, Tally};
use crate::reference::array::Array;
use crate::reference::operation::Operation;
use crate::reference::values::Values;
use crate::reference::{Expected, Rounding, expected};
use crate::suite::driver::{self, Buffers, Started};

/// A send may wait for its receive. On the CPU, this many messages this short do not.
const MAX_POSTED: usize = 4;
const MAX_POSTED_ELEMENTS: usize = 16;

pub(super) struct Group {
    pub comm: AnyCommunicator,
    longest: usize,
    /// The messages that some rank has sent, and that their receivers have not yet taken.
    posted: Vec<Message>,
}

struct Message {
    src: usize,
    dst: usize,
    array: Array,
}

/// A started call, with what it should give.
pub(super) struct Pending {
    started: Started,
    expected: Expected,
    what: String,
    /// The world's ranks of its communicator.
    pub members: Vec<usize>,
}

impl Pending {
    pub fn check(self) -> Result<(), Fault> {
        let Self { started, expected, what, .. } = self;
        let (out, sizes) = started.wait()?;
        let output = driver::Output { array: Array::from_tensor(&out)?, sizes };
        expected.check(&output).map_err(|cause| Fault::Wrong(format!("started {what}: {cause}")))
    }
}

/// The error of a call that should be refused. One that ends the communicator is passed on.
fn refusal<T>(outcome: comm_api::Result<T>) -> Result<Option<Error>, Error> {
    let fatal = [ErrorKind::PeerLost, ErrorKind::Timeout, ErrorKind::Backend];
    match outcome {
        Err(error) if fatal.contains(&error.kind()) => Err(error),
        outcome => Ok(outcome.err()),
    }
}

impl Group {
    pub fn new(comm: AnyCommunicator, longest: usize) -> Self {
        Self { comm, longest, posted: Vec::new() }
    }

    /// Draws a call. If it has receives of its own, earlier messages are taken out of their way.
    fn draw(
        &mut self,
        dice: &mut Dice,
        tally: &mut Tally,
        is_wanted: impl Fn(&Operation) -> bool,
    ) -> Result<Call, Fault> {
        let call = Call::draw(dice, self.comm.size(), self.longest, is_wanted);
        if !call.operation.is_collective() {
            self.collect(tally)?;
        }
        tally.calls += 1;
        Ok(call)
    }

    fn buffers(&self, call: &Call) -> comm_api::Result<Buffers> {
        Buffers::new(&self.comm, &call.operation, &call.inputs[self.comm.rank()], Device::Cpu)
    }

    fn expected(&self, call: &Call) -> Expected {
        let rounding = Rounding::of(self.comm.backend(), false);
        expected(&call.operation, &call.inputs, self.comm.rank(), rounding)
    }

    fn describe(&self, call: &Call) -> String {
        let (rank, members) = (self.comm.rank(), self.comm.world_ranks());
        let Array { dtype, shape, .. } = &call.inputs[rank];
        format!("{:?} of {dtype} {shape:?} on rank {rank} of {members:?}", call.operation)
    }

    pub fn call(&mut self, dice: &mut Dice, tally: &mut Tally) -> Result<(), Fault> {
        let call = self.draw(dice, tally, |_| true)?;
        let comm = self.comm.labeled(&call.label);
        let output = driver::call(&comm, &call.operation, &mut self.buffers(&call)?)?;
        let wrong = |cause| Fault::Wrong(format!("{}: {cause}", self.describe(&call)));
        self.expected(&call).check(&output).map_err(wrong)
    }

    pub fn start(&mut self, dice: &mut Dice, tally: &mut Tally) -> Result<Pending, Fault> {
        let call = self.draw(dice, tally, Operation::can_start)?;
        let comm = self.comm.labeled(&call.label);
        let started = driver::start(&comm, &call.operation, self.buffers(&call)?);
        tally.started += 1;
        let members = self.comm.world_ranks().to_vec();
        Ok(Pending { started, expected: self.expected(&call), what: self.describe(&call), members })
    }

    /// One rank's call differs from the others'. All must be refused, with their buffers unchanged.
    pub fn disagree(&mut self, dice: &mut Dice, tally: &mut Tally) -> Result<(), Fault> {
        let (rank, size) = (self.comm.rank(), self.comm.size());
        if size == 1 {
            return self.call(dice, tally);
        }
        let common = self.draw(dice, tally, Operation::is_collective)?;
        let (odd, (spoiled, invalid)) = (dice.below(size), common.spoiled(dice));
        let call = if rank == odd { &spoiled } else { &common };
        let mut buffers = self.buffers(call)?;
        let before = Array::from_tensor(&buffers.out)?;
        let comm = self.comm.labeled(&call.label);
        let error = refusal(driver::call(&comm, &call.operation, &mut buffers))?;
        tally.disagreements += 1;

        let is_right = error.as_ref().is_some_and(|error| match invalid && rank == odd {
            true => error.kind() == ErrorKind::InvalidArgument,
            // Of two ranks, neither is the odd one.
            false => error.kind() == ErrorKind::Mismatch && (size == 2 || error.ranks() == [odd]),
        });
        let is_unchanged = Array::from_tensor(&buffers.out)? == before;
        if is_right && is_unchanged {
            return Ok(());
        }
        Err(Fault::Wrong(format!(
            "{}, with rank {odd} in {:?}: got {error:?}, and the buffer is unchanged: {is_unchanged}",
            self.describe(&common),
            spoiled.operation,
        )))
    }

    /// One rank sends a message that stays unreceived for now. Its receiver may first try it with a
    /// buffer that does not match.
    pub fn post(&mut self, dice: &mut Dice, tally: &mut Tally) -> Result<(), Fault> {
        if self.posted.len() == MAX_POSTED {
            self.collect(tally)?;
        }
        let (rank, size) = (self.comm.rank(), self.comm.size());
        let (src, dst, dtype) = (dice.below(size), dice.below(size), dice.pick(DType::ALL));
        let shape = [dice.below(MAX_POSTED_ELEMENTS + 1)];
        let array = Values::Bits.generate(dtype, &shape, size, dice.roll());
        if rank == src {
            self.comm.send(&array.to_tensor(Device::Cpu)?, dst)?;
            tally.calls += 1;
        }
        if dice.below(3) == 0 && rank == dst {
            let mut out = [7u8; MAX_POSTED_ELEMENTS + 1];
            let kind = refusal(self.comm.recv(&mut out, src))?.map(|error| error.kind());
            tally.calls += 1;
            if kind != Some(ErrorKind::Mismatch) || out.iter().any(|&byte| byte != 7) {
                return Err(Fault::Wrong(format!(
                    "a recv that is too long gave {kind:?}, {out:?}"
                )));
            }
        }
        self.posted.push(Message { src, dst, array });
        Ok(())
    }

    /// Receives the messages that were posted to this rank.
    pub fn collect(&mut self, tally: &mut Tally) -> Result<(), Fault> {
        let rank = self.comm.rank();
        for Message { src, array, .. } in self.posted.drain(..).filter(|sent| sent.dst == rank) {
            let received = Array::from_tensor(&self.comm.recv_tensor(src)?)?.into();
            let wrong =
                |cause| Fault::Wrong(format!("a late message from {src} to {rank}: {cause}"));
            Expected::from(array).check(&received).map_err(wrong)?;
            tally.calls += 1;
            tally.late_messages += 1;
        }
        Ok(())
    }

    /// Splits by random colours and keys, and checks who is in the new group and in what order.
    pub fn split(&mut self, dice: &mut Dice, tally: &mut Tally) -> Result<Option<Self>, Fault> {
        let (rank, colors) = (self.comm.rank(), 1 + dice.below(2));
        let mut draw = || ((dice.below(8) > 0).then(|| dice.below(colors)), dice.below(3));
        let choices: Vec<_> = (0..self.comm.size()).map(|_| draw()).collect();
        let (color, key) = choices[rank];
        let child = self.comm.split(color, key)?;
        tally.calls += 1;
        tally.splits += 1;

        let mut members: Vec<_> = (0..choices.len()).filter(|&r| choices[r].0 == color).collect();
        members.sort_by_key(|&member| (choices[member].1, member));
        let place = members.iter().position(|&member| member == rank);
        let world_ranks: Vec<_> = members.iter().map(|&r| self.comm.world_ranks()[r]).collect();
        let wanted = color.and(place).map(|place| (place, &world_ranks[..]));
        let found = child.as_ref().map(|child| (child.rank(), child.world_ranks()));
        if found != wanted {
            return Err(Fault::Wrong(format!("split by {choices:?}: {found:?}, not {wanted:?}")));
        }
        Ok(child.map(|child| Self::new(child, self.longest)))
    }
}
