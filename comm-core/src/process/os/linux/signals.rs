//! The C library's calls on signals. Each may be made in a signal handler.

use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::time::Duration;

pub(super) type Handler = extern "C" fn(c_int);

/// Returns the current action of `signal`, and replaces it with `new` if that is given.
fn exchange(signal: c_int, new: Option<&libc::sigaction>) -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`. `new` is either an action that the kernel returned
    // earlier, or has `SIG_DFL` or a `Handler` as its handler. A `Handler`'s code stays loaded.
    unsafe {
        let mut old = std::mem::zeroed();
        libc::sigaction(signal, new.map_or(null(), std::ptr::from_ref), &mut old);
        old
    }
}

/// Changes the disposition of `signal` to `new` if it is `expected`.
fn replace(signal: c_int, expected: libc::sighandler_t, new: libc::sighandler_t) {
    let mut action = exchange(signal, None);
    if action.sa_sigaction != expected {
        return;
    }
    action.sa_sigaction = new;
    action.sa_flags = libc::SA_RESTART | libc::SA_ONSTACK;
    let replaced = exchange(signal, Some(&action));
    // If another thread has installed a handler since the check above, put that thread's handler
    // back.
    if replaced.sa_sigaction != expected && replaced.sa_sigaction != new {
        exchange(signal, Some(&replaced));
    }
}

/// Installs `handler`, unless the program handles or ignores `signal`.
pub(super) fn handle_if_default(signal: c_int, handler: Handler) {
    replace(signal, libc::SIG_DFL, handler as libc::sighandler_t);
}

/// Puts the default back, unless the program has replaced `handler`.
pub(super) fn restore_default(signal: c_int, handler: Handler) {
    replace(signal, handler as libc::sighandler_t, libc::SIG_DFL);
}

pub(super) fn is_handled_by(signal: c_int, handler: Handler) -> bool {
    exchange(signal, None).sa_sigaction == handler as libc::sighandler_t
}

/// Sends this process `signal`, with its default action.
pub(super) fn die_of(signal: c_int) {
    // SAFETY: neither call touches memory, and the default is a valid disposition.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::kill(libc::getpid(), signal);
    }
}

/// Has the kernel kill this process after `delay`, in whole seconds. Returns false if the timer
/// could not be set.
pub(super) fn kill_after(delay: Duration) -> bool {
    // SAFETY: all zeros is valid for both structures, and the kernel writes only to `timer`. These
    // are raw system calls because the C library's `timer_create` may allocate.
    unsafe {
        let mut event: libc::sigevent = std::mem::zeroed();
        event.sigev_notify = libc::SIGEV_SIGNAL;
        event.sigev_signo = libc::SIGKILL;
        let mut time: libc::itimerspec = std::mem::zeroed();
        time.it_value.tv_sec = delay.as_secs() as _;
        let mut timer: c_int = 0;
        let no_old_time = null_mut::<libc::itimerspec>();
        libc::syscall(libc::SYS_timer_create, libc::CLOCK_MONOTONIC, &event, &mut timer) == 0
            && libc::syscall(libc::SYS_timer_settime, timer, 0, &time, no_old_time) == 0
    }
}
