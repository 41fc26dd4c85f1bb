//! What a rank keeps for each peer that it messages, and the window between them.

use std::collections::{BTreeMap, VecDeque};

use super::frame::Control;
use crate::backend::Limits;

/// What a rank may hold for all its peers together, and for one of them at least and at most.
const MESSAGES: [usize; 3] = [1 << 20, 1 << 10, 1 << 16];
const BYTES: [usize; 3] = [32 << 20, 512 << 10, 4 << 20];

/// A count of messages, and of their eager bytes.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Amount {
    pub messages: u64,
    pub bytes: u64,
}

impl Amount {
    /// How much a rank may have sent to one peer that no receive has taken.
    pub fn window(size: usize) -> Self {
        let peers = size.max(2) - 1;
        let [messages, bytes] =
            [MESSAGES, BYTES].map(|[all, least, most]| (all / peers).clamp(least, most) as u64);
        Self { messages, bytes }
    }

    #[inline]
    pub fn add(&mut self, bytes: usize) {
        *self = Self { messages: self.messages + 1, bytes: self.bytes + bytes as u64 };
    }

    #[inline]
    pub fn since(self, earlier: Self) -> Self {
        Self { messages: self.messages - earlier.messages, bytes: self.bytes - earlier.bytes }
    }
}

/// Where data goes as it arrives.
#[derive(Clone, Copy)]
pub(super) enum Target {
    Request(usize),
    Unexpected(usize),
}

/// A frame that is sent once, after others.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Notice {
    #[default]
    NotYet,
    Due,
    Sent,
}

impl Notice {
    pub fn make_due(&mut self) {
        if *self == Self::NotYet {
            *self = Self::Due;
        }
    }
}

pub(super) struct Pair {
    pub limits: Limits,
    pub is_widened: bool,
    /// The unfinished requests.
    pub sends: usize,
    pub receives: usize,
    /// Whether the endpoint lists it as one to poll.
    pub is_active: bool,
    /// Counts the frames and segments of data that have moved.
    pub moves: u64,
    /// When a send last asked whether the peer is there.
    pub checked: u64,
    pub out: Outbound,
    pub into: Inbound,
}

/// A send passes down these queues.
#[derive(Default)]
pub(super) struct Outbound {
    pub control: VecDeque<Control>,
    /// The first may be eager and partly sent. The others have sent nothing.
    pub queued: VecDeque<usize>,
    /// By number.
    pub offered: BTreeMap<u64, usize>,
    pub cleared: VecDeque<usize>,
    /// The length of the first one's segment, if one is in flight.
    pub segment: Option<usize>,
    pub unflushed: Vec<usize>,
    /// Whether the link may still need this rank for a frame.
    pub needs_flush: bool,
    pub sent: Amount,
    pub credited: Amount,
    pub closing: Notice,
    pub closed: Notice,
}

#[derive(Default)]
pub(super) struct Inbound {
    /// The eager message that is partly here.
    pub eager: Option<Target>,
    pub cleared: VecDeque<Target>,
    pub segment: Option<usize>,
    /// How many of these targets are unexpected messages.
    pub filling: usize,
    /// By number, the receives that have proposed a place.
    pub proposed: BTreeMap<u64, usize>,
    pub arrived: Amount,
    pub taken: Amount,
    pub credited: Amount,
    pub is_closing: bool,
    pub is_closed: bool,
}

impl Pair {
    pub fn new(limits: Limits, window: Amount) -> Self {
        let limits = Limits { eager: limits.eager.min(window.bytes as usize / 2), ..limits };
        let (sends, receives, is_active, moves, into) = Default::default();
        let (control, queued) = (VecDeque::with_capacity(2), VecDeque::with_capacity(1));
        let out =
            Outbound { control, queued, unflushed: Vec::with_capacity(1), ..Outbound::default() };
        Self {
            limits,
            is_widened: false,
            sends,
            receives,
            is_active,
            moves,
            checked: u64::MAX,
            out,
            into,
        }
    }

    /// The length of the next frame's body. Unless it is short, a message that goes one way is cut into 8
    /// frames or more, so that reading overlaps writing. In an exchange both ranks are busy anyway.
    #[inline]
    pub fn frame_len(&self, total: usize, left: usize, is_one_way: bool) -> usize {
        let Limits { frame, least_frame, .. } = self.limits;
        match total <= least_frame {
            true => left,
            false if !is_one_way => frame.min(left),
            false => (total / 8).max(1).next_multiple_of(least_frame).min(frame).min(left),
        }
    }

    /// Queues a credit once a quarter of the window is owed, or at once if the sender has none left.
    #[inline(always)]
    pub fn credit(&mut self, window: Amount) {
        let Inbound { arrived, taken, credited, .. } = &self.into;
        let (owed, unasked) = (taken.since(*credited), arrived.messages - credited.messages);
        if owed.messages >= window.messages / 4
            || owed.bytes >= window.bytes / 4
            || (owed.messages > 0 && unasked >= window.messages)
        {
            self.queue_credit();
        }
    }

    #[cold]
    fn queue_credit(&mut self) {
        self.into.credited = self.into.taken;
        let Amount { messages, bytes } = self.into.taken;
        self.out.control.push_back(Control::Credit { messages, bytes });
    }

    pub fn is_idle(&self) -> bool {
        let Outbound { control, needs_flush, closing, closed, .. } = &self.out;
        self.sends + self.receives == 0
            && control.is_empty()
            && !needs_flush
            && ![closing, closed].contains(&&Notice::Due)
    }
}
