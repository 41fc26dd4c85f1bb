//! The heads of frames, as little-endian words. A peer may send any bytes.
//!
//! The first word has the kind (1 byte) and, for a message, its flags (1), label (2) and tag (4). A
//! message's envelope follows, and a control frame's four fields.

use crate::backend::{Timestamp, envelope};
use crate::base::limits::MAX_HEAD_BYTES;
use crate::buffer::Input;
use crate::record::{Intent, Label, Operation};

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

const INTERNAL: u8 = 1;
const MAY_GO_DIRECT: u8 = 2;
const IS_WHOLE: u8 = 4;

/// The user's tag, or above all of those the library's own.
pub(super) type Tag = u64;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Header {
    pub(super) tag: Tag,
    /// A hash of the label, or 0 for none.
    pub(super) label: u16,
}

impl Header {
    #[inline(always)]
    pub fn new(intent: &Intent, label: Option<&Label>) -> Self {
        let tag = u64::from(intent.operation == Operation::Group) << 32 | u64::from(intent.tag);
        Self { tag, label: label.map_or(0, |label| (label.hash as u16).max(1)) }
    }

    #[inline(always)]
    pub(super) fn labels_differ(self, other: Self) -> bool {
        self.label != other.label && self.label != 0 && other.label != 0
    }

    /// Writes the head of a message to `to`.
    #[inline(always)]
    pub(super) fn encode<'a>(self, route: Route, input: &Input, to: &'a mut [u8]) -> &'a [u8] {
        let (kind, flags) = match route {
            Route::Eager => (EAGER, 0),
            Route::Host => (OFFER, 0),
            Route::Direct { is_whole } => (OFFER, MAY_GO_DIRECT | (u8::from(is_whole) * IS_WHOLE)),
        };
        let flags = flags | (u8::from(self.tag >> 32 != 0) * INTERNAL);
        let word = u64::from(kind) | u64::from(flags) << 8 | u64::from(self.label) << 16;
        to[..8].copy_from_slice(&(word | self.tag << 32).to_le_bytes());
        envelope::encode(&input.layout, input.on_device().is_some(), &mut to[8..]);
        &to[..8 + envelope::encoded_len(&input.layout)]
    }
}

/// Room for any message's head.
pub(super) type HeadBytes = [u8; MAX_HEAD_BYTES];

/// How the sender would send the data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Route {
    /// With the header.
    Eager,
    /// On the link, once it is cleared to.
    Host,
    /// Likewise or between GPUs, as the receiver chooses. It `is_whole` if it needs no scratch memory.
    Direct { is_whole: bool },
}

/// Messages are numbered from 0 for each pair and direction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Control {
    /// A receive has matched: send the data on the link, after that of those cleared before.
    Clear { number: u64 },
    /// A receive has matched, and proposes this place for the launch.
    ClearDirect { number: u64, is_whole: bool, timestamp: Timestamp },
    /// The sender's answer: the agreed place.
    Commit { number: u64, timestamp: Timestamp },
    /// The totals that receives have taken so far.
    Credit { messages: u64, bytes: u64 },
    /// The rank is exiting, and has sent all its headers.
    Closing,
    /// Both ranks are exiting, and this one will clear nothing more.
    Closed,
}

impl Control {
    pub fn encode(self) -> [[u8; 8]; 5] {
        let (kind, first, [a, b, c]) = match self {
            Self::Clear { number } => (CLEAR.into(), number, [0; 3]),
            Self::ClearDirect { number, is_whole, timestamp } => {
                let flags = u64::from(is_whole) * u64::from(IS_WHOLE);
                (u64::from(CLEAR_DIRECT) | flags << 8, number, timestamp)
            }
            Self::Commit { number, timestamp } => (COMMIT.into(), number, timestamp),
            Self::Credit { messages, bytes } => (CREDIT.into(), messages, [bytes, 0, 0]),
            Self::Closing => (CLOSING.into(), 0, [0; 3]),
            Self::Closed => (CLOSED.into(), 0, [0; 3]),
        };
        [kind, first, a, b, c].map(u64::to_le_bytes)
    }
}

/// The head of the rest of an eager message.
pub(super) const MORE_HEAD: [u8; 8] = [MORE, 0, 0, 0, 0, 0, 0, 0];
/// The head of data for the earliest unfinished message that has been cleared.
pub(super) const DATA_HEAD: [u8; 8] = [DATA, 0, 0, 0, 0, 0, 0, 0];

#[derive(Debug, PartialEq)]
pub(super) enum Frame<'a> {
    /// With its envelope.
    Message(Header, Route, &'a [u8]),
    More,
    Data,
    Control(Control),
}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub fn decode(head: &'a [u8]) -> Option<Self> {
        let (word, rest) = head.split_first_chunk::<8>()?;
        let word = u64::from_le_bytes(*word);
        let (kind, flags) = (word as u8, (word >> 8) as u8);
        let tag = u64::from(flags & INTERNAL) << 32 | word >> 32;
        let (header, is_whole) =
            (Header { tag, label: (word >> 16) as u16 }, flags & IS_WHOLE != 0);
        Some(match kind {
            EAGER => Self::Message(header, Route::Eager, rest),
            OFFER if flags & MAY_GO_DIRECT == 0 => Self::Message(header, Route::Host, rest),
            OFFER => Self::Message(header, Route::Direct { is_whole }, rest),
            MORE => Self::More,
            DATA => Self::Data,
            _ => Self::Control(control(kind, is_whole, rest)?),
        })
    }
}

fn control(kind: u8, is_whole: bool, fields: &[u8]) -> Option<Control> {
    let fields: [[u8; 8]; 4] = fields.as_chunks().0.try_into().ok()?;
    let [number, timestamp @ ..] = fields.map(u64::from_le_bytes);
    Some(match kind {
        CLEAR => Control::Clear { number },
        CLEAR_DIRECT => Control::ClearDirect { number, is_whole, timestamp },
        COMMIT => Control::Commit { number, timestamp },
        CREDIT => Control::Credit { messages: number, bytes: timestamp[0] },
        CLOSING => Control::Closing,
        CLOSED => Control::Closed,
        _ => return None,
    })
}
