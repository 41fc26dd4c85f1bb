//! What a backend gives the core for messages. The core matches them, and a backend only carries frames.

use std::sync::Arc;
use std::time::Duration;

use crate::base::{Device, Error, Result};
use crate::gpu::{DeviceStream, Span, WorkLog};
use crate::wait::{ExitReason, MissingRank, Pace, Wait};

/// One rank's means to message a group. It is used at the same time as the backend, by other threads.
pub struct Transport {
    /// Carries the frames.
    pub link: Box<dyn Link>,
    /// Knows what has become of the peers.
    pub presence: Arc<dyn Presence>,
    /// Moves data between GPUs, if the backend can.
    pub device: Option<Arc<dyn DeviceLink>>,
}

/// How a link carries one peer's messages.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The longest message to send before its receive is known.
    pub eager: usize,
    /// The longest body of a frame, which is at least 1.
    pub frame: usize,
    /// A longer message is cut into several frames, so that the receiver starts before the sender is done.
    pub least_frame: usize,
    /// The longest [segment](Link::start_send), or 0 if data that has been asked for goes in frames too.
    pub segment: usize,
}

/// Is shown a frame's sender, head and body, and says whether it has taken it. If not, the frame stays first.
pub type Take<'a> = &'a mut dyn FnMut(usize, &[u8], &[u8]) -> Result<bool>;

/// Carries frames to and from the other ranks, in order for each pair, and never mixed with a
/// collective's traffic. No method waits, and any error is final.
pub trait Link: Send {
    /// Only [`widen`](Self::widen) changes them. `peer` has the same for this rank, but for those of frames.
    fn limits(&self, peer: usize) -> Limits;

    /// Says, once, that `peer` is being sent a message of several frames. A link may then allow longer ones.
    fn widen(&mut self, _peer: usize) {}

    /// Sends a frame, or returns false if there is no room yet. `head` is not empty, and has at most
    /// [`MAX_HEAD_BYTES`](crate::base::limits::MAX_HEAD_BYTES). The body `is_streamed` if it is part of
    /// so much that it may bypass the cache.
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

    /// Shows `take` the next frame from `peer` or, with `None`, from any rank in turn. Returns whether there
    /// was one. A link may show another rank's frame when that has come first.
    fn try_recv(&mut self, peer: Option<usize>, take: Take<'_>) -> Result<bool>;

    /// Begins to send a segment with no copy. A peer has one at a time each way. A message that moves in
    /// segments has been announced by a frame with no body.
    ///
    /// # Safety
    ///
    /// `bytes` stay in place and unchanged until [`test`](Self::test) has returned true, or
    /// [`release`](Self::release) has returned.
    unsafe fn start_send(&mut self, _peer: usize, _bytes: &[u8]) -> Result<()> {
        Err(Error::backend("this link has no segments"))
    }

    /// Begins to receive a segment.
    ///
    /// # Safety
    ///
    /// `room` stays in place and untouched, for as long as in [`start_send`](Self::start_send).
    unsafe fn start_recv(&mut self, _peer: usize, _room: &mut [u8]) -> Result<()> {
        Err(Error::backend("this link has no segments"))
    }

    /// Whether `peer` can read a long message where it is, and should.
    fn can_lend(&self, _peer: usize, _bytes: &[u8]) -> bool {
        false
    }

    /// As `try_send`, for a body of any length that is part of what it [can lend](Self::can_lend). If the
    /// sender fails, the receiver may be shown bytes that have changed since.
    ///
    /// # Safety
    ///
    /// As for [`start_send`](Self::start_send).
    unsafe fn try_lend(&mut self, _peer: usize, _head: &[u8], _body: &[u8]) -> Result<bool> {
        Err(Error::backend("this link cannot lend"))
    }

    /// Whether the segment or the loans to `peer` have ended, or else the segment from it.
    fn test(&mut self, _peer: usize, _is_send: bool) -> Result<bool> {
        Ok(true)
    }

    /// Lets go of all segments and loans after `error`. If it cannot, it ends the job.
    fn release(&mut self, _error: &Error) {}
}

/// What any thread may ask about the peers, and how it sleeps until they send something.
pub trait Presence: Send + Sync {
    /// Why `peer` has left, if that is known already. It is asked every 20 to 70 ms while a rank sends.
    fn departure(&self, peer: usize) -> Option<ExitReason>;

    /// As `departure`, once every frame that `peer` has sent can be read without waiting. It is asked
    /// before each sleep, of a wait that has lasted for `stalled`.
    fn lost(&self, peer: usize, _stalled: Duration) -> Option<ExitReason> {
        self.departure(peer)
    }

    /// What these ranks are doing. It may wait briefly for their answers.
    fn missing(&self, peers: &[usize]) -> Vec<MissingRank>;

    /// How eagerly to poll the link before sleeping.
    fn pace(&self) -> Pace;

    /// Whether each frame, and new room for one, ends a sleep. If not, a sleeper must poll.
    fn wakes(&self) -> bool;

    /// Sleeps for at most `limit`, unless `look` finds something. Any number of threads may, and all of a
    /// rank's groups have one doorbell.
    fn sleep_unless(&self, limit: Duration, look: &mut dyn FnMut() -> bool);

    /// Ends the sleep of this rank's threads. One that has yet to `look` sees the caller's stores.
    fn ring(&self);
}

/// Orders a launch among all those of the job. They compare as numbers.
pub type Timestamp = [u64; 3];

/// Queues a send of the span, or else a receive into it, on the stream. With an empty span it only fails if
/// earlier work has.
pub type Enqueue<'a> = &'a dyn Fn(bool, Span<'_>, &DeviceStream, &Wait<'_>) -> Result<()>;

/// Queues one end of a message. It may wait for the other end.
pub type Launch = Box<dyn FnOnce(Enqueue<'_>) + Send>;

/// Moves matched messages from GPU to GPU. Such work blocks its stream, so the two ends agree on a place
/// for it: each proposes a timestamp, and the later one holds.
pub trait DeviceLink: Send + Sync {
    /// The GPU that it can reach.
    fn device(&self) -> Device;

    /// The log of what it queues.
    fn work_log(&self) -> Arc<WorkLog>;

    /// Whether collectives have their places in that order too, which `Config::check` may turn off.
    fn orders_collectives(&self) -> bool;

    /// Whether long messages in other memory should come this way too, through scratch memory.
    fn carries_host_memory(&self) -> bool;

    /// Proposes a place for a message to or from `peer`. It holds up later work until it is used or dropped.
    fn propose(&self, peer: usize) -> Box<dyn Place>;
}

/// A message's place in the order of launches.
pub trait Place: Send {
    /// This end's proposal.
    fn timestamp(&self) -> Timestamp;

    /// Has another thread run `launch` when the `agreed` timestamp is due.
    fn commit(self: Box<Self>, agreed: Timestamp, launch: Launch) -> Result<()>;
}
