//! TCP sockets that never block, and the `epoll` instance that watches them.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SendFlags, Shutdown, SocketFlags, SocketType, sockopt};

use super::fork::Uninherited;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// How many keep-alive probes go unanswered before a connection fails.
const PROBES: u32 = 5;

/// Which socket is ready.
#[derive(Clone, Copy)]
pub enum Token {
    /// The listening socket. It is reported once for each new connection.
    Listener,
    /// The connection that was dialed to the given rank. It is edge-triggered: it is reported once
    /// each time that it becomes readable or writable.
    Dialed(usize),
    /// The accepted connection with this number. It is reported for as long as there is something
    /// to read.
    Accepted(u64),
}

impl Token {
    const LISTENER_WORD: u64 = u64::MAX;

    /// Packs the token into the one word that `epoll` stores: an even number for a dialed
    /// connection, and an odd one for an accepted connection.
    fn encode(self) -> u64 {
        match self {
            Self::Listener => Self::LISTENER_WORD,
            Self::Dialed(rank) => 2 * rank as u64,
            Self::Accepted(number) => 2 * number + 1,
        }
    }

    fn decode(word: u64) -> Self {
        if word == Self::LISTENER_WORD {
            Self::Listener
        } else if word.is_multiple_of(2) {
            Self::Dialed((word / 2) as usize)
        } else {
            Self::Accepted(word / 2)
        }
    }
}

#[derive(Clone)]
pub struct Poller(Arc<OwnedFd>);

impl Poller {
    /// Sleeps until a socket is ready, for at most `limit`. It consumes no event, so
    /// [`ready`](Self::ready) can then say which sockets are ready.
    pub fn sleep(&self, limit: Duration) {
        // An error, such as an interruption by a signal, only ends the sleep early.
        _ = poll(
            &mut [PollFd::new(&self.0, PollFlags::IN)],
            Timespec::try_from(limit).ok().as_ref(),
        );
    }

    /// Returns the sockets that are ready now, without waiting.
    pub fn ready(&self) -> impl Iterator<Item = Token> + use<> {
        let mut events =
            [epoll::Event { flags: EventFlags::empty(), data: EventData::new_u64(0) }; 64];
        let no_wait = Timespec::default();
        // On an error, report no socket. The events stay queued for the next call.
        let count = epoll::wait(&self.0, &mut events[..], Some(&no_wait)).unwrap_or(0);
        events.into_iter().take(count).map(|event| Token::decode(event.data.u64()))
    }

    /// Adds a socket to the poller, which will report it as `token`.
    fn watch(&self, fd: Uninherited, token: Token) -> Result<Socket> {
        let flags = match token {
            Token::Listener => EventFlags::IN | EventFlags::ET,
            Token::Dialed(_) => EventFlags::IN | EventFlags::OUT | EventFlags::ET,
            Token::Accepted(_) => EventFlags::IN,
        };
        epoll::add(&self.0, fd.get()?, EventData::new_u64(token.encode()), flags)?;
        Ok(Socket { fd, poller: self.clone() })
    }

    /// Begins to connect to `rank` at `address`, without waiting. If the attempt fails later, a
    /// read from the socket returns the error.
    pub fn dial(&self, address: SocketAddr, rank: usize, silence: Duration) -> Result<Socket> {
        let fd = open(address.ip())?;
        configure(&fd, silence)?;
        match net::connect(fd.get()?, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => self.watch(fd, Token::Dialed(rank)),
            Err(cause) => Err(cause),
        }
    }
}

fn open(ip: IpAddr) -> Result<Uninherited> {
    let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    net::socket_with(family, SocketType::STREAM, FLAGS, None).map(Uninherited::new)
}

/// Turns on keep-alive probes, so that an idle connection fails once the other machine has not
/// answered for `silence`.
fn configure(fd: &Uninherited, silence: Duration) -> Result<()> {
    let fd = fd.get()?;
    let interval = (silence / (PROBES + 1)).max(Duration::from_secs(1));
    sockopt::set_tcp_nodelay(fd, true)?;
    sockopt::set_tcp_keepidle(fd, interval)?;
    sockopt::set_tcp_keepintvl(fd, interval)?;
    sockopt::set_tcp_keepcnt(fd, PROBES)?;
    sockopt::set_socket_keepalive(fd, true)
}

pub struct Listener {
    socket: Socket,
    pub port: u16,
}

impl Listener {
    /// Listens on a port that the kernel picks, with a new poller.
    pub fn bind(ip: IpAddr) -> Result<Self> {
        let poller = Poller(Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?));
        let fd = open(ip)?;
        net::bind(fd.get()?, &SocketAddr::new(ip, 0))?;
        net::listen(fd.get()?, i32::MAX)?;
        let port = SocketAddr::try_from(net::getsockname(fd.get()?)?)?.port();
        Ok(Self { socket: poller.watch(fd, Token::Listener)?, port })
    }

    pub fn poller(&self) -> &Poller {
        &self.socket.poller
    }

    /// Accepts one connection, which the poller will report as `Token::Accepted(number)`. Fails
    /// with `AGAIN` if none is waiting.
    pub fn accept(&self, number: u64, silence: Duration) -> Result<Socket> {
        let fd = Uninherited::new(net::accept_with(self.socket.fd.get()?, FLAGS)?);
        configure(&fd, silence)?;
        self.poller().watch(fd, Token::Accepted(number))
    }
}

pub struct Socket {
    fd: Uninherited,
    poller: Poller,
}

impl Socket {
    /// Reads into `room` without waiting. Returns the number of bytes, which is 0 if none have
    /// arrived. The end of the stream is reported as the error `PIPE`.
    pub fn read(&self, room: &mut [u8]) -> Result<usize> {
        match rustix::io::read(self.fd.get()?, room) {
            Ok(0) => Err(Errno::PIPE),
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            outcome => outcome,
        }
    }

    /// Writes without waiting. Returns the number of bytes written, which is 0 if the socket is
    /// full.
    pub fn write(&self, bytes: &[u8]) -> Result<usize> {
        match net::send(self.fd.get()?, bytes, SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            outcome => outcome,
        }
    }

    /// Writes all of `bytes`, or fails. It is meant for the short messages of a handshake, which
    /// always fit in a new connection's send buffer.
    pub fn write_whole(&self, bytes: &[u8]) -> Result<()> {
        if self.write(bytes)? == bytes.len() { Ok(()) } else { Err(Errno::NOBUFS) }
    }

    pub fn is_connected(&self) -> bool {
        self.fd.get().and_then(net::getpeername).is_ok()
    }
}

/// Shuts the connection down. Closing the descriptor would not be enough, because a child process
/// has a copy of it until it calls `exec`.
impl Drop for Socket {
    fn drop(&mut self) {
        if let Ok(fd) = self.fd.get() {
            // Errors are ignored, since the descriptor is about to be closed anyway. `shutdown`
            // fails, for example, if the socket never connected.
            _ = epoll::delete(&self.poller.0, fd);
            _ = net::shutdown(fd, Shutdown::Both);
        }
    }
}
