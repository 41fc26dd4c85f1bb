//! The control link.

use comm_core::backend::Backend;
use comm_core::wait::Wait;
use comm_core::{Error, Result};

pub(crate) fn connect(
    _rank: usize,
    _size: usize,
    _all_gather: &mut dyn FnMut(&[u8]) -> Result<Vec<u8>>,
    _wait: &Wait<'_>,
) -> Result<Box<dyn Backend>> {
    Err(Error::backend("this build has no control link"))
}
