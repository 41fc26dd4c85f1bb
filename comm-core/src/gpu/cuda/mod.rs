//! The driver, through cudarc's bindings.

mod buffer;
mod context;
mod memory;
mod ordering;
mod pinned;

pub(crate) use buffer::DeviceBuffer;
pub use context::{Gpu, device_count, driver_version, ordinal_for};
pub use memory::DeviceMemory;
pub use ordering::{DeviceStream, Event};
pub(crate) use ordering::{RawStream, Timer};
pub(crate) use pinned::Pinned;

/// Whether this build can use a GPU.
pub(crate) const IS_BUILT: bool = true;

/// Boxed, so that calls on host memory move little.
pub(crate) type BoxedBuffer<'a> = Box<DeviceBuffer<'a>>;
