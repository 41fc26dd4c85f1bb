//! The mesh as a [`Transport`], and the thread that serves its sockets.
//!
//! A thread that sends a packet writes to the socket itself. The link's thread sleeps until a
//! socket is ready, reads what has arrived, and wakes the engine. That thread also retries failed
//! dials and finishes handshakes, whatever the program is doing.

use std::io;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use comm_core::Result;
use comm_core::base::lock;
use comm_core::process::spawn;
use comm_engine::{Event, Transport};

use super::mesh::Mesh;

/// How often deadlines are checked, and failed dials are tried again.
const TICK: Duration = Duration::from_millis(100);

/// A rank's end of the control link. Dropping it closes the sockets, and the link's thread then
/// ends.
pub struct Link {
    pub mesh: Arc<Mutex<Mesh>>,
    waker: Arc<OnceLock<Waker>>,
}

impl Link {
    pub fn start(mesh: Mesh) -> Result<Self> {
        let link = Self { mesh: Arc::new(Mutex::new(mesh)), waker: Arc::default() };
        let mesh = link.mesh.clone();
        let waker = link.waker.clone();
        spawn("control", move || serve(&mesh, &waker))?;
        Ok(link)
    }
}

/// The body of the link's thread. Until the mesh is shut, it serves the sockets that are ready,
/// runs the mesh's timers once every `TICK`, and wakes the engine if anything has happened.
fn serve(mesh: &Mutex<Mesh>, waker: &OnceLock<Waker>) {
    let poller = lock(mesh).poller.clone();
    let mut last_tick = Instant::now();
    loop {
        poller.sleep(TICK.saturating_sub(last_tick.elapsed()));
        let mut mesh = lock(mesh);
        if mesh.is_shut() {
            return;
        }
        let has_moved = mesh.poll();
        if last_tick.elapsed() >= TICK {
            mesh.tick();
            last_tick = Instant::now();
        }
        let has_news = has_moved || !mesh.events.is_empty();
        drop(mesh);
        if has_news && let Some(waker) = waker.get() {
            waker.wake_by_ref();
        }
    }
}

impl Transport for Link {
    fn try_send(&mut self, peer: usize, packet: &[u8]) -> io::Result<bool> {
        Ok(lock(&self.mesh).try_send(peer, packet))
    }

    fn try_recv(&mut self) -> io::Result<Option<Event>> {
        let mut mesh = lock(&self.mesh);
        if mesh.events.is_empty() {
            // This poll can consume a socket event, such as "writable". The link's thread then
            // never sees that event, and does not wake the threads that are waiting for it. So if a
            // socket was ready but there is no packet to return, this thread wakes them.
            let has_moved = mesh.poll();
            if has_moved
                && mesh.events.is_empty()
                && let Some(waker) = self.waker.get()
            {
                waker.wake_by_ref();
            }
        }
        Ok(mesh.events.pop_front())
    }

    fn is_flushed(&mut self, peer: usize) -> io::Result<bool> {
        Ok(lock(&self.mesh).is_flushed(peer))
    }

    fn set_waker(&mut self, waker: Waker) -> bool {
        self.waker.set(waker).is_ok()
    }

    fn address(&self, peer: usize) -> Option<String> {
        Some(lock(&self.mesh).describe(peer))
    }

    fn why_closed(&self, peer: usize) -> Option<String> {
        lock(&self.mesh).why_closed(peer)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        lock(&self.mesh).shut();
    }
}
