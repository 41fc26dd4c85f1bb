//! Everything in this crate that depends on the operating system, and all of `process`'s `unsafe`.
//!
//! `linux` and `portable` have the same items. The portable ones serve every other system, and
//! Linux too when the build has `--cfg comm_portable`.

mod c_library;
#[cfg(all(target_os = "linux", not(comm_portable)))]
#[path = "linux/mod.rs"]
mod system;
#[cfg(any(not(target_os = "linux"), comm_portable))]
#[path = "portable.rs"]
mod system;

pub use c_library::exit_at_once;
pub(crate) use c_library::{ExitHandler, flush_streams};
pub use system::linger_on_signals;
#[cfg(feature = "cuda")]
pub(crate) use system::open_cuda_driver;
pub(crate) use system::{Interrupt, Listener, cleared_on_fork, host_name, on_exit};
