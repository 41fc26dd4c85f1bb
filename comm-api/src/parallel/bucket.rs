//! One flat bucket of gradients, and what each parameter's slot in it holds.

use super::invalid;
use super::packing::Parameter;
use crate::compose::{BufferInfo, CopyRange, add_into, copy_ranges};
use crate::{AnyCommunicator, Buffer, BufferMut, Communicator, ReduceOp, Result, Tensor, Work};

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
    info: BufferInfo,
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
            let (name, info, offset) = (member.name.clone(), member.info()?, length);
            length += info.count();
            slots.push(Slot { name, info, offset, holds: Holds::Nothing });
        }
        let flat = slots.first().map(|slot| slot.info.allocate(&[length])).transpose()?;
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
            return Err(invalid(format!(
                "{:?} already has its last gradient of this step: use `accumulate` for the earlier \
                 ones, and end a step with `finish` or `discard`",
                slot.name
            )));
        };
        slot.check("the gradient", gradient)?;
        let range = CopyRange { to: slot.offset, from: 0, count: slot.info.count() };
        match slot.holds {
            Holds::Accumulated => add_into(comm, flat, slot.offset, gradient),
            _ => copy_ranges(Some(comm), flat, gradient, &[range]),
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
            return Err(invalid(format!("{name:?} has no average: call `finish` first")));
        };
        slot.check("`out`", out)?;
        let range = CopyRange { to: 0, from: slot.offset, count: slot.info.count() };
        copy_ranges(Some(comm), out, flat, &[range])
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
        let (name, expected, found) = (&self.name, &self.info, BufferInfo::of(buffer)?);
        if found.matches(expected) {
            return Ok(());
        }
        Err(invalid(format!("{name:?} has {expected}, but {role} has {found}")))
    }
}
