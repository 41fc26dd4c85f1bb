//! A collective's input and output, each of which may be in host memory or on a GPU.

use super::Buffers;
use crate::buffer::{Readable, Writable};
use crate::gpu::DeviceBuffer;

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

    /// The length of the input or of the output, whichever is longer.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.output.readable().len().max(self.source().len())
    }

    /// The buffers that are on a GPU, the output first.
    pub fn on_device(&self) -> impl Iterator<Item = &DeviceBuffer<'_>> {
        let output = self.output.readable().device();
        let input = self.input.and_then(Readable::device);
        output.into_iter().chain(input)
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
