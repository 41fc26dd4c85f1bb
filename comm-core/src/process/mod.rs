//! The one owner of what belongs to the whole process: its identity across `fork` (`owner`), the
//! library's `threads`, the user's code that they run (`callback`), `warning`s, the signals that
//! `interrupt` a wait, and the `exit`.
//!
//! `sys` and `signal_sys` have the C library's calls, and all of this module's `unsafe`.

mod callback;
mod exit;
mod interrupt;
mod owner;
#[allow(unsafe_code)]
mod signal_sys;
#[allow(unsafe_code)]
mod sys;
mod threads;
mod warning;

pub(crate) use callback::{
    Callback, Caller, called_back_by, calling_back, panics, unless_it_panics,
};
pub(crate) use exit::check_before_success;
pub use exit::{ExitHook, at_exit, at_exit_or_finalize, cut_exit_short, finalize, is_exiting};
pub use interrupt::linger_on_signals;
pub(crate) use interrupt::{Interrupt, Listener};
pub use owner::Owner;
pub(crate) use owner::ProcessArc;
pub use sys::exit_at_once;
pub use threads::{spawn, spawn_periodic, spawn_with_stack};
pub(crate) use warning::try_warn;
pub use warning::warn;
