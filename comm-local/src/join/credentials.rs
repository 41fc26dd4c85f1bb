//! Tells whether the process at the other end of a Unix socket is this user's.

use std::os::fd::{AsRawFd, OwnedFd};

/// The kernel gives the peer's user as this process's user namespace numbers it. rustix's wrapper
/// will not do: it cannot hold the process id 0 of a peer in another PID namespace.
pub fn is_same_user(connection: &OwnedFd) -> bool {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (socket, mut len) = (connection.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: the call writes at most `len` bytes to `peer`, which holds only integers.
    let code = unsafe {
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        )
    };
    code == 0 && peer.uid == rustix::process::geteuid().as_raw()
}
