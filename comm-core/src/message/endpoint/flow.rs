//! Flow control: which messages are eager, and how much one rank may send ahead of its receiver.
//!
//! Each pair of ranks has a *window* in each direction, which limits the headers and eager bytes
//! that the receiver may have to hold. Each message uses up a share of the window. The receiver
//! frees that share when a receive takes the message. Now and then it reports the total that it has
//! freed in a *credit* frame, and the sender may then use that room again.
//!
//! The segments of long messages have a window of their own. A network library may send a segment
//! before its receive has begun, and the receiver's copy of that library must then hold it. So that
//! window counts each segment as an eager message.

use crate::backend::Medium;

/// The longest eager message between ranks on one machine. Up to this length, waiting for a
/// clear-to-send would cost more than a hundredth of the copy.
const EAGER_BYTES_ON_ONE_MACHINE: usize = 1 << 20;
/// The longest eager message between machines.
const EAGER_BYTES_BETWEEN_MACHINES: usize = 64 << 10;
/// The shortest message that the receiver reads straight from the sender's shared buffer. For a
/// shorter message, waiting for the receive would cost more than a second copy.
const LEAST_LENT_BYTES: usize = 32 << 10;

const WINDOW_MESSAGES: Budget = Budget { all_peers: 1 << 20, least: 1 << 10, most: 1 << 16 };
const WINDOW_BYTES: Budget = Budget { all_peers: 32 << 20, least: 512 << 10, most: 4 << 20 };

/// The size of a segment window, in segments of full length. It is enough to keep a link busy while
/// a credit waits behind the data that is going the other way.
const WINDOW_SEGMENTS: u64 = 16;

/// The longest message that may be sent eagerly. Tests lower `chunk_limit`, so that even short
/// messages on a network take the path of long ones.
pub(super) fn eager_limit(medium: Medium, window: Amount, chunk_limit: usize) -> usize {
    let for_medium = match medium {
        Medium::Threads | Medium::SharedMemory => EAGER_BYTES_ON_ONE_MACHINE,
        Medium::Network => EAGER_BYTES_BETWEEN_MACHINES.min(chunk_limit),
    };
    // The sender must be able to go on while the credit for the last message is on its way.
    for_medium.min(window.bytes as usize / 2)
}

/// Whether a message of this length should be *lent*, if the link can do that: the receiver then
/// copies straight from the sender's buffer. A lent message is never eager.
#[inline]
pub(super) fn is_worth_lending(medium: Medium, len: usize) -> bool {
    match medium {
        // Between threads any buffer can be lent, so a lower limit would leave few messages eager.
        Medium::Threads => len > EAGER_BYTES_ON_ONE_MACHINE,
        Medium::SharedMemory => len >= LEAST_LENT_BYTES,
        Medium::Network => false,
    }
}

/// The total that a rank may hold for all its peers, and the bounds on each peer's share.
struct Budget {
    all_peers: u64,
    least: u64,
    most: u64,
}

impl Budget {
    fn share(&self, peers: usize) -> u64 {
        (self.all_peers / peers as u64).clamp(self.least, self.most)
    }
}

/// A number of messages, and the sum of their eager bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Amount {
    pub messages: u64,
    pub bytes: u64,
}

impl Amount {
    /// The size of each window in a communicator of this many ranks.
    pub fn window(ranks: usize) -> Self {
        let peers = ranks.max(2) - 1;
        Self { messages: WINDOW_MESSAGES.share(peers), bytes: WINDOW_BYTES.share(peers) }
    }

    /// The size of the window for segments, which limits only their bytes.
    pub fn segment_window(longest_segment: usize) -> Self {
        Self { messages: u64::MAX, bytes: WINDOW_SEGMENTS * longest_segment as u64 }
    }

    #[inline]
    fn add_message(&mut self, eager_bytes: usize) {
        self.messages += 1;
        self.bytes += eager_bytes as u64;
    }

    #[inline]
    fn since(self, earlier: Self) -> Self {
        Self { messages: self.messages - earlier.messages, bytes: self.bytes - earlier.bytes }
    }

    /// Whether a window of this size, of which `used` is taken, has room for one more message.
    #[inline]
    fn has_room(self, used: Self, eager_bytes: usize) -> bool {
        used.messages < self.messages && used.bytes.saturating_add(eager_bytes as u64) <= self.bytes
    }
}

/// The sender's side of a window. `sent` and `credited` are running totals, and their difference is
/// the part of the window in use.
pub(super) struct SendWindow {
    size: Amount,
    sent: Amount,
    credited: Amount,
}

impl SendWindow {
    pub fn new(size: Amount) -> Self {
        Self { size, sent: Amount::default(), credited: Amount::default() }
    }

    /// Whether there is room for one more header, with this many eager bytes.
    #[inline]
    pub fn has_room(&self, eager_bytes: usize) -> bool {
        self.size.has_room(self.sent.since(self.credited), eager_bytes)
    }

    /// Counts a message whose header has gone, and returns its number.
    #[inline]
    pub fn charge(&mut self, eager_bytes: usize) -> u64 {
        let number = self.sent.messages;
        self.sent.add_message(eager_bytes);
        number
    }

    /// Stores the total from a credit frame. Returns false if the total is more than was ever sent.
    pub fn accept_credit(&mut self, total: Amount) -> bool {
        let is_possible = total.messages <= self.sent.messages && total.bytes <= self.sent.bytes;
        if is_possible {
            self.credited = total;
        }
        is_possible
    }
}

/// The receiver's side of a window.
pub(super) struct ReceiveWindow {
    size: Amount,
    arrived: Amount,
    released: Amount,
    credited: Amount,
}

impl ReceiveWindow {
    pub fn new(size: Amount) -> Self {
        let zero = Amount::default();
        Self { size, arrived: zero, released: zero, credited: zero }
    }

    /// Counts a message whose header has come, and returns its number. Returns `None` if the
    /// message overruns the window, which means that the sender has broken the protocol.
    #[inline]
    pub fn admit(&mut self, eager_bytes: usize) -> Option<u64> {
        if !self.size.has_room(self.arrived.since(self.credited), eager_bytes) {
            return None;
        }
        let number = self.arrived.messages;
        self.arrived.add_message(eager_bytes);
        Some(number)
    }

    /// Frees the share of a message that a receive has taken.
    #[inline]
    pub fn release(&mut self, eager_bytes: usize) {
        self.released.add_message(eager_bytes);
    }

    /// Counts a segment that has arrived. It is in its receive's buffer, so its share is free at once.
    pub fn pass_segment(&mut self, len: usize) {
        self.arrived.add_message(len);
        self.release(len);
    }

    /// If a credit frame is due, counts the credit as sent and returns the total for the frame.
    ///
    /// A credit is due once a quarter of the window has been freed but not reported. If the sender
    /// has no room for another header, a credit is due as soon as anything has been freed.
    #[inline]
    pub fn take_credit(&mut self) -> Option<Amount> {
        let owed = self.released.since(self.credited);
        let is_sender_blocked = self.arrived.since(self.credited).messages >= self.size.messages;
        let is_due = owed.messages >= self.size.messages / 4
            || owed.bytes >= self.size.bytes / 4
            || (owed.messages > 0 && is_sender_blocked);
        if !is_due {
            return None;
        }
        self.credited = self.released;
        Some(self.released)
    }
}
