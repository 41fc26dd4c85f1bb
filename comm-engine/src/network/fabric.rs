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
    /// The segment's sequence number among the sender's segments in that lane. A fabric that may
    /// lose a message puts the low bits of this number in its tag, so that the next segment cannot
    /// be received in place of a lost one.
    pub number: u32,
}

/// Moves tagged bytes between the ranks of one world. No method waits for a peer.
///
/// An error from a method ends the world on this rank. So a failure that concerns only one peer is
/// not returned as an error. That peer's requests stay unfinished, and
/// [`take_broken`](Self::take_broken) reports the peer.
pub trait Fabric: Send {
    /// How many different values of `SegmentTag::lane` the fabric's tags can represent.
    fn lanes(&self) -> u32;

    /// The best length for the body of a packet, when data must be cut into several packets.
    fn piece_bytes(&self) -> usize;

    /// The best length for the segments of a collective's transfer of `total` bytes. It must be the
    /// same on every rank.
    fn segment_bytes(&self, total: usize) -> usize {
        total
    }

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

    /// Offers the fabric a waker. This is called at most once, before any data is moved. Returns
    /// true if the fabric will use the waker, so that waiting threads can sleep and need not poll.
    fn set_waker(&mut self, _waker: Waker) -> Result<bool> {
        Ok(false)
    }

    /// A thread calls this between its last poll and a sleep. Returns false if the thread must poll
    /// again instead of sleeping. After returning true, a fabric that has accepted a waker must
    /// wake that waker when the fabric next needs to be polled.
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

    /// Begins to receive a message that fills `buffer`.
    ///
    /// # Safety
    ///
    /// `buffer` must stay in place and untouched, for as long as in
    /// [`start_send`](Self::start_send).
    unsafe fn start_recv(&mut self, peer: usize, tag: Tag, buffer: &mut [u8]) -> Result<RequestId>;

    /// Returns true if the request has completed successfully. Its id is then no longer valid.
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

    /// Shuts the fabric down. `buffers` belong to unfinished requests. The fabric must keep each
    /// buffer alive for as long as its request may touch it.
    fn close(self: Box<Self>, buffers: Vec<Vec<u8>>);
}
