//! Allocations and copies that a call makes within its own rank.

use super::Session;
use crate::base::Result;
use crate::buffer::{Input, Output, Place, Rows};

impl Session<'_> {
    /// Where a result that is made from `input` goes.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub(super) fn beside(&self, input: &Input<'_>) -> Result<Place> {
        #[cfg(feature = "cuda")]
        if let Some(lent) = input.on_device() {
            return Ok(crate::gpu::Loan::new(Some(self.handle), [lent])?.stream()?.place());
        }
        Ok(Place::Host)
    }

    /// Copies between buffers of one length.
    pub(super) fn copy(&mut self, to: &mut Output<'_>, from: &Input<'_>) -> Result<()> {
        let len = from.layout.bytes();
        let all = Rows { start: 0, pitch: len, len, count: 1 };
        self.copy_rows(to, from, &[(all, all)])
    }

    /// Copies to the first of each pair of `rows` from the second.
    pub(super) fn copy_rows(
        &mut self,
        to: &mut Output<'_>,
        from: &Input<'_>,
        rows: &[(Rows, Rows)],
    ) -> Result<()> {
        let (mut to, from) = (to.memory.bytes(), from.memory.bytes());
        if !to.copy_on_host(from, rows) {
            #[cfg(feature = "cuda")]
            if let Some(stream) =
                crate::gpu::copy_rows((to, from), rows, Some(self.handle), self.wait)?
            {
                self.state.copies.retain(|copy| !copy.has_passed().unwrap_or(false));
                self.state.copies.push(stream.mark()?);
            }
        }
        Ok(())
    }
}
