//! One flat bucket of gradients, and what each parameter's slot in it holds.

use comm_core::communicator::{Contents, Run, add_at, copy_runs};

use super::packing::Parameter;
use crate::{
    AnyCommunicator, Buffer, BufferMut, Communicator, Error, ReduceOp, Result, Tensor, Work,
};

#[derive(Debug)]
pub(super) struct Bucket {
    pub slots: Vec<Slot>,
    /// `None` while `work` has it.
    flat: Option<Tensor>,
    work: Option<Work<Tensor>>,
    /// Whether this step has averaged it, which a `finish` that is tried again must not repeat.
    averaged: bool,
}

#[derive(Debug)]
pub(super) struct Slot {
    pub name: String,
    contents: Contents,
    offset: usize,
    holds: Holds,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Holds {
    Nothing,
    /// A sum that may still grow.
    Accumulated,
    /// This step's whole gradient.
    Pushed,
    /// The last step's result.
    Average,
}

impl Bucket {
    pub fn new(members: &[&Parameter]) -> Result<Self> {
        let (mut slots, mut length) = (Vec::new(), 0);
        for member in members {
            let (name, contents, offset) = (member.name.clone(), member.contents()?, length);
            length += contents.layout.count;
            slots.push(Slot { name, contents, offset, holds: Holds::Nothing });
        }
        let flat = slots.first().map(|slot| slot.contents.allocate(&[length])).transpose()?;
        Ok(Self { slots, flat, work: None, averaged: false })
    }

    pub fn is_full(&self) -> bool {
        // Gradients mostly come in the order of the slots, so this stops at once.
        self.slots.iter().rev().all(|slot| slot.holds == Holds::Pushed)
    }

    pub fn store(
        &mut self,
        comm: &AnyCommunicator,
        slot: usize,
        gradient: &(impl Buffer + ?Sized),
        holds: Holds,
    ) -> Result<()> {
        let slot = &mut self.slots[slot];
        let Some(flat) = self.flat.as_mut().filter(|_| slot.holds != Holds::Pushed) else {
            return Err(Error::invalid(format!(
                "{:?} already has its last gradient of this step: use `accumulate` for the earlier \
                 ones, and end a step with `finish` or `discard`",
                slot.name
            )));
        };
        slot.check("the gradient", gradient)?;
        let run = Run { to: slot.offset, from: 0, count: slot.contents.layout.count };
        match slot.holds {
            Holds::Accumulated => add_at(comm, flat, slot.offset, gradient),
            _ => copy_runs(Some(comm), flat, gradient, &[run]),
        }?;
        slot.holds = holds;
        Ok(())
    }

    pub fn read(
        &self,
        comm: &AnyCommunicator,
        slot: usize,
        out: &mut (impl BufferMut + ?Sized),
    ) -> Result<()> {
        let slot = &self.slots[slot];
        let Some(flat) = self.flat.as_ref().filter(|_| slot.holds == Holds::Average) else {
            let name = &slot.name;
            return Err(Error::invalid(format!("{name:?} has no average: call `finish` first")));
        };
        slot.check("`out`", out)?;
        let run = Run { to: 0, from: slot.offset, count: slot.contents.layout.count };
        copy_runs(Some(comm), out, flat, &[run])
    }

    pub fn close_step(&mut self, holds: Holds) {
        self.averaged = false;
        self.slots.iter_mut().for_each(|slot| slot.holds = holds);
    }

    pub fn start(&mut self, comm: &AnyCommunicator) {
        if let Some(flat) = self.flat.take_if(|_| !self.averaged) {
            self.work = Some(comm.start_all_reduce(flat, ReduceOp::Avg));
        }
    }

    pub fn wait(&mut self) -> Result<()> {
        let Some(work) = self.work.take() else { return Ok(()) };
        let flat = work.wait_or_recover().map_err(|(error, flat)| {
            self.flat = flat;
            error
        })?;
        (self.flat, self.averaged) = (Some(flat), true);
        self.slots.iter_mut().for_each(|slot| slot.holds = Holds::Pushed);
        Ok(())
    }
}

impl Slot {
    pub fn is_missing(&self) -> bool {
        matches!(self.holds, Holds::Nothing | Holds::Average)
    }

    fn check(&self, role: &str, buffer: &(impl Buffer + ?Sized)) -> Result<()> {
        let (name, expected, found) =
            (&self.name, &self.contents.layout, Contents::of(buffer)?.layout);
        if found.matches(expected) {
            return Ok(());
        }
        Err(Error::invalid(format!("{name:?} has {expected}, but {role} has {found}")))
    }
}
