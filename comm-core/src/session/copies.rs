//! Allocations and copies that a call makes within its own rank.

use super::Session;
use crate::base::Result;
use crate::buffer::{Input, Output, Placement};
use crate::gpu::Rows;

impl Session<'_> {
    /// Where a result that is made from `input` goes.
    pub(super) fn placement_like(&self, input: &Input<'_>) -> Result<Placement> {
        let Some(buffer) = input.on_device() else { return Ok(Placement::Host) };
        Ok(Placement::on(&self.on_gpu([buffer])?.stream()?))
    }

    /// Copies to the first of each pair of `rows` from the second.
    pub(super) fn copy_rows(
        &mut self,
        to: &mut Output<'_>,
        from: &Input<'_>,
        rows: &[(Rows, Rows)],
    ) -> Result<()> {
        let (mut to, from, given) =
            (to.memory.bytes(), from.memory.bytes(), self.options.stream.as_ref());
        if let Some(stream) = to.copy_rows(from, rows, given, self.wait)? {
            self.state.copies.retain(|copy| !copy.has_passed().unwrap_or(false));
            self.state.copies.push(stream.mark()?);
        }
        Ok(())
    }
}
