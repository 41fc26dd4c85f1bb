//! The driver, through cudarc's bindings.

mod bools;
mod buffer;
mod capture;
mod context;
mod error;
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

/// True if the crate was built with the `cuda` feature, and so can use a GPU.
pub(crate) const IS_BUILT: bool = true;

/// A `DeviceBuffer` is large. Boxing it keeps `Input` and `Output` small, so that calls on host
/// memory can move them cheaply.
pub(crate) type BoxedBuffer<'a> = Box<DeviceBuffer<'a>>;
