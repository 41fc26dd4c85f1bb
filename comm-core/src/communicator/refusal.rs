//! Lets code that is built out of collectives reject its arguments without leaving the peers
//! waiting.

use super::Communicator;
use crate::base::Error;
use crate::record::Operation;

/// Stands in for the one collective that the other ranks are making, whichever it is. Theirs fails
/// at once with a `Mismatch` that quotes `error`, and the communicator stays usable.
///
/// It returns `error`, as that of the call named `call`. Like a collective it waits for the others.
/// They are not told on NCCL with `Config::check(false)`, where calls are not compared.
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
    // If the communicator has failed as well, its next call says so.
    _ = comm.handle().call::<()>(Operation::Barrier.intent(), |_| Err(Error::invalid(&error)));
    error.in_call(&call, comm.rank())
}
