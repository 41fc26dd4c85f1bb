//! What ranks send each other, and its encoding.
//!
//! A packet is one byte for its kind, then its fields in the order of their declaration, as
//! little-endian 64-bit words, and then any text or data. Ranks inside a [`Notice`] count within
//! its group.

use comm_core::base::peer_text;
use comm_core::wait::ExitReason;

/// The limit on the text in a packet, which is an activity or an exit reason. A longer text is
/// truncated when it is sent.
const MAX_TEXT_BYTES: usize = 4 << 10;

/// The bytes of a data packet that come before its head.
pub const DATA_HEADER_BYTES: usize = 1 + 4 * 8;

/// A peer has sent something that breaks the protocol.
#[derive(Debug)]
pub struct Malformed;
/// The result of acting on something that a peer has sent.
pub type Checked<T> = Result<T, Malformed>;

/// A group's two kinds of data, which never mix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Traffic {
    Collectives,
    Messages,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Packet {
    /// The first packet to each neighbour, with the size of the sender's world.
    Greeting { size: usize },
    /// The sender has left the world, and all its data has been delivered.
    Ended(ExitReason),
    /// The rank `rank` of the world has gone without saying that it was leaving.
    Killed { rank: usize, reason: ExitReason },
    /// The sender can no longer reach the receiver on the fabric.
    Broken(ExitReason),
    /// Data of a group. After the header come `head_len` bytes of head, and then the body.
    Data(DataHeader),
    /// The sender of this packet has consumed data, and returns `amount` of flow-control credit
    /// (see `channel`).
    Credit { origin: Origin, traffic: Traffic, amount: u64 },
    /// A control message about one group, such as a query or an exit.
    Notice(Origin, Notice),
}

/// A group, and the sender's rank in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Origin {
    pub group: u64,
    pub sender: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DataHeader {
    pub origin: Origin,
    pub traffic: Traffic,
    pub head_len: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    /// Asks the receiver, which is `rank`, for its status now and for its exit when it leaves.
    Query { rank: usize },
    /// The answer of a rank that has not left.
    Reply(Status),
    /// `rank`, which need not be the sender, has left the group.
    Left { rank: usize, exit: Exit },
    /// Asks which ranks have not entered a collective.
    RollCall(RollCallId),
    /// An answer to a roll call, which says that `rank` is absent. `status` is `None` if the answer
    /// comes from a neighbour that has found `rank` silent.
    Absence { id: RollCallId, rank: usize, status: Option<Status> },
    /// Numbers that a member has published for the whole group to learn (see `group`).
    Facts(Vec<u64>),
    /// The sender has dropped the group, and so will send no more [`Facts`](Self::Facts).
    DroppedGroup,
}

/// A rank's report of its own progress, in a reply to a query or a roll call.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    /// The "count of collectives". It goes up by one when the rank enters a collective, and by one
    /// more when the rank completes the collective.
    pub collectives: u64,
    /// The call that the rank is stalled in, or an empty text.
    pub activity: String,
}

/// How a rank has left a group.
#[derive(Clone, Debug, PartialEq)]
pub struct Exit {
    /// The rank's [count of collectives](Status::collectives) when it left.
    pub collectives: u64,
    /// The count of the rank's messages with the receiver of this notice. It is `None` in a notice
    /// that another rank has passed on.
    pub message_counts: Option<MessageCounts>,
    pub reason: ExitReason,
}

/// One rank's count of its messages with one peer. A rank sends it when it leaves, so that the peer
/// can tell whether anything is still on its way.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MessageCounts {
    /// How many frames and segments the leaving rank has sent to the peer.
    pub sent: u64,
    /// How many segments the leaving rank has received from the peer.
    pub segments_received: u64,
}

/// Identifies a roll call, which is a search for the ranks that are late for a collective. A rank
/// takes part only in the one with the greatest id that it knows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RollCallId {
    pub number: u64,
    /// A rank whose count of collectives is below this one is absent.
    pub collectives: u64,
}

const GREETING: u8 = 1;
const ENDED: u8 = 2;
const KILLED: u8 = 3;
const BROKEN: u8 = 4;
const DATA: u8 = 5;
const CREDIT: u8 = 6;
const QUERY: u8 = 7;
const REPLY: u8 = 8;
const LEFT: u8 = 9;
const ROLL_CALL: u8 = 10;
const ABSENCE: u8 = 11;
const FACTS: u8 = 12;
const DROPPED_GROUP: u8 = 13;

impl DataHeader {
    /// The same bytes as [`Packet::encode`] gives, with no allocation.
    pub fn encode(&self) -> [u8; DATA_HEADER_BYTES] {
        let Self { origin, traffic, head_len } = *self;
        let words = [origin.group, origin.sender as u64, traffic as u64, head_len as u64];
        let mut bytes = [0; DATA_HEADER_BYTES];
        bytes[0] = DATA;
        bytes[1..].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        bytes
    }
}

impl Packet {
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Greeting { size } => Writer::new(GREETING).word(*size as u64).finish(),
            Self::Ended(reason) => Writer::new(ENDED).reason(reason),
            Self::Killed { rank, reason } => Writer::new(KILLED).word(*rank as u64).reason(reason),
            Self::Broken(reason) => Writer::new(BROKEN).reason(reason),
            Self::Data(header) => header.encode().to_vec(),
            Self::Credit { origin, traffic, amount } => {
                Writer::new(CREDIT).origin(*origin).word(*traffic as u64).word(*amount).finish()
            }
            Self::Notice(origin, notice) => notice.encode(*origin),
        }
    }

    /// Reads a packet, or returns `None` if the bytes are malformed.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&kind, rest) = bytes.split_first()?;
        let mut reader = Reader(rest);
        Some(match kind {
            GREETING => Self::Greeting { size: reader.index()? },
            ENDED => Self::Ended(reader.reason()?),
            KILLED => Self::Killed { rank: reader.index()?, reason: reader.reason()? },
            BROKEN => Self::Broken(reader.reason()?),
            DATA => {
                let header = DataHeader {
                    origin: reader.origin()?,
                    traffic: reader.traffic()?,
                    head_len: reader.index()?,
                };
                // The head must fit in the rest of the packet.
                if header.head_len > reader.0.len() {
                    return None;
                }
                Self::Data(header)
            }
            CREDIT => Self::Credit {
                origin: reader.origin()?,
                traffic: reader.traffic()?,
                amount: reader.word()?,
            },
            // Every other kind is a notice, or is refused by `Notice::decode`.
            _ => Self::Notice(reader.origin()?, Notice::decode(kind, reader)?),
        })
    }
}

impl Notice {
    /// Writes the whole packet for this notice, from the sender and group in `origin`.
    fn encode(&self, origin: Origin) -> Vec<u8> {
        let begin = |kind| Writer::new(kind).origin(origin);
        match self {
            Self::Query { rank } => begin(QUERY).word(*rank as u64).finish(),
            Self::Reply(status) => begin(REPLY).status(status),
            Self::Left { rank, exit } => {
                let writer = begin(LEFT).word(*rank as u64).word(exit.collectives);
                let writer = match exit.message_counts {
                    Some(message_counts) => writer
                        .flag(true)
                        .word(message_counts.sent)
                        .word(message_counts.segments_received),
                    None => writer.flag(false),
                };
                writer.reason(&exit.reason)
            }
            Self::Facts(facts) => {
                let mut writer = begin(FACTS);
                for &fact in facts {
                    writer = writer.word(fact);
                }
                writer.finish()
            }
            Self::DroppedGroup => begin(DROPPED_GROUP).finish(),
            Self::RollCall(id) => begin(ROLL_CALL).roll_call(*id).finish(),
            Self::Absence { id, rank, status } => {
                let writer = begin(ABSENCE).roll_call(*id).word(*rank as u64);
                match status {
                    Some(status) => writer.flag(true).status(status),
                    None => writer.flag(false).finish(),
                }
            }
        }
    }

    /// Reads a notice's own fields. The caller has already read the packet's `kind` and its origin.
    /// Returns `None` if the kind is unknown or the fields are malformed.
    fn decode(kind: u8, mut reader: Reader<'_>) -> Option<Self> {
        Some(match kind {
            QUERY => Self::Query { rank: reader.index()? },
            REPLY => Self::Reply(reader.status()?),
            LEFT => {
                let rank = reader.index()?;
                let collectives = reader.word()?;
                let message_counts = if reader.flag()? {
                    Some(MessageCounts { sent: reader.word()?, segments_received: reader.word()? })
                } else {
                    None
                };
                Self::Left {
                    rank,
                    exit: Exit { collectives, message_counts, reason: reader.reason()? },
                }
            }
            // The facts have no count: they run to the end of the packet.
            FACTS => Self::Facts(std::iter::from_fn(|| reader.word()).collect()),
            DROPPED_GROUP => Self::DroppedGroup,
            ROLL_CALL => Self::RollCall(reader.roll_call()?),
            ABSENCE => {
                let id = reader.roll_call()?;
                let rank = reader.index()?;
                let status = if reader.flag()? { Some(reader.status()?) } else { None };
                Self::Absence { id, rank, status }
            }
            _ => return None,
        })
    }
}

/// Builds a packet. The methods that write a text also finish the packet.
struct Writer(Vec<u8>);

impl Writer {
    fn new(kind: u8) -> Self {
        Self(vec![kind])
    }

    fn word(mut self, word: u64) -> Self {
        self.0.extend(word.to_le_bytes());
        self
    }

    /// Writes whether an optional field follows.
    fn flag(self, is_present: bool) -> Self {
        self.word(is_present.into())
    }

    fn finish(self) -> Vec<u8> {
        self.0
    }

    fn origin(self, origin: Origin) -> Self {
        self.word(origin.group).word(origin.sender as u64)
    }

    fn roll_call(self, id: RollCallId) -> Self {
        self.word(id.number).word(id.collectives)
    }

    fn status(self, status: &Status) -> Vec<u8> {
        self.word(status.collectives).text(&status.activity)
    }

    fn reason(self, reason: &ExitReason) -> Vec<u8> {
        self.word(reason.code().into()).text(&reason.reason)
    }

    /// Writes `text` as the last field. It needs no length, since it runs to the end of the packet.
    fn text(mut self, text: &str) -> Vec<u8> {
        self.0.extend(text[..text.floor_char_boundary(MAX_TEXT_BYTES)].bytes());
        self.0
    }
}

/// The bytes that have not been read yet.
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn word(&mut self) -> Option<u64> {
        let (word, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u64::from_le_bytes(*word))
    }

    fn index(&mut self) -> Option<usize> {
        self.word()?.try_into().ok()
    }

    fn flag(&mut self) -> Option<bool> {
        match self.word()? {
            0 => Some(false),
            1 => Some(true),
            _ => None,
        }
    }

    fn traffic(&mut self) -> Option<Traffic> {
        match self.index()? {
            0 => Some(Traffic::Collectives),
            1 => Some(Traffic::Messages),
            _ => None,
        }
    }

    fn origin(&mut self) -> Option<Origin> {
        Some(Origin { group: self.word()?, sender: self.index()? })
    }

    fn roll_call(&mut self) -> Option<RollCallId> {
        Some(RollCallId { number: self.word()?, collectives: self.word()? })
    }

    fn status(&mut self) -> Option<Status> {
        Some(Status { collectives: self.word()?, activity: self.text()? })
    }

    fn reason(&mut self) -> Option<ExitReason> {
        let code = self.word()?.try_into().ok()?;
        let text = self.text()?;
        ExitReason::from_code(code, || text)
    }

    /// Reads the rest of the packet as a text. Returns `None` if that is longer than a sender may
    /// write.
    fn text(&mut self) -> Option<String> {
        if self.0.len() > MAX_TEXT_BYTES {
            return None;
        }
        Some(peer_text(self.0))
    }
}
