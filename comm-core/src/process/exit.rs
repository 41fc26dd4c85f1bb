//! Hooks that run when the process exits, and are told its status.

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use crate::base::lock;
use crate::process::warn;

type Hook = Box<dyn FnOnce(i32) + Send>;

/// Each hook with the process that it is for: a forked child inherits the list but is not a rank.
static HOOKS: Mutex<Vec<(u32, Hook)>> = Mutex::new(Vec::new());

/// Runs `hook` with the exit status when this process exits. Hooks run newest first, so each runs
/// before the exit handlers of the libraries (MPI, CUDA) that were started before it was added.
pub fn at_exit(hook: impl FnOnce(i32) + Send + 'static) {
    lock(&HOOKS).push((std::process::id(), Box::new(hook)));
    if register() != 0 {
        warn("cannot add an exit hook, so peers will take this rank's exit for a crash");
    }
}

extern "C" fn run_newest(status: c_int, _: *mut c_void) {
    let newest = lock(&HOOKS).pop();
    if let Some((_, hook)) = newest.filter(|(owner, _)| *owner == std::process::id()) {
        // Unwinding into C would abort, and skip the other hooks.
        _ = catch_unwind(AssertUnwindSafe(|| hook(status)));
    }
}

#[cfg(target_env = "gnu")]
fn register() -> c_int {
    unsafe extern "C" {
        fn on_exit(hook: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    // SAFETY: this is glibc's declaration, and the hook is a function that never unwinds.
    unsafe { on_exit(run_newest, std::ptr::null_mut()) }
}

/// Only glibc tells a hook the status, so elsewhere every exit counts as a success.
#[cfg(not(target_env = "gnu"))]
fn register() -> c_int {
    extern "C" fn run() {
        run_newest(0, std::ptr::null_mut());
    }
    // SAFETY: the hook is a function that never unwinds.
    unsafe { libc::atexit(run) }
}
