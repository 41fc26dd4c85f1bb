//! The functions of the C library that every system has.

use std::ffi::c_int;
use std::ptr::null_mut;

/// Ends the process, and runs no further handler.
pub fn exit_at_once(status: c_int) -> ! {
    // SAFETY: `_exit` takes any status, and may be called at any time.
    unsafe { libc::_exit(status) }
}

/// Writes what the C library's streams have buffered.
pub(crate) fn flush_streams() {
    // SAFETY: null stands for every open stream.
    unsafe { libc::fflush(null_mut()) };
}

/// A function that runs when the process exits. It must not unwind.
pub(crate) trait ExitHandler {
    fn run(status: c_int);
}

/// Registers `H` with `atexit`, and returns false if that fails. `atexit` does not tell the
/// status, so `H` sees every exit as a success.
#[allow(dead_code, reason = "glibc has a better way")]
pub(crate) fn on_exit<H: ExitHandler>() -> bool {
    extern "C" fn run<H: ExitHandler>() {
        H::run(0);
    }
    // SAFETY: the function takes no arguments, and does not unwind.
    unsafe { libc::atexit(run::<H>) == 0 }
}
