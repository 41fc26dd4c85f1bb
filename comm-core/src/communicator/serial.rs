//! Numbers the operations that an adapter builds on a communicator.

use std::sync::atomic::Ordering;

use super::Communicator;
use crate::base::Result;

/// How many times this rank has called this function on `comm` or its clones. No other rank takes
/// part.
///
/// Ranks that run the same program get the same number at the same point. So an autograd library
/// can number its forward calls, and check later that all ranks are in the backward pass of the
/// same call.
///
/// ```
/// # use comm_api::{compose::next_serial, prelude::*};
/// comm_api::launch(2, |comm| {
///     assert_eq!(next_serial(&comm)?, 0);
///     assert_eq!(next_serial(&comm.labeled("a clone"))?, 1);
///     assert_eq!(next_serial(&comm.duplicate()?)?, 0);
///     comm_api::Result::Ok(())
/// })?;
/// # comm_api::Result::Ok(())
/// ```
pub fn next_serial(comm: &impl Communicator) -> Result<u64> {
    // The counter publishes no other data, so it needs no ordering.
    Ok(comm.handle().shared.get()?.serials.fetch_add(1, Ordering::Relaxed))
}
