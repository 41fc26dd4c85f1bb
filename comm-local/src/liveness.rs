//! Tells whether a peer's process is alive, with no thread and no socket.
//!
//! Each process holds a POSIX record lock on one byte of the shared file. The kernel drops it when the
//! process ends, however it ends. A forked child does not inherit it, a stopped process keeps it, and
//! it is seen across PID namespaces.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

fn control(file: BorrowedFd<'_>, command: libc::c_int, seat: usize) -> io::Result<libc::flock> {
    // SAFETY: `flock` holds only integers, for which zeros are valid.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
    (lock.l_start, lock.l_len) = (seat as _, 1);
    // SAFETY: both commands that reach here take a pointer to one `flock`, and do not keep it.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}

/// Takes `seat` until this process ends or closes the file. Fails if another process has it.
pub(crate) fn take(file: BorrowedFd<'_>, seat: usize) -> io::Result<()> {
    control(file, libc::F_SETLK, seat).map(drop)
}

/// Whether it is certain that no other process holds `seat`.
pub(crate) fn is_vacant(file: BorrowedFd<'_>, seat: usize) -> bool {
    control(file, libc::F_GETLK, seat).is_ok_and(|lock| i32::from(lock.l_type) == libc::F_UNLCK)
}
