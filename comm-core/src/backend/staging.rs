//! Cuts a collective into smaller ones of the same pattern, each on a bounded amount of host
//! memory.
//!
//! Each smaller collective is called a *window*. A window covers the same range of offsets within
//! every rank's part. Elements are reduced independently, so the windows together give the same
//! result as the whole call.

use std::ops::Range;

use super::{Buffers, Call, Operands, Parts, Pattern, Scratch, Verdict};
use crate::base::Result;
use crate::buffer::{Readable, Writable};
use crate::gpu::{Gpu, Pinned};

/// The limit on the length of a window's input, and on the length of its output.
const WINDOW_BYTES: usize = 4 << 20;

/// Runs one window of a call.
type EachWindow<'a> = &'a mut dyn FnMut(&Call<'_>, Buffers<'_>) -> Result<Verdict>;

/// Runs one rank's collectives a window at a time, through buffers in host memory.
#[derive(Clone, Copy)]
pub struct Stager {
    /// This rank's index in the group.
    pub rank: usize,
    /// The number of ranks in the group.
    pub size: usize,
    /// The GPU that copies to and from the windows, if any. The windows are then in pinned memory.
    pub gpu: Option<&'static Gpu>,
}

/// One rank's view of a call: which bytes it sends and receives.
struct Plan<'a> {
    input: Side<'a>,
    output: Side<'a>,
    /// The length of the longest part on any rank.
    longest: usize,
    /// How many bytes of each part a window takes.
    step: usize,
}

/// The bytes of a buffer that a call reads, or those that it writes.
#[derive(Clone)]
enum Side<'a> {
    /// A single range.
    One(Range<usize>),
    /// A part for each rank.
    PerRank(Parts<'a>),
}

/// The bytes of one [`Side`] that are in a window.
struct Runs {
    /// The contiguous ranges (runs) of the call's buffer that are in the window.
    ranges: Vec<Range<usize>>,
    /// The boundaries between the runs, once the runs are packed one after another.
    offsets: Vec<usize>,
}

impl Runs {
    /// The length of all runs together.
    fn total(&self) -> usize {
        self.offsets[self.ranges.len()]
    }
}

impl Side<'_> {
    const NOTHING: Self = Self::One(0..0);

    /// Returns the runs of one window: up to `step` bytes of each part, starting `skip` bytes into
    /// the part. `size` is the number of ranks.
    fn window(&self, size: usize, skip: usize, step: usize) -> Runs {
        let ranges: Vec<_> = match self {
            Self::One(all) => {
                let start = all.end.min(all.start + skip);
                let run = start..all.end.min(start + step);
                vec![run]
            }
            Self::PerRank(parts) => (0..size).map(|rank| parts.window(rank, skip, step)).collect(),
        };
        let offsets = super::boundaries(ranges.iter().map(Range::len));
        Runs { ranges, offsets }
    }

    /// Describes how a window's packed buffer divides into one part for each rank.
    fn packed<'p>(&self, runs: &'p Runs) -> Parts<'p> {
        match self {
            Self::PerRank(Parts::Uneven(_)) => Parts::Uneven(&runs.offsets),
            _ => Parts::Even(runs.ranges[0].len()),
        }
    }
}

/// Whether one block of host memory can be both the input and the output of a window.
fn runs_in_place(pattern: Pattern<'_>) -> bool {
    use Pattern::*;
    matches!(pattern, Barrier | AllReduce(_) | Reduce { .. } | Broadcast { .. })
}

impl Stager {
    /// Works out which bytes this rank reads and writes in `call`, and how long a window is.
    fn plan<'a>(self, call: &Call<'a>, operands: &Operands<'_>) -> Plan<'a> {
        let rank = self.rank;
        let input_len = operands.source().len();
        let output_len = operands.output.readable().len();
        let all_input = Side::One(0..input_len);
        let all_output = Side::One(0..output_len);
        // Each arm gives what this rank reads, what it writes, and the longest part on any rank.
        let (input, output, longest) = match call.pattern {
            Pattern::Barrier | Pattern::AllReduce(_) => (all_input, all_output, output_len),
            Pattern::Reduce { root, .. } if rank == root => (all_input, all_output, output_len),
            Pattern::Reduce { .. } => (all_input, Side::NOTHING, output_len),
            Pattern::Broadcast { root } if rank == root => (all_input, Side::NOTHING, output_len),
            Pattern::Broadcast { .. } => (Side::NOTHING, all_output, output_len),
            Pattern::AllGather(parts) => {
                // In place, this rank's input is its part of the output.
                let own = if operands.input.is_some() { 0..input_len } else { parts.range(rank) };
                (Side::One(own), Side::PerRank(parts), parts.longest())
            }
            Pattern::ReduceScatter(_, parts) => (Side::PerRank(parts), all_output, parts.longest()),
            Pattern::Gather { root } if rank == root => {
                (all_input, Side::PerRank(Parts::Even(input_len)), input_len)
            }
            Pattern::Gather { .. } => (all_input, Side::NOTHING, input_len),
            Pattern::Scatter { root } if rank == root => {
                (Side::PerRank(Parts::Even(output_len)), all_output, output_len)
            }
            Pattern::Scatter { .. } => (Side::NOTHING, all_output, output_len),
            Pattern::AllToAll { send, recv, longest } => {
                (Side::PerRank(send), Side::PerRank(recv), longest)
            }
        };
        // A window of a call in place is one range. Any other window has a piece for each rank.
        let parts = if runs_in_place(call.pattern) { 1 } else { self.size };
        Plan { input, output, longest, step: call.piece(WINDOW_BYTES, parts) }
    }

    /// Whether the call fits in one window. If so, the backend sees the call unchanged, and peers
    /// that do not stage it can take part as usual.
    pub(crate) fn is_one_window(self, call: &Call<'_>, operands: &Operands<'_>) -> bool {
        let plan = self.plan(call, operands);
        plan.longest <= plan.step
    }

    /// Calls `each` for the windows of a call on host memory.
    pub fn run_on_host(
        self,
        call: &Call<'_>,
        buffers: Buffers<'_>,
        each: EachWindow<'_>,
    ) -> Result<Verdict> {
        self.run(call, &mut buffers.into(), each)
    }

    /// Runs a call one window at a time. For each window, this copies the input into a staging
    /// buffer in host memory, calls `each` to run the collective there, and copies the result to
    /// the call's output.
    ///
    /// No stream may be using the call's device memory. If `each` returns `Differ`, this stops
    /// without writing that window's output.
    pub(crate) fn run(
        self,
        call: &Call<'_>,
        operands: &mut Operands<'_>,
        each: EachWindow<'_>,
    ) -> Result<Verdict> {
        let Plan { input, output, longest, step } = self.plan(call, operands);
        let in_place = runs_in_place(call.pattern);
        // Size the staging buffers for the first window, which is the largest.
        let first_window_len = |side: &Side<'_>| side.window(self.size, 0, step).total();
        let input_len = if in_place { 0 } else { first_window_len(&input) };
        let output_len = if in_place { longest.min(step) } else { first_window_len(&output) };
        let mut input_block = Block::new(self.gpu, input_len)?;
        let mut output_block = Block::new(self.gpu, output_len)?;
        let staged_input = input_block.bytes();
        let staged_output = output_block.bytes();

        // An empty call has one window, since the ranks must still agree on it.
        for skip in (0..longest.max(1)).step_by(step) {
            // Describe the window as a collective of its own, on the staging buffers.
            let len = step.min(longest - skip);
            let reads = input.window(self.size, skip, step);
            let writes = output.window(self.size, skip, step);
            let send = input.packed(&reads);
            let recv = output.packed(&writes);
            let pattern = match call.pattern {
                Pattern::AllGather(_) => Pattern::AllGather(recv),
                Pattern::ReduceScatter(reduction, _) => Pattern::ReduceScatter(reduction, send),
                Pattern::AllToAll { .. } => Pattern::AllToAll { send, recv, longest: len },
                same => same,
            };

            // Copy the input in, run the collective, and copy the result out.
            let buffers = if in_place {
                pack(staged_output, operands.source(), &reads.ranges)?;
                Buffers::in_place(&mut staged_output[..len])
            } else {
                pack(staged_input, operands.source(), &reads.ranges)?;
                Buffers::apart(&mut staged_output[..writes.total()], &staged_input[..reads.total()])
            };
            if each(&Call { pattern, ..*call }, buffers)? == Verdict::Differ {
                return Ok(Verdict::Differ);
            }
            unpack(&mut operands.output, staged_output, &writes.ranges)?;
        }
        Ok(Verdict::Done)
    }
}

/// Copies these `runs` of `from` to the start of `to`, one after another.
fn pack(to: &mut [u8], from: Readable<'_>, runs: &[Range<usize>]) -> Result<()> {
    let mut at = 0;
    for run in joined(runs) {
        from.read(run.start, &mut to[at..at + run.len()])?;
        at += run.len();
    }
    Ok(())
}

/// The inverse of [`pack`]: copies consecutive bytes from the start of `from` to these `runs` of
/// `to`.
fn unpack(to: &mut Writable<'_>, from: &[u8], runs: &[Range<usize>]) -> Result<()> {
    let mut at = 0;
    for run in joined(runs) {
        to.write(run.start, &from[at..at + run.len()])?;
        at += run.len();
    }
    Ok(())
}

/// Merges runs that touch, so that a small call takes one copy each way.
fn joined(runs: &[Range<usize>]) -> impl Iterator<Item = Range<usize>> {
    let touching = runs.chunk_by(|run, next| run.end == next.start);
    touching.map(|group| group[0].start..group[group.len() - 1].end)
}

/// Host memory that is aligned for any element.
enum Block {
    Pinned(Pinned),
    Ordinary(Scratch, usize),
}

impl Block {
    fn new(gpu: Option<&'static Gpu>, len: usize) -> Result<Self> {
        match gpu {
            Some(gpu) if len > 0 => Ok(Self::Pinned(Pinned::new(gpu, len)?)),
            _ => Ok(Self::Ordinary(Scratch::default(), len)),
        }
    }

    fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Pinned(pinned) => pinned.bytes(),
            Self::Ordinary(scratch, len) => scratch.take(*len),
        }
    }
}
