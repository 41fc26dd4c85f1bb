//! The wire format of a frame's head, in little-endian 64-bit words. Decoding must cope with any
//! bytes that a peer may send.
//!
//! The first word has the frame's kind (1 byte). For a message it also has the flags (1 byte), the
//! label (2 bytes) and the tag (4 bytes). After the first word, a message has its envelope (the
//! dtype and shape), and a control frame has five more words.

use super::flow::Amount;
use crate::backend::{Timestamp, envelope};
use crate::base::limits::MAX_HEAD_BYTES;
use crate::buffer::Layout;
use crate::record::{Intent, Operation, Options};

// The kinds of frame.
const EAGER: u8 = 1;
const OFFER: u8 = 2;
const MORE: u8 = 3;
const DATA: u8 = 4;
const CLEAR: u8 = 5;
const CLEAR_DIRECT: u8 = 6;
const COMMIT: u8 = 7;
const CREDIT: u8 = 8;
const CLOSING: u8 = 9;
const CLOSED: u8 = 10;
const JOIN: u8 = 11;
const VOTE: u8 = 12;
const LAST_VOTE: u8 = 13;
const SEGMENT_CREDIT: u8 = 14;

// The bits of the flags byte.
const INTERNAL: u8 = 1;
const MAY_GO_DIRECT: u8 = 2;
const IS_WHOLE: u8 = 4;
const SYNCHRONOUS: u8 = 8;
const SEEKS_GROUP: u8 = 16;
const CAPTURED: u8 = 32;
const IS_SEND: u8 = 64;

/// The head of a frame that has the next part of an eager message.
pub(super) const MORE_HEAD: [u8; 8] = [MORE, 0, 0, 0, 0, 0, 0, 0];
/// The head of a frame that has the next part of the earliest message that has been cleared.
pub(super) const DATA_HEAD: [u8; 8] = [DATA, 0, 0, 0, 0, 0, 0, 0];

/// Room for the head of any message.
pub(super) type HeadBytes = [u8; MAX_HEAD_BYTES];

/// What a message is matched by, besides its sender. The library's own messages have tags that no
/// user's receive can match.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Tag(u64);

impl Tag {
    /// The number that the user gave, or `None` for a tag of the library's.
    pub fn of_user(self) -> Option<u32> {
        u32::try_from(self.0).ok()
    }
}

/// The header fields that all the messages of one call share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Header {
    pub(super) user_tag: u32,
    /// A hash of the label, or 0 for none.
    label: u16,
    /// Any of `INTERNAL`, `SEEKS_GROUP` and `CAPTURED`.
    flags: u8,
    /// Whether the send must not end before a receive has matched it.
    pub(super) is_synchronous: bool,
}

impl Header {
    #[inline(always)]
    pub fn new(intent: &Intent, options: &Options) -> Self {
        let is_internal = intent.operation == Operation::Group;
        Self {
            user_tag: intent.tag,
            label: options.label.as_ref().map_or(0, |label| (label.hash as u16).max(1)),
            flags: flag(INTERNAL, is_internal),
            is_synchronous: options.is_synchronous && !is_internal,
        }
    }

    #[inline(always)]
    pub(super) fn tag(self) -> Tag {
        Tag(u64::from(self.flags & INTERNAL) << 32 | u64::from(self.user_tag))
    }

    /// Whether the call wants to launch its GPU-to-GPU messages as one group.
    #[inline(always)]
    pub(super) fn seeks_group(self) -> bool {
        self.flags & SEEKS_GROUP != 0
    }

    pub fn seek_group(&mut self) {
        self.flags |= SEEKS_GROUP;
    }

    pub(super) fn stop_seeking_group(&mut self) {
        self.flags &= !SEEKS_GROUP;
    }

    /// Whether the call's stream is capturing a CUDA graph.
    #[inline(always)]
    pub(super) fn is_captured(self) -> bool {
        self.flags & CAPTURED != 0
    }

    pub fn mark_captured(&mut self) {
        self.flags |= CAPTURED;
    }

    /// Whether both headers have a label, and the labels differ.
    #[inline(always)]
    pub(super) fn labels_differ(self, other: Self) -> bool {
        self.label != other.label && self.label != 0 && other.label != 0
    }

    /// Writes the head of a message to `room`, and returns it.
    #[inline(always)]
    pub(super) fn encode<'a>(
        self,
        route: Route,
        layout: &Layout<'_>,
        is_on_gpu: bool,
        room: &'a mut HeadBytes,
    ) -> &'a [u8] {
        let (kind, route_flags) = match route {
            Route::Eager => (EAGER, 0),
            Route::Rendezvous => (OFFER, 0),
            Route::Direct { is_whole } => (OFFER, MAY_GO_DIRECT | flag(IS_WHOLE, is_whole)),
        };
        let flags = route_flags | self.flags | flag(SYNCHRONOUS, self.is_synchronous);
        let word = u64::from(kind)
            | u64::from(flags) << 8
            | u64::from(self.label) << 16
            | u64::from(self.user_tag) << 32;
        room[..8].copy_from_slice(&word.to_le_bytes());
        envelope::encode(layout, is_on_gpu, &mut room[8..]);
        &room[..8 + envelope::encoded_len(layout)]
    }
}

#[inline(always)]
fn flag(bit: u8, is_set: bool) -> u8 {
    if is_set { bit } else { 0 }
}

/// How the sender means to send a message's data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Route {
    /// Right behind the header.
    Eager,
    /// On the link, once the receiver has cleared it.
    Rendezvous,
    /// As a rendezvous or from GPU to GPU, whichever the receiver chooses. `is_whole` is true if
    /// the GPU can send the buffer as it is, with no scratch memory.
    Direct { is_whole: bool },
}

/// A message between two calls that both seek a group. `is_send` is from the point of view of the
/// rank that holds this value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Edge {
    pub is_send: bool,
    pub number: u64,
}

impl Edge {
    /// The same message, as its other end sees it.
    pub fn reversed(self) -> Self {
        Self { is_send: !self.is_send, ..self }
    }
}

/// One call's vote on whether to launch GPU messages as one NCCL group (see `grouping`).
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Vote {
    pub rank: u32,
    /// The place that the call proposes.
    pub timestamp: Timestamp,
    /// The XOR of the hashes of the call's edges.
    pub edges: u64,
}

/// A frame with no data. Messages are numbered from 0 for each pair and direction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Control {
    /// A clear-to-send: asks for the data of message `number`. The sender sends the data of cleared
    /// messages in the order in which they were cleared.
    Clear { number: u64 },
    /// A receive has matched, and proposes this place for a launch from GPU to GPU.
    ClearDirect { number: u64, is_whole: bool, timestamp: Timestamp },
    /// The sender's answer to `ClearDirect`, with the agreed place.
    Commit { number: u64, timestamp: Timestamp },
    /// A receive has matched, and both its call and the sender's call seek a group.
    Join { number: u64 },
    /// A vote that is being passed along `edge`. `edge` is from the view of this frame's sender.
    Vote { edge: Edge, vote: Vote },
    /// No more votes will come along `edge`.
    LastVote { edge: Edge },
    /// The total that receives have released from the window so far.
    Credit(Amount),
    /// The total of the segments that have been received so far.
    SegmentCredit(Amount),
    /// This rank is exiting, and has sent all its headers.
    Closing,
    /// Both ranks are exiting, and this rank will send no more clear-to-sends.
    Closed,
}

impl Control {
    pub fn encode(self) -> [[u8; 8]; 6] {
        let first = |kind: u8, flags: u8| u64::from(kind) | u64::from(flags) << 8;
        let words = match self {
            Self::Clear { number } => [CLEAR.into(), number, 0, 0, 0, 0],
            Self::ClearDirect { number, is_whole, timestamp: [a, b, c] } => {
                [first(CLEAR_DIRECT, flag(IS_WHOLE, is_whole)), number, a, b, c, 0]
            }
            Self::Commit { number, timestamp: [a, b, c] } => [COMMIT.into(), number, a, b, c, 0],
            Self::Join { number } => [JOIN.into(), number, 0, 0, 0, 0],
            Self::Vote { edge, vote: Vote { rank, timestamp: [a, b, c], edges } } => {
                let word = first(VOTE, flag(IS_SEND, edge.is_send)) | u64::from(rank) << 32;
                [word, edge.number, a, b, c, edges]
            }
            Self::LastVote { edge } => {
                [first(LAST_VOTE, flag(IS_SEND, edge.is_send)), edge.number, 0, 0, 0, 0]
            }
            Self::Credit(total) => [CREDIT.into(), total.messages, total.bytes, 0, 0, 0],
            Self::SegmentCredit(total) => {
                [SEGMENT_CREDIT.into(), total.messages, total.bytes, 0, 0, 0]
            }
            Self::Closing => [CLOSING.into(), 0, 0, 0, 0, 0],
            Self::Closed => [CLOSED.into(), 0, 0, 0, 0, 0],
        };
        words.map(u64::to_le_bytes)
    }

    fn decode(word: u64, fields: &[u8]) -> Option<Self> {
        let fields: [[u8; 8]; 5] = fields.as_chunks().0.try_into().ok()?;
        let fields = fields.map(u64::from_le_bytes);
        let [number, timestamp @ .., edges] = fields;
        let flags = (word >> 8) as u8;
        let is_whole = flags & IS_WHOLE != 0;
        let edge = Edge { is_send: flags & IS_SEND != 0, number };
        let rank = (word >> 32) as u32;
        match word as u8 {
            CLEAR => Some(Self::Clear { number }),
            CLEAR_DIRECT => Some(Self::ClearDirect { number, is_whole, timestamp }),
            COMMIT => Some(Self::Commit { number, timestamp }),
            JOIN => Some(Self::Join { number }),
            VOTE => Some(Self::Vote { edge, vote: Vote { rank, timestamp, edges } }),
            LAST_VOTE => Some(Self::LastVote { edge }),
            CREDIT => Some(Self::Credit(Amount { messages: fields[0], bytes: fields[1] })),
            SEGMENT_CREDIT => {
                Some(Self::SegmentCredit(Amount { messages: fields[0], bytes: fields[1] }))
            }
            CLOSING => Some(Self::Closing),
            CLOSED => Some(Self::Closed),
            _ => None,
        }
    }
}

/// The first frame of a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Announcement<'a> {
    pub header: Header,
    pub route: Route,
    /// The encoded dtype and shape.
    pub envelope: &'a [u8],
}

#[derive(Debug, PartialEq)]
pub(super) enum Frame<'a> {
    Message(Announcement<'a>),
    More,
    Data,
    Control(Control),
}

impl<'a> Frame<'a> {
    /// Returns `None` if `head` is malformed.
    #[inline(always)]
    pub fn decode(head: &'a [u8]) -> Option<Self> {
        let (word, rest) = head.split_first_chunk::<8>()?;
        let word = u64::from_le_bytes(*word);
        let kind = word as u8;
        let flags = (word >> 8) as u8;
        let is_whole = flags & IS_WHOLE != 0;
        let route = match kind {
            EAGER => Route::Eager,
            OFFER if flags & MAY_GO_DIRECT == 0 => Route::Rendezvous,
            OFFER => Route::Direct { is_whole },
            MORE => return Some(Self::More),
            DATA => return Some(Self::Data),
            _ => return Control::decode(word, rest).map(Self::Control),
        };
        let header = Header {
            user_tag: (word >> 32) as u32,
            label: (word >> 16) as u16,
            flags: flags & (INTERNAL | SEEKS_GROUP | CAPTURED),
            is_synchronous: flags & SYNCHRONOUS != 0,
        };
        Some(Self::Message(Announcement { header, route, envelope: rest }))
    }
}
