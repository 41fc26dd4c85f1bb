//! Tells whether a peer's process is alive, with no thread and no socket.
//!
//! Each process holds a lock on one byte of the shared file. The kernel releases the lock when the
//! process ends for any reason. A stopped process keeps its lock, and the lock is visible across
//! PID namespaces.
//!
//! The lock belongs to an open file description. The only reference to that description is a
//! mapping which `fork` does not copy. So a child cannot keep a dead rank's lock alive, and closing
//! a descriptor cannot release a live rank's lock.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use super::pages::Pages;

/// Runs the `fcntl` `command` for a write lock on the byte at the offset `local_rank`.
fn fcntl_lock(
    file: BorrowedFd<'_>,
    command: libc::c_int,
    local_rank: usize,
) -> io::Result<libc::flock> {
    // SAFETY: `flock` holds only integers, for which zeros are valid.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = libc::F_WRLCK as _;
    lock.l_whence = libc::SEEK_SET as _;
    lock.l_start = local_rank as _;
    lock.l_len = 1;
    // SAFETY: all commands that reach here take a pointer to one `flock`, and do not keep it.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}

/// Takes the lock of `local_rank`, or fails if another process holds the lock. Normally this
/// returns a mapping, and the lock is held until the mapping is dropped. `None` means that a plain
/// record lock was taken instead, which is held until the file is closed.
pub(crate) fn take(file: BorrowedFd<'_>, local_rank: usize) -> io::Result<Option<Pages>> {
    if let Ok(mapping) = take_through_mapping(file, local_rank) {
        return Ok(Some(mapping));
    }
    // Without `/proc`, fall back on a record lock. The process loses a record lock if it closes any
    // descriptor of the file.
    fcntl_lock(file, libc::F_SETLK, local_rank)?;
    Ok(None)
}

fn take_through_mapping(file: BorrowedFd<'_>, local_rank: usize) -> io::Result<Pages> {
    // Opening the file again gives a description that no other process shares.
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let own = File::options().read(true).write(true).open(path)?;
    fcntl_lock(own.as_fd(), libc::F_OFD_SETLK, local_rank)?;
    // The mapping keeps the description, and so the lock, alive after `own` is closed.
    Pages::map(own.as_fd(), 0, 1)?.hidden_from_children()
}

/// Whether it is certain that no other process holds the lock of `local_rank`.
pub(crate) fn is_vacant(file: BorrowedFd<'_>, local_rank: usize) -> bool {
    fcntl_lock(file, libc::F_GETLK, local_rank)
        .is_ok_and(|lock| i32::from(lock.l_type) == libc::F_UNLCK)
}
