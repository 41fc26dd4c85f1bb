//! What a backend gives the core for messages. The core matches sends with receives, and a backend
//! only carries frames.

use std::sync::Arc;
use std::time::Duration;

use crate::base::{Device, Error, Result};
use crate::gpu::{DeviceStream, Span, WorkLog};
use crate::wait::{ExitReason, MissingRank, Pace, Wait};

/// What carries one rank's messages in a group. Other threads may use the transport while the
/// backend is in a collective.
pub struct Transport {
    /// Carries the frames.
    pub link: Box<dyn Link>,
    /// Knows what has become of the peers.
    pub presence: Arc<dyn Presence>,
    /// Moves data between GPUs, if the backend can.
    pub device: Option<Arc<dyn DeviceLink>>,
}

/// What lies between a rank and a peer. The core uses the medium to decide which messages are
/// eager, that is, sent before the receiver asks for them.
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
    /// A lower limit on the length of the frames that a message is cut into. The core may cut a
    /// message into several frames so that the receiver can start before the sender is done.
    pub least_frame: usize,
    /// The longest [segment](Link::start_send), or 0 if the link does not support segments and all
    /// data goes in frames.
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

    /// Lets the link raise its limit on the length of frames to `peer`. The core calls this once
    /// for each peer, the first time that a message needs several frames.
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

    /// Passes the next frame from `peer` to `take`. If `peer` is `None`, the frame may come from
    /// any rank, and the ranks take turns. Returns true if there was a frame. Even when `peer` is
    /// given, a link may pass another rank's frame if that frame arrived first.
    fn try_recv(&mut self, peer: Option<usize>, take: Take<'_>) -> Result<bool>;

    /// Begins to send a *segment*: a piece of a message that the link sends straight from the
    /// caller's memory, with no copy. At most one segment is in flight to each peer, and at most
    /// one from each peer. A message that moves in segments is first announced by a frame with no
    /// body.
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
    /// The receive buffer, `room`, stays in place and untouched until
    /// [`has_received`](Self::has_received) has returned true, or
    /// [`release`](Self::release) has returned.
    unsafe fn start_recv(&mut self, _peer: usize, _room: &mut [u8]) -> Result<()> {
        Err(Error::backend("this link has no segments"))
    }

    /// Whether `peer` can read these bytes straight from this rank's memory, with no copy.
    fn can_lend(&self, _peer: usize, _bytes: &[u8]) -> bool {
        false
    }

    /// As `try_send`, but `body` is not copied: the receiver reads it straight from this rank's
    /// memory.
    ///
    /// The body may have any length. It must lie within bytes for which
    /// [`can_lend`](Self::can_lend) has returned true. If the sender fails, the receiver may read
    /// bytes that have changed since this call.
    ///
    /// # Safety
    ///
    /// As for [`start_send`](Self::start_send).
    unsafe fn try_lend(&mut self, _peer: usize, _head: &[u8], _body: &[u8]) -> Result<bool> {
        Err(Error::backend("this link cannot lend"))
    }

    /// Whether the link has finished with all the memory that `start_send` or `try_lend` gave it
    /// for `peer`.
    fn has_sent(&mut self, _peer: usize) -> Result<bool> {
        Ok(true)
    }

    /// Whether the segment from `peer` has arrived.
    fn has_received(&mut self, _peer: usize) -> Result<bool> {
        Ok(true)
    }

    /// Stops using all the memory that `start_send`, `start_recv` and `try_lend` have given to the
    /// link, because of `error`. A link that cannot stop using that memory must end the job.
    fn release(&mut self, _error: &Error) {}
}

/// Lets any thread ask about the state of the peers, and sleep until a peer sends something.
pub trait Presence: Send + Sync {
    /// Returns why `peer` has left, if that is known already. While this rank is sending, the core
    /// calls this every 15 to 70 ms.
    fn departure(&self, peer: usize) -> Option<ExitReason>;

    /// As `departure`, but returns `None` until every frame that `peer` has sent can be read
    /// without waiting. A waiting thread calls this before each sleep. `stalled` is how long that
    /// thread has made no progress.
    fn lost(&self, peer: usize, _stalled: Duration) -> Option<ExitReason> {
        self.departure(peer)
    }

    /// Returns what each of `peers` is doing, for the message about a stalled call. This may wait
    /// briefly for the peers' answers.
    fn missing(&self, peers: &[usize]) -> Vec<MissingRank>;

    /// How eagerly to poll the link before sleeping.
    fn pace(&self) -> Pace;

    /// Whether a sleeper is woken when a frame arrives, or when there is room to send one. If not,
    /// a sleeper must poll.
    fn wakes(&self) -> bool;

    /// Registers this thread to be woken, and then calls `look` to check for work. Unless `look`
    /// returns true, sleeps for at most `limit`. Any number of threads may sleep at once. All of a
    /// rank's groups share one wake-up signal, the doorbell.
    fn sleep_unless(&self, limit: Duration, look: &mut dyn FnMut() -> bool);

    /// Wakes this rank's threads that are in `sleep_unless`. If such a thread has not called `look`
    /// yet, its `look` will see everything that the caller stored before ringing.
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

/// A function that queues a list of transfers on the stream, as one group. Given an empty list, the
/// function queues nothing and only checks whether earlier work has failed.
pub type Enqueue<'a> = &'a dyn Fn(&[DeviceTransfer<'_>], &DeviceStream, &Wait<'_>) -> Result<()>;

/// A closure that queues this rank's end of one or more messages, with the `Enqueue` that it is
/// given. The closure may wait for the ranks at the other ends.
pub type Launch = Box<dyn FnOnce(Enqueue<'_>) + Send>;

/// Moves a message from GPU to GPU, once its send and its receive have been matched.
///
/// A transfer blocks its stream until the other end runs too. So the two ends must queue the
/// transfer at the same position among their GPU work, or they could deadlock. To pick that
/// position, each end proposes a [`Timestamp`], and both use the later one.
pub trait DeviceLink: Send + Sync {
    /// The GPU whose memory this link can send and receive.
    fn device(&self) -> Device;

    /// The log of the GPU work that this link queues.
    fn work_log(&self) -> Arc<WorkLog>;

    /// Whether collectives and messages share one order of launches. With `Config::check` off,
    /// collectives might not be part of that order.
    fn orders_collectives(&self) -> bool;

    /// Whether a long message whose buffer is not on this GPU should use this link too, by way of
    /// scratch memory.
    fn carries_host_memory(&self) -> bool;

    /// Reserves a provisional position for a [`Launch`] in this rank's order of GPU work. Later
    /// work waits until the returned [`Place`] has been committed or dropped.
    fn propose(&self) -> Box<dyn Place>;
}

/// A provisional position for one [`Launch`] in this rank's order of GPU work.
pub trait Place: Send {
    /// The timestamp that this end proposes.
    fn timestamp(&self) -> Timestamp;

    /// Fixes this place at the timestamp that both ends have `agreed` on. Another thread runs
    /// `launch`, after the launches with lower timestamps.
    fn commit(self: Box<Self>, agreed: Timestamp, launch: Launch) -> Result<()>;
}
