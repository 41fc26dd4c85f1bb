//! The process set-up that has no safe interface: `fork`, what runs between fork and exec, and
//! signal dispositions.

#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal, setsid};

/// Forks this process, which must not have started any thread. Returns the child's id in the
/// parent, and `None` in the child.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: all zeros is a valid, empty signal set. `SIG_DFL` is not a handler function, so no
    // code of ours can run in a signal. `commctl run` has only one thread at this point, so no
    // other thread can hold a lock that the child would need.
    let pid = unsafe {
        // This process may have inherited SIGCHLD as ignored, which discards children's exit
        // statuses, or as blocked, which hides their exits. Undo both.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        let mut set: libc::sigset_t = std::mem::zeroed();
        libc::sigaddset(&mut set, libc::SIGCHLD);
        libc::sigprocmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
        libc::fork()
    };
    if pid < 0 { Err(io::Error::last_os_error()) } else { Ok(Pid::from_raw(pid)) }
}

/// Sets up `command` so that its process leads a new session, and is killed by the kernel when the
/// thread that spawned it ends.
///
/// In a session of its own, the child and everything that it starts can be signalled together, and
/// the terminal's signals reach it only through `commctl`. Unlike a background process group, a
/// session may still read the terminal.
pub fn as_rank(command: &mut Command) -> &mut Command {
    let parent = getpid();
    let prepare = move || {
        setsid()?;
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // If the parent died before the death signal was set, that signal will never come. Fail
        // instead of running with no supervisor.
        if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
    };
    // SAFETY: the closure makes three system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) }
}

/// Whether we were started with `signal` ignored, as `nohup` does for `SIGHUP`.
pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with a null new action the call only
    // writes the current one to it.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal.as_raw(), std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
