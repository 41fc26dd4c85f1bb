//! Cuts a collective into smaller ones of the same pattern, each on a bounded amount of host memory.
//!
//! A window takes the same stretch of every rank's part. Elements are reduced independently, so
//! the result is that of the whole call.

use std::ops::Range;

use super::{Buffers, Call, Operands, Parts, Pattern, Scratch, Verdict};
use crate::base::Result;
use crate::buffer::Readable;
use crate::gpu::{Gpu, Pinned};

/// The most that a window's input, and its output, hold.
const WINDOW_BYTES: usize = 4 << 20;

/// One rank's view of a call: which bytes it sends and receives.
struct Plan<'a> {
    input: Side<'a>,
    output: Side<'a>,
    /// The length of the longest part on any rank.
    longest: usize,
    /// How much of each part a window takes.
    step: usize,
}

#[derive(Clone)]
enum Side<'a> {
    One(Range<usize>),
    PerRank(Parts<'a>),
}

impl Side<'_> {
    /// The runs of a buffer that are in a window, and where each starts and ends when packed.
    fn window(&self, size: usize, skip: usize, step: usize) -> (Vec<Range<usize>>, Vec<usize>) {
        let runs: Vec<_> = match self {
            Self::One(all) => vec![Parts::Uneven(&[all.start, all.end]).window(0, skip, step)],
            Self::PerRank(parts) => (0..size).map(|rank| parts.window(rank, skip, step)).collect(),
        };
        let offsets = super::boundaries(runs.iter().map(Range::len));
        (runs, offsets)
    }

    fn packed<'p>(&self, offsets: &'p [usize]) -> Parts<'p> {
        match self {
            Self::PerRank(Parts::Uneven(_)) => Parts::Uneven(offsets),
            _ => Parts::Even(offsets[1]),
        }
    }
}

impl<'a> Plan<'a> {
    fn new(call: &Call<'a>, operands: &Operands<'_>, rank: usize, size: usize) -> Self {
        let (given, got) = (operands.source().len(), operands.output.readable().len());
        let (all_given, all_got) = (Side::One(0..given), Side::One(0..got));
        let only = |present: bool, side| if present { side } else { Side::One(0..0) };
        let (input, output, longest) = match call.pattern {
            Pattern::Barrier | Pattern::AllReduce(_) => (all_given, all_got, got),
            Pattern::Reduce { root, .. } => (all_given, only(rank == root, all_got), got),
            Pattern::Broadcast { root } => {
                (only(rank == root, all_given), only(rank != root, all_got), got)
            }
            Pattern::AllGather(parts) => {
                let own = if operands.input.is_some() { 0..given } else { parts.range(rank) };
                (Side::One(own), Side::PerRank(parts), parts.longest())
            }
            Pattern::ReduceScatter(_, parts) => (Side::PerRank(parts), all_got, parts.longest()),
            Pattern::Gather { root } => {
                (all_given, only(rank == root, Side::PerRank(Parts::Even(given))), given)
            }
            Pattern::Scatter { root } => {
                (only(rank == root, Side::PerRank(Parts::Even(got))), all_got, got)
            }
            Pattern::AllToAll { send, recv, longest } => {
                (Side::PerRank(send), Side::PerRank(recv), longest)
            }
        };
        let parts = if runs_in_place(call.pattern) { 1 } else { size };
        let step = call.piece(WINDOW_BYTES, parts);
        Self { input, output, longest, step }
    }
}

fn runs_in_place(pattern: Pattern<'_>) -> bool {
    use Pattern::*;
    matches!(pattern, Barrier | AllReduce(_) | Reduce { .. } | Broadcast { .. })
}

/// Whether staging leaves the call whole, so that ranks that do not stage can take part as usual.
pub(crate) fn is_one_window(call: &Call, operands: &Operands, rank: usize, size: usize) -> bool {
    let plan = Plan::new(call, operands, rank, size);
    plan.longest <= plan.step
}

/// Calls `each` for the windows of a call on host memory, which it gets in pinned memory.
pub fn in_windows(
    call: &Call<'_>,
    buffers: Buffers<'_>,
    (rank, size, gpu): (usize, usize, &'static Gpu),
    each: &mut dyn FnMut(&Call<'_>, Buffers<'_>) -> Result<Verdict>,
) -> Result<Verdict> {
    stage(call, &mut buffers.into(), (rank, size, Some(gpu)), each)
}

/// Calls `each` for the windows of a call, whose device memory no stream may be using. It stops at
/// `Differ`, with nothing written. With no `gpu`, windows are in ordinary memory.
pub(crate) fn stage(
    call: &Call<'_>,
    operands: &mut Operands<'_>,
    (rank, size, gpu): (usize, usize, Option<&'static Gpu>),
    each: &mut dyn FnMut(&Call<'_>, Buffers<'_>) -> Result<Verdict>,
) -> Result<Verdict> {
    let Plan { input, output, longest, step } = Plan::new(call, operands, rank, size);
    let in_place = runs_in_place(call.pattern);
    // The first window is the largest.
    let room = |side: &Side<'_>| side.window(size, 0, step).0.iter().map(Range::len).sum::<usize>();
    let mut given = Block::new(gpu, if in_place { 0 } else { room(&input) })?;
    let mut got = Block::new(gpu, if in_place { longest.min(step) } else { room(&output) })?;
    let (given, got) = (given.bytes(), got.bytes());

    for skip in (0..longest.max(1)).step_by(step) {
        let len = step.min(longest - skip);
        let (reads, sent) = input.window(size, skip, step);
        let (writes, received) = output.window(size, skip, step);
        let (send, recv) = (input.packed(&sent), output.packed(&received));
        let pattern = match call.pattern {
            Pattern::AllGather(_) => Pattern::AllGather(recv),
            Pattern::ReduceScatter(reduction, _) => Pattern::ReduceScatter(reduction, send),
            Pattern::AllToAll { .. } => Pattern::AllToAll { send, recv, longest: len },
            same => same,
        };
        let buffers = if in_place {
            pack(got, operands.source(), &reads)?;
            Buffers::in_place(&mut got[..len])
        } else {
            pack(given, operands.source(), &reads)?;
            Buffers::apart(&mut got[..received[writes.len()]], &given[..sent[reads.len()]])
        };
        if each(&Call { pattern, ..*call }, buffers)? == Verdict::Differ {
            return Ok(Verdict::Differ);
        }
        let mut at = 0;
        for run in joined(&writes) {
            operands.output.write(run.start, &got[at..at + run.len()])?;
            at += run.len();
        }
    }
    Ok(Verdict::Done)
}

fn pack(mut to: &mut [u8], from: Readable<'_>, runs: &[Range<usize>]) -> Result<()> {
    for run in joined(runs) {
        let next;
        (next, to) = to.split_at_mut(run.len());
        from.read(run.start, next)?;
    }
    Ok(())
}

/// Runs that touch as one, so that a small call takes one copy each way.
fn joined(runs: &[Range<usize>]) -> impl Iterator<Item = Range<usize>> {
    runs.chunk_by(|a, b| a.end == b.start).map(|group| group[0].start..group[group.len() - 1].end)
}

/// Host memory that is aligned for any element.
enum Block {
    Pinned(Pinned),
    Ordinary(Scratch, usize),
}

impl Block {
    fn new(gpu: Option<&'static Gpu>, len: usize) -> Result<Self> {
        Ok(match gpu.filter(|_| len > 0) {
            Some(gpu) => Self::Pinned(Pinned::new(gpu, len)?),
            None => Self::Ordinary(Scratch::default(), len),
        })
    }

    fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Pinned(pinned) => pinned.bytes(),
            Self::Ordinary(scratch, len) => scratch.take(*len),
        }
    }
}
