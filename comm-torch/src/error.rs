//! The library's errors, as Python's.

use std::fmt::Display;

use comm_api::{Error, ErrorKind};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

pyo3::import_exception!(comm_torch._error, CommError);

pub fn invalid(cause: impl Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, cause)
}

/// Makes a `ValueError` for a bad argument that is found before the call is made. The Python
/// package catches the error, adds the call's name, and tells the peers.
pub fn bad_argument(cause: impl Display) -> PyErr {
    PyValueError::new_err(cause.to_string())
}

/// Converts `error` to a `CommError`. If a signal is pending and its Python handler raises an
/// exception, such as `KeyboardInterrupt` for Ctrl-C, that exception is returned instead.
pub fn to_python(py: Python<'_>, error: &Error) -> PyErr {
    if let Err(interrupt) = py.check_signals() {
        return interrupt;
    }
    let kind = format!("{:?}", error.kind());
    let mut text = error.to_string();
    if error.kind() == ErrorKind::Timeout {
        text += "; to wait longer, give a timeout to init_process_group or new_group";
    }
    CommError::new_err((text, kind, error.ranks().to_vec()))
}

/// Converts `rank` to a `usize`, or fails if it is negative. `role` names the argument in the
/// error. The library itself checks that the rank is below the group's size.
pub fn check_rank(role: &str, rank: i64) -> PyResult<usize> {
    usize::try_from(rank)
        .map_err(|_| bad_argument(format!("the {role} is {rank}, which is no rank")))
}
