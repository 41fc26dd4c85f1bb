//! One send or receive: as the user describes it, and with its buffer lent.

use std::fmt;

use crate::base::Result;
use crate::buffer::{Buffer, BufferMut, Input, Layout, Output};
use crate::gpu::{DeviceBuffer, Handoff};
use crate::record::{Options, Volume};

/// One send or receive of an [`exchange`](crate::Communicator::exchange).
pub struct Transfer<'a> {
    pub(crate) lent: Result<Lent<'a>>,
    name: (&'static str, usize),
}

impl<'a> Transfer<'a> {
    /// Sends `input` to rank `dst`.
    pub fn send(input: &'a (impl Buffer + ?Sized), dst: usize) -> Self {
        Self { lent: Lent::send(input, dst), name: ("send to", dst) }
    }

    /// Receives into `out` from rank `src`.
    pub fn recv(out: &'a mut (impl BufferMut + ?Sized), src: usize) -> Self {
        Self { lent: Lent::recv(out, Some(src)), name: ("recv from", src) }
    }
}

impl fmt::Debug for Transfer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} rank {}", self.name.0, self.name.1)
    }
}

/// A receive with no source takes a message from any rank.
pub(crate) enum Lent<'a> {
    Send(Input<'a>, usize),
    Recv(Output<'a>, Option<usize>),
    RecvTensor(Option<usize>),
    /// As `RecvTensor`, for a message of [`OpaqueByte`]s only. It discards one that is longer than `limit`.
    RecvOpaque {
        src: usize,
        limit: usize,
    },
}

/// A byte of a message that only the library reads. It is a struct, so ordinary bytes are not taken for it.
pub type OpaqueByte = [u8; 1];

impl<'a> Lent<'a> {
    #[inline]
    pub fn send(input: &'a (impl Buffer + ?Sized), dst: usize) -> Result<Self> {
        Ok(Self::Send(input.lend()?, dst))
    }

    #[inline]
    pub fn recv(out: &'a mut (impl BufferMut + ?Sized), src: Option<usize>) -> Result<Self> {
        Ok(Self::Recv(out.lend_mut()?, src))
    }

    #[inline]
    pub fn peer(&self) -> Option<usize> {
        match *self {
            Self::Send(_, dst) => Some(dst),
            Self::Recv(_, src) | Self::RecvTensor(src) => src,
            Self::RecvOpaque { src, .. } => Some(src),
        }
    }

    #[inline]
    pub fn is_send(&self) -> bool {
        matches!(self, Self::Send(..))
    }

    #[inline]
    pub fn layout(&self) -> Option<&Layout<'a>> {
        match self {
            Self::Send(input, _) => Some(&input.layout),
            Self::Recv(output, _) => Some(&output.layout),
            Self::RecvTensor(_) | Self::RecvOpaque { .. } => None,
        }
    }

    #[inline]
    pub fn on_device(&self) -> Option<&DeviceBuffer<'a>> {
        match self {
            Self::Send(input, _) => input.on_device(),
            Self::Recv(output, _) => output.on_device(),
            Self::RecvTensor(_) | Self::RecvOpaque { .. } => None,
        }
    }
}

/// What orders a call with these `transfers` before the later work of the thread that waits for it.
#[inline]
pub(crate) fn handoff(options: &Options, transfers: &[Lent<'_>]) -> Handoff {
    Handoff::of(options.stream.as_ref(), transfers.iter().filter_map(Lent::on_device))
}

/// The elements of the first send or else the first receive, and the larger of the two directions' bytes.
#[inline]
pub(crate) fn volume(transfers: &[Lent<'_>]) -> Volume {
    let (mut sent, mut received) = (0usize, 0usize);
    for transfer in transfers {
        match transfer {
            Lent::Send(input, _) => sent = sent.saturating_add(input.layout.bytes()),
            Lent::Recv(output, _) => received = received.saturating_add(output.layout.bytes()),
            Lent::RecvTensor(_) | Lent::RecvOpaque { .. } => {}
        }
    }
    let first = transfers.iter().find(|it| it.is_send()).or(transfers.first());
    let elements = first.and_then(Lent::layout).map(|layout| (layout.dtype, layout.count));
    Volume { elements, bytes: sent.max(received) }
}
