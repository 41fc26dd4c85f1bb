//! The loop that folds buffers element by element.

use super::lanes::Lanes;
use super::operators::Operator;

/// The arguments of one fold. Each pointer is valid for `len` bytes. An operand is either exactly
/// `out` or `echo`, or overlaps neither.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub out: *mut u8,
    pub echo: Option<*mut u8>,
    pub first: *const u8,
    pub rest: &'a [*const u8],
    pub len: usize,
    pub ranks: usize,
    /// Memory to prefetch. The pointer is never dereferenced, so it need not be valid.
    pub upcoming: Option<*const u8>,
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
    // Without this local copy of `job`, the compiler would reload the job's fields after each store
    // to the output.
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
    // The elements after the last whole block are folded one by one.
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
