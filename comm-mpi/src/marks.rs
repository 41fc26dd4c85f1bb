//! Checks whether a receive has really filled its buffer.
//!
//! When a connection is reset, MPICH can report a receive as complete, with the full count,
//! although some or all of the data never came. Detecting that with a trailer would need a copy of
//! the data, and a checksum would need a pass over the data. Instead, the receiver writes a random
//! 64-bit *mark* into the buffer beforehand, at intervals and at the very end. If a mark is still
//! there afterwards, the data did not arrive. Real data equals a mark with a chance of only one in
//! 2^64.

pub const MARK_BYTES: usize = 8;

/// The distance between marks. A broken stream loses its end, which the last mark catches. The
/// other marks catch data that arrives in pieces by several routes.
const INTERVAL: usize = 16 << 10;

/// The offsets of the marks in a buffer of `len` bytes. `len` must be at least `MARK_BYTES`.
fn offsets(len: usize) -> impl Iterator<Item = usize> {
    let last = len - MARK_BYTES;
    // The other marks start below this offset, so that none overlaps the last.
    let limit = last.saturating_sub(MARK_BYTES);
    (0..limit).step_by(INTERVAL).chain([last])
}

/// Writes `mark` at intervals into the buffer of a receive that is about to start.
pub fn write(buffer: &mut [u8], mark: u64) {
    for at in offsets(buffer.len()) {
        buffer[at..][..MARK_BYTES].copy_from_slice(&mark.to_ne_bytes());
    }
}

/// Returns true if no copy of `mark` that [`write()`] put in `buffer` is left, which shows that the
/// data has arrived.
pub fn are_all_replaced(buffer: &[u8], mark: u64) -> bool {
    offsets(buffer.len()).all(|at| buffer[at..][..MARK_BYTES] != mark.to_ne_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_end_or_piece_shows() {
        for len in [8, 9, 16, 17, INTERVAL + 8, INTERVAL + 17, 5 * INTERVAL] {
            let is_whole_without = |missing: std::ops::Range<usize>| {
                let mut buffer = vec![0; len];
                write(&mut buffer, 0x0102_0304_0506_0708);
                buffer[..missing.start].fill(9);
                buffer[missing.end..].fill(9);
                are_all_replaced(&buffer, 0x0102_0304_0506_0708)
            };
            assert!(is_whole_without(0..0), "{len}");
            assert!(!is_whole_without(0..len), "{len}");
            assert!(!is_whole_without(len - MARK_BYTES..len), "{len}");
            assert!(len < 3 * INTERVAL || !is_whole_without(INTERVAL..2 * INTERVAL), "{len}");
        }
    }
}
