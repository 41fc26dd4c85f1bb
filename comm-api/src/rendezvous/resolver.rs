//! Looks up a host's addresses without blocking. The C library's lookup has no deadline of ours.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

/// How long an answer is used before the next lookup. A name may appear, or move, at any time.
const REFRESH: Duration = Duration::from_millis(250);

type Answer = Result<Vec<SocketAddr>, Arc<io::Error>>;

/// Returns a function that gives the latest answer.
pub(super) fn resolver(
    host: &str,
    port: u16,
) -> impl FnMut() -> io::Result<Vec<SocketAddr>> + use<> {
    let host = host.to_owned();
    let silence = io::Error::new(ErrorKind::TimedOut, "the name server has not answered");
    let (mut latest, mut due, mut lookup) = (Err(Arc::new(silence)), Instant::now(), None);
    move || {
        if let Ok(ip) = host.parse::<IpAddr>() {
            return Ok(vec![(ip, port).into()]);
        }
        if Instant::now() >= due
            && let Ok(answer) = lookup.get_or_insert_with(|| start_lookup(&host, port)).try_recv()
        {
            (latest, due, lookup) = (answer, Instant::now() + REFRESH, None);
        }
        latest.clone().map_err(io::Error::other)
    }
}

fn start_lookup(host: &str, port: u16) -> Receiver<Answer> {
    let (name, (sender, receiver)) = ((host.to_owned(), port), channel());
    let look_up =
        move || _ = sender.send(name.to_socket_addrs().map(Vec::from_iter).map_err(Arc::new));
    // With no thread to be had, a late answer is better than none.
    if comm_core::process::spawn("resolver", look_up.clone()).is_err() {
        look_up();
    }
    receiver
}
