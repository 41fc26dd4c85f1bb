//! The loop that folds buffers element by element, and [`Reducer`], its safe interface.

use super::lanes::Lanes;
use super::operators::Operator;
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

/// Runs folds. It keeps its operand list between them, so that they do not allocate.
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

    /// Makes the next fold prefetch from `bytes` as it goes, as many bytes as it folds. That hides
    /// the wait for main memory, but is wasted work if they are already in the cache.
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
    /// the result to its start.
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
        // SAFETY: every pointer was just cut to `len` bytes from a live borrow, those written are
        // exclusive, and an `Isa` exists only for instructions that this CPU has.
        unsafe { self.isa.kernel(reduction)(&job) }
    }
}

/// The arguments of one fold. Each pointer is valid for `len` bytes. An operand is either exactly
/// `out` or `echo`, or overlaps neither.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    out: *mut u8,
    echo: Option<*mut u8>,
    first: *const u8,
    rest: &'a [*const u8],
    len: usize,
    ranks: usize,
    /// Memory to prefetch. The pointer is never dereferenced, so it need not be valid.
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
/// `job`'s pointers must be valid as [`Job`] describes, and the CPU must have the instructions that
/// `L` uses.
#[inline(always)]
pub(super) unsafe fn run<L, O, const N: usize>(job: &Job<'_>)
where
    L: Lanes<N>,
    O: Operator<L::Held>,
{
    // Without this copy, the compiler would reload each field after each store.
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
        // SAFETY: `at + size <= len`, and all operands are read before the element is written.
        unsafe {
            let load = |from: *const u8| L::load(from.add(at).cast::<L::Stored>().read_unaligned());
            let mut held = load(job.first);
            for &operand in job.rest {
                held = O::apply(held, load(operand));
            }
            let stored = L::store(O::finish(held, job.ranks));
            job.out.add(at).cast::<L::Stored>().write_unaligned(stored);
            if let Some(echo) = job.echo {
                echo.add(at).cast::<L::Stored>().write_unaligned(stored);
            }
        }
        at += size;
    }
}
