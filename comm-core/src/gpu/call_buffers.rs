//! Which stream a call uses, and how its buffers are ordered with that stream.

use super::{DeviceBuffer, DeviceStream, Stream};
use crate::base::{Error, Result};
use crate::wait::Wait;

/// The buffers of a call that are on a GPU.
pub(crate) struct CallBuffers<'a> {
    pub buffers: Vec<DeviceBuffer<'a>>,
    /// The stream that was given to `on_stream`, if one was.
    given: Option<DeviceStream>,
}

impl<'a> CallBuffers<'a> {
    pub fn new<'b>(
        given: Option<&Stream>,
        buffers: impl IntoIterator<Item = &'b DeviceBuffer<'a>>,
    ) -> Result<Self>
    where
        'a: 'b,
    {
        let given = given.map(Stream::checked).transpose()?;
        Ok(Self { buffers: buffers.into_iter().cloned().collect(), given })
    }

    /// The given stream, or else the first buffer's own.
    fn first_stream(&self) -> Option<DeviceStream> {
        self.given.clone().or_else(|| Some(self.buffers.first()?.own_stream(None)))
    }

    /// The stream of the call. Fails unless it and the buffers are all on one GPU.
    pub fn stream(&self) -> Result<DeviceStream> {
        let stream = self.first_stream().ok_or_else(|| Error::backend("no buffer is on a GPU"))?;
        let device = stream.gpu().device();
        let mut others = self.buffers.iter().map(|buffer| buffer.gpu().device());
        let Some(other) = others.find(|&other| other != device) else { return Ok(stream) };
        let first = if self.given.is_some() { "the stream" } else { "another" };
        Err(Error::invalid(format!("a buffer is on {other}, but {first} is on {device}")))
    }

    /// Makes `stream` wait for the buffers' earlier uses.
    pub fn acquire(&self, stream: &DeviceStream) -> Result<()> {
        self.buffers.iter().try_for_each(|buffer| buffer.acquire(stream, self.given.as_ref()))
    }

    /// Makes the buffers' later uses wait for what is on `stream` now.
    pub fn release(&self, stream: &DeviceStream) -> Result<()> {
        self.buffers.iter().try_for_each(|buffer| buffer.release(stream, self.given.as_ref()))
    }

    /// Waits until no stream is using the buffers, so that the host can copy them at any time.
    pub fn wait_until_idle(&self, wait: &Wait<'_>) -> Result<()> {
        let stream = self.first_stream().filter(|_| !self.buffers.is_empty());
        stream.map_or(Ok(()), |stream| self.acquire(&stream).and_then(|()| stream.drain(wait)))
    }
}
