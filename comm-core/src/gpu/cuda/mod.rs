//! The driver, through cudarc's bindings.

mod bools;
mod buffer;
mod capture;
mod context;
mod kernels;
mod memory;
mod ordering;
mod per_thread;
mod pinned;
mod pool;
mod scratch;

pub(crate) use buffer::DeviceBuffer;
pub use context::{Gpu, device_count, driver_version, ordinal_for};
pub use kernels::Kernels;
pub use memory::DeviceMemory;
pub use ordering::{DeviceStream, Event};
pub(crate) use ordering::{RawStream, Timer};
pub(crate) use per_thread::{is_in_started_call, run_started};
pub(crate) use pinned::Pinned;
pub use scratch::DeviceScratch;

/// Whether this build can use a GPU.
pub(crate) const IS_BUILT: bool = true;

/// Boxed, so that calls on host memory move little.
pub(crate) type BoxedBuffer<'a> = Box<DeviceBuffer<'a>>;
