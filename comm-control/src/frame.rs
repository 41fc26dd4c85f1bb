//! The framing of a connection after its handshake. Each packet is preceded by its length, in 4
//! little-endian bytes.

use comm_engine::MAX_PACKET_BYTES;

const PREFIX_BYTES: usize = 4;

pub fn prefix(packet: &[u8]) -> [u8; PREFIX_BYTES] {
    (packet.len() as u32).to_le_bytes()
}

/// Cuts a stream into packets.
#[derive(Default)]
pub struct Decoder {
    /// The bytes of the current packet's length prefix that have arrived so far.
    prefix: Vec<u8>,
    /// The bytes of the current packet that have arrived so far.
    partial: Vec<u8>,
}

impl Decoder {
    /// Takes the next `bytes` of the stream, and calls `deliver` with each packet that is now
    /// complete. An incomplete packet is kept for the next call. Returns false if a prefix gives a
    /// length above `MAX_PACKET_BYTES`.
    #[must_use]
    pub fn feed(&mut self, mut bytes: &[u8], mut deliver: impl FnMut(Vec<u8>)) -> bool {
        loop {
            fill(&mut self.prefix, PREFIX_BYTES, &mut bytes);
            let Some(&prefix) = self.prefix.first_chunk() else { return true };
            let len = u32::from_le_bytes(prefix) as usize;
            if len > MAX_PACKET_BYTES {
                return false;
            }
            fill(&mut self.partial, len, &mut bytes);
            if self.partial.len() < len {
                return true;
            }
            self.prefix.clear();
            deliver(std::mem::take(&mut self.partial));
        }
    }
}

/// Moves bytes from the front of `source` to the end of `room`, until `room` has `len` bytes or
/// `source` is empty.
fn fill(room: &mut Vec<u8>, len: usize, source: &mut &[u8]) {
    let missing = len - room.len();
    let (taken, rest) = source.split_at(source.len().min(missing));
    room.reserve_exact(missing);
    room.extend_from_slice(taken);
    *source = rest;
}
