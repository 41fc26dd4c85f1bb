//! Lets code that is built out of collectives reject its arguments without leaving the peers
//! waiting.

use super::Communicator;
use crate::base::Error;
use crate::record::Operation;

/// Takes this rank's part in whichever collective the other ranks are making, and rejects it. Their
/// call fails at once with a `Mismatch` that quotes `error`, and the communicator stays usable.
///
/// Returns `error`, with `call` named as the call that failed. Like any collective, this waits for
/// the other ranks. On NCCL with `Config::check(false)`, calls are not compared, so the other ranks
/// are not told.
///
/// ```
/// # use comm_api::{Error, ErrorKind, compose::refuse, prelude::*};
/// comm_api::launch(2, |comm| {
///     let error = match comm.rank() {
///         0 => refuse(&comm, "average", Error::new(ErrorKind::InvalidArgument, "it is sparse")),
///         _ => comm.all_reduce(&mut [1f32], ReduceOp::Avg).unwrap_err(),
///     };
///     assert_eq!(error.kind(), [ErrorKind::InvalidArgument, ErrorKind::Mismatch][comm.rank()]);
///     assert!(error.to_string().contains("it is sparse"));
///     comm.barrier()
/// })?;
/// # comm_api::Result::Ok(())
/// ```
#[cold]
#[must_use]
pub fn refuse(comm: &impl Communicator, call: &str, error: Error) -> Error {
    // Any collective whose body fails tells the peers, so a barrier will do. The result is ignored:
    // if the communicator has failed as well, its next call reports that.
    _ = comm.handle().call::<()>(Operation::Barrier.intent(), |_| Err(Error::invalid(&error)));
    error.in_call(&call, comm.rank())
}
