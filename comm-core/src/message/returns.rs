//! Gives back the messages of a started call whose handle has been dropped.
//!
//! Such a call keeps a [`Receipt`] for each message that it matches. What a drop does to one of its receives
//! depends on how far that has got:
//!
//! | the receive | what happens |
//! |---|---|
//! | has not matched | it is withdrawn |
//! | has matched a message that the endpoint still holds | it lets go, and the message returns to its line |
//! | is filling its buffer, or has | a stand-in returns at once, and gets a copy of the buffer when the call ends |
//!
//! A message returns to the place that it was given when it arrived. So messages keep their order, in whichever
//! order their receives are dropped.

use super::endpoint::State;
use super::frame::Route;
use super::own::copy_of;
use super::request::{Arrival, Data, Stage, Unexpected};
use super::{CallId, Endpoint, Header};
use crate::base::Result;
use crate::buffer::Input;
use crate::gpu::Stream;

/// All that is needed to put a message back, except its data.
pub(crate) struct Receipt {
    /// The position of its receive among the call's transfers.
    pub position: usize,
    /// That receive, for as long as the endpoint has the call.
    request: usize,
    stream: Option<Stream>,
    source: usize,
    header: Header,
    envelope: Vec<u8>,
    place: u64,
    total: usize,
    /// The unexpected message that is waiting for the data, once there is one.
    stand_in: Option<usize>,
}

/// A message with its data, on its way back.
pub(crate) struct Returned {
    receipt: Receipt,
    data: Data,
}

impl Receipt {
    /// Copies the `buffer` that the message has filled.
    pub fn with_data(self, buffer: &Input<'_>) -> Result<Returned> {
        let data = copy_of(buffer, self.stream.as_ref())?;
        Ok(Returned { receipt: self, data })
    }
}

impl Endpoint {
    /// Takes a call's messages away from it, as the table above says. Its sends go on. Returns false if the call
    /// has been given out already, and its receipts with it.
    pub fn disown(&mut self, id: CallId) -> Result<bool> {
        self.state.orphans.remove(&id);
        if self.state.call(id).is_none() {
            return Ok(false);
        }
        if self.check_usable().is_ok() {
            self.state.disown(id.index);
            self.serve_waiting_receives()?;
        }
        Ok(true)
    }

    /// Puts back the messages of a call that has ended.
    pub fn put_back(&mut self, mut messages: Vec<Returned>) -> Result<()> {
        // An endpoint that has failed has no lines, and some of the buffers may not have been filled.
        if self.check_usable().is_err() {
            return Ok(());
        }
        messages.sort_unstable_by_key(|message| message.receipt.place);
        for Returned { receipt, data } in messages {
            let index = receipt.stand_in.unwrap_or_else(|| self.state.add_stand_in(&receipt));
            self.state.unexpected[index].data = data;
        }
        self.serve_waiting_receives()
    }

    /// A receive that was posted earlier may have matched a message that has just returned.
    fn serve_waiting_receives(&mut self) -> Result<()> {
        if !self.state.deferred.is_empty() {
            self.poll()?;
        }
        Ok(())
    }
}

impl State {
    /// Notes that the receive `id` has matched `message`.
    pub(super) fn add_receipt(&mut self, id: usize, message: Arrival<'_>) {
        let request = &self.requests[id];
        let call = &mut self.calls[request.call];
        call.outcome.receipts.push(Receipt {
            position: request.position,
            request: id,
            stream: call.options.stream.clone(),
            source: message.source,
            header: message.header,
            envelope: message.envelope.to_vec(),
            place: message.place,
            total: request.total,
            stand_in: None,
        });
    }

    fn disown(&mut self, index: usize) {
        let was_running = self.calls[index].unfinished > 0;
        // These go first, or they would match the messages that return.
        let mut next = self.calls[index].last;
        while let Some(id) = next {
            next = self.requests[id].earlier;
            if let Stage::Posted(_) = self.requests[id].stage {
                self.complete(id);
            }
        }
        let mut receipts = std::mem::take(&mut self.calls[index].outcome.receipts);
        receipts.sort_unstable_by_key(|receipt| receipt.place);
        for mut receipt in receipts {
            if let Stage::Matched(message) = self.requests[receipt.request].stage {
                self.deferred.retain(|&id| id != receipt.request);
                self.complete(receipt.request);
                self.unexpected[message].envelope = receipt.envelope;
                self.return_to_line(message);
            } else {
                receipt.stand_in = Some(self.add_stand_in(&receipt));
                self.calls[index].outcome.receipts.push(receipt);
            }
        }
        let call = &mut self.calls[index];
        call.outcome.is_cancelled |= was_running && call.unfinished == 0 && !call.has_sends;
    }

    fn add_stand_in(&mut self, receipt: &Receipt) -> usize {
        let index = self.unexpected.insert(Unexpected {
            source: receipt.source,
            header: receipt.header,
            envelope: receipt.envelope.clone(),
            place: receipt.place,
            route: Route::Eager,
            number: 0,
            total: receipt.total,
            data: Data::WithDroppedReceive,
            refused_by: None,
            is_returned: true,
        });
        self.return_to_line(index);
        index
    }

    /// Gives a message to the earliest receive that it fits, or else puts it in its line.
    fn return_to_line(&mut self, index: usize) {
        let envelope = std::mem::take(&mut self.unexpected[index].envelope);
        let Unexpected { source, header, place, .. } = self.unexpected[index];
        let (receive, refused_by) =
            self.find_receive(Arrival { source, header, envelope: &envelope, place });
        self.unexpected[index].envelope = envelope;
        self.unexpected[index].refused_by = refused_by;
        self.assign(index, receive);
    }
}
