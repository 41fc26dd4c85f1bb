//! Looks up a host's addresses without blocking. The C library's lookup has no deadline of ours.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

/// How long an answer is used before the next lookup. A name may appear, or move, at any time.
const REFRESH: Duration = Duration::from_millis(250);

type Answer = Result<Vec<SocketAddr>, Arc<io::Error>>;

pub(super) struct Resolver<'a> {
    host: &'a str,
    port: u16,
    lookup: Option<Receiver<Answer>>,
    latest: Option<(Answer, Instant)>,
}

impl<'a> Resolver<'a> {
    pub fn new(host: &'a str, port: u16) -> Self {
        Self { host, port, lookup: None, latest: None }
    }

    /// The latest answer.
    pub fn addresses(&mut self) -> io::Result<Vec<SocketAddr>> {
        if let Ok(ip) = self.host.parse::<IpAddr>() {
            return Ok(vec![(ip, self.port).into()]);
        }
        if self.lookup.is_none()
            && self.latest.as_ref().is_none_or(|(_, at)| at.elapsed() > REFRESH)
        {
            self.lookup = Some(self.start_lookup());
        }
        if let Some(answer) = self.lookup.as_ref().and_then(|lookup| lookup.try_recv().ok()) {
            (self.lookup, self.latest) = (None, Some((answer, Instant::now())));
        }
        match &self.latest {
            Some((answer, _)) => answer.clone().map_err(io::Error::other),
            None => Err(io::Error::new(ErrorKind::TimedOut, "the name server has not answered")),
        }
    }

    fn start_lookup(&self) -> Receiver<Answer> {
        let (name, (sender, receiver)) = ((self.host.to_owned(), self.port), channel());
        let look_up =
            move || _ = sender.send(name.to_socket_addrs().map(Vec::from_iter).map_err(Arc::new));
        // With no thread to be had, a late answer is better than none.
        if comm_core::process::spawn("resolver", look_up.clone()).is_err() {
            look_up();
        }
        receiver
    }
}
