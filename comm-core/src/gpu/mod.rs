//! The device layer.

#![allow(unsafe_code)]

#[cfg(feature = "cuda")]
mod cuda;
mod stream;

#[cfg(feature = "cuda")]
pub use cuda::*;
pub use stream::Stream;
