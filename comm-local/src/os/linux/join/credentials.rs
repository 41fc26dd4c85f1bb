//! Tells whether the process at the other end of a Unix socket is this user's.

use std::os::fd::{AsRawFd, OwnedFd};

/// Returns true if the peer of `connection` runs as this process's user. The kernel translates the
/// peer's user id into this process's user namespace.
///
/// This calls libc because rustix's wrapper cannot represent the process id 0, which a peer in
/// another PID namespace has.
pub fn is_same_user(connection: &OwnedFd) -> bool {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let socket = connection.as_raw_fd();
    let mut len = size_of_val(&peer) as libc::socklen_t;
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
