//! How a launcher tells the ranks that wait to join that another has ended. No shared memory can say
//! so, since that rank never reached any.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use comm_core::base::hash_bytes;

use super::{is_same_user, socket};

fn name(job: &str, size: usize) -> String {
    format!("comm-exit-{:016x}-{size}", hash_bytes(job.as_bytes()))
}

/// Tells every rank of `job` that asks, until this process ends, that `rank` is gone and why. It
/// blocks, and returns only if it fails.
pub fn serve_exit_notice(job: &str, size: usize, rank: usize, reason: &str) -> io::Result<()> {
    let listener = UnixListener::from(socket::listen(&name(job, size))?);
    listener.set_nonblocking(false)?;
    loop {
        socket::send_text(&OwnedFd::from(listener.accept()?.0), &format!("{rank} {reason}"));
    }
}

/// The rank that the launcher of `job` says is gone, and why.
pub(super) fn read(job: &str, size: usize) -> Option<(usize, String)> {
    let connection = socket::connect(&name(job, size), false).ok()?.filter(is_same_user)?;
    let text = socket::receive_text(connection)?;
    let (rank, reason) = text.split_once(' ')?;
    Some((rank.parse().ok().filter(|&rank| rank < size)?, reason.into()))
}
