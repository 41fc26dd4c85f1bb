//! Starts communicators within a deadline.
//!
//! The communicators are created as blocking, since a non-blocking communicator starts a thread for
//! every call. NCCL's blocking start has no deadline, so each start runs on a thread of its own,
//! which is abandoned if it does not return in time.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SendError, sync_channel};
use std::time::Duration;

use comm_core::backend::Monitor;
use comm_core::base::Settings;
use comm_core::gpu::{DeviceMemory, DeviceStream, Gpu, Span};
use comm_core::process::spawn_with_stack;
use comm_core::wait::{Awaited, ExitReason, Progress, Wait};
use comm_core::{Error, Result};

use crate::library::Nccl;
use crate::op::{Arithmetic, Op};
use crate::raw::Raw;
use crate::sys;
use crate::{exit, retired};

/// The stack size of the thread that starts NCCL. NCCL's search of the machine's topology recurses
/// deeply, and NCCL's `init.cc` gives this size as safe.
const STACK_BYTES: usize = 8 << 20;

/// What one rank needs to join a communicator.
#[derive(Clone, Copy)]
pub struct Invitation {
    pub nccl: &'static Nccl,
    pub gpu: &'static Gpu,
    /// The same on all ranks.
    pub id: [u8; 128],
    pub rank: usize,
    pub size: usize,
}

/// Joins a communicator. The wait ends early if `peers` shows that a rank has been killed or has
/// aborted.
pub fn join(invitation: Invitation, peers: &dyn Monitor, wait: &Wait<'_>) -> Result<Raw> {
    // Making a group is a safe moment to destroy old communicators, as `retired` explains.
    retired::destroy_all();
    let Invitation { nccl, gpu, id, rank, size } = invitation;
    let init = move || {
        gpu.bind()?;
        Raw::init(nccl, id, rank, size)
    };
    let raw = in_background(init, |raw| raw.abort(), Some(peers), wait);
    exit::hook();
    raw
}

/// Tests `nccl` by running a kernel on a communicator with only this rank. A library can load and
/// yet be built for another driver or GPU, which shows only when a kernel runs.
pub fn trial(nccl: &'static Nccl, gpu: &'static Gpu, wait: &Wait<'_>) -> Result<()> {
    let run = move || {
        let stream = gpu.new_stream()?;
        let memory = DeviceMemory::new(&stream, 16)?;
        gpu.upload(memory.span(), &[0; 16])?;
        let raw = Raw::init(nccl, nccl.unique_id()?, 0, 1)?;
        let ran = run_an_average(&raw, memory.span(), &stream);
        // Some versions of NCCL forget their network plugin when the last communicator is
        // destroyed. With those versions, the trial's communicator is deliberately leaked.
        if ran.is_err() {
            raw.abort();
        } else if !sys::FORGETS_PLUGIN.contains(&nccl.version) {
            raw.destroy();
        }
        ran
    };
    in_background(run, drop, None, wait)
}

/// On one rank, an average is the only call for which NCCL runs a kernel.
fn run_an_average(raw: &Raw, data: Span<'_>, stream: &DeviceStream) -> Result<()> {
    let arithmetic = Arithmetic { dtype: sys::FLOAT32, width: 4, op: sys::AVG };
    raw.launch(&[Op::Reduce { to: data, from: data, arithmetic, root: 0 }], stream)?;
    raw.wait_until_ready()?;
    // No timeout is needed here, because the thread that waits for the trial enforces the deadline.
    let unlimited = Settings { timeout: None, warn_after: None, ..Settings::default() };
    stream.drain(&Wait::new(&"init", 0, &unlimited))
}

/// Runs `job` on a thread of its own, and waits for its result. If the wait fails first, the thread
/// is abandoned, and a value that `job` returns later is passed to `discard`.
fn in_background<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
    discard: fn(T),
    peers: Option<&dyn Monitor>,
    wait: &Wait<'_>,
) -> Result<T> {
    // The channel has no buffer, so the send fails unless the waiting thread really takes the
    // outcome.
    let (sender, receiver) = sync_channel(0);
    exit::STARTS_UNDER_WAY.fetch_add(1, SeqCst);
    let thread = spawn_with_stack("nccl-start", STACK_BYTES, move || {
        if let Err(SendError(Ok(unwanted))) = sender.send(job()) {
            discard(unwanted);
        }
        exit::STARTS_UNDER_WAY.fetch_sub(1, SeqCst);
    });
    if thread.is_err() {
        exit::STARTS_UNDER_WAY.fetch_sub(1, SeqCst);
    }
    let thread = thread?;
    let mut started = Started { receiver, outcome: None, peers };
    if let Err(error) = wait.until(&mut started) {
        // The thread is still inside NCCL. Register the exit hook, which keeps NCCL's own exit
        // handlers from running while that is so.
        exit::hook();
        return Err(error);
    }
    // A panic in the thread leaves no outcome, which is reported below.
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
        let mut lost = Vec::new();
        if let Some(rank) = peers.killed() {
            lost.push((rank, ExitReason::new(ExitReason::KILLED)));
        }
        lost.extend(peers.aborted());
        lost
    }

    fn rest(&mut self, _: Duration, limit: Duration) -> Result<Progress> {
        match self.receiver.recv_timeout(limit) {
            Err(RecvTimeoutError::Timeout) => return Ok(Progress::Blocked),
            Ok(outcome) => self.outcome = Some(outcome),
            // The job has panicked.
            Err(RecvTimeoutError::Disconnected) => self.outcome = None,
        }
        Ok(Progress::Done)
    }

    fn stall(&self) -> String {
        "NCCL has not started; NCCL_DEBUG=INFO shows how far it gets".to_owned()
    }
}
