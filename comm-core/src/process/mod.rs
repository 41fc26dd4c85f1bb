//! The one owner of what belongs to the whole process: its identity across `fork` (`owner`), the
//! library's `threads`, the user's code that they run (`callback`), `warning`s, and the `exit`.
//!
//! `sys` has the C library's calls, and all of this module's `unsafe`.

mod callback;
mod exit;
mod owner;
#[allow(unsafe_code)]
mod sys;
mod threads;
mod warning;

pub(crate) use callback::{Caller, called_back_by, calling_back, panics};
pub use exit::{ExitHook, at_exit, at_exit_or_finalize, cut_exit_short, finalize, is_exiting};
pub use owner::Owner;
pub(crate) use owner::ProcessArc;
pub use threads::{spawn, spawn_periodic};
pub(crate) use warning::try_warn;
pub use warning::warn;
