//! How exiting ranks find out that their unmatched sends and receives will never match.
//!
//! An exiting rank sends `Closing` to each peer that it waits for, after the headers of all its
//! messages. A peer that is exiting too answers with its own `Closing`, and then with `Closed`
//! after all its clear-to-sends. When a rank reads `Closing`, its unmatched receives from that peer
//! can never match. When it reads `Closed`, the same is true of its unmatched sends.

use super::frame::Control;
use super::ledger::{Endpoint, Ledger};
use super::pair::Notice;

impl Endpoint {
    pub fn is_closing(&self) -> bool {
        self.ledger.is_closing
    }

    /// Notes that this rank is exiting, and will make no more calls. It tells the peers that it
    /// waits for, and the peers that have said that they are exiting too.
    pub fn close(&mut self) {
        self.ledger.is_closing = true;
        let ledger = &self.ledger;
        let mut peers: Vec<usize> =
            ledger.others().filter(|&peer| ledger.is_exiting(peer)).collect();
        peers.extend(self.awaited_by_any());
        for peer in peers {
            self.meet(peer);
            self.ledger.close_pair(peer);
        }
    }
}

impl Ledger {
    /// Whether `peer`, which may be this rank, will send no more headers because it is exiting.
    pub(super) fn is_exiting(&self, peer: usize) -> bool {
        if peer == self.rank {
            return self.is_closing;
        }
        self.pairs[peer].as_ref().is_some_and(|pair| pair.inbound.is_closing)
    }

    /// Whether `peer`, which may be this rank, will match no more of this rank's messages.
    pub(super) fn has_closed(&self, peer: usize) -> bool {
        if peer == self.rank {
            return self.is_closing && self.deferred.is_empty();
        }
        self.pairs[peer].as_ref().is_some_and(|pair| pair.inbound.is_closed)
    }

    pub(super) fn note_peer_closing(&mut self, peer: usize) {
        self.pair(peer).inbound.is_closing = true;
        if self.is_closing {
            self.close_pair(peer);
        }
    }

    /// Schedules `Closing` for `peer`, and also `Closed` if the peer is exiting too.
    fn close_pair(&mut self, peer: usize) {
        let pair = self.pair(peer);
        pair.outbound.closing.make_due();
        if pair.inbound.is_closing {
            pair.outbound.closed.make_due();
        }
        self.activate(peer);
    }

    /// Queues `Closing` and `Closed` for `peer`, if they are due. `Closing` must wait until all
    /// headers have gone, and `Closed` until no receive can still answer an offer.
    #[cold]
    pub(super) fn queue_notices(&mut self, peer: usize) {
        let has_cleared_all = self.deferred.is_empty() && self.ballots.is_empty();
        let outbound = &mut self.pair(peer).outbound;
        if outbound.closing == Notice::Due && outbound.queued.is_empty() {
            outbound.closing = Notice::Sent;
            outbound.control.push_back(Control::Closing);
        }
        if outbound.closed == Notice::Due && has_cleared_all {
            outbound.closed = Notice::Sent;
            outbound.control.push_back(Control::Closed);
        }
    }
}
