//! A collective as a backend sees it: checked already, and in bytes.

use std::ops::Range;

use super::Fingerprint;
use crate::kernel::Reduction;

/// One collective. Backends may rely on its buffers having the lengths that its pattern implies.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// How the bytes move.
    pub pattern: Pattern<'a>,
    /// What the ranks compare before any buffer is written. Ranks with equal fingerprints also have
    /// the same `pattern`, `reproducible` and `chunk_limit`.
    pub fingerprint: Fingerprint,
    /// Whether a reduction must be the left fold in rank order.
    pub reproducible: bool,
    /// An upper limit on chunk lengths, and on the lengths at which a backend switches algorithms.
    /// Tests lower it, so that small buffers exercise the code for large buffers.
    pub chunk_limit: usize,
}

impl<'a> Call<'a> {
    /// A call that the library makes itself, not on a user's behalf.
    pub fn internal(pattern: Pattern<'a>, fingerprint: Fingerprint) -> Self {
        Self { pattern, fingerprint, reproducible: false, chunk_limit: usize::MAX }
    }

    /// How many bytes of each part to move at a time, so that the pieces of `parts` parts together
    /// fit in `budget`. The result is a whole number of cache lines, and is at least one cache
    /// line.
    #[inline]
    pub fn piece(&self, budget: usize, parts: usize) -> usize {
        const CACHE_LINE: usize = 64;
        let most_bytes = (budget / parts).min(self.chunk_limit);
        let lines = (most_bytes / CACHE_LINE).max(1);
        lines * CACHE_LINE
    }
}

/// How a collective's bytes move. A buffer that only the root needs is empty on other ranks.
#[derive(Clone, Copy, Debug)]
pub enum Pattern<'a> {
    /// Nothing moves.
    Barrier,
    /// Every rank gets the reduction. May be in place.
    AllReduce(Reduction),
    /// In place. Only the root's buffer is written.
    Reduce {
        /// The arithmetic.
        reduction: Reduction,
        /// The rank that gets the result.
        root: usize,
    },
    /// In place.
    Broadcast {
        /// The rank that has the data.
        root: usize,
    },
    /// Each rank's input is its part of every output. May be in place.
    AllGather(Parts<'a>),
    /// Each rank's output is the reduction of its part of every input.
    ReduceScatter(Reduction, Parts<'a>),
    /// Each rank's input is its equal part of the root's output.
    Gather {
        /// The rank that gets the parts.
        root: usize,
    },
    /// Each rank's output is its equal part of the root's input.
    Scatter {
        /// The rank that has the parts.
        root: usize,
    },
    /// Part `j` of rank `i`'s input becomes part `i` of rank `j`'s output.
    AllToAll {
        /// The parts of this rank's input.
        send: Parts<'a>,
        /// The parts of this rank's output. The output may have unused bytes after the last part.
        recv: Parts<'a>,
        /// The length of the longest part on any rank.
        longest: usize,
    },
}

impl Pattern<'_> {
    /// Whether the call changes `rank`'s output.
    pub(crate) fn writes(self, rank: usize) -> bool {
        match self {
            Self::Reduce { root, .. } | Self::Gather { root } => rank == root,
            Self::Broadcast { root } => rank != root,
            _ => true,
        }
    }
}

/// How a buffer divides into one part for each rank, in order and with no gaps.
#[derive(Clone, Copy, Debug)]
pub enum Parts<'a> {
    /// Each part has this many bytes.
    Even(usize),
    /// The boundaries between the parts: part `r` is the bytes `offsets[r]..offsets[r + 1]`.
    Uneven(&'a [usize]),
}

/// The offsets of [`Parts::Uneven`], for parts with these lengths.
pub fn boundaries(lengths: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut end = 0;
    let mut offsets = Vec::with_capacity(lengths.size_hint().0 + 1);
    offsets.push(end);
    for len in lengths {
        end += len;
        offsets.push(end);
    }
    offsets
}

impl Parts<'_> {
    /// The bytes of `rank`'s part.
    #[inline]
    pub fn range(self, rank: usize) -> Range<usize> {
        match self {
            Self::Even(len) => rank * len..(rank + 1) * len,
            Self::Uneven(offsets) => offsets[rank]..offsets[rank + 1],
        }
    }

    /// Up to `len` bytes of `rank`'s part, from `skip` bytes into it. Empty past the part's end.
    #[inline]
    pub fn window(self, rank: usize, skip: usize, len: usize) -> Range<usize> {
        let part = self.range(rank);
        let start = part.end.min(part.start + skip);
        start..part.end.min(start + len)
    }

    /// The length of the longest part.
    #[inline]
    pub fn longest(self) -> usize {
        match self {
            Self::Even(len) => len,
            Self::Uneven(offsets) => {
                let lengths = offsets.windows(2).map(|ends| ends[1] - ends[0]);
                lengths.max().unwrap_or(0)
            }
        }
    }
}

/// A collective's host memory, aligned for its dtype.
#[derive(Debug, Default)]
pub struct Buffers<'a> {
    /// What this rank gives, or `None` for a call in place.
    pub input: Option<&'a [u8]>,
    /// What this rank gets.
    pub output: &'a mut [u8],
}

impl<'a> Buffers<'a> {
    /// The buffers of a call in place.
    pub fn in_place(data: &'a mut [u8]) -> Self {
        Self { input: None, output: data }
    }

    /// The buffers of a call out of place.
    pub fn apart(output: &'a mut [u8], input: &'a [u8]) -> Self {
        Self { input: Some(input), output }
    }

    /// The input or, in place, the output.
    #[inline]
    pub fn source(&self) -> &[u8] {
        self.input.unwrap_or(self.output)
    }
}
