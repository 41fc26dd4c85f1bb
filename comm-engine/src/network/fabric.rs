//! The trait for libraries that move tagged bytes straight between buffers, as MPI and UCX do.

use std::task::Waker;

use comm_core::{Error, Result};

/// Names a send or a receive, from its start until it has ended or been released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId(pub usize);

/// The tag of a message on a fabric. A receive takes the oldest message from its peer that has the
/// same tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// A packet. The receiver finds it with [`Fabric::probe`].
    Packet,
    /// A piece of a long transfer. Both ends know its length beforehand.
    Segment(SegmentTag),
}

/// Distinguishes a segment from all others that are in flight between the same two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentTag {
    /// The receiver's number for one kind of traffic in one group. It is below [`Fabric::lanes`].
    pub lane: u32,
    /// Counts the sender's segments in that lane. A fabric that may lose a message puts the low
    /// bits in its tag, so that the next segment cannot take the lost one's place.
    pub number: u32,
}

/// Moves tagged bytes between the ranks of one world. No method waits for a peer.
///
/// An error ends the world on this rank. A failure that concerns one peer is no error: that peer's
/// requests stay unfinished, and [`take_broken`](Self::take_broken) reports it.
pub trait Fabric: Send {
    /// How many lanes its tags can tell apart.
    fn lanes(&self) -> u32;

    /// The best length for the body of a packet, when data must be cut into several packets.
    fn piece_bytes(&self) -> usize;

    /// Fails if the calling thread may not use the fabric now. Unlike other errors, this one does
    /// not end the world.
    fn check_access(&self) -> Result<()> {
        Ok(())
    }

    /// True if the library's background thread may use the fabric, whatever the program's threads
    /// are doing.
    fn allows_background_thread(&self) -> bool {
        true
    }

    /// Offers a waker, once and before any other call. Returns true if the fabric can wake it, so
    /// that waiting threads can sleep and need not poll.
    fn set_waker(&mut self, _waker: Waker) -> Result<bool> {
        Ok(false)
    }

    /// A thread calls this after its last poll before a sleep. It returns false if the thread must
    /// poll again instead. Otherwise a fabric that has taken a waker wakes it when it has work to do.
    fn prepare_to_sleep(&mut self) -> bool {
        true
    }

    /// Returns true if any data has moved since this was last called. That may have ended a
    /// sleeping thread's request, so the caller must wake the sleepers. A fabric that has taken no
    /// waker always returns false.
    fn take_progress(&mut self) -> bool {
        false
    }

    /// Makes progress. Returns the sender and the length of a packet that has no receive yet.
    fn probe(&mut self) -> Result<Option<(usize, usize)>>;

    /// Begins a send.
    ///
    /// # Safety
    ///
    /// `bytes` must stay in place and unchanged until the request has ended or been released, or
    /// the fabric has been closed.
    unsafe fn start_send(&mut self, peer: usize, tag: Tag, bytes: &[u8]) -> Result<RequestId>;

    /// Begins to send the last packet for `peer`. Once the request has ended, all that was sent to
    /// `peer` will arrive even if the fabric is closed.
    ///
    /// # Safety
    ///
    /// As for [`start_send`](Self::start_send).
    unsafe fn start_last_send(&mut self, peer: usize, bytes: &[u8]) -> Result<RequestId> {
        // SAFETY: the caller keeps `bytes` in place and unchanged, which is what `start_send`
        // requires.
        unsafe { self.start_send(peer, Tag::Packet, bytes) }
    }

    /// Begins to receive a message that fills `room`.
    ///
    /// # Safety
    ///
    /// `room` must stay in place and untouched, for as long as in [`start_send`](Self::start_send).
    unsafe fn start_recv(&mut self, peer: usize, tag: Tag, room: &mut [u8]) -> Result<RequestId>;

    /// Whether the request has ended well. If so, its id is no longer valid.
    fn test(&mut self, request: RequestId) -> Result<bool>;

    /// Abandons these requests, because their call has failed with `error`. When this returns, the
    /// fabric no longer touches their memory.
    ///
    /// To achieve that, the fabric may break connections or even end the process. It returns an
    /// error if it has had to shut itself down.
    fn release(&mut self, requests: &[RequestId], error: &Error) -> Result<()>;

    /// Tells the fabric that `peer` has gone, so that it can stop trying to connect to it.
    fn stop_dialing(&mut self, _peer: usize) {}

    /// Returns a peer whose connection has broken for good, and the reason. Each such peer is
    /// returned once.
    fn take_broken(&mut self) -> Option<(usize, String)> {
        None
    }

    /// Shuts the fabric down. `buffers` belong to unfinished requests, and the fabric must keep
    /// them alive for as long as those may touch them.
    fn close(self: Box<Self>, buffers: Vec<Vec<u8>>);
}
