//! One flat bucket of gradients, and what each parameter's slot in it holds.

use super::packing::Parameter;
use super::{allocate, invalid};
use crate::compose::{BufferInfo, CopyRange, add_into, convert_range, copy_ranges};
use crate::{
    AnyCommunicator, Buffer, BufferMut, Communicator, Element, Error, ReduceOp, Result, Tensor,
    Work,
};

#[derive(Debug)]
pub(super) struct Bucket {
    pub slots: Vec<Slot>,
    /// All the slots' elements. It is `None` while the all-reduce in `work` owns it.
    flat: Option<Tensor>,
    work: Option<Work<Tensor>>,
    /// True once this step's all-reduce has succeeded. If `finish` fails on another bucket and is
    /// called again, this bucket must not be averaged a second time.
    is_averaged: bool,
}

#[derive(Debug)]
pub(super) struct Slot {
    pub name: String,
    /// The dtype, shape and device of the gradient as the bucket stores it.
    info: BufferInfo,
    /// The gradient in the parameter's own dtype, which may be narrower than the bucket's.
    declared: BufferInfo,
    /// The index in the bucket's `flat` tensor of this slot's first element.
    offset: usize,
    holds: Holds,
}

/// What a slot's elements currently mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Holds {
    Nothing,
    /// A sum that may still grow.
    Accumulated,
    /// This step's final gradient, to which nothing more may be added.
    Pushed,
    /// The last step's result.
    Average,
}

impl Bucket {
    /// Allocates a bucket with one slot for each of `members`, laid out back to back.
    pub fn new(comm: &AnyCommunicator, members: &[&Parameter]) -> Result<Self> {
        let mut slots = Vec::new();
        let mut length = 0;
        for member in members {
            let info = member.bucket_info()?;
            let offset = length;
            length += info.count();
            slots.push(Slot {
                name: member.name.clone(),
                info,
                declared: member.info()?,
                offset,
                holds: Holds::Nothing,
            });
        }
        // All slots have the same dtype and device.
        let flat = match slots.first() {
            Some(slot) => Some(allocate(comm, &slot.info, length)?),
            None => None,
        };
        Ok(Self { slots, flat, work: None, is_averaged: false })
    }

    /// True if every slot has its final gradient for this step.
    pub fn is_full(&self) -> bool {
        // Gradients mostly arrive in slot order, so searching from the end finds an unfilled slot
        // soonest.
        self.slots.iter().rev().all(|slot| slot.holds == Holds::Pushed)
    }

    /// Adds `gradient` to what the slot has accumulated in this step. `holds` is the slot's new
    /// state: `Accumulated` if more gradients may follow, or `Pushed` if this is the last.
    pub fn store(
        &mut self,
        comm: &AnyCommunicator,
        slot: usize,
        gradient: &(impl Buffer + ?Sized),
        holds: Holds,
    ) -> Result<()> {
        let slot = &mut self.slots[slot];
        let flat = match &mut self.flat {
            Some(flat) if slot.holds != Holds::Pushed => flat,
            _ => return Err(slot.already_pushed()),
        };
        if slot.is_narrower("the gradient", gradient)? {
            slot.add_widened(comm, flat, gradient)?;
        } else {
            slot.add(comm, flat, gradient)?;
        }
        slot.holds = holds;
        Ok(())
    }

    /// Makes every slot final for this step. A slot that has accumulated nothing gets zeros.
    pub fn seal_all(&mut self, comm: &AnyCommunicator) -> Result<()> {
        // With no `flat`, the all-reduce has already started, so the slots cannot change.
        let Some(flat) = self.flat.as_mut() else { return Ok(()) };
        for slot in &mut self.slots {
            if slot.lacks_gradient() {
                slot.add(comm, flat, &Tensor::zeros(slot.info.dtype(), slot.info.shape())?)?;
            }
            slot.holds = Holds::Pushed;
        }
        Ok(())
    }

    /// Returns the slot's elements for the caller to write. Also marks the slot as `Accumulated`,
    /// since the caller is expected to put a gradient there.
    pub fn elements_mut<T: Element>(&mut self, slot: usize) -> Result<&mut [T]> {
        let slot = &mut self.slots[slot];
        let flat = match &mut self.flat {
            Some(flat) if slot.holds != Holds::Pushed => flat,
            _ => return Err(slot.already_pushed()),
        };
        let all = flat.as_mut_slice().map_err(|error| slot.explain(error))?;
        slot.holds = Holds::Accumulated;
        Ok(&mut all[slot.offset..][..slot.info.count()])
    }

    /// Makes what the slot has accumulated its final gradient for this step.
    pub fn seal(&mut self, slot: usize) -> Result<()> {
        let slot = &mut self.slots[slot];
        match slot.holds {
            Holds::Accumulated => slot.holds = Holds::Pushed,
            Holds::Pushed => return Err(slot.already_pushed()),
            Holds::Nothing | Holds::Average => {
                let name = &slot.name;
                return Err(invalid(format!(
                    "{name:?} has no gradient: write it to `gradient_mut`"
                )));
            }
        }
        Ok(())
    }

    /// The slot and the bucket's elements. Fails unless the slot holds an average.
    fn slot_with_average(&self, slot: usize) -> Result<(&Slot, &Tensor)> {
        let slot = &self.slots[slot];
        match &self.flat {
            Some(flat) if slot.holds == Holds::Average => Ok((slot, flat)),
            _ => Err(invalid(format!("{:?} has no average: call `finish` first", slot.name))),
        }
    }

    pub fn average<T: Element>(&self, slot: usize) -> Result<&[T]> {
        let (slot, flat) = self.slot_with_average(slot)?;
        let all = flat.as_slice().map_err(|error| slot.explain(error))?;
        Ok(&all[slot.offset..][..slot.info.count()])
    }

    /// Copies the slot's average to `out`, and converts it if `out` has the narrower dtype.
    pub fn read(
        &self,
        comm: &AnyCommunicator,
        slot: usize,
        out: &mut (impl BufferMut + ?Sized),
    ) -> Result<()> {
        let (slot, flat) = self.slot_with_average(slot)?;
        let range = CopyRange { to: 0, from: slot.offset, count: slot.info.count() };
        if slot.is_narrower("`out`", out)? {
            convert_range(comm, out, flat, range)
        } else {
            copy_ranges(Some(comm), out, flat, &[range])
        }
    }

    /// Ends the step, and marks every slot as holding `holds`.
    pub fn close_step(&mut self, holds: Holds) {
        self.is_averaged = false;
        self.mark_all(holds);
    }

    fn mark_all(&mut self, holds: Holds) {
        for slot in &mut self.slots {
            slot.holds = holds;
        }
    }

    /// Starts the bucket's all-reduce, unless it is running or has already succeeded in this step.
    pub fn start(&mut self, comm: &AnyCommunicator) {
        if !self.is_averaged
            && let Some(flat) = self.flat.take()
        {
            self.work = Some(comm.start_all_reduce(flat, ReduceOp::Avg));
        }
    }

    /// Waits for the all-reduce, if one is running, and puts its tensor back in `flat`.
    pub fn wait(&mut self) -> Result<()> {
        let Some(work) = self.work.take() else { return Ok(()) };
        match work.wait_or_recover() {
            Ok(flat) => {
                self.flat = Some(flat);
                self.is_averaged = true;
                // The all-reduce may have included slots that were only `Accumulated`. Nothing may
                // be added to them now that they are averaged.
                self.mark_all(Holds::Pushed);
                Ok(())
            }
            Err((error, flat)) => {
                self.flat = flat;
                Err(error)
            }
        }
    }
}

impl Slot {
    /// True if the slot has no gradient of the current step. It may still hold the last step's
    /// average.
    pub fn lacks_gradient(&self) -> bool {
        matches!(self.holds, Holds::Nothing | Holds::Average)
    }

    fn already_pushed(&self) -> Error {
        invalid(format!(
            "{:?} already has its last gradient of this step: use `accumulate` for the earlier ones, \
             and end a step with `finish` or `discard`",
            self.name
        ))
    }

    fn explain(&self, error: Error) -> Error {
        error.with_note(format_args!("it is the bucket of {:?}", self.name))
    }

    /// Adds `gradient` to this slot's part of `flat`. If the slot has accumulated nothing in this
    /// step, overwrites that part instead.
    fn add(
        &self,
        comm: &AnyCommunicator,
        flat: &mut Tensor,
        gradient: &(impl Buffer + ?Sized),
    ) -> Result<()> {
        let range = CopyRange { to: self.offset, from: 0, count: self.info.count() };
        match self.holds {
            Holds::Accumulated => add_into(comm, flat, self.offset, gradient),
            _ => copy_ranges(Some(comm), flat, gradient, &[range]),
        }
    }

    /// As `add`, for a 16-bit gradient and a bucket of f32.
    fn add_widened(
        &self,
        comm: &AnyCommunicator,
        flat: &mut Tensor,
        gradient: &(impl Buffer + ?Sized),
    ) -> Result<()> {
        let count = self.info.count();
        if self.holds != Holds::Accumulated {
            return convert_range(
                comm,
                flat,
                gradient,
                CopyRange { to: self.offset, from: 0, count },
            );
        }
        // `add_into` does not convert, so widen the gradient into a temporary tensor first.
        let mut wide = self.info.allocate(&[count])?;
        convert_range(comm, &mut wide, gradient, CopyRange { to: 0, from: 0, count })?;
        add_into(comm, flat, self.offset, &wide)
    }

    /// Checks `buffer` against this slot. Returns false if `buffer` has the bucket's dtype, and
    /// true if it has the parameter's narrower dtype and so needs converting. Fails if it matches
    /// neither. `role` names the buffer in the error.
    fn is_narrower(&self, role: &str, buffer: &(impl Buffer + ?Sized)) -> Result<bool> {
        let Self { name, declared: expected, .. } = self;
        let found = BufferInfo::of(buffer)?;
        if found.matches(&self.info) || found.matches(expected) {
            return Ok(found.dtype() != self.info.dtype());
        }
        Err(invalid(format!("{name:?} has {expected}, but {role} has {found}")))
    }
}
