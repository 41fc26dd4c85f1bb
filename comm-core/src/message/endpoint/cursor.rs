//! How far a send or a receive has got in its buffer. A cursor hands out the next piece as host
//! memory, even if the buffer is on a GPU.

use super::borrowed::{Borrowed, no_buffer};
use crate::base::Result;
use crate::buffer::{Readable, Writable};
use crate::gpu::{Bounce, DeviceBuffer};
use crate::record::Volume;

/// Where a message's data comes from or goes to.
pub(super) enum Backing {
    Buffer(Borrowed),
    /// The receive has no buffer yet. When it matches, it allocates a tensor and becomes `Buffer`.
    NewTensor,
    /// As `NewTensor`, for opaque bytes only. A message that is over `limit` gets a `Sink`.
    NewOpaque {
        limit: usize,
    },
    /// The message is discarded. Each piece is received into `piece`, over the previous piece.
    Sink {
        total: usize,
        piece: Vec<u8>,
    },
}

pub(super) struct Cursor {
    pub backing: Backing,
    /// The bytes that have been sent or received.
    pub moved: usize,
    /// The pinned memory through which a GPU's bytes pass.
    bounce: Option<Box<Bounce>>,
}

impl Cursor {
    #[inline(always)]
    pub fn new(backing: Backing) -> Self {
        Self { backing, moved: 0, bounce: None }
    }

    #[inline(always)]
    pub fn buffer(&self) -> Result<&Borrowed> {
        if let Backing::Buffer(buffer) = &self.backing { Ok(buffer) } else { Err(no_buffer()) }
    }

    #[inline(always)]
    pub fn buffer_mut(&mut self) -> Result<&mut Borrowed> {
        if let Backing::Buffer(buffer) = &mut self.backing { Ok(buffer) } else { Err(no_buffer()) }
    }

    #[inline(always)]
    pub fn is_send(&self) -> bool {
        matches!(&self.backing, Backing::Buffer(buffer) if buffer.is_input())
    }

    #[inline]
    pub fn discards(&self) -> bool {
        matches!(self.backing, Backing::Sink { .. })
    }

    #[inline(always)]
    pub fn on_device(&self) -> Option<&DeviceBuffer<'_>> {
        if let Backing::Buffer(buffer) = &self.backing { buffer.on_device() } else { None }
    }

    /// The message's length in bytes, or 0 while that is unknown.
    #[inline(always)]
    pub fn total(&self) -> usize {
        match &self.backing {
            Backing::Buffer(buffer) => buffer.len(),
            Backing::Sink { total, .. } => *total,
            Backing::NewTensor | Backing::NewOpaque { .. } => 0,
        }
    }

    #[inline(always)]
    pub fn left(&self) -> usize {
        self.total() - self.moved
    }

    #[inline]
    pub fn volume(&self) -> Volume {
        if let Backing::Buffer(buffer) = &self.backing {
            buffer.volume()
        } else {
            Volume::default()
        }
    }

    /// Gives up the buffer, so that its owner may use it again.
    #[inline]
    pub fn release(&mut self) {
        if let Backing::Buffer(buffer) = &mut self.backing {
            buffer.release();
        }
    }

    /// The next `len` bytes of a send. The bytes stay valid until the next call of this function.
    #[inline(always)]
    pub fn next_bytes(&mut self, len: usize) -> Result<&[u8]> {
        let Backing::Buffer(buffer) = &self.backing else { return Err(no_buffer()) };
        match buffer.readable()? {
            Readable::Host(bytes) => Ok(&bytes[self.moved..][..len]),
            Readable::Device(_) if len == 0 => Ok(&[]),
            Readable::Device(buffer) => {
                let bounce = self.bounce.get_or_insert_default();
                bounce.read(buffer.gpu(), buffer.span(), self.moved, len)
            }
        }
    }

    /// Room for the next `len` bytes of a receive. The memory stays valid until
    /// [`filled`](Self::filled) is called.
    #[inline(always)]
    pub fn next_room(&mut self, len: usize) -> Result<&mut [u8]> {
        let buffer = match &mut self.backing {
            Backing::Buffer(buffer) => buffer,
            Backing::Sink { piece, .. } => {
                piece.resize(len, 0);
                return Ok(piece);
            }
            Backing::NewTensor | Backing::NewOpaque { .. } => return Err(no_buffer()),
        };
        match buffer.writable()? {
            Writable::Host(bytes) => Ok(&mut bytes[self.moved..][..len]),
            Writable::Device(_) if len == 0 => Ok(&mut []),
            Writable::Device(buffer) => {
                self.bounce.get_or_insert_default().room(buffer.gpu(), buffer.span(), len)
            }
        }
    }

    /// Notes that the `len` bytes from `next_room` have been written. If the buffer is on a GPU,
    /// they are copied there.
    #[inline(always)]
    pub fn filled(&mut self, len: usize) -> Result<()> {
        self.moved += len;
        if let Some(bounce) = &mut self.bounce
            && let Backing::Buffer(buffer) = &self.backing
            && let Some(target) = buffer.on_device()
        {
            bounce.filled(target.gpu(), target.span(), len)?;
        }
        Ok(())
    }
}
