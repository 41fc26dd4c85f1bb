//! One send or receive: as the user describes it, and with its buffer lent.

use std::borrow::Cow;
use std::fmt;

use crate::base::{DType, Result};
use crate::buffer::{Buffer, BufferMut, Input, Layout, Output, Source, Target};
use crate::gpu::{DeviceBuffer, Handoff};
use crate::record::{Options, Volume};

/// One send or receive of an [`exchange`](crate::Communicator::exchange).
pub struct Transfer<'a> {
    pub(crate) lent: Result<Lent<'a>>,
    /// `send to` or `recv from`, for `Debug`.
    verb: &'static str,
    peer: usize,
}

impl<'a> Transfer<'a> {
    /// Sends `input` to rank `dst`.
    pub fn send(input: &'a (impl Buffer + ?Sized), dst: usize) -> Self {
        Self { lent: Lent::send(input, dst), verb: "send to", peer: dst }
    }

    /// Receives into `out` from rank `src`.
    pub fn recv(out: &'a mut (impl BufferMut + ?Sized), src: usize) -> Self {
        Self { lent: Lent::recv(out, Some(src)), verb: "recv from", peer: src }
    }
}

impl fmt::Debug for Transfer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} rank {}", self.verb, self.peer)
    }
}

/// A transfer whose buffer has been lent, with its peer. A receive with no source takes a message
/// from any rank.
pub(crate) enum Lent<'a> {
    Send(Input<'a>, usize),
    Recv(Output<'a>, Option<usize>),
    RecvTensor(Option<usize>),
    /// As `RecvTensor`, for a message of [`OpaqueByte`]s only. A message of more than `limit` bytes
    /// is discarded.
    RecvOpaque {
        src: usize,
        limit: usize,
    },
}

/// A byte of a message that only the library reads. Its element type differs from that of `u8`, so
/// a user's message of ordinary bytes does not match.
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

    /// Whether this value must be kept until the transfer ends, because it owns memory that the
    /// transfer uses or has work to do when dropped. Neither is true of a plain slice of host
    /// memory.
    #[inline]
    fn must_be_kept(&self) -> bool {
        let owns_shape = |layout: &Layout<'_>| matches!(layout.shape, Some(Cow::Owned(_)));
        match self {
            Self::Send(input, _) => {
                !matches!(input.memory, Source::Host(_)) || owns_shape(&input.layout)
            }
            Self::Recv(output, _) => {
                !matches!(output.memory, Target::Host(_))
                    || output.layout.dtype == DType::Bool
                    || owns_shape(&output.layout)
            }
            Self::RecvTensor(_) | Self::RecvOpaque { .. } => false,
        }
    }
}

/// The transfers of a nonblocking call. `One` saves an allocation for a call with a single
/// transfer.
pub(crate) enum LentList<'a> {
    One(Lent<'a>),
    Many(Vec<Lent<'a>>),
}

impl<'a> LentList<'a> {
    #[inline]
    pub fn as_mut_slice(&mut self) -> &mut [Lent<'a>] {
        match self {
            Self::One(transfer) => std::slice::from_mut(transfer),
            Self::Many(transfers) => transfers,
        }
    }

    /// Moves the transfers out, and leaves this list empty.
    pub(super) fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Many(Vec::new()))
    }

    /// Whether the list must be kept until its call has ended.
    #[inline]
    pub(super) fn must_be_kept(&self) -> bool {
        match self {
            Self::One(transfer) => transfer.must_be_kept(),
            Self::Many(transfers) => transfers.iter().any(Lent::must_be_kept),
        }
    }
}

/// Orders a call's work on a GPU before the later work of the thread that waits for the call.
#[inline]
pub(super) fn handoff(options: &Options, transfers: &[Lent<'_>]) -> Handoff {
    Handoff::of(options.stream.as_ref(), transfers.iter().filter_map(Lent::on_device))
}

/// The size of a call, for the flight recorder and the metrics. `elements` describes the first send
/// or, with no sends, the first receive. `bytes` is the total sent or the total received, whichever
/// is larger.
#[inline]
pub(crate) fn volume(transfers: &[Lent<'_>]) -> Volume {
    let mut sent = 0usize;
    let mut received = 0usize;
    for transfer in transfers {
        match transfer {
            Lent::Send(input, _) => sent = sent.saturating_add(input.layout.bytes()),
            Lent::Recv(output, _) => received = received.saturating_add(output.layout.bytes()),
            Lent::RecvTensor(_) | Lent::RecvOpaque { .. } => {}
        }
    }
    let first = transfers.iter().find(|transfer| transfer.is_send()).or(transfers.first());
    let elements = first.and_then(Lent::layout).map(|layout| (layout.dtype, layout.count));
    Volume { elements, bytes: sent.max(received) }
}
