//! Broadcasts whose receivers learn the size: one round for the envelope (the data's dtype and
//! shape, and whether it is on a GPU), then one for the data.

use super::{SECOND_ROUND, Session};
use crate::backend::{Buffers, Operands, Pattern, envelope};
use crate::base::limits::MAX_ENVELOPE_BYTES;
use crate::base::{Device, ElementType, Error, Plain, Result};
use crate::buffer::{BufferMut, Layout, Output, Placement, Tensor, zeroed};
use crate::record::Signature;

impl Session<'_> {
    /// Returns the root's tensor on every rank. The root passes the tensor in `given`, and the
    /// tensor stays in `given` if the call fails.
    pub fn broadcast_tensor(&mut self, given: &mut Option<Tensor>, root: usize) -> Result<Tensor> {
        if self.rank != root {
            let (layout, on_gpu) = self.broadcast_envelope(None, None, root)?;
            let place = if on_gpu {
                self.shared.placement_of_gpu_data(self.options)
            } else {
                Placement::Host
            };
            let mut tensor = envelope::allocate_in_order(layout.dtype, layout.dims(), &place)?;
            self.broadcast_data(tensor.lend_mut()?, root)?;
            return Ok(tensor);
        }
        // This rank is the root.
        if let Some(tensor) = given {
            self.broadcast_envelope(Some((tensor.layout(), tensor.device())), None, root)?;
            self.broadcast_data(tensor.lend_mut()?, root)?;
        }
        given.take().ok_or_else(|| Error::invalid("the root passed `None`, not a tensor"))
    }

    /// Replaces `data` on every rank with the root's `data`. A rank whose `Vec` already has the
    /// right length receives in place. Any other rank receives into a new `Vec`, so that `data` is
    /// unchanged if the call fails.
    pub fn broadcast_vec<T: Plain>(&mut self, data: &mut Vec<T>, root: usize) -> Result<()> {
        let dtype = ElementType::of::<T>();
        let own = if self.rank == root {
            Some((Layout::new(dtype, data.len(), None), Device::Cpu))
        } else {
            None
        };
        let (layout, _on_gpu) = self.broadcast_envelope(own, Some(dtype), root)?;
        let count = layout.count;
        if count == data.len() {
            return self.broadcast_data(data.lend_mut()?, root);
        }
        envelope::check_negotiated(dtype, count)?;
        let mut received = zeroed::<T>(count)?;
        self.broadcast_data(received.lend_mut()?, root)?;
        *data = received;
        Ok(())
    }

    /// The first round, which broadcasts the envelope. Returns the layout of the root's data, and
    /// whether that data is on a GPU.
    ///
    /// The root passes its data's layout and device in `own`, and the other ranks pass `None`. If
    /// `dtype` is given, the ranks check that they all gave the same one.
    fn broadcast_envelope(
        &mut self,
        own: Option<(Layout<'_>, Device)>,
        dtype: Option<ElementType>,
        root: usize,
    ) -> Result<(Layout<'static>, bool)> {
        let mut bytes = [0; MAX_ENVELOPE_BYTES];
        if let Some((layout, device)) = own {
            envelope::encode(&layout, device != Device::Cpu, &mut bytes);
        }
        let signature = Signature { dtype, ..Signature::default() };
        self.round(signature, Pattern::Broadcast { root }, Buffers::in_place(&mut bytes))?;
        Ok((envelope::decode(&bytes)?, envelope::is_on_gpu(&bytes)))
    }

    /// The second round, which broadcasts the data.
    fn broadcast_data(&mut self, mut data: Output<'_>, root: usize) -> Result<()> {
        let signature = Signature { step: SECOND_ROUND, ..Signature::of(&data.layout) };
        self.round(signature, Pattern::Broadcast { root }, Operands::in_place(data.memory.bytes()))
    }
}
