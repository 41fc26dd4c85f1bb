//! [`Reducer`], the safe interface to the fold.

use super::fold::Job;
use super::{Isa, Reduction};

/// One input of a fold.
#[derive(Clone, Copy, Debug)]
pub enum Operand<'a> {
    /// What the output holds before the fold.
    Output,
    /// What the echo, a fold's second output, holds before the fold. With no echo, this is the same
    /// as `Output`.
    Echo,
    /// Other memory, at least as long as the output.
    Bytes(&'a [u8]),
}

/// Runs folds. A reducer reuses its list of operands from one fold to the next, so that folds do
/// not allocate.
#[derive(Debug)]
pub struct Reducer {
    isa: Isa,
    operands: Vec<*const u8>,
    upcoming: Option<*const u8>,
}

// SAFETY: the pointers in `operands` are dereferenced only within the `fold` call that stored them.
// `upcoming` is only prefetched, never dereferenced.
unsafe impl Send for Reducer {}

impl Default for Reducer {
    fn default() -> Self {
        Self::with_isa(Isa::best())
    }
}

impl Reducer {
    /// A reducer that uses the given instructions.
    pub fn with_isa(isa: Isa) -> Self {
        Self { isa, operands: Vec::new(), upcoming: None }
    }

    /// Makes the next fold prefetch `bytes` while it runs, one byte for each byte of its output.
    /// Prefetching hides the wait for main memory, but is wasted work if `bytes` are already in the
    /// cache.
    #[inline]
    pub fn fetch_meanwhile(&mut self, bytes: &[u8]) {
        self.upcoming = if bytes.is_empty() { None } else { Some(bytes.as_ptr()) };
    }

    /// Folds the operands that lie one after another in `all`, each as long as `out`.
    pub fn fold_packed(&mut self, reduction: Reduction, out: &mut [u8], all: &[u8]) {
        let operands = all.chunks(out.len().max(1)).map(Operand::Bytes);
        self.fold(reduction, out, None, operands);
    }

    /// Writes the left fold of `operands` to `out`. If `echo` is given, the same pass also writes
    /// the result to the start of `echo`.
    #[inline(always)]
    pub fn fold<'a>(
        &mut self,
        reduction: Reduction,
        out: &mut [u8],
        echo: Option<&mut [u8]>,
        operands: impl IntoIterator<Item = Operand<'a>>,
    ) {
        let len = out.len();
        let out = out.as_mut_ptr();
        let echo = echo.map(|echo| echo[..len].as_mut_ptr());
        self.operands.clear();
        for operand in operands {
            self.operands.push(match operand {
                Operand::Output => out.cast_const(),
                Operand::Echo => echo.unwrap_or(out).cast_const(),
                Operand::Bytes(bytes) => bytes[..len].as_ptr(),
            });
        }
        let Some((&first, rest)) = self.operands.split_first() else { return };
        let job = Job {
            out,
            echo,
            first,
            rest,
            len,
            ranks: reduction.ranks,
            upcoming: self.upcoming.take(),
        };
        // SAFETY: every pointer comes from a live borrow that was just checked to have `len` bytes.
        // `out` and `echo`, which the kernel writes, come from exclusive borrows. An `Isa` exists
        // only for instructions that this CPU has.
        unsafe { self.isa.kernel(reduction)(&job) }
    }
}
