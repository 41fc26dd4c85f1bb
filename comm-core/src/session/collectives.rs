//! The collectives whose sizes every rank knows.

use super::Session;
use crate::backend::{Buffers, Operands, Parts, Pattern};
use crate::base::{Error, ReduceOp, Result};
use crate::buffer::{Input, Layout, Output, Readable, Writable};
use crate::record::Signature;

impl Session<'_> {
    pub fn barrier(&mut self) -> Result<()> {
        self.round(Signature::default(), Pattern::Barrier, Buffers::default())
    }

    pub fn all_reduce(&mut self, data: Output<'_>, op: ReduceOp) -> Result<()> {
        self.in_place(Pattern::AllReduce(self.reduction(&data.layout, op)?), data)
    }

    #[inline]
    pub fn all_reduce_into(
        &mut self,
        out: Output<'_>,
        input: Input<'_>,
        op: ReduceOp,
    ) -> Result<()> {
        let pattern = Pattern::AllReduce(self.reduction(&input.layout, op)?);
        self.alike(pattern, out, input)
    }

    #[inline]
    pub fn reduce(&mut self, data: Output<'_>, op: ReduceOp, root: usize) -> Result<()> {
        self.in_place(Pattern::Reduce { reduction: self.reduction(&data.layout, op)?, root }, data)
    }

    pub fn broadcast(&mut self, data: Output<'_>, root: usize) -> Result<()> {
        self.in_place(Pattern::Broadcast { root }, data)
    }

    #[inline]
    pub fn all_gather(&mut self, mut out: Output<'_>, input: Input<'_>) -> Result<()> {
        self.check_holds(("out", &out.layout), ("input", &input.layout))?;
        let pattern = Pattern::AllGather(Parts::Even(input.layout.bytes()));
        let buffers = Operands::apart(out.memory.bytes(), input.memory.bytes());
        self.round(Signature::of(&input.layout), pattern, buffers)
    }

    pub fn all_gather_in_place(&mut self, mut data: Output<'_>) -> Result<()> {
        let part = self.equal_part("data", &data.layout)?;
        let pattern = Pattern::AllGather(Parts::Even(part.bytes()));
        self.round(Signature::of(&part), pattern, Operands::in_place(data.memory.bytes()))
    }

    #[inline]
    pub fn reduce_scatter(
        &mut self,
        mut out: Output<'_>,
        input: Input<'_>,
        op: ReduceOp,
    ) -> Result<()> {
        self.check_holds(("input", &input.layout), ("out", &out.layout))?;
        let parts = Parts::Even(out.layout.bytes());
        let pattern = Pattern::ReduceScatter(self.reduction(&out.layout, op)?, parts);
        let buffers = Operands::apart(out.memory.bytes(), input.memory.bytes());
        self.round(Signature::of(&out.layout), pattern, buffers)
    }

    /// `out` is looked at only on the root.
    pub fn gather(&mut self, out: Result<Output<'_>>, input: Input<'_>, root: usize) -> Result<()> {
        let mut out = (self.rank == root).then_some(out).transpose()?;
        if let Some(out) = &out {
            self.check_holds(("out", &out.layout), ("input", &input.layout))?;
        }
        let out = out.as_mut().map_or(Writable::Host(&mut []), |out| out.memory.bytes());
        let buffers = Operands::apart(out, input.memory.bytes());
        self.round(Signature::of(&input.layout), Pattern::Gather { root }, buffers)
    }

    /// `input` is looked at only on the root.
    pub fn scatter(
        &mut self,
        mut out: Output<'_>,
        input: Result<Input<'_>>,
        root: usize,
    ) -> Result<()> {
        let input = (self.rank == root).then_some(input).transpose()?;
        if let Some(input) = &input {
            self.check_holds(("input", &input.layout), ("out", &out.layout))?;
        }
        let input = input.as_ref().map_or(Readable::Host(&[]), |input| input.memory.bytes());
        let buffers = Operands::apart(out.memory.bytes(), input);
        self.round(Signature::of(&out.layout), Pattern::Scatter { root }, buffers)
    }

    pub fn all_to_all(&mut self, out: Output<'_>, input: Input<'_>) -> Result<()> {
        let longest = self.equal_part("input", &input.layout)?.bytes();
        let parts = Parts::Even(longest);
        self.alike(Pattern::AllToAll { send: parts, recv: parts, longest }, out, input)
    }

    #[inline(always)]
    fn in_place(&mut self, pattern: Pattern<'_>, mut data: Output<'_>) -> Result<()> {
        self.round(Signature::of(&data.layout), pattern, Operands::in_place(data.memory.bytes()))
    }

    /// Runs a collective whose output must match its input.
    fn alike(&mut self, pattern: Pattern<'_>, mut out: Output<'_>, input: Input<'_>) -> Result<()> {
        if !out.layout.matches(&input.layout) {
            let (out, input) = (&out.layout, &input.layout);
            return Err(Error::invalid(format!("`out` has {out}, but `input` has {input}")));
        }
        let shaped = if input.layout.shape.is_some() { &input.layout } else { &out.layout };
        let buffers = Operands::apart(out.memory.bytes(), input.memory.bytes());
        self.round(Signature::of(shaped), pattern, buffers)
    }

    #[inline]
    fn check_holds(&self, whole: (&str, &Layout<'_>), part: (&str, &Layout<'_>)) -> Result<()> {
        let ((whole_name, whole), (part_name, part), size) = (whole, part, self.size);
        if whole.holds(size, part) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "`{whole_name}` has {whole}, but must have {} {}: {size} times `{part_name}` ({part}), \
             stacked or concatenated along the first dimension",
            part.count as u128 * size as u128,
            part.dtype,
        )))
    }

    /// One rank's part of `whole`.
    #[inline]
    fn equal_part(&self, name: &str, whole: &Layout<'_>) -> Result<Layout<'static>> {
        let size = self.size;
        if !whole.count.is_multiple_of(size) {
            let cause = format!("`{name}` has {whole}, which do not divide among {size} ranks");
            return Err(Error::invalid(cause));
        }
        Ok(Layout::new(whole.dtype, whole.count / size, None))
    }
}
