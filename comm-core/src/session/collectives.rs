//! The collectives whose sizes every rank knows. Each is one round, alone or in a coalesced list.

use super::Session;
use crate::backend::{Buffers, Operands, Parts, Pattern};
use crate::base::{Error, ReduceOp, Result};
use crate::buffer::{Input, Layout, Output, Readable, Writable};
use crate::kernel::Reduction;
use crate::record::Signature;

impl Session<'_> {
    pub fn barrier(&mut self) -> Result<()> {
        self.round(Signature::default(), Pattern::Barrier, Buffers::default())
    }

    pub fn all_reduce(&mut self, mut data: Output<'_>, op: ReduceOp) -> Result<()> {
        self.run(self.checks().all_reduce(&mut data, op)?)
    }

    #[inline]
    pub fn all_reduce_into(
        &mut self,
        mut out: Output<'_>,
        input: Input<'_>,
        op: ReduceOp,
    ) -> Result<()> {
        self.run(self.checks().all_reduce_into(&mut out, &input, op)?)
    }

    #[inline]
    pub fn reduce(&mut self, mut data: Output<'_>, op: ReduceOp, root: usize) -> Result<()> {
        self.run(self.checks().reduce(&mut data, op, root)?)
    }

    pub fn broadcast(&mut self, mut data: Output<'_>, root: usize) -> Result<()> {
        self.run(Round::in_place(Pattern::Broadcast { root }, &mut data))
    }

    #[inline]
    pub fn all_gather(&mut self, mut out: Output<'_>, input: Input<'_>) -> Result<()> {
        self.run(self.checks().all_gather(&mut out, &input)?)
    }

    pub fn all_gather_in_place(&mut self, mut data: Output<'_>) -> Result<()> {
        self.run(self.checks().all_gather_in_place(&mut data)?)
    }

    #[inline]
    pub fn reduce_scatter(
        &mut self,
        mut out: Output<'_>,
        input: Input<'_>,
        op: ReduceOp,
    ) -> Result<()> {
        self.run(self.checks().reduce_scatter(&mut out, &input, op)?)
    }

    pub fn gather(
        &mut self,
        mut out: Result<Output<'_>>,
        input: Input<'_>,
        root: usize,
    ) -> Result<()> {
        self.run(self.checks().gather(&mut out, &input, root)?)
    }

    pub fn scatter(
        &mut self,
        mut out: Output<'_>,
        input: Result<Input<'_>>,
        root: usize,
    ) -> Result<()> {
        self.run(self.checks().scatter(&mut out, &input, root)?)
    }

    pub fn all_to_all(&mut self, mut out: Output<'_>, input: Input<'_>) -> Result<()> {
        self.run(self.checks().all_to_all(&mut out, &input)?)
    }

    #[inline(always)]
    pub(super) fn checks(&self) -> Checks {
        Checks { rank: self.rank, size: self.size }
    }

    #[inline(always)]
    pub(super) fn run(&mut self, round: Round<'_>) -> Result<()> {
        self.round(round.signature, round.pattern, round.operands)
    }
}

/// A collective whose arguments have been checked.
pub(super) struct Round<'a> {
    pub signature: Signature<'a>,
    pub pattern: Pattern<'static>,
    pub operands: Operands<'a>,
}

impl<'a> Round<'a> {
    #[inline(always)]
    pub fn in_place(pattern: Pattern<'static>, data: &'a mut Output<'_>) -> Self {
        let operands = Operands::in_place(data.memory.bytes());
        Self { signature: Signature::of(&data.layout), pattern, operands }
    }

    /// A collective whose output must have the dtype, count and shape of its input.
    #[inline(always)]
    fn alike(pattern: Pattern<'static>, out: &'a mut Output, input: &'a Input) -> Result<Self> {
        if !out.layout.matches(&input.layout) {
            let cause = format!("`out` has {}, but `input` has {}", out.layout, input.layout);
            return Err(Error::invalid(cause));
        }
        // Peers compare shapes too, so if only one of the two buffers has a shape, the signature
        // must come from that buffer.
        let shaped = if input.layout.shape.is_some() { &input.layout } else { &out.layout };
        let operands = Operands::apart(out.memory.bytes(), input.memory.bytes());
        Ok(Self { signature: Signature::of(shaped), pattern, operands })
    }
}

/// Which of a call's two buffers has a part for each rank.
#[derive(Clone, Copy)]
enum Whole {
    Out,
    Input,
}

/// Turns one rank's arguments into a [`Round`]. The caller has already checked that any `root` is a
/// valid rank.
#[derive(Clone, Copy)]
pub(super) struct Checks {
    rank: usize,
    size: usize,
}

impl Checks {
    #[inline(always)]
    pub fn all_reduce<'a>(self, data: &'a mut Output<'_>, op: ReduceOp) -> Result<Round<'a>> {
        Ok(Round::in_place(Pattern::AllReduce(self.reduction(&data.layout, op)?), data))
    }

    #[inline(always)]
    pub fn all_reduce_into<'a>(
        self,
        out: &'a mut Output<'_>,
        input: &'a Input<'_>,
        op: ReduceOp,
    ) -> Result<Round<'a>> {
        Round::alike(Pattern::AllReduce(self.reduction(&input.layout, op)?), out, input)
    }

    #[inline(always)]
    pub fn reduce<'a>(self, data: &'a mut Output, op: ReduceOp, root: usize) -> Result<Round<'a>> {
        let reduction = self.reduction(&data.layout, op)?;
        Ok(Round::in_place(Pattern::Reduce { reduction, root }, data))
    }

    #[inline(always)]
    pub fn all_gather<'a>(self, out: &'a mut Output, input: &'a Input) -> Result<Round<'a>> {
        self.check_holds(Whole::Out, &out.layout, &input.layout)?;
        let pattern = Pattern::AllGather(Parts::Even(input.layout.bytes()));
        let operands = Operands::apart(out.memory.bytes(), input.memory.bytes());
        Ok(Round { signature: Signature::of(&input.layout), pattern, operands })
    }

    #[inline(always)]
    pub fn all_gather_in_place<'a>(self, data: &'a mut Output<'_>) -> Result<Round<'a>> {
        let part = self.equal_part("data", &data.layout)?;
        Ok(Round {
            signature: Signature {
                dtype: Some(part.dtype),
                count: Some(part.count),
                ..Signature::default()
            },
            pattern: Pattern::AllGather(Parts::Even(part.bytes())),
            operands: Operands::in_place(data.memory.bytes()),
        })
    }

    #[inline(always)]
    pub fn reduce_scatter<'a>(
        self,
        out: &'a mut Output<'_>,
        input: &'a Input<'_>,
        op: ReduceOp,
    ) -> Result<Round<'a>> {
        self.check_holds(Whole::Input, &input.layout, &out.layout)?;
        let parts = Parts::Even(out.layout.bytes());
        let pattern = Pattern::ReduceScatter(self.reduction(&out.layout, op)?, parts);
        let operands = Operands::apart(out.memory.bytes(), input.memory.bytes());
        Ok(Round { signature: Signature::of(&out.layout), pattern, operands })
    }

    /// `out` is an `Err` if the user's buffer could not be borrowed. Only the root uses `out`, so
    /// the other ranks ignore that error.
    #[inline(always)]
    pub fn gather<'a>(
        self,
        out: &'a mut Result<Output<'_>>,
        input: &'a Input<'_>,
        root: usize,
    ) -> Result<Round<'a>> {
        let mut whole = Writable::Host(&mut []);
        if self.rank == root {
            let out = out.as_mut().map_err(|error| error.clone())?;
            self.check_holds(Whole::Out, &out.layout, &input.layout)?;
            whole = out.memory.bytes();
        }
        let signature = Signature::of(&input.layout);
        let pattern = Pattern::Gather { root };
        Ok(Round { signature, pattern, operands: Operands::apart(whole, input.memory.bytes()) })
    }

    /// `input` is an `Err` if the user's buffer could not be borrowed. Only the root uses `input`,
    /// so the other ranks ignore that error.
    #[inline(always)]
    pub fn scatter<'a>(
        self,
        out: &'a mut Output<'_>,
        input: &'a Result<Input<'_>>,
        root: usize,
    ) -> Result<Round<'a>> {
        let mut whole = Readable::Host(&[]);
        if self.rank == root {
            let input = input.as_ref().map_err(Error::clone)?;
            self.check_holds(Whole::Input, &input.layout, &out.layout)?;
            whole = input.memory.bytes();
        }
        let signature = Signature::of(&out.layout);
        let pattern = Pattern::Scatter { root };
        Ok(Round { signature, pattern, operands: Operands::apart(out.memory.bytes(), whole) })
    }

    #[inline(always)]
    pub fn all_to_all<'a>(self, out: &'a mut Output, input: &'a Input) -> Result<Round<'a>> {
        let longest = self.equal_part("input", &input.layout)?.bytes();
        let parts = Parts::Even(longest);
        Round::alike(Pattern::AllToAll { send: parts, recv: parts, longest }, out, input)
    }

    #[inline]
    pub fn reduction(self, layout: &Layout<'_>, op: ReduceOp) -> Result<Reduction> {
        Reduction::new(layout.dtype, op, self.size)
    }

    /// Fails unless `whole` is made of one `part` for each rank.
    #[inline(always)]
    fn check_holds(self, which: Whole, whole: &Layout<'_>, part: &Layout<'_>) -> Result<()> {
        let size = self.size;
        if whole.holds(size, part) {
            return Ok(());
        }
        let (whole_name, part_name) = match which {
            Whole::Out => ("out", "input"),
            Whole::Input => ("input", "out"),
        };
        Err(Error::invalid(format!(
            "`{whole_name}` has {whole}, but must have {} {}: {size} times `{part_name}` ({part}), \
             stacked or concatenated along the first dimension",
            part.count as u128 * size as u128,
            part.dtype,
        )))
    }

    /// The layout of one rank's part of `whole`. Fails unless `whole` divides evenly among the
    /// ranks. `name` is the argument's name, for the error.
    #[inline]
    fn equal_part(self, name: &str, whole: &Layout<'_>) -> Result<Layout<'static>> {
        let size = self.size;
        if !whole.count.is_multiple_of(size) {
            let cause = format!("`{name}` has {whole}, which do not divide among {size} ranks");
            return Err(Error::invalid(cause));
        }
        Ok(Layout::new(whole.dtype, whole.count / size, None))
    }
}
