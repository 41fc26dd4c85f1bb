//! The one owner of what belongs to the whole process.

#[allow(unsafe_code)]
mod exit;
mod warning;

pub use exit::at_exit;
pub use warning::warn;
