//! Keeps UCX from taking over the program's signals.
//!
//! As it is loaded, UCX installs handlers for `SIGSEGV`, `SIGBUS`, `SIGILL` and `SIGFPE`, which
//! would replace Rust's report of a stack overflow and Python's `faulthandler`. Its handler for
//! `SIGHUP` would keep the process alive when its terminal closes. It also replaces the thread's
//! signal stack.

use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};

/// The calling thread's signal stack, from before UCX was loaded.
pub struct Saved(Option<libc::stack_t>);

impl Saved {
    pub fn now() -> Self {
        let mut stack = MaybeUninit::uninit();
        // SAFETY: with a null first argument the call changes nothing, and only fills in `stack`.
        if unsafe { libc::sigaltstack(null(), stack.as_mut_ptr()) } != 0 {
            return Self(None);
        }
        // SAFETY: the call has succeeded, so it has filled in `stack`.
        Self(Some(unsafe { stack.assume_init() }))
    }

    /// Undoes what loading `library` has done to signals. Call it on the thread that loaded the
    /// library.
    pub fn restore(self, library: &libloading::Library) {
        // SAFETY: in every version of UCX this function takes no arguments. It puts back the
        // handlers that UCX has replaced.
        unsafe {
            if let Ok(disable) = library.get::<unsafe extern "C" fn()>("ucs_debug_disable_signals")
            {
                disable();
            }
        }
        if let Some(stack) = self.0 {
            // SAFETY: `stack` was this thread's signal stack just before UCX was loaded, so the
            // code that installed it still keeps its memory allocated.
            unsafe { libc::sigaltstack(&stack, null_mut()) };
        }
    }
}
