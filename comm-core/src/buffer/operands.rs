//! A call's memory, which may be the host's or a GPU's.

use std::ops::Range;

use crate::backend::Buffers;
#[cfg(feature = "cuda")]
use crate::base::Result;
#[cfg(feature = "cuda")]
use crate::gpu::Lent;

#[derive(Clone, Copy)]
pub(crate) enum Readable<'a> {
    Host(&'a [u8]),
    #[cfg(feature = "cuda")]
    Device(&'a Lent<'a>),
}

pub(crate) enum Writable<'a> {
    Host(&'a mut [u8]),
    #[cfg(feature = "cuda")]
    Device(&'a Lent<'a>),
}

impl<'a> Readable<'a> {
    #[inline]
    pub fn len(self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            #[cfg(feature = "cuda")]
            Self::Device(lent) => lent.span.len(),
        }
    }

    #[inline]
    pub fn host(self) -> Option<&'a [u8]> {
        match self {
            Self::Host(bytes) => Some(bytes),
            #[cfg(feature = "cuda")]
            Self::Device(_) => None,
        }
    }

    #[cfg(feature = "cuda")]
    #[inline]
    pub fn device(self) -> Option<&'a Lent<'a>> {
        if let Self::Device(lent) = self { Some(lent) } else { None }
    }

    /// Fills `to` from `at`. No stream may be writing there.
    #[cfg(feature = "cuda")]
    pub fn read(self, at: usize, to: &mut [u8]) -> Result<()> {
        let range = at..at + to.len();
        match self {
            Self::Host(bytes) => to.copy_from_slice(&bytes[range]),
            Self::Device(lent) => lent.gpu.download(to, lent.span.slice(range))?,
        }
        Ok(())
    }
}

impl Writable<'_> {
    #[inline]
    pub fn readable(&self) -> Readable<'_> {
        match self {
            Self::Host(bytes) => Readable::Host(bytes),
            #[cfg(feature = "cuda")]
            Self::Device(lent) => Readable::Device(lent),
        }
    }

    #[inline]
    pub fn host(&mut self) -> Option<&mut [u8]> {
        match self {
            Self::Host(bytes) => Some(bytes),
            #[cfg(feature = "cuda")]
            Self::Device(_) => None,
        }
    }

    /// Copies to the first of each pair of `rows` from the second, or returns false if either buffer is
    /// on a GPU.
    pub fn copy_on_host(&mut self, from: Readable<'_>, rows: &[(Rows, Rows)]) -> bool {
        let (Some(to), Some(from)) = (self.host(), from.host()) else { return false };
        for (target, source) in rows {
            for index in 0..source.count {
                to[target.row(index)].copy_from_slice(&from[source.row(index)]);
            }
        }
        true
    }

    /// Writes `from` at `at`. No stream may be using that memory.
    #[cfg(feature = "cuda")]
    pub fn write(&mut self, at: usize, from: &[u8]) -> Result<()> {
        let range = at..at + from.len();
        match self {
            Self::Host(bytes) => bytes[range].copy_from_slice(from),
            Self::Device(lent) => lent.gpu.upload(lent.span.slice(range), from)?,
        }
        Ok(())
    }
}

/// `count` runs of `len` bytes, each `pitch` bytes after the last, from `start`.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub start: usize,
    pub pitch: usize,
    pub len: usize,
    pub count: usize,
}

impl Rows {
    pub fn row(self, index: usize) -> Range<usize> {
        let start = self.start + index * self.pitch;
        start..start + self.len
    }
}

/// As [`Buffers`], wherever the memory is.
pub(crate) struct Operands<'a> {
    pub input: Option<Readable<'a>>,
    pub output: Writable<'a>,
}

impl<'a> Operands<'a> {
    #[inline]
    pub fn in_place(data: Writable<'a>) -> Self {
        Self { input: None, output: data }
    }

    #[inline]
    pub fn apart(output: Writable<'a>, input: Readable<'a>) -> Self {
        Self { input: Some(input), output }
    }

    /// The input or, in place, the output.
    #[inline]
    pub fn source(&self) -> Readable<'_> {
        self.input.unwrap_or(self.output.readable())
    }

    /// The buffers, if both are in host memory.
    #[inline]
    pub fn host(&mut self) -> Option<Buffers<'_>> {
        let input = match self.input {
            Some(input) => Some(input.host()?),
            None => None,
        };
        Some(Buffers { input, output: self.output.host()? })
    }
}

impl<'a> From<Buffers<'a>> for Operands<'a> {
    #[inline]
    fn from(buffers: Buffers<'a>) -> Self {
        Self { input: buffers.input.map(Readable::Host), output: Writable::Host(buffers.output) }
    }
}
