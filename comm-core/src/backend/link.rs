//! What a backend gives the core for messages. The core matches them, and a backend only carries
//! frames.

use std::sync::Arc;
use std::time::Duration;

use crate::base::{Device, Error, Result};
use crate::gpu::{DeviceStream, Span, WorkLog};
use crate::wait::{ExitReason, MissingRank, Pace, Wait};

/// What carries one rank's messages in a group. Other threads use it while the backend is in a
/// collective.
pub struct Transport {
    /// Carries the frames.
    pub link: Box<dyn Link>,
    /// Knows what has become of the peers.
    pub presence: Arc<dyn Presence>,
    /// Moves data between GPUs, if the backend can.
    pub device: Option<Arc<dyn DeviceLink>>,
}

/// What lies between a rank and a peer. It decides which messages are eager.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Medium {
    /// The peer is a thread of this process, and can read any buffer.
    Threads,
    /// The peer is another process on this machine.
    SharedMemory,
    /// The peer is on another machine.
    Network,
}

/// How a link carries one peer's messages.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// What the frames travel through.
    pub medium: Medium,
    /// The longest body of a frame, which is at least 1.
    pub frame: usize,
    /// The shortest frame worth cutting a message into. A message in several frames lets the
    /// receiver start before the sender is done.
    pub least_frame: usize,
    /// The longest [segment](Link::start_send), or 0 if the link has none and all data goes in
    /// frames.
    pub segment: usize,
}

/// A reader of frames. It is shown a frame's sender, head and body, and returns true if it has
/// taken the frame. Otherwise the frame stays first on the link.
pub type Take<'a> = &'a mut dyn FnMut(usize, &[u8], &[u8]) -> Result<bool>;

/// Carries frames to and from the other ranks, in order for each pair, and never mixed with a
/// collective's traffic. No method waits, and any error is final.
pub trait Link: Send {
    /// The limits for `peer`. [`widen`](Self::widen) may change `frame` and `least_frame`. The
    /// other limits never change, and are the same in both directions.
    fn limits(&self, peer: usize) -> Limits;

    /// The core calls this once for a peer, when a message first needs several frames. The link may
    /// then allow longer ones.
    fn widen(&mut self, _peer: usize) {}

    /// Sends a frame, or returns false if there is no room yet. `head` is not empty, and has at
    /// most [`MAX_HEAD_BYTES`](crate::base::limits::MAX_HEAD_BYTES). If `is_streamed`, the body is
    /// part of a long message that goes one way, and the copy may bypass the cache.
    fn try_send(
        &mut self,
        peer: usize,
        head: &[u8],
        body: &[u8],
        is_streamed: bool,
    ) -> Result<bool>;

    /// Whether the frames sent to `peer` will arrive even if this rank makes no further call.
    fn is_flushed(&mut self, _peer: usize) -> Result<bool> {
        Ok(true)
    }

    /// Shows `take` the next frame from `peer` or, with `None`, from any rank in turn. Returns
    /// whether there was one. A link may show another rank's frame when that has come first.
    fn try_recv(&mut self, peer: Option<usize>, take: Take<'_>) -> Result<bool>;

    /// Begins to send a segment with no copy. A peer has one at a time each way. A message that
    /// moves in segments has been announced by a frame with no body.
    ///
    /// # Safety
    ///
    /// `bytes` stay in place and unchanged until [`has_sent`](Self::has_sent) has returned true, or
    /// [`release`](Self::release) has returned.
    unsafe fn start_send(&mut self, _peer: usize, _bytes: &[u8]) -> Result<()> {
        Err(Error::backend("this link has no segments"))
    }

    /// Begins to receive a segment.
    ///
    /// # Safety
    ///
    /// `room` stays in place and untouched until [`has_received`](Self::has_received) has returned
    /// true, or [`release`](Self::release) has returned.
    unsafe fn start_recv(&mut self, _peer: usize, _room: &mut [u8]) -> Result<()> {
        Err(Error::backend("this link has no segments"))
    }

    /// Whether `peer` can read these bytes where they are.
    fn can_lend(&self, _peer: usize, _bytes: &[u8]) -> bool {
        false
    }

    /// As `try_send`, but the receiver reads `body` where it is. The body may have any length, and
    /// must be part of bytes that the link [can lend](Self::can_lend). If the sender fails, the
    /// receiver may be shown bytes that have changed since.
    ///
    /// # Safety
    ///
    /// As for [`start_send`](Self::start_send).
    unsafe fn try_lend(&mut self, _peer: usize, _head: &[u8], _body: &[u8]) -> Result<bool> {
        Err(Error::backend("this link cannot lend"))
    }

    /// Whether the link has finished with the segment or the loans that it was given for `peer`.
    fn has_sent(&mut self, _peer: usize) -> Result<bool> {
        Ok(true)
    }

    /// Whether the segment from `peer` has arrived.
    fn has_received(&mut self, _peer: usize) -> Result<bool> {
        Ok(true)
    }

    /// Stops using the memory of all segments and loans, because of `error`. A link that cannot do
    /// that must end the job.
    fn release(&mut self, _error: &Error) {}
}

/// What any thread may ask about the peers, and how it sleeps until they send something.
pub trait Presence: Send + Sync {
    /// Why `peer` has left, if that is known already. The core asks every 15 to 70 ms while it
    /// sends.
    fn departure(&self, peer: usize) -> Option<ExitReason>;

    /// As `departure`, but it answers only once every frame that `peer` has sent can be read
    /// without waiting. A wait asks before each sleep, when it has made no progress for `stalled`.
    fn lost(&self, peer: usize, _stalled: Duration) -> Option<ExitReason> {
        self.departure(peer)
    }

    /// What these ranks are doing. It may wait briefly for their answers.
    fn missing(&self, peers: &[usize]) -> Vec<MissingRank>;

    /// How eagerly to poll the link before sleeping.
    fn pace(&self) -> Pace;

    /// Whether a sleeper is woken when a frame arrives, or when there is room to send one. If not,
    /// a sleeper must poll.
    fn wakes(&self) -> bool;

    /// Gets ready to be woken, calls `look`, and sleeps for at most `limit` unless that returns
    /// true. Any number of threads may sleep at once. All of a rank's groups share one doorbell.
    fn sleep_unless(&self, limit: Duration, look: &mut dyn FnMut() -> bool);

    /// Wakes this rank's sleepers. A thread that has yet to `look` will see the caller's stores.
    fn ring(&self);
}

/// The position of a [`Launch`] among all launches of the job. A lower timestamp runs first.
pub type Timestamp = [u64; 3];

/// This rank's end of one message between GPUs.
#[derive(Clone, Copy)]
pub struct DeviceTransfer<'a> {
    /// The rank at the other end.
    pub peer: usize,
    /// True for a send of `span`, and false for a receive into it.
    pub is_send: bool,
    /// The bytes, which are not empty.
    pub span: Span<'a>,
}

/// Queues transfers on the stream, as one group. With none it queues nothing, and only reports a
/// failure of earlier work.
pub type Enqueue<'a> = &'a dyn Fn(&[DeviceTransfer<'_>], &DeviceStream, &Wait<'_>) -> Result<()>;

/// Queues this rank's end of some messages. It may wait for the other ends.
pub type Launch = Box<dyn FnOnce(Enqueue<'_>) + Send>;

/// Moves matched messages from GPU to GPU. Such work blocks its stream, so both ends must queue it
/// at the same place in their order of launches. Each end proposes a timestamp, and both use the
/// later one.
pub trait DeviceLink: Send + Sync {
    /// The GPU that it can reach.
    fn device(&self) -> Device;

    /// The log of what it queues.
    fn work_log(&self) -> Arc<WorkLog>;

    /// Whether collectives get their places in the same order as messages. With `Config::check`
    /// off, they may not.
    fn orders_collectives(&self) -> bool;

    /// Whether a long message whose buffer is not on this GPU should use this link too, by way of
    /// scratch memory.
    fn carries_host_memory(&self) -> bool;

    /// Proposes a place for a launch. Later work waits until that place has been committed or dropped.
    fn propose(&self) -> Box<dyn Place>;
}

/// A place in the order of launches.
pub trait Place: Send {
    /// This end's proposal.
    fn timestamp(&self) -> Timestamp;

    /// Has another thread run `launch` when the `agreed` timestamp is due.
    fn commit(self: Box<Self>, agreed: Timestamp, launch: Launch) -> Result<()>;
}
