//! Checks that all ranks are in the backward pass of the same forward call.
//!
//! candle orders a backward pass by walking the graph. So if one rank's loss is `a + b` and another
//! rank's is `b + a`, their backward collectives run in different orders, and collectives with the
//! same shape would exchange the wrong gradients. Each forward call therefore takes a serial
//! number, which the ranks compare before the call's backward collective.

use candle_core::Result;
use comm_api::compose::next_serial;
use comm_api::{Communicator, Error, ErrorKind};

use crate::Comm;

/// The length of a call's description. A longer description is truncated, which keeps the serial
/// number at its start.
const BYTES: usize = 128;

/// A forward call's number, name and label, as text that is padded with spaces.
pub(crate) struct ForwardCall([u8; BYTES]);

impl ForwardCall {
    pub fn new(comm: &Comm, call: &str) -> Result<Self> {
        let mut text = format!("call {}, {call}", next_serial(comm.raw())? + 1);
        if let Some(label) = &comm.label {
            text += &format!(" {label:?}");
        }
        let length = text.floor_char_boundary(BYTES);
        let mut bytes = [b' '; BYTES];
        bytes[..length].copy_from_slice(&text.as_bytes()[..length]);
        Ok(Self(bytes))
    }

    /// Fails unless every rank is in the backward pass of this same call. The descriptions are in
    /// host memory, so on NCCL this does not wait for the GPU.
    pub fn check_pairing(&self, comm: &Comm) -> Result<()> {
        let mut all = vec![0u8; BYTES * comm.size()];
        comm.raw().labeled("backward pass").all_gather_base(&mut all, &self.0)?;
        let call_of = |rank: usize| all[rank * BYTES..][..BYTES].trim_ascii_end();
        let differing: Vec<_> =
            (1..comm.size()).filter(|&rank| call_of(rank) != call_of(0)).collect();
        let Some(&other) = differing.first() else { return Ok(()) };
        let cause = format!(
            "the ranks are in the backward passes of different forward calls: rank 0 in that of {}, and rank \
             {other} in that of {}. candle follows the graph's order, so every rank must track the same \
             inputs, and combine the results of these calls in the same order",
            String::from_utf8_lossy(call_of(0)),
            String::from_utf8_lossy(call_of(other)),
        );
        Err(Error::new(ErrorKind::Mismatch, cause).with_ranks(differing).into())
    }
}
