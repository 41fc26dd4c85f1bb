//! Lets a launcher tell the ranks that are waiting to join that another rank has ended. Shared
//! memory cannot show that, since the rank never joined any.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use comm_core::base::hash_bytes;
use comm_core::process::spawn;
use rustix::net::{Shutdown, shutdown};

use super::credentials::is_same_user;
use super::socket::{self, Intent};

fn name(job: &str, size: usize) -> String {
    format!("comm-exit-{:016x}-{size}", hash_bytes(job.as_bytes()))
}

/// A launcher's notice that a rank has ended. Until the notice is dropped, a thread sends the
/// rank's number and the reason to every process that connects.
pub struct ExitNotice(UnixListener);

impl ExitNotice {
    /// Posts that `rank` of `job` is gone.
    pub fn post(job: &str, size: usize, rank: usize, reason: &str) -> io::Result<Self> {
        let listener = UnixListener::from(socket::listen(&name(job, size))?);
        listener.set_nonblocking(false)?;
        let notice = Self(listener.try_clone()?);
        let text = format!("{rank} {reason}");
        let serve = move || {
            while let Ok((connection, _)) = listener.accept() {
                socket::send_text(&OwnedFd::from(connection), &text);
            }
        };
        spawn("exit-notice", serve).map_err(io::Error::other)?;
        Ok(notice)
    }
}

impl Drop for ExitNotice {
    fn drop(&mut self) {
        // This makes the thread's `accept` fail, so that the thread ends.
        _ = shutdown(&self.0, Shutdown::Both);
    }
}

/// The rank that the launcher of `job` says is gone, and why.
pub(super) fn read(job: &str, size: usize) -> Option<(usize, String)> {
    let Ok(Some(connection)) = socket::connect(&name(job, size), Intent::Receive) else {
        return None;
    };
    if !is_same_user(&connection) {
        return None;
    }
    let text = socket::receive_text(connection)?;
    let (rank, reason) = text.split_once(' ')?;
    let rank = rank.parse().ok()?;
    if rank < size { Some((rank, reason.into())) } else { None }
}
