//! An owned copy of any buffer, for operations that return a new tensor.

use super::{Communicator, Handle};
use crate::base::Result;
use crate::buffer::{Buffer, BufferMut, Input, Output, Readable, Tensor};
use crate::gpu::{DeviceMemory, Stream};

/// A copy of a buffer on the same device. In a call, the copy matches the same shapes as the
/// original does.
///
/// If the copy could not be made, the error comes from the call that is given the snapshot. So this
/// rank still takes part in that call's comparison of arguments, and its peers fail at once too.
#[derive(Debug)]
pub struct Snapshot {
    /// The copy. It has one dimension if the original buffer had no shape.
    pub copy: Result<Tensor>,
    has_shape: bool,
}

impl Snapshot {
    /// Copies `buffer`. On a GPU, the copy is ordered with other work as a call on `comm` would be.
    pub fn of(comm: &impl Communicator, buffer: &(impl Buffer + ?Sized)) -> Self {
        comm.handle().snapshot(buffer)
    }
}

impl Handle {
    pub(super) fn snapshot(&self, buffer: &(impl Buffer + ?Sized)) -> Snapshot {
        match buffer.lend() {
            Ok(input) => {
                Snapshot { copy: copy(&input, self), has_shape: input.layout.shape.is_some() }
            }
            Err(error) => Snapshot { copy: Err(error), has_shape: false },
        }
    }
}

fn copy(input: &Input<'_>, handle: &Handle) -> Result<Tensor> {
    let dtype = input.layout.dtype;
    let shape = input.layout.dims();
    match input.memory.bytes() {
        Readable::Host(bytes) => {
            let mut tensor = Tensor::zeroed(dtype, shape)?;
            tensor.lend_mut()?.memory.bytes().write(0, bytes)?;
            Ok(tensor)
        }
        Readable::Device(buffer) => {
            let given = handle.options.stream.as_ref().map(Stream::checked).transpose()?;
            let given = given.filter(|stream| stream.gpu().device() == buffer.gpu().device());
            let copy = DeviceMemory::copy_of(buffer, given.as_ref())?;
            Ok(Tensor::on_device(dtype, shape, copy))
        }
    }
}

impl Buffer for Snapshot {
    fn lend(&self) -> Result<Input<'_>> {
        let mut input = self.copy.as_ref().map_err(Clone::clone)?.lend()?;
        if !self.has_shape {
            input.layout.shape = None;
        }
        Ok(input)
    }

    fn stream_for_calls(&self) -> Option<Stream> {
        self.copy.as_ref().ok()?.stream_for_calls()
    }
}

impl BufferMut for Snapshot {
    fn lend_mut(&mut self) -> Result<Output<'_>> {
        let mut output = self.copy.as_mut().map_err(|error| error.clone())?.lend_mut()?;
        if !self.has_shape {
            output.layout.shape = None;
        }
        Ok(output)
    }
}
