//! Everything that belongs to the whole process.
//!
//! - `owner` tells the process from its forked children.
//! - `threads` starts the library's threads.
//! - `callback` tracks which threads are running the user's code for the library.
//! - `warning` prints warnings.
//! - `exit` has the exit hooks, and `exiting` says whether they have begun.
//! - `os` has what differs between operating systems, such as the signals that interrupt a wait.

mod callback;
mod exit;
mod exiting;
#[allow(unsafe_code)]
mod os;
mod owner;
mod threads;
mod warning;

pub(crate) use callback::{
    Callback, Caller, called_back_by, calling_back, panics, unless_it_panics,
};
pub(crate) use exit::check_before_success;
pub use exit::{ExitHook, at_exit, at_exit_or_finalize, cut_exit_short, finalize};
pub use exiting::is_exiting;
#[cfg(feature = "cuda")]
pub(crate) use os::open_cuda_driver;
pub(crate) use os::{Interrupt, Listener, host_name};
pub use os::{exit_at_once, linger_on_signals};
pub use owner::Owner;
pub(crate) use owner::ProcessArc;
pub use threads::{spawn, spawn_periodic, spawn_with_stack};
pub(crate) use warning::try_warn;
pub use warning::warn;
