//! Moves packets between the ranks of a world. Ranks here are the world's.
//!
//! There are two kinds of packet. *Data* goes on the fabric if there is one, and is refused while
//! there is no room. *Status* goes on the transport if there is one, and waits in an outbox for
//! room. So each kind arrives in order, but one kind may overtake the other.
//!
//! Every packet begins with its number among those sent to that peer on that carrier. So a carrier
//! that loses, repeats or reorders packets causes an error, and no wrong result.

#[allow(unsafe_code)]
mod fabric;
#[allow(unsafe_code)]
mod fabric_packets;
mod pool;
mod transport;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use comm_core::{Error, Result};

pub use fabric::{Fabric, RequestId, SegmentTag, Tag};
use fabric_packets::FabricPackets;
use pool::Pool;
pub use transport::{Event, MAX_PACKET_BYTES, Transport};

/// The bytes of a packet's number, which come before what the protocol has put in it.
pub const NUMBER_BYTES: usize = 4;

/// The longest body of a data packet. The rest of [`MAX_PACKET_BYTES`] is for headers.
pub const MAX_BODY_BYTES: usize = 128 << 10;

/// Which of a network's two carriers a packet takes.
#[derive(Clone, Copy, PartialEq)]
pub enum Via {
    Transport,
    Fabric,
}

/// What has come from a peer.
pub enum Arrival {
    /// A packet, and the carrier that brought it. The bytes still begin with the packet's number.
    Packet(Via, Vec<u8>),
    /// A packet that is too short, is too long, or does not have the next number in sequence.
    Garbled,
    /// The transport has lost the peer. Holds the transport's reason, if it gave one.
    Closed(Option<String>),
    /// The fabric can no longer reach the peer, for this reason.
    Broken(String),
}

/// The traffic with one peer on one carrier.
#[derive(Default)]
struct Counts {
    sent: u32,
    received: u32,
    /// True if the peer is a contact on this carrier: this rank has sent or queued something for
    /// it, or has started to receive a segment from it.
    is_used: bool,
    /// How many of the network's `announcements` have been queued for the peer.
    announcements: usize,
}

/// A rank's transport, its fabric, or both. A peer to which this rank has sent anything is called a
/// *contact*.
#[derive(Default)]
pub struct Network {
    size: usize,
    transport: Option<Box<dyn Transport>>,
    packets: Option<FabricPackets>,
    /// The packet counts for each peer, indexed by [`Via`].
    counts: BTreeMap<usize, [Counts; 2]>,
    /// By peer, the status packets that could not be sent yet. No queue is empty.
    outbox: BTreeMap<usize, VecDeque<Vec<u8>>>,
    /// The status packets that every contact gets, oldest first.
    announcements: Vec<Vec<u8>>,
    pool: Pool,
}

impl Network {
    pub fn new(size: usize) -> Self {
        let mut network = Self::default();
        network.size = size;
        network
    }

    pub fn add_transport(&mut self, transport: Box<dyn Transport>) {
        self.transport = Some(transport);
    }

    pub fn add_fabric(&mut self, fabric: Box<dyn Fabric>) {
        self.packets = Some(FabricPackets::new(fabric));
    }

    pub fn has_transport(&self) -> bool {
        self.transport.is_some()
    }

    pub fn fabric(&self) -> Option<&dyn Fabric> {
        self.packets.as_ref().map(|packets| &*packets.fabric)
    }

    pub fn fabric_mut(&mut self) -> Result<&mut dyn Fabric> {
        Ok(&mut *self.packets.as_mut().ok_or_else(closed)?.fabric)
    }

    /// See [`Fabric::prepare_to_sleep`].
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.packets.as_mut().is_none_or(|packets| packets.fabric.prepare_to_sleep())
    }

    /// See [`Fabric::take_progress`].
    pub fn take_progress(&mut self) -> bool {
        self.packets.as_mut().is_some_and(|packets| packets.fabric.take_progress())
    }

    /// The carrier for data: the fabric if there is one, and otherwise the transport.
    pub fn data_via(&self) -> Via {
        if self.packets.is_some() { Via::Fabric } else { Via::Transport }
    }

    /// The carrier for status packets: the transport if there is one, and otherwise the fabric.
    pub fn status_via(&self) -> Via {
        if self.transport.is_some() { Via::Transport } else { Via::Fabric }
    }

    /// Fails if the calling thread may not use the network now.
    pub fn check_access(&self) -> Result<()> {
        match self.fabric() {
            Some(fabric) => fabric.check_access(),
            None => Ok(()),
        }
    }

    /// This rank's contacts on the carrier `via`: the peers to which it has sent or queued anything
    /// there, or from which it has begun to receive a segment.
    pub fn contacts(&self, via: Via) -> Vec<usize> {
        let mut contacts = Vec::new();
        for (&peer, counts) in &self.counts {
            if counts[via as usize].is_used {
                contacts.push(peer);
            }
        }
        contacts
    }

    /// Records `peer` as a contact on the fabric, because a segment goes to it or comes from it.
    pub fn note_segment(&mut self, peer: usize) {
        self.counts(peer, Via::Fabric).is_used = true;
    }

    fn counts(&mut self, peer: usize, via: Via) -> &mut Counts {
        &mut self.counts.entry(peer).or_default()[via as usize]
    }

    /// Sends a header, a head and a body as one packet, or returns false if the network cannot
    /// accept it yet.
    pub fn try_send_data(&mut self, peer: usize, parts: [&[u8]; 3]) -> Result<bool> {
        self.try_send(peer, self.data_via(), parts)
    }

    /// Sends `parts` as one numbered packet, or returns false if the network cannot accept it yet.
    fn try_send(&mut self, peer: usize, via: Via, parts: [&[u8]; 3]) -> Result<bool> {
        // The receiver checks this sequence number, to detect a lost or repeated packet.
        let number = self.counts(peer, via).sent.to_le_bytes();
        let [header, head, body] = parts;
        let parts = [&number, header, head, body];
        if via == Via::Fabric {
            let packets = self.packets.as_mut().ok_or_else(closed)?;
            if !packets.has_room(peer, &mut self.pool)? {
                return Ok(false);
            }
            packets.send(peer, self.pool.concatenate(&parts))?;
        } else {
            let packet = self.pool.concatenate(&parts);
            let is_taken = self.ask_transport(|transport| transport.try_send(peer, &packet))?;
            self.pool.give_back(packet);
            if !is_taken {
                return Ok(false);
            }
        }
        let counts = self.counts(peer, via);
        counts.sent = counts.sent.wrapping_add(1);
        counts.is_used = true;
        Ok(true)
    }

    /// Sends `peer` its last packet on the fabric. See [`Fabric::start_last_send`].
    pub fn send_last(&mut self, peer: usize, packet: &[u8]) -> Result<()> {
        let number = self.counts(peer, Via::Fabric).sent.to_le_bytes();
        let buffer = self.pool.concatenate(&[&number, packet]);
        self.packets.as_mut().ok_or_else(closed)?.send_last(peer, buffer)
    }

    /// Queues a status packet. [`flush_outbox`](Self::flush_outbox) sends it.
    pub fn queue_status(&mut self, peer: usize, packet: Vec<u8>) {
        self.queue_announcements(peer);
        self.outbox.entry(peer).or_default().push_back(packet);
    }

    /// Queues a status packet for every contact. A peer that becomes a contact later also gets the
    /// packet, before any other status.
    pub fn announce(&mut self, packet: Vec<u8>) {
        self.announcements.push(packet);
        for peer in self.contacts(self.status_via()) {
            self.queue_announcements(peer);
        }
    }

    /// Makes `peer` a contact, and queues the announcements that have not yet been queued for
    /// `peer`.
    fn queue_announcements(&mut self, peer: usize) {
        let total = self.announcements.len();
        let counts = self.counts(peer, self.status_via());
        counts.is_used = true;
        let already_queued = counts.announcements;
        counts.announcements = total;
        for packet in &self.announcements[already_queued..] {
            self.outbox.entry(peer).or_default().push_back(packet.clone());
        }
    }

    /// How many status packets are queued for `peer`.
    pub fn backlog(&self, peer: usize) -> usize {
        self.outbox.get(&peer).map_or(0, VecDeque::len)
    }

    pub fn has_backlog(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Sends the queued status packets that the network can accept now, and keeps the rest queued.
    /// If `is_gone` returns true for a peer, that peer's packets are dropped.
    pub fn flush_outbox(&mut self, is_gone: impl Fn(usize) -> bool) -> Result<()> {
        let via = self.status_via();
        for (peer, mut queue) in std::mem::take(&mut self.outbox) {
            if is_gone(peer) {
                continue;
            }
            while let Some(packet) = queue.front() {
                if !self.try_send(peer, via, [packet, &[], &[]])? {
                    // The carrier is full for this peer, so the rest of its queue goes back.
                    self.outbox.insert(peer, queue);
                    break;
                }
                queue.pop_front();
            }
        }
        Ok(())
    }

    /// Whether all that was sent to `peer` on the carrier `via` will arrive even if this rank does
    /// nothing more. Packets that are still in the outbox are not considered.
    pub fn is_flushed(&mut self, peer: usize, via: Via) -> Result<bool> {
        match via {
            Via::Transport => self.ask_transport(|transport| transport.is_flushed(peer)),
            Via::Fabric => {
                self.packets.as_mut().ok_or_else(closed)?.is_flushed(peer, &mut self.pool)
            }
        }
    }

    /// Frees the buffers of the packets that the fabric has sent.
    pub fn finish_sends(&mut self) -> Result<()> {
        match &mut self.packets {
            Some(packets) => packets.finish_all_sends(&mut self.pool),
            None => Ok(()),
        }
    }

    /// Returns the next arrival on the carrier `via`, and the peer that it concerns. It also checks
    /// each packet's number.
    pub fn try_recv(&mut self, via: Via) -> Result<Option<(usize, Arrival)>> {
        let arrival = match via {
            Via::Transport => self.recv_from_transport()?,
            Via::Fabric => self.recv_from_fabric()?,
        };
        let Some((peer, arrival)) = arrival else { return Ok(None) };
        if peer >= self.size {
            let cause = format!("the network has named rank {peer}, in a world of {}", self.size);
            return Err(Error::backend(cause));
        }
        if let Arrival::Packet(_, bytes) = &arrival {
            let counts = self.counts(peer, via);
            let has_expected_number = bytes.starts_with(&counts.received.to_le_bytes());
            if !has_expected_number || bytes.len() > MAX_PACKET_BYTES {
                return Ok(Some((peer, Arrival::Garbled)));
            }
            counts.received = counts.received.wrapping_add(1);
        }
        Ok(Some((peer, arrival)))
    }

    fn recv_from_transport(&mut self) -> Result<Option<(usize, Arrival)>> {
        self.ask_transport(|transport| {
            let Some(event) = transport.try_recv()? else { return Ok(None) };
            let arrival = match event {
                Event::Packet { peer, bytes } => (peer, Arrival::Packet(Via::Transport, bytes)),
                Event::Closed { peer } => (peer, Arrival::Closed(transport.why_closed(peer))),
            };
            Ok(Some(arrival))
        })
    }

    /// Returns the next packet on the fabric, or else a peer whose connection has broken. Packets
    /// come first, so that a peer's last data is read before the news of its loss.
    fn recv_from_fabric(&mut self) -> Result<Option<(usize, Arrival)>> {
        let packets = self.packets.as_mut().ok_or_else(closed)?;
        if let Some((peer, bytes)) = packets.try_recv(&mut self.pool)? {
            return Ok(Some((peer, Arrival::Packet(Via::Fabric, bytes))));
        }
        Ok(packets.fabric.take_broken().map(|(peer, why)| (peer, Arrival::Broken(why))))
    }

    /// Takes back the buffer of a packet that has been read.
    pub fn recycle(&mut self, buffer: Vec<u8>) {
        self.pool.give_back(buffer);
    }

    /// The transport's description of where `peer` is, for use in an error message.
    pub fn address(&mut self, peer: usize) -> Option<String> {
        // If the transport has closed or panics, the message does without the address.
        self.ask_transport(|transport| Ok(transport.address(peer))).unwrap_or(None)
    }

    /// Runs `call` on the transport. The transport may be the user's code, so a panic is caught and
    /// turned into an error, as an I/O error is.
    fn ask_transport<T>(
        &mut self,
        call: impl FnOnce(&mut dyn Transport) -> io::Result<T>,
    ) -> Result<T> {
        let transport = self.transport.as_deref_mut().ok_or_else(closed)?;
        let outcome = catch_unwind(AssertUnwindSafe(|| call(transport)))
            .map_err(|_| Error::backend("the transport has panicked"))?;
        outcome.map_err(|cause| {
            Error::backend(format!("the transport has failed: {cause}")).with_source(cause)
        })
    }

    /// Closes the fabric and drops the transport. Status packets that are still queued are lost.
    pub fn close(&mut self) {
        if let Some(packets) = self.packets.take() {
            packets.close();
        }
        self.outbox.clear();
        let transport = self.transport.take();
        // The transport's `Drop` is the user's code. If it panics, there is no call left that could
        // report it.
        _ = catch_unwind(AssertUnwindSafe(|| drop(transport)));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.close();
    }
}

/// The error for any use of a network that has been closed.
pub fn closed() -> Error {
    Error::backend("this rank has left the world")
}
