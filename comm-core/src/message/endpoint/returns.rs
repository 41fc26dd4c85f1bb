//! Takes receives back: those that the user cancels, and those whose handle is dropped.
//!
//! Cancelling *withdraws* a receive that has not matched, and has no effect on a receive that has.
//! Dropping *disowns* a call, and must lose no message. So a call that may be dropped keeps a
//! [`Receipt`] for each message that it matches. A *stand-in* is a placeholder with no data yet,
//! which holds a message's place in its matching queue.
//!
//! | a disowned receive that | what happens |
//! |---|---|
//! | has not matched | it is withdrawn |
//! | has matched a message that the endpoint still holds | the message returns to its line |
//! | is filling its buffer, or has filled it | a stand-in returns to the line at once, and gets a copy of the buffer when the call ends |
//!
//! A message returns to the place that it had when it arrived. So messages keep their order, in
//! whichever order their receives are dropped.

use super::call::{CallId, Receipt};
use super::frame::Route;
use super::ledger::{Endpoint, Ledger};
use super::request::{CallIndex, RequestId, Stage};
use super::to_self::nothing_from_self;
use super::unexpected::{Arrival, Data, MessageId, Unexpected};
use crate::base::{Error, Result};
use crate::buffer::Input;

/// A message with its data, on its way back to its matching queue.
pub(crate) struct Returned {
    receipt: Receipt,
    data: Data,
}

impl Receipt {
    /// Copies the message's data out of `buffer`, the receive buffer that it has filled.
    pub fn with_data(self, buffer: &Input<'_>) -> Result<Returned> {
        let data = Data::copy_of(buffer.memory.bytes(), &buffer.layout, self.stream.as_ref())?;
        Ok(Returned { receipt: self, data })
    }
}

impl Endpoint {
    /// Withdraws a call if it is a single receive whose message has not come. Returns true if the
    /// call has ended, whether by this withdrawal or in any other way.
    pub fn cancel(&mut self, id: CallId) -> Result<bool> {
        if let Some(receive) = self.ledger.lone_posted_receive(id) {
            // A message that is already on the link counts as having come, so read the link first.
            self.drain(self.ledger.requests[receive].peer())?;
        }
        if self.has_ended(id) || self.ledger.lone_posted_receive(id).is_some() {
            // For a call that has ended, this only drops an error kept for `synchronize`.
            self.withdraw(id);
        }
        Ok(self.has_ended(id))
    }

    /// Ends all of a call's receives that have not matched.
    pub fn withdraw(&mut self, id: CallId) {
        self.forget_orphan(id);
        let is_lone = self.ledger.lone_posted_receive(id).is_some();
        if is_lone {
            let details = self.ledger.calls[id.index].details();
            details.is_withdrawn = true;
            details.is_cancelled = true;
        }
        for receive in self.ledger.posted_receives_of(id) {
            self.ledger.fail(receive, Error::invalid("a receive was cancelled"));
        }
    }

    /// Fails the call if it is a single unmatched receive whose sender can only be this rank. The
    /// calling thread is about to wait for the receive, and so will never send the message.
    #[inline]
    pub fn withdraw_if_from_self(&mut self, id: CallId) {
        if let Some(receive) = self.ledger.lone_posted_receive(id)
            && self.ledger.is_self(self.ledger.requests[receive].peer())
        {
            self.ledger.calls[id.index].details().is_withdrawn = true;
            self.ledger.fail(receive, nothing_from_self());
        }
    }

    /// Withdraws a dropped call's receives and puts back their messages, as the table in the
    /// module's comment says. The call's sends go on.
    pub fn disown(&mut self, id: CallId) -> Result<()> {
        self.forget_orphan(id);
        if self.check_usable().is_err() || self.ledger.call(id).is_none() {
            return Ok(());
        }
        let was_running = !self.has_ended(id);
        // End the unmatched receives first, or they would match the messages that are put back.
        for receive in self.ledger.posted_receives_of(id) {
            self.ledger.complete(receive);
        }
        self.ledger.return_messages_of(id.index);
        let call = &mut self.ledger.calls[id.index];
        if was_running && call.unfinished == 0 && !call.has_sends {
            call.details().is_cancelled = true;
        }
        self.serve_waiting_receives()
    }

    /// Puts back the messages of a disowned call that has ended. Each message's data goes into its
    /// stand-in, which is made now if `disown` has not made it.
    pub fn put_back(&mut self, mut messages: Vec<Returned>) -> Result<()> {
        // After a failure there are no lines, and some of the buffers may not have been filled.
        if self.check_usable().is_err() {
            return Ok(());
        }
        messages.sort_unstable_by_key(|message| message.receipt.order);
        for Returned { receipt, data } in messages {
            let stand_in = receipt.stand_in.unwrap_or_else(|| self.ledger.add_stand_in(&receipt));
            self.ledger.unexpected[stand_in].data = data;
        }
        self.serve_waiting_receives()
    }

    /// Delivers the messages that have just been put back to any receives that have matched them.
    fn serve_waiting_receives(&mut self) -> Result<()> {
        if !self.ledger.deferred.is_empty() {
            self.poll()?;
        }
        Ok(())
    }
}

impl Ledger {
    /// The call's request, if it has only one and that is a receive which has not matched.
    #[inline]
    pub(super) fn lone_posted_receive(&self, id: CallId) -> Option<RequestId> {
        let call = self.call(id)?;
        let last = call.last?;
        let request = &self.requests[last];
        (request.is_posted() && request.earlier.is_none() && !call.has_sends).then_some(last)
    }

    fn posted_receives_of(&self, id: CallId) -> Vec<RequestId> {
        let Some(call) = self.call(id) else { return Vec::new() };
        self.requests_of(call).filter(|&request| self.requests[request].is_posted()).collect()
    }

    /// Adds a receipt to the call of the receive `id`, for the message that the receive has
    /// matched.
    pub(super) fn add_receipt(&mut self, id: RequestId, arrival: Arrival<'_>) {
        let request = &self.requests[id];
        let receipt = Receipt {
            position: request.position.get(),
            request: id,
            stream: self.terms_of(id).options.stream.clone(),
            source: arrival.source,
            header: arrival.header,
            envelope: arrival.envelope.to_vec(),
            order: arrival.order,
            total: request.cursor.total(),
            stand_in: None,
        };
        let receipts = &mut self.call_of(id).details().receipts;
        if receipts.is_empty() {
            // Most calls have one receive, and `push` alone would make room for four.
            receipts.reserve_exact(1);
        }
        receipts.push(receipt);
    }

    /// Puts each message that a call has matched back in its matching queue. If the message's data
    /// is going or has gone into the call's buffer, a stand-in takes the place. The call then keeps
    /// the receipt, so that `put_back` can fill the stand-in when the call ends.
    fn return_messages_of(&mut self, index: CallIndex) {
        let mut receipts = std::mem::take(&mut self.calls[index].details().receipts);
        receipts.sort_unstable_by_key(|receipt| receipt.order);
        for mut receipt in receipts {
            if let Stage::Matched(message) = self.requests[receipt.request].stage {
                // The endpoint still holds the message, so the message itself can go back.
                self.deferred.retain(|&id| id != receipt.request);
                self.complete(receipt.request);
                self.unexpected[message].envelope = receipt.envelope;
                self.return_to_line(message);
            } else {
                receipt.stand_in = Some(self.add_stand_in(&receipt));
                self.calls[index].details().receipts.push(receipt);
            }
        }
    }

    /// Adds a message with no data yet, at the place in line that the receipt's message had.
    fn add_stand_in(&mut self, receipt: &Receipt) -> MessageId {
        let stand_in = self.unexpected.insert(Unexpected {
            source: receipt.source,
            header: receipt.header,
            envelope: receipt.envelope.clone(),
            order: receipt.order,
            route: Route::Eager,
            number: 0,
            total: receipt.total,
            data: Data::WithDroppedReceive,
            refused_by: None,
            is_returned: true,
        });
        self.return_to_line(stand_in);
        stand_in
    }

    /// Gives a message to the earliest receive that it fits, or else puts it in its matching queue.
    fn return_to_line(&mut self, id: MessageId) {
        let envelope = std::mem::take(&mut self.unexpected[id].envelope);
        let Unexpected { source, header, order, .. } = self.unexpected[id];
        let found = self.find_receive(Arrival { source, header, envelope: &envelope, order });
        self.unexpected[id].envelope = envelope;
        self.unexpected[id].refused_by = found.refused_by;
        self.assign(id, found.receive);
    }
}
