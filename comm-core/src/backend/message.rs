//! Point-to-point messages: the user's [`Transfer`], and the two cursors that a backend drives.
//!
//! A message is an envelope, then its bytes in segments of the backend's choosing. A backend always
//! takes a message whole: one that does not match its receive goes to a tensor that the session
//! keeps for the next receive, so a mismatch never leaves the sender waiting.

use std::fmt;

use super::envelope;
use crate::base::{Error, Result};
use crate::buffer::{
    Buffer, BufferMut, Input, Layout, Output, Placement, Readable, Tensor, Writable,
};
use crate::gpu::{Bounce, Gpu, Span};

/// One send or receive of an [`exchange`](crate::Communicator::exchange).
pub struct Transfer<'a>(pub(crate) Direction<'a>);

pub(crate) enum Direction<'a> {
    Send(Result<Input<'a>>, usize),
    Recv(Result<Output<'a>>, usize),
}

impl<'a> Transfer<'a> {
    /// Sends `input` to rank `dst`.
    pub fn send(input: &'a (impl Buffer + ?Sized), dst: usize) -> Self {
        Self(Direction::Send(input.lend(), dst))
    }

    /// Receives into `out` from rank `src`.
    pub fn recv(out: &'a mut (impl BufferMut + ?Sized), src: usize) -> Self {
        Self(Direction::Recv(out.lend_mut(), src))
    }
}

impl fmt::Debug for Transfer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Direction::Send(_, dst) => write!(f, "send to rank {dst}"),
            Direction::Recv(_, src) => write!(f, "recv from rank {src}"),
        }
    }
}

/// A message on its way out.
pub struct Outgoing<'a> {
    peer: usize,
    pub(crate) input: Input<'a>,
    /// The bytes sent, once the envelope has been.
    sent: Option<usize>,
    pinned: Option<Box<Bounce>>,
}

impl<'a> Outgoing<'a> {
    #[inline]
    pub(crate) fn new(input: Input<'a>, peer: usize) -> Self {
        Self { peer, input, sent: None, pinned: None }
    }

    /// The receiver, which is never this rank.
    #[inline]
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// The envelope's length, a multiple of 8; or 0 once it has been written.
    #[inline]
    pub fn envelope_len(&self) -> usize {
        if self.sent.is_some() { 0 } else { envelope::encoded_len(&self.input.layout) }
    }

    /// Writes the envelope to the start of `to`.
    #[inline]
    pub fn open(&mut self, to: &mut [u8]) {
        self.describe(to);
        self.sent = Some(0);
    }

    /// As [`open`](Self::open), but the envelope still counts as unsent.
    #[inline]
    pub fn describe(&self, to: &mut [u8]) {
        envelope::encode(&self.input.layout, self.input.on_device().is_some(), to);
    }

    /// The whole message, if it is on a GPU.
    pub fn on_device(&self) -> Option<Span<'_>> {
        self.input.on_device().map(|buffer| buffer.span())
    }

    /// The length of the whole message, without its envelope.
    #[inline]
    pub fn total(&self) -> usize {
        self.input.layout.bytes()
    }

    /// The bytes still to send.
    #[inline]
    pub fn remaining(&self) -> usize {
        self.total() - self.sent.unwrap_or(0)
    }

    /// The next `len` bytes, at most [`MAX_SEGMENT_BYTES`](crate::base::limits::MAX_SEGMENT_BYTES). They
    /// stay in place until [`advance`](Self::advance).
    #[inline]
    pub fn segment(&mut self, len: usize) -> Result<&[u8]> {
        let at = self.sent.unwrap_or(0);
        match self.input.memory.bytes() {
            Readable::Host(bytes) => Ok(&bytes[at..][..len]),
            Readable::Device(buffer) => {
                self.pinned.get_or_insert_default().read(buffer.gpu(), buffer.span(), at, len)
            }
        }
    }

    /// Marks `len` more bytes as sent.
    #[inline]
    pub fn advance(&mut self, len: usize) {
        self.sent = Some(self.sent.unwrap_or(0) + len);
    }

    /// Whether the envelope and every byte have been sent.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.sent == Some(self.total())
    }
}

/// A message that has arrived but that no receive has taken.
pub(crate) struct Held {
    /// As sent: unlike `tensor`, it may have no shape.
    pub layout: Layout<'static>,
    pub tensor: Tensor,
}

/// A message on its way in.
pub struct Incoming<'a> {
    peer: usize,
    /// `None` takes whatever comes.
    pub(crate) output: Option<Output<'a>>,
    /// Where the message goes if not to `output`.
    pub(crate) held: Option<Box<Held>>,
    /// The bytes received and the total, once the envelope has been read.
    progress: Option<(usize, usize)>,
    /// Receives a segment of `held`'s bools, since a peer may send bytes other than 0 and 1.
    bools: Vec<u8>,
    /// Where `held` goes if it comes from a GPU.
    pub(crate) place: Placement,
    pinned: Option<Box<Bounce>>,
}

impl<'a> Incoming<'a> {
    #[inline]
    pub(crate) fn new(output: Option<Output<'a>>, peer: usize) -> Self {
        let (held, progress, bools, pinned) = Default::default();
        Self { peer, output, held, progress, bools, place: Placement::Host, pinned }
    }

    /// The sender, which is never this rank.
    #[inline]
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// Whether the envelope has been read.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.progress.is_some()
    }

    /// Reads the envelope at the start of a peer's `bytes`, and returns its length.
    #[inline]
    pub fn open(&mut self, bytes: &[u8]) -> Result<usize> {
        if let Some(Output { layout, .. }) = &self.output
            && let Some(len) = envelope::matches(bytes, layout)
        {
            self.progress = Some((0, layout.bytes()));
            return Ok(len);
        }
        self.hold(bytes).map_err(|cause| {
            Error::backend(format!("cannot take rank {}'s message: {cause}", self.peer))
        })
    }

    fn hold(&mut self, bytes: &[u8]) -> Result<usize> {
        let layout = envelope::decode(bytes)?;
        let place = if envelope::is_on_gpu(bytes) { &self.place } else { &Placement::Host };
        let tensor = envelope::allocate(layout.dtype, layout.dims(), place)?;
        let len = envelope::encoded_len(&layout);
        self.progress = Some((0, layout.bytes()));
        self.held = Some(Box::new(Held { layout, tensor }));
        Ok(len)
    }

    /// The bytes still to receive, once the envelope has been read.
    #[inline]
    pub fn remaining(&self) -> usize {
        self.progress.map_or(0, |(received, total)| total - received)
    }

    /// Room for the next `len` bytes, at most
    /// [`MAX_SEGMENT_BYTES`](crate::base::limits::MAX_SEGMENT_BYTES). It stays in place until
    /// [`advance`](Self::advance). Fails if the message has fewer left.
    #[inline]
    pub fn segment(&mut self, len: usize) -> Result<&mut [u8]> {
        let at = self.progress.map_or(0, |(received, _)| received);
        if len > self.remaining() {
            return Err(Error::backend(format!("rank {} sent more than it announced", self.peer)));
        }
        if let Some((gpu, span)) = device_target(&self.held, &self.output) {
            return self.pinned.get_or_insert_default().room(gpu, span, len);
        }
        Ok(match (&mut self.held, &mut self.output) {
            (Some(held), _) => match held.tensor.plain_bytes_mut() {
                Some(bytes) => &mut bytes[at..at + len],
                None => {
                    self.bools.resize(len, 0);
                    &mut self.bools
                }
            },
            (None, Some(output)) => match output.memory.bytes() {
                Writable::Host(bytes) => &mut bytes[at..at + len],
                Writable::Device(_) => &mut [],
            },
            (None, None) => &mut [],
        })
    }

    /// Marks the last [`segment`](Self::segment), of `len` bytes, as filled.
    #[inline]
    pub fn advance(&mut self, len: usize) -> Result<()> {
        let Some((received, _)) = &mut self.progress else { return Ok(()) };
        if let Some(held) = &mut self.held
            && !self.bools.is_empty()
        {
            let flags = &mut held.tensor.as_mut_slice::<bool>()?[*received..];
            flags.iter_mut().zip(self.bools.drain(..)).for_each(|(flag, byte)| *flag = byte != 0);
        }
        if let Some(pinned) = &mut self.pinned
            && let Some((gpu, span)) = device_target(&self.held, &self.output)
        {
            pinned.filled(gpu, span, len)?;
        }
        *received += len;
        Ok(())
    }

    /// Takes the next segment from `bytes`.
    #[inline]
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.segment(bytes.len())?.copy_from_slice(bytes);
        self.advance(bytes.len())
    }

    /// Whether the envelope and every byte have been received.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.is_open() && self.remaining() == 0
    }

    /// Whether a message from a GPU would stay on one.
    pub fn takes_device_memory(&self) -> bool {
        self.output.as_ref().is_none_or(|output| output.on_device().is_some())
    }

    /// Where the whole message goes, if its envelope has been read and that is on a GPU.
    pub fn on_device(&self) -> Option<Span<'_>> {
        device_target(&self.held, &self.output).map(|(_, span)| span)
    }

    /// Marks the whole message as received, by work that is queued on the call's stream.
    pub fn mark_queued(&mut self) {
        self.progress = self.progress.map(|(_, total)| (total, total));
    }
}

#[inline]
fn device_target<'a>(
    held: &'a Option<Box<Held>>,
    output: &'a Option<Output<'_>>,
) -> Option<(&'static Gpu, Span<'a>)> {
    match held {
        Some(held) => held.tensor.device_memory().map(|memory| (memory.gpu(), memory.span())),
        None => output.as_ref()?.on_device().map(|buffer| (buffer.gpu(), buffer.span())),
    }
}
