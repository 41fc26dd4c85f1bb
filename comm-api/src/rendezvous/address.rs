//! A host and port, and how to listen or connect there.

use std::fmt;
use std::io::{self, ErrorKind, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use comm_core::wait::{Wait, sleep_until};
use comm_core::{Error, Result};
use rustix::io::Errno;
use rustix::net::sockopt::ipv6_v6only;

use super::connection::Connection;
use super::polling::poll_until;
use super::resolver::Resolver;

/// The time limit of one attempt to connect. The time is divided among the host's addresses, so
/// that an address that drops packets leaves time for the others. The limit must be under a second,
/// since `Wait` takes a longer poll to mean that the process was suspended.
const CONNECT_ATTEMPT: Duration = Duration::from_millis(800);

/// How long a server waits for its own name to resolve, before it listens on every interface.
const OWN_LOOKUP: Duration = Duration::from_secs(2);

/// A host and a port. It is public only for `commctl`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    host: String,
    port: u16,
}

impl Address {
    /// Returns `None` unless `host` is a valid name or an IP address. An IPv6 address may be in
    /// brackets.
    pub fn new(host: &str, port: u16) -> Option<Self> {
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        // An IPv6 address may name its interface, as in `fe80::1%eth0`.
        let unscoped = host.split_once('%').map_or(host, |(address, _interface)| address);
        let is_name = !host.is_empty()
            && host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let is_valid = is_name || unscoped.parse::<Ipv6Addr>().is_ok();
        if is_valid { Some(Self { host: host.into(), port }) } else { None }
    }

    /// Reads `HOST:PORT`.
    pub(super) fn parse(text: &str) -> Result<Self> {
        if let Some((host, port)) = text.rsplit_once(':')
            && let Ok(port) = port.parse()
            && let Some(address) = Self::new(host, port)
        {
            return Ok(address);
        }
        Err(Error::invalid(format!("the address {text:?} is not HOST:PORT")))
    }

    /// Opens non-blocking listeners at the host's addresses if this machine has them, and otherwise
    /// on every interface. If `self.port` is 0, the system picks a port, which is stored in
    /// `self.port`.
    pub fn listen(&mut self) -> io::Result<Vec<TcpListener>> {
        let own = self.own_addresses();
        match self.listen_at(&own) {
            // The name has not resolved, or no interface has its address, as behind NAT. A loopback
            // address gets no fallback, since it asks for local connections only.
            Err(error)
                if error.kind() == ErrorKind::AddrNotAvailable
                    && !own.iter().any(|address| address.ip().is_loopback()) =>
            {
                let every = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
                self.listen_at(&every.map(|ip| SocketAddr::new(ip, 0)))
            }
            outcome => outcome,
        }
    }

    /// The addresses that the host resolves to on this machine. Returns an empty list if the lookup
    /// times out, or if a name other than `localhost` resolves to loopback. Many machines map their
    /// own name to loopback, which other machines could not connect to.
    fn own_addresses(&self) -> Vec<SocketAddr> {
        if let Ok(ip) = self.host.parse::<IpAddr>() {
            return vec![SocketAddr::new(ip, 0)];
        }
        if self.host == "localhost" {
            return vec![(Ipv4Addr::LOCALHOST, 0).into(), (Ipv6Addr::LOCALHOST, 0).into()];
        }
        let mut resolver = Resolver::new(&self.host, 0);
        let mut addresses = Vec::new();
        sleep_until(Some(OWN_LOOKUP), || {
            // A lookup that has failed or not finished gives no addresses, so the wait goes on.
            addresses = resolver.latest().unwrap_or_default();
            !addresses.is_empty()
        });
        if addresses.iter().any(|address| address.ip().is_loopback()) {
            addresses.clear();
        }
        addresses.sort_unstable();
        addresses.dedup();
        addresses
    }

    /// Listens at as many of `addresses` as this machine has. Their ports are ignored: all
    /// listeners use `self.port`, which the first one picks if it is 0.
    fn listen_at(&mut self, addresses: &[SocketAddr]) -> io::Result<Vec<TcpListener>> {
        let mut listeners = Vec::new();
        let mut failure = ErrorKind::AddrNotAvailable.into();
        for &(mut address) in addresses {
            address.set_port(self.port);
            match TcpListener::bind(address) {
                Ok(listener) => {
                    self.port = listener.local_addr()?.port();
                    listeners.push(listener);
                }
                // Another program has the port, and clients that try this address would reach that
                // program. So the other addresses are not enough.
                Err(error) if error.kind() == ErrorKind::AddrInUse => return Err(error),
                Err(error) => failure = error,
            }
            // A listener on the IPv6 wildcard accepts IPv4 too, so the IPv4 wildcard is needed only
            // if the kernel has no IPv6 or `bindv6only` is set.
            let is_dual_stack = |listener| ipv6_v6only(listener) != Ok(true);
            if address.ip().is_unspecified() && listeners.last().is_some_and(is_dual_stack) {
                break;
            }
        }
        for listener in &listeners {
            listener.set_nonblocking(true)?;
        }
        if listeners.is_empty() { Err(failure) } else { Ok(listeners) }
    }

    /// Returns a function that tries once to connect, for under a second.
    pub fn connector(&self) -> impl FnMut() -> io::Result<TcpStream> + use<> {
        let mut resolver = Resolver::new(&self.host, self.port);
        move || connect(&resolver.latest()?)
    }

    /// Returns a function that connects, sends the short `request`, and reads an answer of `len`
    /// bytes. Each call goes as far as it can without waiting, and returns `None` if the answer is
    /// not complete yet. After an error, the next call starts again with a new connection.
    pub(super) fn dialer(
        &self,
        request: &[u8],
        len: usize,
    ) -> impl FnMut() -> io::Result<Option<(Connection, Vec<u8>)>> {
        // The connection on which the request has been sent, while its answer is incomplete.
        let mut pending = None;
        let mut connect = self.connector();
        move || {
            let mut connection = match pending.take() {
                Some(connection) => connection,
                None => {
                    let mut stream = connect()?;
                    // The request fits in the socket's buffer, so this does not block. A failure
                    // will show in the read.
                    _ = stream.write_all(request);
                    Connection::new(stream)?
                }
            };
            let Some(answer) = connection.take(len)? else {
                pending = Some(connection);
                return Ok(None);
            };
            Ok(Some((connection, answer)))
        }
    }

    /// Runs a [`dialer`](Self::dialer) until the answer has arrived. Failed connections are retried
    /// until the deadline, unless this process has run out of file descriptors. A timeout names the
    /// ranks in `awaited`.
    pub(super) fn dial(
        &self,
        request: &[u8],
        len: usize,
        awaited: &[usize],
        wait: Wait<'_>,
    ) -> Result<(Connection, Vec<u8>)> {
        let mut attempt = self.dialer(request, len);
        let mut last_failure = None;
        let poll = |last_failure: &mut Option<io::Error>| match attempt() {
            Ok(answer) => {
                *last_failure = None;
                Ok(answer)
            }
            Err(cause) if Errno::from_io_error(&cause) == Some(Errno::MFILE) => {
                let message = format!("cannot connect: {cause}; raise `ulimit -n`");
                Err(Error::launch(message).with_source(cause))
            }
            // The server may not have started yet. Keep the error for the timeout's text.
            Err(cause) => {
                *last_failure = Some(cause);
                Ok(None)
            }
        };
        match poll_until(wait, &mut last_failure, poll, |_| awaited.to_vec()) {
            Err(error) if error.kind() == comm_core::ErrorKind::Timeout => {
                Err(timed_out(error, last_failure))
            }
            outcome => outcome,
        }
    }
}

/// Adds a note to the timeout `error` about the last attempt to connect. `failure` is that
/// attempt's error, or `None` if the attempt connected but got no answer.
pub(super) fn timed_out(error: Error, failure: Option<io::Error>) -> Error {
    match failure {
        Some(cause) => {
            error.with_note(format!("the last try to connect gave: {cause}")).with_source(cause)
        }
        None => error.with_note("something listens there, but does not answer"),
    }
}

/// Tries each of a host's addresses once, and returns the first connection or the last error.
fn connect(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut failure = ErrorKind::NotFound.into();
    let time_per_address = CONNECT_ATTEMPT / addresses.len().max(1) as u32;
    for &address in addresses {
        match TcpStream::connect_timeout(&address, time_per_address) {
            // With nobody listening on a local port, TCP can connect a socket to itself.
            Ok(stream) if stream.local_addr()? == address => {
                failure = ErrorKind::ConnectionRefused.into()
            }
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}
