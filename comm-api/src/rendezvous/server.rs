//! A store that lives in this process, and the thread that serves it to others.

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;
use std::time::Duration;

use comm_core::Result;
use comm_core::process::{Owner, spawn};
use comm_core::wait::sleep_until;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use super::Store;
use super::connection::Connection;
use super::peer::Peer;
use super::protocol::{Dialect, Will};
use super::table::Table;

/// The limit on connections that have not yet identified themselves as our clients. Beyond the
/// limit, the oldest such connection is closed. If it was a slow rank's, the rank connects again.
const MAX_UNIDENTIFIED: usize = 64;
/// How long dropping the server waits for ranks that have yet to read how their start has ended.
const LINGER: Duration = Duration::from_secs(3);
/// The timeout of the server thread's `poll`. The thread also pauses this long when it has run out
/// of file descriptors.
const TICK: Duration = Duration::from_millis(100);

pub(super) struct Server {
    state: Arc<ServerState>,
    /// `None` only during the drop.
    thread: Option<JoinHandle<()>>,
    owner: Owner,
}

struct ServerState {
    table: Table,
    listeners: Vec<TcpListener>,
    /// Set when `accept` runs out of file descriptors. The next `wait` that finds no value clears
    /// the flag and reports the problem.
    is_out_of_descriptors: AtomicBool,
    is_closed: AtomicBool,
}

impl Server {
    /// Serves `table`, which may hold keys that the first client must find.
    pub fn start(listeners: Vec<TcpListener>, table: Table) -> Result<Self> {
        let state = Arc::new(ServerState {
            table,
            listeners,
            is_out_of_descriptors: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        });
        let served = state.clone();
        let thread = Some(spawn("rendezvous", move || served.serve())?);
        Ok(Self { state, thread, owner: Owner::current() })
    }
}

impl ServerState {
    /// The loop of the server's thread, which runs until the server is dropped.
    fn serve(&self) {
        // The peers are in the order in which they connected.
        let mut peers: Vec<Peer> = Vec::new();
        while !self.is_closed.load(SeqCst) {
            self.serve_ready_peers(&mut peers);
            close_excess_unidentified(&mut peers);
            self.accept(&mut peers);
        }
    }

    /// Waits up to a [`TICK`] for a peer or a listener to be ready. Then serves the ready peers,
    /// and removes those whose connections have ended.
    fn serve_ready_peers(&self, peers: &mut Vec<Peer>) {
        let listeners = self.listeners.iter().map(|it| PollFd::new(it, PollFlags::IN));
        let mut polled: Vec<_> = peers.iter().map(Peer::poll_fd).chain(listeners).collect();
        // If `poll` fails, as on a signal, no peer is marked ready, and the caller polls again.
        _ = poll(&mut polled, Timespec::try_from(TICK).ok().as_ref());
        let readiness: Vec<_> = polled.iter().map(|fd| !fd.revents().is_empty()).collect();
        // The peers come first in `polled`, and `retain_mut` visits them in the same order.
        let mut readiness = readiness.into_iter();
        peers.retain_mut(|peer| {
            let is_ready = readiness.next() == Some(true);
            if is_ready { peer.serve(&self.table) } else { true }
        });
    }

    /// Accepts waiting connections. One call takes at most [`MAX_UNIDENTIFIED`] from each listener,
    /// so that new connections cannot starve the existing peers.
    fn accept(&self, peers: &mut Vec<Peer>) {
        for listener in &self.listeners {
            for accepted in listener.incoming().take(MAX_UNIDENTIFIED) {
                match accepted.and_then(Connection::new) {
                    Ok(connection) => peers.push(Peer::new(connection)),
                    Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => {
                        self.is_out_of_descriptors.store(true, SeqCst);
                        // The listener stays ready, so without a pause this thread would spin.
                        std::thread::sleep(TICK);
                        return;
                    }
                    // No connection is waiting, or the one that was has been reset.
                    Err(_) => break,
                }
            }
        }
    }
}

/// Closes the oldest connections that are not known to be clients, until [`MAX_UNIDENTIFIED`] are
/// left.
fn close_excess_unidentified(peers: &mut Vec<Peer>) {
    let unidentified = peers.iter().filter(|peer| !peer.is_client()).count();
    let excess = unidentified.saturating_sub(MAX_UNIDENTIFIED);
    peers.extract_if(.., |peer| !peer.is_client()).take(excess).for_each(drop);
}

impl Store for Server {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.owner.check().map_err(io::Error::other)?;
        Dialect::Ours.check_lengths(key, value)?;
        let table = &self.state.table;
        // A `Will` asks the server to store a value when a connection closes. The server's own
        // process has no connection, so its wills only mark their session as in use. An empty
        // value cancels the will.
        match Will::parse(key) {
            Some(will) if value.is_empty() => table.release(&will),
            Some(will) => table.hold(&will),
            None => {
                let mut stored = table.allocate(key, value.len())?;
                stored.bytes.extend_from_slice(value);
                table.set(key, Arc::new(stored));
            }
        }
        Ok(())
    }

    fn wait(&self, key: &str, timeout: Duration) -> io::Result<Option<Vec<u8>>> {
        self.owner.check().map_err(io::Error::other)?;
        Dialect::Ours.check_lengths(key, &[])?;
        let value = self.state.table.wait(key, timeout).map(|value| value.bytes.clone());
        if value.is_none() && self.state.is_out_of_descriptors.swap(false, SeqCst) {
            let advice = "the rendezvous needs one for each rank, so raise `ulimit -n`";
            return Err(io::Error::other(format!("{}; {advice}", Errno::MFILE)));
        }
        Ok(value)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let thread = self.thread.take();
        // A forked child shares the parent's sockets, so it must not shut them down. The server
        // thread does not exist in the child, so it cannot be joined.
        if !self.owner.is_current() {
            std::mem::forget(thread);
            return;
        }
        // Ranks that are still starting need the server in order to learn how their start has
        // ended.
        sleep_until(Some(LINGER), || !self.state.table.has_starting_ranks());
        self.state.is_closed.store(true, SeqCst);
        // Shutting a listener down wakes the thread from its poll.
        for listener in &self.state.listeners {
            // If that fails, the poll still times out within a `TICK`.
            _ = shutdown(listener, Shutdown::Both);
        }
        if let Some(thread) = thread {
            // The server is closed, so a panic on its thread no longer matters.
            _ = thread.join();
        }
    }
}
