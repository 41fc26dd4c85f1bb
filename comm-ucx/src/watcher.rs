//! Wakes a rank's sleeping threads when its UCX worker has something to do.
//!
//! Those threads sleep on a futex, so that the ranks on their machine can wake them too. They cannot
//! also wait for the worker's descriptor, so the watcher has a thread that does. That thread wakes
//! only once after each `arm`, and so costs nothing while a call is polling.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Waker;

use comm_core::process::spawn;
use comm_core::{Error, Result};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

const WORKER_EVENT: u64 = 0;
const STOP_EVENT: u64 = 1;

/// Watches one worker. Dropping it ends its thread.
pub struct Watcher {
    shared: Arc<Shared>,
    /// A copy of the descriptor that is readable when the worker has something to do.
    worker: OwnedFd,
}

/// The part of a [`Watcher`] that its thread also uses.
struct Shared {
    epoll: OwnedFd,
    /// An eventfd that tells the thread to end.
    stop: OwnedFd,
    waker: Waker,
}

impl Watcher {
    /// Starts the watcher's thread. `worker` is the worker's event descriptor.
    pub fn start(worker: OwnedFd, waker: Waker) -> Result<Self> {
        let shared = Shared::new(&worker, waker).map_err(|cause| {
            Error::backend(format!("cannot watch UCX's descriptor: {cause}")).with_source(cause)
        })?;
        let shared = Arc::new(shared);
        let watched = shared.clone();
        spawn("ucx", move || watched.watch())?;
        Ok(Self { shared, worker })
    }

    /// Makes the watcher's thread wake the waker once, when the worker's descriptor is next
    /// readable.
    pub fn arm(&self) {
        let once = EventFlags::IN | EventFlags::ONESHOT;
        // An error is ignored. The sleeping thread then wakes when its time limit ends, which is
        // never long.
        _ = epoll::modify(&self.shared.epoll, &self.worker, EventData::new_u64(WORKER_EVENT), once);
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // Tell the watcher's thread to stop. A drop has no way to report a failed write.
        _ = rustix::io::write(&self.shared.stop, &1u64.to_ne_bytes());
    }
}

impl Shared {
    fn new(worker: &OwnedFd, waker: Waker) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let stop = eventfd(0, EventfdFlags::CLOEXEC)?;
        epoll::add(&epoll, &stop, EventData::new_u64(STOP_EVENT), EventFlags::IN)?;
        // Without `IN`, the worker's descriptor is not watched for input until `arm` is called.
        epoll::add(&epoll, worker, EventData::new_u64(WORKER_EVENT), EventFlags::ONESHOT)?;
        Ok(Self { epoll, stop, waker })
    }

    /// The body of the watcher's thread. It wakes the waker each time that `epoll` returns, until
    /// it is told to stop.
    fn watch(&self) {
        let mut events = Vec::with_capacity(2);
        loop {
            events.clear();
            match epoll::wait(&self.epoll, spare_capacity(&mut events), None) {
                Ok(_) | Err(Errno::INTR) => {}
                // With no watcher, a sleeping thread still wakes when its time limit ends.
                Err(_) => return,
            }
            if events.iter().any(|event| event.data.u64() == STOP_EVENT) {
                return;
            }
            self.waker.wake_by_ref();
        }
    }
}
