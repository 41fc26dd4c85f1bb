//! The state that only the running call may use.

use crate::backend::Backend;
use crate::gpu::Event;
use crate::record::Operation;

/// What only the call whose turn it is may touch.
pub(crate) struct TurnState {
    pub backend: Box<dyn Backend>,
    /// The number of collectives begun so far, which is the same on every rank.
    pub collectives: u64,
    /// The ends of copies that calls have queued on a GPU, for `synchronize` to wait for.
    pub copies: Vec<Event>,
}

impl TurnState {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        Self { backend, collectives: 0, copies: Vec::new() }
    }

    /// If `operation` is a collective, counts it and returns its sequence number.
    #[inline]
    pub fn number(&mut self, operation: Operation) -> Option<u64> {
        if !operation.is_collective() {
            return None;
        }
        self.collectives += 1;
        Some(self.collectives - 1)
    }
}
