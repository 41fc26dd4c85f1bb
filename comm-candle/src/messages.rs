//! Messages of candle's tensors.

use candle_core::{Result, Tensor};
use comm_api::Communicator;

use crate::Comm;
use crate::error::Wrap;
use crate::storage::{Output, prepare, read, write};

/// A message carries its dtype and shape. What arrives is outside any graph: a pipeline sends its
/// gradients back itself.
impl Comm {
    /// Sends `input` to `dst`. This may block until `dst` receives. So two ranks that both send
    /// before they receive must use [`start_send`](Self::start_send) or
    /// [`send_recv`](Self::send_recv).
    pub fn send(&self, input: &Tensor, dst: usize) -> Result<()> {
        read(&prepare(input)?, |view| self.on(input.device()).send(view, dst).wrap())
    }

    /// Receives `src`'s next message with this [tag](Self::tagged).
    pub fn recv(&self, src: usize) -> Result<Tensor> {
        self.received(self.on(self.device()).recv_tensor(src)?)
    }

    /// Receives the earliest message from any rank, and returns its sender too.
    pub fn recv_any(&self) -> Result<(Tensor, usize)> {
        let (tensor, sender) = self.on(self.device()).recv_tensor_any()?;
        Ok((self.received(tensor)?, sender))
    }

    /// Overwrites `out`, which must be contiguous, with `src`'s next message. A message that does
    /// not match `out` is left for the next receive.
    pub fn recv_in_place(&self, out: &Tensor, src: usize) -> Result<()> {
        write(out, |view| self.on(out.device()).recv(view, src).wrap())?
    }

    /// Receives a tensor of `input`'s dtype and shape from `src`, while it sends `input` to `dst`.
    pub fn send_recv(&self, src: usize, input: &Tensor, dst: usize) -> Result<Tensor> {
        let comm = self.on(input.device());
        let sent = prepare(input)?;
        let mut output = Output::zeros(input.dims(), input.dtype(), input.device())?;
        output.write(|out| read(&sent, |view| comm.send_recv(out, src, view, dst).wrap()))?;
        output.without_gradient("send_recv", input)
    }
}
