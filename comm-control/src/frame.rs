//! What a connection carries after its handshake: packets, each after its length in 4 little-endian bytes.

use comm_engine::MAX_PACKET_BYTES;

const PREFIX_BYTES: usize = 4;

pub fn prefix(packet: &[u8]) -> [u8; PREFIX_BYTES] {
    (packet.len() as u32).to_le_bytes()
}

/// Cuts a stream into packets.
#[derive(Default)]
pub struct Decoder {
    prefix: Vec<u8>,
    /// What has come of the packet that `prefix` announces.
    partial: Vec<u8>,
}

impl Decoder {
    /// Gives `deliver` each packet that `bytes` complete. Returns false if the stream is malformed.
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

/// Moves bytes from the front of `source` to `room`, until that has `len` or there are no more.
fn fill(room: &mut Vec<u8>, len: usize, source: &mut &[u8]) {
    let missing = len - room.len();
    let (taken, rest) = source.split_at(source.len().min(missing));
    room.reserve_exact(missing);
    room.extend_from_slice(taken);
    *source = rest;
}
