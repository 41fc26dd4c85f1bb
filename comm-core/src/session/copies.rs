//! Allocations and copies that a call makes within its own rank.

use super::Session;
use crate::base::Result;
use crate::buffer::{Input, Output, Placement};
use crate::gpu::Rows;

impl Session<'_> {
    /// Where to allocate a result that is computed from `input`: in host memory if `input` is
    /// there, and otherwise on the call's GPU stream.
    pub(super) fn placement_like(&self, input: &Input<'_>) -> Result<Placement> {
        let Some(buffer) = input.on_device() else { return Ok(Placement::Host) };
        Ok(Placement::on(&self.on_gpu([buffer])?.stream()?))
    }

    /// Makes strided copies from one buffer to another. Each pair in `rows` is (the rows of `to`,
    /// the rows of `from`).
    ///
    /// On a GPU the copy may only be queued when this returns. The communicator then keeps an event
    /// that marks the end of the copy, for `synchronize` to wait for.
    pub(super) fn copy_rows(
        &mut self,
        to: &mut Output<'_>,
        from: &Input<'_>,
        rows: &[(Rows, Rows)],
    ) -> Result<()> {
        let given = self.options.stream.as_ref();
        let queued_on = to.memory.bytes().copy_rows(from.memory.bytes(), rows, given, self.wait)?;
        if let Some(stream) = queued_on {
            // Forget the earlier copies that have ended. A copy whose query fails stays in the
            // list, because it is not known to have ended.
            self.state.copies.retain(|copy| !copy.has_passed().unwrap_or(false));
            self.state.copies.push(stream.mark()?);
        }
        Ok(())
    }
}
