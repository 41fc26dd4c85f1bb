//! What a rank keeps for each peer that it has exchanged messages with.

use std::collections::{BTreeMap, VecDeque};

use super::flow::{self, Amount, ReceiveWindow, SendWindow};
use super::frame::Control;
use super::request::RequestId;
use super::unexpected::MessageId;
use crate::backend::Limits;

pub(super) struct Pair {
    pub limits: Limits,
    pub eager_limit: usize,
    /// Whether the link has been asked for longer frames.
    pub is_widened: bool,
    /// The number of unfinished sends to the peer.
    pub sends: usize,
    /// The number of unfinished receives that name the peer, or have matched one of its messages.
    pub receives: usize,
    /// Whether the peer is in `Ledger::active`, the list of peers to poll.
    pub is_active: bool,
    /// Counts the frames and segments that have moved, so that a deadline can see progress.
    pub moves: u64,
    /// The `Tick::period` in which a send last checked that the peer has not left.
    pub checked_in: Option<u64>,
    pub outbound: Outbound,
    pub inbound: Inbound,
}

/// The queues for sending to one peer. A send starts in `queued`. Unless it is eager, it then
/// passes through `offered` and `cleared`. After its last frame it waits in `unflushed`.
pub(super) struct Outbound {
    pub window: SendWindow,
    pub segment_window: SendWindow,
    /// The control frames to send. They go ahead of all data.
    pub control: VecDeque<Control>,
    /// The sends in call order. Only the first may have begun, as a partly sent eager message.
    pub queued: VecDeque<RequestId>,
    /// The sends that wait for a clear-to-send, by the number of their message.
    pub offered: BTreeMap<u64, RequestId>,
    /// The sends whose clear-to-send has come. Only the first is moving its data.
    pub cleared: VecDeque<RequestId>,
    /// The length of the segment that is in flight, if there is one.
    pub segment: Option<usize>,
    /// The sends whose last frame the link has taken, but may not yet have passed on.
    pub unflushed: Vec<RequestId>,
    /// Whether the link may still hold a frame that it only delivers if this rank keeps polling.
    pub needs_flush: bool,
    pub closing: Notice,
    pub closed: Notice,
}

pub(super) struct Inbound {
    pub window: ReceiveWindow,
    pub segment_window: ReceiveWindow,
    /// Where the remaining data goes, while an eager message has only partly arrived.
    pub eager: Option<Recipient>,
    /// Where the data goes for each message for which this rank has sent a clear-to-send, in the
    /// order of those clear-to-sends.
    pub cleared: VecDeque<Recipient>,
    /// The length of the segment that is in flight, if there is one.
    pub segment: Option<usize>,
    /// How many of the recipients in `eager` and `cleared` are unexpected messages.
    pub filling: usize,
    /// The receives that have proposed a place for a launch, by the number of their message.
    pub proposed: BTreeMap<u64, RequestId>,
    /// Whether the peer has sent `Closing`.
    pub is_closing: bool,
    /// Whether the peer has sent `Closed`.
    pub is_closed: bool,
}

/// Where data goes as it arrives.
#[derive(Clone, Copy)]
pub(super) enum Recipient {
    Request(RequestId),
    Unexpected(MessageId),
}

/// The state of a control frame that is sent only once.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Notice {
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

/// Whether a sender is receiving at the same time.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    OneWay,
    BothWays,
}

impl Pair {
    pub fn new(limits: Limits, window: Amount, chunk_limit: usize) -> Self {
        let segment_window = Amount::segment_window(limits.segment);
        // The queues are allocated now, so that a later blocking call allocates nothing.
        let outbound = Outbound {
            window: SendWindow::new(window),
            segment_window: SendWindow::new(segment_window),
            control: VecDeque::with_capacity(2),
            queued: VecDeque::with_capacity(1),
            offered: BTreeMap::new(),
            cleared: VecDeque::new(),
            segment: None,
            unflushed: Vec::with_capacity(1),
            needs_flush: false,
            closing: Notice::NotYet,
            closed: Notice::NotYet,
        };
        let inbound = Inbound {
            window: ReceiveWindow::new(window),
            segment_window: ReceiveWindow::new(segment_window),
            eager: None,
            cleared: VecDeque::new(),
            segment: None,
            filling: 0,
            proposed: BTreeMap::new(),
            is_closing: false,
            is_closed: false,
        };
        Self {
            limits,
            eager_limit: flow::eager_limit(limits.medium, window, chunk_limit),
            is_widened: false,
            sends: 0,
            receives: 0,
            is_active: false,
            moves: 0,
            checked_in: None,
            outbound,
            inbound,
        }
    }

    /// The longest body of a frame, for a message of `total` bytes.
    #[inline(always)]
    pub fn frame_len(&self, total: usize, direction: Direction) -> usize {
        let Limits { frame, least_frame, .. } = self.limits;
        if total <= least_frame || direction == Direction::BothWays {
            return frame;
        }
        // A one-way message is cut into about 4 frames or more, so that the receiver's copying
        // overlaps the sender's. When messages go both ways, both ranks are busy anyway.
        (total / 4).max(1).next_multiple_of(least_frame).min(frame)
    }

    /// Queues a credit frame if one is due. Returns true if it has queued a frame.
    #[inline(always)]
    pub fn queue_credit(&mut self) -> bool {
        let Some(total) = self.inbound.window.take_credit() else { return false };
        self.outbound.control.push_back(Control::Credit(total));
        true
    }

    /// Whether all control frames will reach the peer, even if this rank makes no further call.
    #[inline]
    pub fn has_delivered_controls(&self) -> bool {
        self.outbound.control.is_empty() && !self.outbound.needs_flush
    }

    /// Whether there is no reason to poll the peer.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.sends + self.receives == 0
            && self.has_delivered_controls()
            && self.outbound.closing != Notice::Due
            && self.outbound.closed != Notice::Due
    }
}
