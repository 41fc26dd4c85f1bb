//! Carries packets on a [`Fabric`], in buffers that it owns.
//!
//! A receive is posted only for a packet that a probe has found, and names its sender. So a sender
//! that stops in the middle of a packet holds up no other, and no receive ever has to be cancelled.
//! It also avoids a fault of MPICH 5.0, in which a late receive from any rank never ends.

use std::collections::{BTreeMap, VecDeque};

use comm_core::{Error, Result};

use super::pool::Pool;
use super::{Fabric, MAX_PACKET_BYTES, RequestId, Tag};

/// How many packets to one peer may be unfinished.
const SENDS_IN_FLIGHT: usize = 8;

/// A request, and the buffer that the fabric is using for it. Nothing else touches the buffer
/// meanwhile.
struct InFlight {
    request: RequestId,
    buffer: Vec<u8>,
}

/// Sends and receives packets on a fabric. It must be [closed](Self::close) and not just dropped,
/// because the fabric may still be using its buffers.
pub struct FabricPackets {
    pub fabric: Box<dyn Fabric>,
    /// The unfinished sends to each peer, oldest first.
    sends: BTreeMap<usize, VecDeque<InFlight>>,
    /// The peers that may have an unfinished send.
    sending_to: Vec<usize>,
    /// The unfinished receives and their senders, oldest first.
    receives: VecDeque<(usize, InFlight)>,
}

impl FabricPackets {
    pub fn new(fabric: Box<dyn Fabric>) -> Self {
        Self { fabric, sends: BTreeMap::new(), sending_to: Vec::new(), receives: VecDeque::new() }
    }

    /// Frees the sends to `peer` that have ended, and returns true if another may start.
    pub fn has_room(&mut self, peer: usize, pool: &mut Pool) -> Result<bool> {
        Ok(self.finish_sends(peer, pool)? < SENDS_IN_FLIGHT)
    }

    /// Frees the sends to `peer` that have ended, and returns true if none is left.
    pub fn is_flushed(&mut self, peer: usize, pool: &mut Pool) -> Result<bool> {
        Ok(self.finish_sends(peer, pool)? == 0)
    }

    pub fn send(&mut self, peer: usize, buffer: Vec<u8>) -> Result<()> {
        // SAFETY: the buffer's bytes are on the heap, and stay in `sends` until the request has
        // ended.
        let request = unsafe { self.fabric.start_send(peer, Tag::Packet, &buffer) }?;
        self.keep(peer, InFlight { request, buffer });
        Ok(())
    }

    /// Sends the last packet for `peer`. See [`Fabric::start_last_send`].
    pub fn send_last(&mut self, peer: usize, buffer: Vec<u8>) -> Result<()> {
        // SAFETY: the buffer's bytes are on the heap, and stay in `sends` until the request has
        // ended.
        let request = unsafe { self.fabric.start_last_send(peer, &buffer) }?;
        self.keep(peer, InFlight { request, buffer });
        Ok(())
    }

    /// Stores a started send, which keeps its buffer alive until the send has ended.
    fn keep(&mut self, peer: usize, send: InFlight) {
        self.sends.entry(peer).or_default().push_back(send);
        if !self.sending_to.contains(&peer) {
            self.sending_to.push(peer);
        }
    }

    /// Returns to `pool` the buffers of the sends to `peer` that have ended, oldest first. It stops
    /// at the first unfinished send. Returns how many sends are left.
    fn finish_sends(&mut self, peer: usize, pool: &mut Pool) -> Result<usize> {
        let Some(sends) = self.sends.get_mut(&peer) else { return Ok(0) };
        while let Some(oldest) = sends.front() {
            if !self.fabric.test(oldest.request)? {
                return Ok(sends.len());
            }
            if let Some(ended) = sends.pop_front() {
                pool.give_back(ended.buffer);
            }
        }
        self.sending_to.retain(|&other| other != peer);
        Ok(0)
    }

    /// Frees the sends that have ended, to all peers.
    pub fn finish_all_sends(&mut self, pool: &mut Pool) -> Result<()> {
        for peer in self.sending_to.clone() {
            self.finish_sends(peer, pool)?;
        }
        Ok(())
    }

    /// Returns the next complete packet and its sender. If no started receive has ended, it probes
    /// for one more packet and starts to receive that, which may complete at once.
    pub fn try_recv(&mut self, pool: &mut Pool) -> Result<Option<(usize, Vec<u8>)>> {
        if let Some(packet) = self.take_received()? {
            return Ok(Some(packet));
        }
        let Some((peer, len)) = self.fabric.probe()? else { return Ok(None) };
        if len > MAX_PACKET_BYTES {
            let cause = format!("rank {peer} of the world sent a packet of {len} bytes");
            return Err(Error::backend(cause));
        }
        let mut buffer = pool.take(len);
        // SAFETY: the buffer's bytes are on the heap, and stay in `receives` until the request has
        // ended.
        let request = unsafe { self.fabric.start_recv(peer, Tag::Packet, &mut buffer) }?;
        self.receives.push_back((peer, InFlight { request, buffer }));
        self.take_received()
    }

    /// Returns a packet whose receive has ended, with its sender. It never overtakes an earlier
    /// packet from the same sender.
    fn take_received(&mut self) -> Result<Option<(usize, Vec<u8>)>> {
        for index in 0..self.receives.len() {
            let (peer, receive) = &self.receives[index];
            // Test only each sender's oldest receive.
            let is_oldest = self.receives.range(..index).all(|(other, _)| other != peer);
            if is_oldest && self.fabric.test(receive.request)? {
                return Ok(self.receives.remove(index).map(|(peer, ended)| (peer, ended.buffer)));
            }
        }
        Ok(None)
    }

    /// Closes the fabric, and hands it the buffers of all unfinished requests, which it may still
    /// be using.
    pub fn close(self) {
        let sends = self.sends.into_values().flatten();
        let receives = self.receives.into_iter().map(|(_, receive)| receive);
        self.fabric.close(sends.chain(receives).map(|unfinished| unfinished.buffer).collect());
    }
}
