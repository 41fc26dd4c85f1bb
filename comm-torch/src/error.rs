//! The library's errors, as Python's.

use std::fmt::Display;

use comm_api::{Error, ErrorKind};
use pyo3::prelude::*;

pyo3::import_exception!(comm_torch._error, CommError);

pub fn invalid(cause: impl Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, cause)
}

/// A `CommError`, or the `KeyboardInterrupt` for whose sake the call was aborted.
pub fn to_python(py: Python<'_>, error: &Error) -> PyErr {
    py.check_signals().err().unwrap_or_else(|| {
        let kind = format!("{:?}", error.kind());
        CommError::new_err((error.to_string(), kind, error.ranks().to_vec()))
    })
}

/// `rank`, unless it is negative. The library checks the other end of the range.
pub fn rank(role: &str, rank: i64) -> comm_api::Result<usize> {
    usize::try_from(rank).map_err(|_| invalid(format!("the {role} is {rank}, which is no rank")))
}
