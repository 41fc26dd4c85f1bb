//! Messages of bytes that only the library reads. The receiver sets a limit on their length.

use super::interface::Communicator;
use super::messages::no_message;
use crate::base::Result;
use crate::buffer::Tensor;
use crate::message::{Lent, OpaqueByte, Outcome};
use crate::record::Operation;

/// A message that [`recv_opaque`] has taken.
pub struct Opaque {
    len: usize,
    kept: Option<Tensor>,
}

impl Opaque {
    /// The length that was sent.
    pub fn sent_len(&self) -> usize {
        self.len
    }

    /// The bytes, unless they were over the limit.
    pub fn bytes(&self) -> Option<&[u8]> {
        let bytes: &[OpaqueByte] = self.kept.as_ref()?.as_slice().ok()?;
        Some(bytes.as_flattened())
    }
}

/// Sends `bytes` as one message.
pub fn send_opaque(comm: &impl Communicator, bytes: &[u8], dst: usize) -> Result<()> {
    comm.send(bytemuck::cast_slice::<u8, OpaqueByte>(bytes), dst)
}

/// Receives what [`send_opaque`] has sent. A message of more than `limit` bytes is discarded as it
/// arrives, so it takes no memory and its sender goes on. Any other kind of message gives a
/// `Mismatch`, and stays for the next receive.
pub fn recv_opaque(comm: &impl Communicator, src: usize, limit: usize) -> Result<Opaque> {
    let handle = comm.handle();
    let intent = handle.message_intent(Operation::Recv, Some(src), None);
    let mut outcome = Outcome::default();
    handle.transfer(&intent, Ok(&mut [Lent::RecvOpaque { src, limit }]), &mut outcome)?;
    if let Some(len) = outcome.discarded() {
        return Ok(Opaque { len, kept: None });
    }
    let tensor = outcome.take_tensor().ok_or_else(no_message)?;
    Ok(Opaque { len: tensor.layout().bytes(), kept: Some(tensor) })
}
