//! Lets code that is built out of collectives reject its arguments without leaving the peers waiting.

use super::Handle;
use crate::base::Error;
use crate::record::Operation;

impl Handle {
    /// Stands in for the collective that the peers are making, which then fails at once with a
    /// `Mismatch` that quotes `error`. Returns `error`, as that of the call named `call`.
    #[cold]
    pub fn refuse(&self, call: &str, error: Error) -> Error {
        // If the communicator has failed as well, its next call says so.
        _ = self.call::<()>(Operation::Barrier.intent(), |_| Err(Error::invalid(&error)));
        error.in_call(&call, self.shared.rank)
    }
}
