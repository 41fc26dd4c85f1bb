//! The device layer. The rest of the crate is the same with and without the `cuda` feature.
//!
//! A call on device buffers has one [`DeviceStream`]. That stream first waits for each buffer's own
//! stream (`call_buffers`). Then the call takes one of two routes:
//!
//! - The backend queues it on that stream, and the buffers' later users are made to wait for it.
//! - The host waits for the stream, and stages the bytes through pinned memory. A collective goes
//!   in windows (`backend::staging`), and a message through a `bounce` buffer.
//!
//! `handoff` lets another thread queue a call that was made on the per-thread default stream.
//! `work_log` keeps failed work from being read as a result, and `untold` lists the failures that
//! no call has yet returned to the program.
//!
//! A `kernel_call` asks for the library's own arithmetic on a GPU. `uncapturable` words the error
//! for work that a CUDA graph cannot capture.
//!
//! `cuda` makes every call to the driver. Without the feature, `absent` takes its place. `unsafe`
//! is allowed only in `cuda`, `absent`, `span` and `user_stream`.

mod bounce;
mod call_buffers;
#[allow(unsafe_code)]
#[cfg_attr(feature = "cuda", path = "cuda/mod.rs")]
#[cfg_attr(not(feature = "cuda"), path = "absent.rs")]
mod driver;
mod handoff;
mod kernel_call;
#[allow(unsafe_code)]
mod span;
mod uncapturable;
mod untold;
#[allow(unsafe_code)]
mod user_stream;
mod work_log;

pub(crate) use bounce::Bounce;
pub(crate) use call_buffers::{CallBuffers, Ready};
pub use driver::*;
pub(crate) use handoff::Handoff;
pub use kernel_call::KernelCall;
pub(crate) use span::Rows;
pub use span::{DeviceSpans, Span};
pub(crate) use uncapturable::uncapturable;
pub use untold::Untold;
pub use user_stream::Stream;
pub use work_log::WorkLog;
pub(crate) use work_log::{CAPTURED, Dependencies, FailedWork, Teller};
