//! Turns the driver's result codes into errors.

use cudarc::driver::DriverError;

use crate::base::{Error, Result};

pub(super) type DriverResult<T> = std::result::Result<T, DriverError>;

/// Names what was being done when the driver failed.
pub(super) trait Doing<T> {
    fn doing(self, what: &str) -> Result<T>;
}

impl<T> Doing<T> for DriverResult<T> {
    fn doing(self, what: &str) -> Result<T> {
        self.map_err(|error| {
            let text = error.error_string().unwrap_or(c"an unknown error").to_string_lossy();
            Error::backend(format!("CUDA failed to {what}: {text} ({:?})", error.0))
                .with_source(error)
        })
    }
}
