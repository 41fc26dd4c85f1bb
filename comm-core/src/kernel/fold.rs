//! The fold's loop, and its safe front.

use super::lanes::Lanes;
use super::operators::Operator;
use super::{Isa, Reduction};

/// One input of a fold.
#[derive(Clone, Copy, Debug)]
pub enum Operand<'a> {
    /// What the output holds before the fold.
    Output,
    /// What the echo holds before the fold or, if there is none, the output.
    Echo,
    /// Other memory, at least as long as the output.
    Bytes(&'a [u8]),
}

/// Runs folds. It keeps its operand list between them, so that they do not allocate.
#[derive(Debug)]
pub struct Reducer {
    isa: Isa,
    operands: Vec<*const u8>,
    upcoming: Option<*const u8>,
}

// SAFETY: `operands` are followed only within the `fold` call that stored them, and `upcoming` never.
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

    /// Has the next fold also fetch the start of `bytes` into the cache, as much as it folds. That
    /// hides the wait for main memory, and only costs time if they are cached already.
    #[inline]
    pub fn fetch_meanwhile(&mut self, bytes: &[u8]) {
        self.upcoming = (!bytes.is_empty()).then_some(bytes.as_ptr());
    }

    /// Folds the operands that lie one after another in `all`, each as long as `out`.
    pub fn fold_packed(&mut self, reduction: Reduction, out: &mut [u8], all: &[u8]) {
        let operands = all.chunks(out.len().max(1)).map(Operand::Bytes);
        self.fold(reduction, out, None, operands);
    }

    /// Writes the left fold of `operands` to `out` and, in the same pass, to the start of `echo`.
    #[inline(always)]
    pub fn fold<'a>(
        &mut self,
        reduction: Reduction,
        out: &mut [u8],
        echo: Option<&mut [u8]>,
        operands: impl IntoIterator<Item = Operand<'a>>,
    ) {
        let (len, out) = (out.len(), out.as_mut_ptr());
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
        let (ranks, upcoming) = (reduction.ranks, self.upcoming.take());
        // SAFETY: every pointer was just cut to `len` bytes from a live borrow, those written are
        // exclusive, and an `Isa` exists only for instructions that this CPU has.
        unsafe { self.isa.kernel(reduction)(&Job { out, echo, first, rest, len, ranks, upcoming }) }
    }
}

/// One fold. Each pointer is valid for `len` bytes; an operand is `out` or `echo` itself, or apart from both.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    out: *mut u8,
    echo: Option<*mut u8>,
    first: *const u8,
    rest: &'a [*const u8],
    len: usize,
    ranks: usize,
    /// Only a hint, which need not be valid.
    upcoming: Option<*const u8>,
}

#[inline(always)]
fn prefetch(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it faults at no address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_line.cast());
    }
}

/// Folds `N` elements at a time, held in registers across all operands, then the tail one by one.
///
/// # Safety
///
/// `job` must be as its type says, and the CPU must have the instructions that `L` uses.
#[inline(always)]
pub(super) unsafe fn run<L, O, const N: usize>(job: &Job<'_>)
where
    L: Lanes<N>,
    O: Operator<L::Held>,
{
    // A copy, or the compiler would reload each field after each store.
    let job = *job;
    let size = size_of::<L::Stored>();
    let blocks_end = job.len - job.len % (N * size);
    let mut at = 0;
    while at < blocks_end {
        if let Some(upcoming) = job.upcoming {
            for line in 0..(N * size).div_ceil(64) {
                prefetch(upcoming.wrapping_add(at + 64 * line));
            }
        }
        // SAFETY: `at + N * size <= len`, and all operands are read before the block is written.
        unsafe {
            let mut held = L::load_block(job.first.add(at));
            for operand in job.rest {
                let next = L::load_block(operand.add(at));
                for lane in 0..N {
                    held[lane] = O::apply(held[lane], next[lane]);
                }
            }
            for value in &mut held {
                *value = O::finish(*value, job.ranks);
            }
            let stored = L::store_block(held);
            job.out.add(at).cast::<[L::Stored; N]>().write_unaligned(stored);
            if let Some(echo) = job.echo {
                echo.add(at).cast::<[L::Stored; N]>().write_unaligned(stored);
            }
        }
        at += N * size;
    }
    while at + size <= job.len {
        // SAFETY: as above, for one element.
        unsafe {
            let load = |from: *const u8| L::load(from.add(at).cast::<L::Stored>().read_unaligned());
            let held = job.rest.iter().fold(load(job.first), |held, &p| O::apply(held, load(p)));
            let stored = L::store(O::finish(held, job.ranks));
            job.out.add(at).cast::<L::Stored>().write_unaligned(stored);
            if let Some(echo) = job.echo {
                echo.add(at).cast::<L::Stored>().write_unaligned(stored);
            }
        }
        at += size;
    }
}
