//! The state that only the running call may use.

use crate::backend::Backend;
use crate::gpu::Event;
use crate::record::Operation;

/// The part of a communicator that only its running call may use. The communicator's queue hands it
/// to one call at a time.
pub(crate) struct TurnState {
    pub backend: Box<dyn Backend>,
    /// The number of collectives begun so far, which is the same on every rank.
    pub collectives: u64,
    /// An event for the end of each local copy that a call has queued on a GPU. `synchronize` waits
    /// for these events.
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
