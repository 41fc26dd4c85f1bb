//! A pool of buffers for packets, so that most packets need no allocation.

use super::MAX_PACKET_BYTES;

/// Buffers are sorted into classes by capacity, one for each power of two up to the longest packet.
const CLASSES: usize = MAX_PACKET_BYTES.next_power_of_two().ilog2() as usize + 1;
const KEPT_IN_EACH_CLASS: usize = 4;

/// Spare buffers, by class. A short packet never gets a long buffer, so a backlog of short packets
/// takes little memory.
#[derive(Default)]
pub struct Pool {
    spare: [Vec<Vec<u8>>; CLASSES],
}

impl Pool {
    /// Returns a buffer of `len` bytes, whose contents are arbitrary. `len` must not exceed
    /// `MAX_PACKET_BYTES`.
    pub fn take(&mut self, len: usize) -> Vec<u8> {
        let capacity = len.next_power_of_two();
        let class = capacity.ilog2() as usize;
        let spare = self.spare[class].pop();
        let mut buffer = spare.unwrap_or_else(|| Vec::with_capacity(capacity));
        buffer.resize(len, 0);
        buffer
    }

    /// A buffer that holds `parts`, one after another.
    pub fn concatenate(&mut self, parts: &[&[u8]]) -> Vec<u8> {
        let mut buffer = self.take(parts.iter().map(|part| part.len()).sum());
        buffer.clear();
        for part in parts {
            buffer.extend_from_slice(part);
        }
        buffer
    }

    /// Keeps `buffer` for reuse if its capacity is exactly that of a class, and that class is not
    /// full. Otherwise the buffer is freed.
    pub fn give_back(&mut self, buffer: Vec<u8>) {
        if buffer.capacity().is_power_of_two()
            && let Some(class) = self.spare.get_mut(buffer.capacity().ilog2() as usize)
            && class.len() < KEPT_IN_EACH_CLASS
        {
            class.push(buffer);
        }
    }
}
