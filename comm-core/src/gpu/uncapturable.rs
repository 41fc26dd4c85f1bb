//! The error for work that a CUDA graph cannot capture. The driver's code and the layers above it
//! all word that error here.

use crate::base::Error;

/// The error for an attempt to do `what` on a stream that is capturing a CUDA graph.
pub(crate) fn uncapturable(what: &str) -> Error {
    Error::invalid(format!("{what} cannot be captured in a CUDA graph"))
}
