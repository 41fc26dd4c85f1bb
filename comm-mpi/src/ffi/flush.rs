//! Lets the launcher read a rank's output before the rank aborts the job.
//!
//! On `MPI_Abort`, MPICH's launcher ends the job without reading what is still in the ranks' pipes.
//! The unread output includes the error that explains the abort, so the job would fail with no
//! message at all.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::fs::{FileType, fstat};
use rustix::io::ioctl_fionread;

/// How long to wait for the launcher to read. A launcher that never reads must not delay the abort
/// for ever.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// Waits until the standard output and error have been read, if they are pipes.
pub(super) fn flush_output() {
    drain(&[std::io::stdout().as_fd(), std::io::stderr().as_fd()], LONGEST_WAIT);
}

/// Returns whether the pipes among `outputs` became empty within `limit`.
fn drain(outputs: &[BorrowedFd<'_>], limit: Duration) -> bool {
    let is_unread = |output: &BorrowedFd<'_>| {
        fstat(output).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo)
            && ioctl_fionread(output).is_ok_and(|bytes| bytes > 0)
    };
    comm_core::wait::sleep_until(Some(limit), || !outputs.iter().any(is_unread))
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn a_pipe_is_awaited_until_it_is_read() {
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(b"why").unwrap();
        assert!(!drain(&[writer.as_fd()], Duration::from_millis(5)));
        reader.read_exact(&mut [0; 3]).unwrap();
        assert!(drain(&[writer.as_fd()], Duration::ZERO));
    }
}
