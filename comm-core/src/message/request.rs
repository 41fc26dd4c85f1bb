//! One send or receive in flight, and a message that has arrived before its receive.

use std::sync::Arc;

use super::Lent;
use super::borrowed::Borrowed;
use super::direct::Job;
use super::frame::{Header, Route};
use super::matching::Key;
use crate::backend::Place;
use crate::base::{Error, Result};
use crate::buffer::{Input, Readable, Tensor, Writable};
use crate::gpu::{Bounce, Event};

pub(super) enum Stage {
    /// A send whose header has yet to go.
    Queued,
    /// A send that waits for its receive, with its number.
    Offered(u64),
    /// A receive that waits for its message.
    Posted(Key),
    /// A receive that waits for the rest of this unexpected message, or for its own buffer.
    Matched(usize),
    /// A receive that has failed, and takes in the message for the next one.
    Refused,
    /// The data is on its way.
    Moving,
    /// A receive between GPUs that waits for the sender's timestamp. Both ends may be whole.
    Proposed(Box<dyn Place>, bool),
    /// Another thread is to queue it on a GPU.
    Launching(Arc<Job>),
    Done,
}

pub(super) struct Request {
    pub call: usize,
    /// Its position among the call's transfers.
    pub position: usize,
    /// The call's request before this one.
    pub earlier: Option<usize>,
    pub is_send: bool,
    /// Whether the receiver reads this send's own buffer.
    pub is_lent: bool,
    /// `None` for a receive from any rank, until it has matched.
    pub peer: Option<usize>,
    pub stage: Stage,
    /// `None` once the request is done or launching.
    pub transfer: Option<Borrowed>,
    pub moved: usize,
    pub total: usize,
    bounce: Option<Box<Bounce>>,
    /// Set if the receive discards its message. Each piece goes here, over the one before.
    pub sink: Option<Vec<u8>>,
}

fn no_buffer() -> Error {
    Error::backend("a message has lost its buffer")
}

impl Request {
    pub fn new(call: usize, position: usize, earlier: Option<usize>, transfer: Borrowed) -> Self {
        let lent = transfer.get();
        let (is_send, peer) = (lent.is_send(), lent.peer());
        let total = lent.layout().map_or(0, |layout| layout.bytes());
        let (stage, transfer) = (Stage::Queued, Some(transfer));
        Self {
            call,
            position,
            earlier,
            is_send,
            is_lent: false,
            peer,
            stage,
            transfer,
            moved: 0,
            total,
            bounce: None,
            sink: None,
        }
    }

    pub fn lent(&self) -> Result<&Lent<'_>> {
        self.transfer.as_ref().map(Borrowed::get).ok_or_else(no_buffer)
    }

    pub fn input(&self) -> Result<&Input<'_>> {
        if let Lent::Send(input, _) = self.lent()? { Ok(input) } else { Err(no_buffer()) }
    }

    pub fn is_on_device(&self) -> bool {
        self.transfer.as_ref().is_some_and(|transfer| transfer.get().on_device().is_some())
    }

    pub fn left(&self) -> usize {
        self.total - self.moved
    }

    /// The next `len` bytes of a send. They stay in place until it is asked for others.
    #[inline]
    pub fn segment(&mut self, len: usize) -> Result<&[u8]> {
        let Some(Lent::Send(input, _)) = self.transfer.as_ref().map(Borrowed::get) else {
            return Err(no_buffer());
        };
        match input.memory.bytes() {
            _ if len == 0 => Ok(&[]),
            Readable::Host(bytes) => Ok(&bytes[self.moved..][..len]),
            Readable::Device(buffer) => {
                let bounce = self.bounce.get_or_insert_default();
                bounce.read(buffer.gpu(), buffer.span(), self.moved, len)
            }
        }
    }

    /// Room for the next `len` bytes of a receive. It stays in place until `filled`.
    #[inline]
    pub fn room(&mut self, len: usize) -> Result<&mut [u8]> {
        if let Some(sink) = &mut self.sink {
            sink.resize(len, 0);
            return Ok(sink);
        }
        match writable(&mut self.transfer)? {
            _ if len == 0 => Ok(&mut []),
            Writable::Host(bytes) => Ok(&mut bytes[self.moved..][..len]),
            Writable::Device(buffer) => {
                self.bounce.get_or_insert_default().room(buffer.gpu(), buffer.span(), len)
            }
        }
    }

    #[inline]
    pub fn filled(&mut self, len: usize) -> Result<()> {
        self.moved += len;
        if self.sink.is_some() {
            return Ok(());
        }
        match (&mut self.bounce, writable(&mut self.transfer)?) {
            (Some(bounce), Writable::Device(to)) => bounce.filled(to.gpu(), to.span(), len),
            _ => Ok(()),
        }
    }
}

/// A receive's memory.
#[inline]
pub(super) fn writable(transfer: &mut Option<Borrowed>) -> Result<Writable<'_>> {
    transfer.as_mut().and_then(Borrowed::writable).ok_or_else(no_buffer)
}

/// What decides which receive a message goes to.
#[derive(Clone, Copy)]
pub(super) struct Arrival<'a> {
    pub source: usize,
    pub header: Header,
    pub envelope: &'a [u8],
    /// Its place in the order in which messages have reached this rank.
    pub place: u64,
}

/// A message that no receive has taken.
pub(super) struct Unexpected {
    pub source: usize,
    pub header: Header,
    /// Empty if a receive had matched it as it came.
    pub envelope: Vec<u8>,
    /// As in its [`Arrival`].
    pub place: u64,
    pub route: Route,
    pub number: u64,
    pub total: usize,
    pub data: Data,
    /// The serial number of the last call that it did not fit. It fits none of that call's later receives.
    pub refused_by: Option<u64>,
    /// Whether a dropped receive has given it back. It then has no share of its sender's window.
    pub is_returned: bool,
}

pub(super) enum Data {
    WithSender,
    /// The data is in a dropped receive's buffer, or on its way there.
    WithDroppedReceive,
    /// With the number of bytes that have come.
    Host(Vec<u8>, usize),
    /// On this rank's GPU, with the end of the copy that makes it.
    Device(Tensor, Event),
}

impl Unexpected {
    /// False if a receive that has matched it still needs the sender. A dropped receive watches the sender itself.
    pub fn is_here(&self) -> bool {
        match self.data {
            Data::WithSender => false,
            Data::Host(_, filled) => filled == self.total,
            Data::WithDroppedReceive | Data::Device(..) => true,
        }
    }
}
