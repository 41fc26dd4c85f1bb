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
    /// Fails if a blocking call with these transfers would wait for its own thread.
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
    /// Whether `peer`, where `None` is any rank, can only be this rank.
    #[inline]
    pub(super) fn is_self(&self, peer: Option<usize>) -> bool {
        peer.map_or(self.pairs.len() == 1, |peer| peer == self.rank)
    }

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

    /// A receive has taken this rank's own message. Ends its send, if that has been waiting.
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
            // Within one GPU the copy is only queued, so nothing waits.
            let unused = Wait::new(&"recv", self.rank, &Settings::default());
            let all = Rows { start: 0, pitch: len, len, count: 1 };
            let stream = to.copy_rows(from, &[(all, all)], given_stream, &unused)?;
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
            dependencies.verify()?;
        }
        to.copy_through_host(from, [(0..len, 0..len)])?;
        Ok(true)
    }
}
