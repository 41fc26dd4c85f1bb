//! Looks up a host's addresses without blocking. The C library's lookup cannot be given a
//! deadline, so it runs on a separate thread.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

/// How long an answer is used before the next lookup. A name may appear, or move, at any time.
const REFRESH: Duration = Duration::from_millis(250);

type Answer = Result<Vec<SocketAddr>, Arc<io::Error>>;

/// Keeps looking up one host, on a thread of its own.
pub(super) struct Resolver {
    host: String,
    port: u16,
    latest: Answer,
    /// When the next lookup may begin.
    due: Instant,
    /// Receives the answer of the lookup that is under way, if there is one.
    lookup: Option<Receiver<Answer>>,
}

impl Resolver {
    pub fn new(host: &str, port: u16) -> Self {
        let silence = io::Error::new(ErrorKind::TimedOut, "the name server has not answered");
        Self {
            host: host.to_owned(),
            port,
            latest: Err(Arc::new(silence)),
            due: Instant::now(),
            lookup: None,
        }
    }

    /// Returns the latest answer without waiting, and begins a new lookup if one is due.
    pub fn latest(&mut self) -> io::Result<Vec<SocketAddr>> {
        if let Ok(ip) = self.host.parse::<IpAddr>() {
            return Ok(vec![(ip, self.port).into()]);
        }
        if Instant::now() >= self.due {
            let lookup = self.lookup.get_or_insert_with(|| start_lookup(&self.host, self.port));
            if let Ok(answer) = lookup.try_recv() {
                self.latest = answer;
                self.due = Instant::now() + REFRESH;
                self.lookup = None;
            }
        }
        self.latest.clone().map_err(io::Error::other)
    }
}

fn start_lookup(host: &str, port: u16) -> Receiver<Answer> {
    let name = (host.to_owned(), port);
    let (sender, receiver) = channel();
    let look_up = move || {
        let answer = name.to_socket_addrs().map(Vec::from_iter).map_err(Arc::new);
        // This fails only if the resolver has been dropped, and then nobody needs the answer.
        _ = sender.send(answer);
    };
    // If no thread can be started, a lookup that blocks is better than none.
    if comm_core::process::spawn("resolver", look_up.clone()).is_err() {
        look_up();
    }
    receiver
}
