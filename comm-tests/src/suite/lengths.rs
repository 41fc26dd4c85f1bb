//! Lengths on both sides of every chunk and algorithm boundary.
//!
//! The backends switch at a power of two bytes, counted for one rank's part or for all ranks' parts
//! together, and cut chunks to whole cache lines. Trying every such length, rather than today's
//! constants, keeps the boundaries covered when they are tuned. `COMM_CHUNK_BYTES` pulls them all
//! down to a few chunks, and then the lengths stop there.

use std::collections::BTreeSet;

use comm_api::{DType, ReduceOp};
use comm_core::base::Settings;

use super::cases::Cases;
use super::grid::{Shaped, add_calls, moves, reductions};
use crate::reference::number::element_size;
use crate::reference::values::{Values, mix};

const LINE: usize = 64;

/// The greatest boundary in any backend, for a rank's whole buffer.
const GREATEST: usize = 4 << 20;

/// Cases from this many bytes take most of the time, so they have a name of their own to filter by.
const LONG: usize = 40 << 10;

/// Payloads that share a cache line with their header: of a message, and of a collective.
const INLINE: [usize; 4] = [24, 32, 40, 48];

/// The boundaries, in bytes, and the greatest of them.
fn boundaries(ranks: usize) -> (BTreeSet<usize>, usize) {
    let chunk = Settings::from_env().map_or(usize::MAX, |settings| settings.chunk_limit);
    // Past 16 chunks for each rank, every ring of slots has wrapped around.
    let greatest = GREATEST.min(chunk.saturating_mul(16 * ranks));
    let powers = (LINE.ilog2()..=greatest.ilog2()).map(|exponent| 1 << exponent);
    let chunks = [1, 2, 3, 8].map(|count| chunk.saturating_mul(count));
    let mut all = BTreeSet::new();
    for bytes in powers.chain(chunks).chain(INLINE).filter(|&bytes| bytes <= greatest) {
        let lines = bytes / ranks / LINE * LINE;
        all.extend([bytes, bytes / ranks, lines, lines * ranks]);
        if chunks.contains(&bytes) {
            all.insert(bytes * ranks);
        }
    }
    (all, greatest)
}

pub(super) fn add(cases: &mut Cases) {
    let ranks = cases.ranks;
    let (boundaries, greatest) = boundaries(ranks);
    // Bytes fall on each boundary exactly; bf16 travels widened; i64 must never be cut in two.
    // Fewer lengths go to a struct, which is cut in two; fp8, which widens most; and the longest element.
    for (dtype, op, one_in) in [
        (DType::U8, None, 1),
        (DType::BF16, Some(ReduceOp::Avg), 1),
        (DType::I64, Some(ReduceOp::Sum), 1),
        (DType::Struct, None, 16),
        (DType::F8E4M3, Some(ReduceOp::Avg), 16),
        (DType::ComplexF64, Some(ReduceOp::Prod), 16),
    ] {
        let size = element_size(dtype);
        let values = if op == Some(ReduceOp::Prod) { Values::Factors } else { Values::Whole };
        let counts: BTreeSet<usize> = (boundaries.iter().map(|bytes| bytes / size))
            .flat_map(|count| [count.saturating_sub(1), count, count + 1])
            .collect();
        for count in counts.into_iter().rev().step_by(one_in).rev() {
            let salt = mix(count as u64) as usize;
            let calls = match op {
                Some(op) => reductions(op, &[count], ranks, salt),
                None => moves(&[count], ranks, salt),
            };
            // A call that scatters parts of this length has a buffer `ranks` times as long.
            let fits = |(_, shapes): &Shaped| shapes[0][0] <= greatest / size + 3 * ranks;
            let family = if count * size < LONG { "length" } else { "long" };
            add_calls(cases, family, dtype, values, calls.into_iter().filter(fits));
        }
    }
}
