//! Shows that a rank is alive before it has joined any shared memory.
//!
//! A beacon is a socket with an abstract name, which the kernel frees when the process ends.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::{io, net};

/// A rank's beacon, which stays lit until this is dropped.
pub(crate) struct Beacon {
    _socket: UnixDatagram,
}

fn address(nonce: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("comm-alive-{nonce:016x}"))
}

impl Beacon {
    pub fn light(nonce: u64) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(&address(nonce)?)?;
        socket.shutdown(net::Shutdown::Read)?;
        Ok(Self { _socket: socket })
    }

    /// Returns true if it is certain that no process holds the beacon `nonce`.
    pub fn is_out(nonce: u64) -> bool {
        let reach = || UnixDatagram::unbound()?.connect_addr(&address(nonce)?);
        reach().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    }
}
