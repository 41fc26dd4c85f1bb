//! What a connection carries after its handshake.
//!
//! A frame is five little-endian 64-bit words and a payload. The first word has the payload's length in
//! its low half and the kind in its high half. The others are the fields of [`Header`], in order.

const HEADER_BYTES: usize = 40;

pub const MAX_PAYLOAD_BYTES: usize = 256 << 10;

/// Each kind says what the header's `rank`, `count` and `code` are. Ranks count within the group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Bytes of a collective, from `rank`.
    Collective,
    /// A frame of the core's, from `rank`. Its head is the first `count` bytes.
    Message,
    /// `rank` has consumed `count` more bytes of the [`Traffic`](super::group::Traffic) in `code`.
    Credit,
    /// `rank` asks for the status of the receiver, which is rank `count`: now, and when it leaves.
    Query,
    /// `rank` is in the group, has a `count` of collectives, and last waited in one for rank `code`. The
    /// payload is its activity.
    Status,
    /// `rank`, which need not be the sender, has left the group with a `count` of collectives, and the
    /// exit reason in `code` and the payload.
    Left,
    /// The job's rank `rank`, which need not be the sender, has ended, with the exit reason in `code` and
    /// the payload. `count` is 1 if that is not its own word, and else 0.
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub kind: Kind,
    pub group: u64,
    pub rank: usize,
    pub count: u64,
    pub code: u64,
}

impl Header {
    pub fn encode(&self, payload_len: usize) -> [u8; HEADER_BYTES] {
        let first = payload_len as u64 | (self.kind as u64) << 32;
        let words = [first, self.group, self.rank as u64, self.count, self.code];
        bytemuck::must_cast(words.map(u64::to_le))
    }

    /// The header, and its payload's length.
    fn decode(bytes: [u8; HEADER_BYTES]) -> Option<(Self, usize)> {
        use Kind::*;
        let words: [u64; 5] = bytemuck::must_cast(bytes);
        let [first, group, rank, count, code] = words.map(u64::from_le);
        let kinds = [Collective, Message, Credit, Query, Status, Left, Ended];
        let kind = kinds.into_iter().find(|&kind| kind as u64 == first >> 32)?;
        let len = first as u32 as usize;
        (len <= MAX_PAYLOAD_BYTES && (kind != Message || count <= len as u64))
            .then_some((Self { kind, group, rank: rank.try_into().ok()?, count, code }, len))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub header: Header,
    pub payload: Vec<u8>,
}

impl Frame {
    /// The head and the body. Only a message has a head.
    pub fn parts(&self) -> (&[u8], &[u8]) {
        let head = if self.header.kind == Kind::Message { self.header.count } else { 0 };
        self.payload.split_at(head as usize)
    }
}

/// Cuts a stream into frames.
#[derive(Default)]
pub struct Decoder {
    header: Vec<u8>,
    /// The frame whose payload is arriving, and that payload's whole length.
    partial: Option<(Frame, usize)>,
}

impl Decoder {
    /// Gives `deliver` each frame that `bytes` complete. Returns false if the stream is malformed.
    #[must_use]
    pub fn feed(&mut self, mut bytes: &[u8], mut deliver: impl FnMut(Frame)) -> bool {
        let mut fill = |room: &mut Vec<u8>, len: usize| {
            let (taken, rest) = bytes.split_at(bytes.len().min(len - room.len()));
            room.extend_from_slice(taken);
            bytes = rest;
        };
        loop {
            if self.partial.is_none() {
                fill(&mut self.header, HEADER_BYTES);
                let Some(&header) = self.header.first_chunk() else { return true };
                let Some((header, len)) = Header::decode(header) else { return false };
                self.partial = Some((Frame { header, payload: Vec::with_capacity(len) }, len));
                self.header.clear();
            }
            let whole = self.partial.take_if(|(frame, len)| {
                fill(&mut frame.payload, *len);
                frame.payload.len() == *len
            });
            let Some((frame, _)) = whole else { return true };
            deliver(frame);
        }
    }
}
