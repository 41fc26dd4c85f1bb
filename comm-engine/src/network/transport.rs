//! The trait through which users give the library a network of their own.

use std::io;
use std::task::Waker;

/// The length of the longest packet that a [`Transport`] is given.
pub const MAX_PACKET_BYTES: usize = 129 << 10;

/// Carries packets between the ranks of one world, reliably and in order for each pair. No method waits.
///
/// The library calls it from any thread, but from only one at a time. A rank sends nothing to itself. An
/// error or a panic in any method ends all the communicators of this rank's world.
///
/// The transport is dropped when the world ends. Each peer must then get the packets that were sent to
/// it, and after them [`Event::Closed`].
pub trait Transport: Send + 'static {
    /// Takes the packet, or returns false if there is no buffer space for it yet.
    ///
    /// A packet for a peer that has gone is no error: take it and drop it.
    fn try_send(&mut self, peer: usize, packet: &[u8]) -> io::Result<bool>;

    /// The next packet from any peer, or the news that a peer has gone.
    fn try_recv(&mut self) -> io::Result<Option<Event>>;

    /// Whether the packets that were taken for `peer` will arrive even if this transport is dropped now.
    ///
    /// A transport that queues packets in this process returns false until it has passed them on. The
    /// library keeps asking, so this is a good place to write more of them.
    fn is_flushed(&mut self, _peer: usize) -> io::Result<bool> {
        Ok(true)
    }

    /// Offers a waker, once and before any other call, so that waiting ranks can sleep and need not
    /// poll.
    ///
    /// A transport that returns true must wake the waker whenever there is a new event, and
    /// whenever `try_send` or `is_flushed` may have changed its answer to true. The waker never
    /// calls back into the transport.
    fn set_waker(&mut self, _waker: Waker) -> bool {
        false
    }

    /// Where `peer` is, such as its IP address. Errors quote it for a peer that does not answer.
    fn address(&self, _peer: usize) -> Option<String> {
        None
    }

    /// Why `peer` was reported as [`Event::Closed`], such as `its machine does not answer`. Error
    /// messages quote this text. If it is `None` and the peer did not announce its exit, they say
    /// that the peer was killed.
    fn why_closed(&self, _peer: usize) -> Option<String> {
        None
    }
}

/// What a [`Transport`] has received.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A packet, whole and as it was sent.
    Packet {
        /// The rank that sent it.
        peer: usize,
        /// The packet.
        bytes: Vec<u8>,
    },
    /// A peer has gone, and no more packets will come from it.
    ///
    /// A transport that connects on first use need only report the peers that this rank has sent to or
    /// heard from.
    Closed {
        /// The rank that has gone.
        peer: usize,
    },
}
