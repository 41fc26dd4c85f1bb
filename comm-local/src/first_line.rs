//! The first cache line of a slot, of a tree's node and of a channel's cell, which peers poll.
//!
//! A slot's header is its sequence number (4 bytes), then the fingerprint's shape (4) and call (8).

use std::sync::atomic::Ordering::Relaxed;

use comm_core::backend::Fingerprint;

use crate::mapping::Memory;
use crate::protocol::Word;

/// Slots and cells begin with a header this long: one cache line.
pub(crate) const CACHE_LINE: usize = 64;

/// The fields of a header take this many bytes. A payload that fits in the rest of the line is
/// stored there.
pub(crate) const FIELDS: usize = 16;

const SHAPE_AT: usize = 4;
const CALL_AT: usize = 8;

#[inline(always)]
pub(crate) fn write_fingerprint(memory: &impl Memory, header: usize, fingerprint: Fingerprint) {
    memory.word(header + SHAPE_AT).set(fingerprint.shape, Relaxed);
    memory.set_u64(header + CALL_AT, fingerprint.call);
}

#[inline(always)]
pub(crate) fn read_fingerprint(memory: &impl Memory, header: usize) -> Fingerprint {
    let shape = memory.word(header + SHAPE_AT).get(Relaxed);
    Fingerprint { call: memory.get_u64(header + CALL_AT), shape }
}
