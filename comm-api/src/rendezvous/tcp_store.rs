//! The store that comes with the library.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use comm_core::wait::sleep_until;
use comm_core::{Error, ErrorKind, Result};

use super::address::timed_out;
use super::client::{Client, not_a_store};
use super::protocol::{Dialect, GREETING_ANSWER_BYTES, greeting};
use super::server::Server;
use super::table::{Limits, Table};
use super::{Address, PREFIX, Store};

/// The server's memory limit for a program's own keys. The keys of worlds that are connecting have
/// a separate limit of the same size.
const TABLE_BYTES: usize = 256 << 20;

/// A [`Store`] at a TCP address. One process [listens](Self::listen), and the others
/// [connect](Self::connect). Clones share the keys, or the connection.
///
/// It has no authentication, so use it on a network that you trust.
///
/// ```
/// use std::time::Duration;
/// use comm_api::{Rendezvous, Store};
///
/// let patience = Duration::from_secs(60);
/// let server = Rendezvous::listen("127.0.0.1:0")?;
/// let client = Rendezvous::connect(&server.address(), patience)?;
/// client.set("epoch", b"7")?;
/// assert_eq!(server.wait("epoch", patience)?.unwrap(), b"7");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Rendezvous {
    store: Arc<dyn Store>,
    address: Address,
}

impl Rendezvous {
    /// Keeps keys in this process, and serves them at `HOST:PORT` until the last clone is dropped.
    /// That drop waits up to 3 s for ranks that are still connecting.
    ///
    /// It listens only at the addresses that the host stands for. If the host is a name other than
    /// `localhost` that resolves to loopback here, or if no interface has its address, it listens
    /// on every interface. Port 0 picks a free one.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the address is malformed, and `Launch` if the port cannot be had.
    pub fn listen(address: &str) -> Result<Self> {
        let mut address = Address::parse(address)?;
        let listeners = address.listen().map_err(|cause| {
            Error::launch(format!("cannot listen at {address}: {cause}")).with_source(cause)
        })?;
        let limits = Limits {
            rank_prefix: PREFIX.into(),
            rank_bytes: TABLE_BYTES,
            other_bytes: TABLE_BYTES,
        };
        Ok(Self { store: Arc::new(Server::start(listeners, Table::new(limits))?), address })
    }

    /// Connects to the rendezvous at `HOST:PORT`, or to a `TCPStore` of torch 2.2 or later. It
    /// keeps trying for `timeout`. After that, `timeout` is also the limit on each of the server's
    /// answers. On a `TCPStore`, keys are shared with Python's `set` and `get`.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the address is malformed or the timeout is zero, `Timeout` if nothing
    /// answers, and `Launch` if what answers is neither a rendezvous nor a `TCPStore`.
    pub fn connect(address: &str, timeout: Duration) -> Result<Self> {
        let address = Address::parse(address)?;
        if timeout.is_zero() {
            return Err(Error::invalid("the timeout of a rendezvous must be above zero"));
        }
        // Keep trying until the greeting is answered. `outcome` is the result of the last try.
        let greeting = greeting(PREFIX);
        let mut attempt = address.dialer(&greeting, GREETING_ANSWER_BYTES);
        let mut outcome = Ok(None);
        sleep_until(Some(timeout), || {
            outcome = attempt();
            matches!(outcome, Ok(Some(_)))
        });
        drop(attempt);
        let client = match outcome {
            Ok(Some((greeted, answer))) => match Dialect::of(&answer) {
                Some(dialect) => Client::new(greeted, dialect, Some(timeout)),
                None => Err(not_a_store()),
            },
            // The time has run out.
            outcome => {
                let seconds = timeout.as_secs_f64();
                let cause = format!("the rendezvous at {address} has not answered in {seconds} s");
                return Err(timed_out(Error::new(ErrorKind::Timeout, cause), outcome.err()));
            }
        };
        let client = client.map_err(|cause| {
            Error::launch(format!("cannot connect to {address}: {cause}")).with_source(cause)
        })?;
        Ok(Self { store: Arc::new(client), address })
    }

    /// `HOST:PORT`, with the port that was picked if it was 0.
    pub fn address(&self) -> String {
        self.address.to_string()
    }
}

/// A key may have 8 KiB and a value 64 MiB, and the server holds 256 MiB in all. On a `TCPStore`,
/// the limits are 8 KiB less one byte for a key, and 8 MiB for a value. Past a limit, `set` fails
/// and changes nothing. Setting an empty value frees the memory of the key's old value.
impl Store for Rendezvous {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.store.set(key, value)
    }

    fn wait(&self, key: &str, timeout: Duration) -> io::Result<Option<Vec<u8>>> {
        self.store.wait(key, timeout)
    }

    fn local_ip(&self) -> Option<std::net::IpAddr> {
        self.store.local_ip()
    }
}

impl fmt::Debug for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the rendezvous at {}", self.address)
    }
}
