//! Makes this crate's errors, and finds `comm-api`'s errors in candle's.

use std::fmt::Display;
use std::path::Path;

use candle_core::{Error, Result};
use comm_api::ErrorKind;

/// Finds the [`comm_api::Error`] inside a candle error, if there is one. It gives the error's kind
/// and the ranks that are blamed.
///
/// ```
/// # use candle_core::{DType, Tensor};
/// # use comm_candle::{Comm, ReduceOp, comm_api::{self, ErrorKind}};
/// comm_api::launch(2, |world| {
///     let comm = Comm::new(&world).unwrap();
///     let uneven = Tensor::zeros(1 + comm.rank(), DType::F32, comm.device()).unwrap();
///     let error = comm.all_reduce(&uneven, ReduceOp::Sum).unwrap_err();
///     Ok(assert_eq!(comm_candle::cause(&error).unwrap().kind(), ErrorKind::Mismatch))
/// })?;
/// # comm_api::Result::Ok(())
/// ```
pub fn cause(error: &Error) -> Option<&comm_api::Error> {
    match error {
        Error::Io(error) => error.get_ref()?.downcast_ref(),
        Error::Context { inner, .. }
        | Error::WithPath { inner, .. }
        | Error::WithBacktrace { inner, .. } => cause(inner),
        _ => None,
    }
}

/// The library's error inside `error`, or else a new `InvalidArgument` with its text.
pub(crate) fn to_comm_error(error: &Error) -> comm_api::Error {
    match cause(error) {
        Some(inner) => inner.clone(),
        None => comm_api::Error::new(ErrorKind::InvalidArgument, error),
    }
}

pub(crate) fn invalid(cause: impl Display) -> Error {
    comm_api::Error::new(ErrorKind::InvalidArgument, cause).into()
}

/// An error that names the file or folder at fault.
pub(crate) fn at(path: &Path, cause: impl Display) -> Error {
    invalid(format!("{}: {cause}", path.display()))
}

/// Converts one of `comm-api`'s results into one of candle's, where `?` cannot be used.
pub(crate) trait Wrap<T> {
    fn wrap(self) -> Result<T>;
}

impl<T> Wrap<T> for comm_api::Result<T> {
    fn wrap(self) -> Result<T> {
        self.map_err(Error::from)
    }
}
