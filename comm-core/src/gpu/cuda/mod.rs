//! GPU buffers, on cudarc's driver bindings.
//!
//! A call on device buffers has one [`DeviceStream`]. That stream first waits for each buffer's own
//! (`loan`, `lent`). Then either the backend queues the call on it, and the buffers' later users are made to
//! wait for that; or the host waits for it and stages the bytes through `pinned` memory, in bounded
//! `windows` for a collective and through a `bounce` buffer for a message.

mod bounce;
mod gpu;
mod lent;
mod loan;
mod memory;
mod ordering;
mod pinned;

pub(crate) use bounce::Bounce;
pub use gpu::{Gpu, device_count, driver_version, ordinal_for};
pub(crate) use lent::Lent;
pub(crate) use loan::{Loan, copy_rows};
pub use memory::{DeviceMemory, Span};
pub(crate) use ordering::Timer;
pub use ordering::{DeviceStream, Event};
pub(crate) use pinned::Pinned;

/// A collective's device memory: as [`Buffers`](crate::backend::Buffers), but for the GPU to use.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeviceBuffers<'a> {
    /// What this rank gives, or `None` for a call in place.
    pub input: Option<Span<'a>>,
    /// What this rank gets.
    pub output: Span<'a>,
}
