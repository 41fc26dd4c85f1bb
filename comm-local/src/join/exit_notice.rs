//! How a launcher tells the ranks that wait to join that another has ended. No shared memory can say
//! so, since that rank never reached any.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use comm_core::base::hash_bytes;
use comm_core::process::spawn;
use rustix::net::{Shutdown, shutdown};

use super::{is_same_user, socket};

fn name(job: &str, size: usize) -> String {
    format!("comm-exit-{:016x}-{size}", hash_bytes(job.as_bytes()))
}

/// Tells every rank that asks, until it is dropped, that another is gone and why.
pub struct ExitNotice(UnixListener);

impl ExitNotice {
    /// Posts that `rank` of `job` is gone.
    pub fn post(job: &str, size: usize, rank: usize, reason: &str) -> io::Result<Self> {
        let listener = UnixListener::from(socket::listen(&name(job, size))?);
        listener.set_nonblocking(false)?;
        let (notice, text) = (Self(listener.try_clone()?), format!("{rank} {reason}"));
        let serve = move || {
            while let Ok((connection, _)) = listener.accept() {
                socket::send_text(&OwnedFd::from(connection), &text);
            }
        };
        spawn("exit-notice", serve).map(|_| notice).map_err(io::Error::other)
    }
}

impl Drop for ExitNotice {
    fn drop(&mut self) {
        // This fails the thread's `accept`.
        _ = shutdown(&self.0, Shutdown::Both);
    }
}

/// The rank that the launcher of `job` says is gone, and why.
pub(super) fn read(job: &str, size: usize) -> Option<(usize, String)> {
    let connection = socket::connect(&name(job, size), false).ok()?.filter(is_same_user)?;
    let text = socket::receive_text(connection)?;
    let (rank, reason) = text.split_once(' ')?;
    Some((rank.parse().ok().filter(|&rank| rank < size)?, reason.into()))
}
