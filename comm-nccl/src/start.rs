//! Starts communicators within a deadline.
//!
//! They are blocking ones, since a non-blocking one starts a thread for every call. So each start runs on a
//! thread of its own, which is left behind if it does not return in time.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Duration;

use comm_core::backend::Monitor;
use comm_core::base::Settings;
use comm_core::gpu::{DeviceMemory, Gpu};
use comm_core::process::spawn_with_stack;
use comm_core::wait::{Awaited, ExitReason, Progress, Wait};
use comm_core::{Error, Result};

use crate::library::Nccl;
use crate::raw::{Arithmetic, Op, Raw};
use crate::sys;
use crate::{exit, retired};

/// NCCL's search of the machine's topology recurses deeply. This is what its `init.cc` calls safe.
const STACK_BYTES: usize = 8 << 20;

/// How many threads are in a start. It publishes nothing else.
static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);

pub fn is_under_way() -> bool {
    UNDER_WAY.load(SeqCst) > 0
}

/// Joins the group of `size` ranks that were given `id`. `peers` tells of those that will never come.
pub fn join(
    (nccl, gpu): (&'static Nccl, &'static Gpu),
    (id, rank, size): ([u8; 128], usize, usize),
    peers: &dyn Monitor,
    wait: &Wait<'_>,
) -> Result<Raw> {
    retired::destroy_all();
    let init = move || gpu.bind().and_then(|()| Raw::init(nccl, id, rank, size));
    let raw = in_background(init, |raw| raw.abort(), Some(peers), wait);
    exit::hook();
    raw
}

/// Runs a kernel on a communicator of this rank alone. A library can load and yet be built for another
/// driver or GPU, and nothing else shows that.
pub fn trial(nccl: &'static Nccl, gpu: &'static Gpu, wait: &Wait<'_>) -> Result<()> {
    let run = move || {
        let stream = gpu.new_stream()?;
        let memory = DeviceMemory::new(&stream, 16)?;
        gpu.upload(memory.span(), &[0; 16])?;
        let raw = Raw::init(nccl, nccl.unique_id()?, 0, 1)?;
        // On one rank, only an average is more than a copy.
        let op = Op::Reduce(memory.span(), memory.span(), Arithmetic(sys::FLOAT32, 4, sys::AVG), 0);
        let unlimited = Settings { timeout: None, warn_after: None, ..Settings::default() };
        let ran = raw.launch(&[op], &stream).and_then(|_| raw.wait_until_ready());
        let ran = ran.and_then(|()| stream.drain(&Wait::new(&"init", 0, &unlimited)));
        // Where NCCL would forget its network plugin, this communicator lasts as long as the process.
        if ran.is_err() {
            raw.abort();
        } else if !sys::FORGETS_PLUGIN.contains(&nccl.version) {
            raw.destroy();
        }
        ran
    };
    in_background(run, drop, None, wait)
}

/// Waits for `job`. What it makes too late goes to `discard`.
fn in_background<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
    discard: fn(T),
    peers: Option<&dyn Monitor>,
    wait: &Wait<'_>,
) -> Result<T> {
    let (sender, receiver) = sync_channel(0);
    UNDER_WAY.fetch_add(1, SeqCst);
    let thread = spawn_with_stack("nccl-start", STACK_BYTES, move || {
        if let Err(unwanted) = sender.send(job()) {
            _ = unwanted.0.map(discard);
        }
        UNDER_WAY.fetch_sub(1, SeqCst);
    });
    let thread = thread.inspect_err(|_| _ = UNDER_WAY.fetch_sub(1, SeqCst))?;
    let mut started = Started { receiver, outcome: None, peers };
    wait.until(&mut started).inspect_err(|_| exit::hook())?;
    _ = thread.join();
    started
        .outcome
        .unwrap_or_else(|| Err(Error::backend("the thread that starts NCCL has panicked")))
}

struct Started<'a, T> {
    receiver: Receiver<Result<T>>,
    outcome: Option<Result<T>>,
    peers: Option<&'a dyn Monitor>,
}

impl<T> Awaited for Started<'_, T> {
    fn poll(&mut self) -> Result<Progress> {
        self.rest(Duration::ZERO, Duration::ZERO)
    }

    fn lost(&mut self, _: Duration) -> Vec<(usize, ExitReason)> {
        let Some(peers) = self.peers else { return Vec::new() };
        let killed = peers.killed().map(|rank| (rank, ExitReason::new(ExitReason::KILLED)));
        killed.into_iter().chain(peers.aborted()).collect()
    }

    fn rest(&mut self, _: Duration, limit: Duration) -> Result<Progress> {
        match self.receiver.recv_timeout(limit) {
            Err(RecvTimeoutError::Timeout) => return Ok(Progress::Blocked),
            received => self.outcome = received.ok(),
        }
        Ok(Progress::Done)
    }

    fn stall(&self) -> String {
        "NCCL has not started; NCCL_DEBUG=INFO shows how far it gets".to_owned()
    }
}
