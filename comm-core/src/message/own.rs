//! Messages from a rank to itself. They are copied at once, so such a send never waits.

use super::endpoint::State;
use super::frame::Route;
use super::request::{Arrival, Data, Unexpected, writable};
use crate::backend::envelope;
use crate::base::{Result, Settings};
use crate::buffer::{Buffer, Input, Readable, Tensor, zeroed};
use crate::gpu::{CallBuffers, Dependencies, DeviceBuffer, DeviceMemory, Rows, Stream};
use crate::wait::Wait;

pub(super) fn copy_of(input: &Input<'_>, given: Option<&Stream>) -> Result<Data> {
    Ok(match input.memory.bytes() {
        Readable::Host(bytes) => {
            let mut copy = zeroed(bytes.len())?;
            copy.copy_from_slice(bytes);
            Data::Host(copy, bytes.len())
        }
        Readable::Device(buffer) => {
            let given = given.map(Stream::checked).transpose()?;
            let memory = DeviceMemory::copy_of(buffer, given.as_ref())?;
            let copied = buffer.own_stream(given.as_ref()).mark()?;
            Data::Device(Tensor::on_device(input.layout.dtype, input.layout.dims(), memory), copied)
        }
    })
}

impl State {
    pub(super) fn send_to_self(&mut self, id: usize) -> Result<()> {
        let (request, source) = (&self.requests[id], self.rank);
        let (input, total, call) = (request.input()?, request.total, &self.calls[request.call]);
        let mut envelope = vec![0; envelope::encoded_len(&input.layout)];
        envelope::encode(&input.layout, input.on_device().is_some(), &mut envelope);
        let header = call.header;
        match copy_of(input, call.options.stream.as_ref()) {
            Ok(data) => {
                let place = self.matching.next_place();
                let (receive, refused_by) =
                    self.find_receive(Arrival { source, header, envelope: &envelope, place });
                let index = self.unexpected.insert(Unexpected {
                    source,
                    header,
                    envelope,
                    place,
                    route: Route::Eager,
                    number: 0,
                    total,
                    data,
                    refused_by,
                    is_returned: false,
                });
                self.assign(index, receive);
                self.complete(id);
            }
            Err(error) => self.fail(id, error),
        }
        Ok(())
    }

    /// Copies a message on a GPU to its receive, unless the host would have to wait for a stream.
    pub(super) fn copy_from_self(
        &mut self,
        id: usize,
        index: usize,
        is_ready: bool,
    ) -> Result<bool> {
        let Data::Device(tensor, copied) = &self.unexpected[index].data else { return Ok(false) };
        let (request, input) = (&mut self.requests[id], tensor.lend()?);
        let (given, len) = (self.calls[request.call].options.stream.as_ref(), request.total);
        let (mut to, from) = (writable(&mut request.transfer)?, input.memory.bytes());
        let both: Vec<_> = [to.readable(), from].into_iter().filter_map(Readable::device).collect();
        if both.len() == 2 && CallBuffers::new(given, both)?.stream().is_ok() {
            let all = Rows { start: 0, pitch: len, len, count: 1 };
            // Within one GPU the copy is only queued.
            let unused = Wait::new(&"recv", self.rank, &Settings::default());
            let stream = to.copy_rows(from, &[(all, all)], given, &unused)?;
            self.copies.retain(|copy| !copy.has_passed().unwrap_or(false));
            self.copies.extend(stream.map(|stream| stream.mark()).transpose()?);
            return Ok(true);
        } else if !(is_ready && copied.has_passed()?) {
            return Ok(false);
        }
        from.device().and_then(DeviceBuffer::dependencies).map_or(Ok(()), Dependencies::verify)?;
        to.copy_through_host(from, [(0..len, 0..len)]).map(|()| true)
    }
}
