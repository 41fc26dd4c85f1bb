//! A message that has reached this rank, and that no receive has taken yet.

use super::frame::{Header, Route};
use super::table::Id;
use crate::base::Result;
use crate::buffer::{Layout, Readable, Tensor, zeroed};
use crate::gpu::{DeviceMemory, Event, Stream};

pub(super) type MessageId = Id<Unexpected>;

/// What decides which receive a message goes to.
#[derive(Clone, Copy)]
pub(super) struct Arrival<'a> {
    pub source: usize,
    pub header: Header,
    /// The encoded dtype and shape.
    pub envelope: &'a [u8],
    /// The message's position in the order of arrival at this rank, over all senders.
    pub order: u64,
}

pub(super) struct Unexpected {
    pub source: usize,
    pub header: Header,
    /// The encoded dtype and shape. It is empty if a receive matched the message on arrival.
    pub envelope: Vec<u8>,
    /// As in [`Arrival`].
    pub order: u64,
    pub route: Route,
    /// The message's number among those from its sender, by which control frames refer to it.
    pub number: u64,
    /// The message's length in bytes.
    pub total: usize,
    pub data: Data,
    /// The serial number of the last call with a receive that this message did not fit. That call's
    /// later receives must not take the message, or the call would get its messages out of order.
    pub refused_by: Option<u64>,
    /// Whether a dropped receive has put this message back. Its share of the sender's window has
    /// then been freed already.
    pub is_returned: bool,
}

impl Unexpected {
    /// False if a receive that matches this message must still wait for the sender to send data.
    pub fn is_here(&self) -> bool {
        match self.data {
            Data::WithSender => false,
            Data::Host { filled, .. } => filled == self.total,
            // For `WithDroppedReceive`, it is the dropped receive that waits for the sender.
            Data::WithDroppedReceive | Data::Device { .. } => true,
        }
    }

    /// How many bytes of the sender's window this message takes up.
    pub fn eager_bytes(&self) -> usize {
        if self.route == Route::Eager { self.total } else { 0 }
    }
}

/// Where an unexpected message's data is.
pub(super) enum Data {
    WithSender,
    /// In a dropped receive's buffer, or on its way there.
    WithDroppedReceive,
    /// In this rank's memory. The first `filled` bytes have come.
    Host {
        bytes: Vec<u8>,
        filled: usize,
    },
    /// On this rank's GPU, once the event `copied` has passed.
    Device {
        tensor: Box<Tensor>,
        copied: Event,
    },
}

impl Data {
    /// Room for a message of `total` bytes that is on its way.
    pub fn empty(total: usize) -> Result<Self> {
        Ok(Self::Host { bytes: zeroed(total)?, filled: 0 })
    }

    /// A copy of a buffer, on the same device. `stream` is the stream that the user gave to
    /// `on_stream`, if any.
    pub fn copy_of(memory: Readable<'_>, layout: &Layout, stream: Option<&Stream>) -> Result<Self> {
        match memory {
            Readable::Host(original) => {
                let mut bytes = zeroed(original.len())?;
                bytes.copy_from_slice(original);
                Ok(Self::Host { bytes, filled: original.len() })
            }
            Readable::Device(original) => {
                let stream = stream.map(Stream::checked).transpose()?;
                let copy = DeviceMemory::copy_of(original, stream.as_ref())?;
                let copied = original.own_stream(stream.as_ref()).mark()?;
                let tensor = Box::new(Tensor::on_device(layout.dtype, layout.dims(), copy));
                Ok(Self::Device { tensor, copied })
            }
        }
    }
}
