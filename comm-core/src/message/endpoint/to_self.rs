//! Messages from a rank to itself. The data is copied at once, so only a synchronous send waits.

use super::frame::{Header, Route};
use super::ledger::{Endpoint, Ledger};
use super::matching::Line;
use super::request::{RequestId, Stage};
use super::table::Small;
use super::unexpected::{Arrival, Data, MessageId, Unexpected};
use crate::backend::envelope;
use crate::base::{Error, Result, Settings};
use crate::buffer::{Buffer, Readable};
use crate::gpu::{CallBuffers, Rows};
use crate::message::transfer::Lent;
use crate::wait::Wait;

pub(super) fn nothing_from_self() -> Error {
    Error::invalid("this rank receives from itself, but has sent itself nothing")
}

impl Endpoint {
    /// Fails if a blocking call would wait for ever on a message with its own rank. That is so if
    /// it receives more from itself than it sends or has sent, or if it sends to itself
    /// synchronously more than there are receives to match.
    pub fn check_transfers_with_self(&self, header: Header, transfers: &[Lent<'_>]) -> Result<()> {
        let ledger = &self.ledger;
        let with_self = || transfers.iter().filter(|transfer| ledger.is_self(transfer.peer()));
        let sends = with_self().filter(|transfer| transfer.is_send()).count();
        let receives = with_self().count() - sends;
        let tag = header.tag();
        let waiting = ledger.waiting.line(tag, ledger.rank).take(receives).count();
        if receives > waiting + sends {
            return Err(nothing_from_self());
        }
        if header.is_synchronous {
            let posted = |source| ledger.posted.iter(&ledger.requests, Line { tag, source });
            let posted = posted(Some(Small::new(ledger.rank))).chain(posted(None));
            // Each send needs a receive: either one posted earlier, or one of this call's that no
            // waiting message will take.
            if sends > posted.take(sends).count() + (receives - waiting) {
                return Err(Error::invalid(
                    "this rank sends to itself synchronously, but has started no receive",
                ));
            }
        }
        Ok(())
    }
}

impl Ledger {
    /// Whether `peer` can only be this rank. `None` means any rank, which is this rank only in a
    /// communicator of size 1.
    #[inline]
    pub(super) fn is_self(&self, peer: Option<usize>) -> bool {
        peer.map_or(self.pairs.len() == 1, |peer| peer == self.rank)
    }

    /// Copies the data of a send to this rank, and treats the copy as a message that has arrived.
    /// The send then ends, unless it is synchronous and so must wait for a receive to take the
    /// copy.
    pub(super) fn send_to_self(&mut self, id: RequestId) -> Result<()> {
        let source = self.rank;
        let header = self.call_of(id).header;
        let buffer = self.requests[id].cursor.buffer()?;
        let layout = buffer.layout();
        let total = buffer.len();
        let mut envelope = vec![0; envelope::encoded_len(&layout)];
        envelope::encode(&layout, buffer.on_device().is_some(), &mut envelope);
        let stream = self.terms_of(id).options.stream.as_ref();
        let data = match Data::copy_of(buffer.readable()?, &layout, stream) {
            Ok(data) => data,
            Err(error) => {
                self.fail(id, error);
                return Ok(());
            }
        };

        let order = self.next_arrival();
        let found = self.find_receive(Arrival { source, header, envelope: &envelope, order });
        let message = self.unexpected.insert(Unexpected {
            source,
            header,
            envelope,
            order,
            route: Route::Eager,
            number: order,
            total,
            data,
            refused_by: found.refused_by,
            is_returned: false,
        });
        self.assign(message, found.receive);
        if header.is_synchronous {
            self.requests[id].stage = Stage::Offered(order);
            self.pair(source).outbound.offered.insert(order, id);
        } else {
            self.complete(id);
        }
        Ok(())
    }

    /// Called when a receive has taken a message from this rank itself. Ends the message's send, if
    /// the send is synchronous and so has been waiting.
    pub(super) fn end_send_to_self(&mut self, number: u64) {
        if let Some(send) = self.pair(self.rank).outbound.offered.remove(&number) {
            self.complete(send);
        }
    }

    /// Ends a receive with a message that is on this rank's GPU. Returns false if the host would
    /// have to wait for a stream first.
    pub(super) fn copy_from_device(&mut self, id: RequestId, message: MessageId) -> Result<bool> {
        let is_copied = self.requests[id].cursor.discards() || self.try_copy(id, message)?;
        if is_copied {
            self.complete(id);
        }
        Ok(is_copied)
    }

    /// Copies a message that is held on a GPU into its receive's buffer. If both are on one GPU,
    /// the copy is queued on a stream. Otherwise it goes through the host, which must wait until
    /// both buffers are ready: this returns false until they are.
    fn try_copy(&mut self, id: RequestId, message: MessageId) -> Result<bool> {
        let is_ready = self.is_ready(id)?;
        let Data::Device { tensor, copied } = &self.unexpected[message].data else {
            return Ok(false);
        };
        let input = tensor.lend()?;
        let from = input.memory.bytes();
        let request = &mut self.requests[id];
        let given_stream = self.terms[self.calls[request.call].terms].options.stream.as_ref();
        let len = request.cursor.total();
        let mut to = request.cursor.buffer_mut()?.writable()?;

        if let (Readable::Device(target), Readable::Device(source)) = (to.readable(), from)
            && CallBuffers::new(given_stream, [target, source])?.stream().is_ok()
        {
            // Within one GPU the copy is only queued, so `copy_rows` never uses its `Wait`.
            let unused = Wait::new(&"recv", self.rank, &Settings::default());
            let all = Rows { start: 0, pitch: len, len, count: 1 };
            let stream = to.copy_rows(from, &[(all, all)], given_stream, &unused)?;
            // Forget the earlier copies that have finished, and keep this one for `synchronize`.
            // A copy whose status cannot be read may still be running, so it stays too.
            self.copies.retain(|copy| !copy.has_passed().unwrap_or(false));
            if let Some(stream) = stream {
                self.copies.push(stream.mark()?);
            }
            return Ok(true);
        }
        if !is_ready || !copied.has_passed()? {
            return Ok(false);
        }
        if let Some(dependencies) = from.device().and_then(|source| source.dependencies()) {
            // Fail rather than deliver data that came from failed GPU work.
            dependencies.verify()?;
        }
        to.copy_through_host(from, [(0..len, 0..len)])?;
        Ok(true)
    }
}
