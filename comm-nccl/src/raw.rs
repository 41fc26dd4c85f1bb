//! Safe wrappers for NCCL's functions on one `ncclComm_t`. Only one thread at a time may call those
//! functions.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use comm_core::base::lock;
use comm_core::gpu::{DeviceStream, Span};
use comm_core::wait::sleep_until;
use comm_core::{Error, Result};

use crate::library::Nccl;
use crate::op::{Arithmetic, Op};
use crate::sys::{self, Code, UINT8};

/// A launch that takes this long is waiting for a peer or the driver, and only an abort will end
/// it.
const BLOCKED_AFTER: Duration = Duration::from_millis(500);

/// An NCCL communicator. It has no `Drop`, because destroying and aborting can both block. So it
/// leaks unless `destroy` or `abort` is called.
pub struct Raw {
    nccl: &'static Nccl,
    comm: *mut sys::Comm,
    rank: usize,
    size: usize,
    /// A thread holds this lock during each of its NCCL calls on the communicator. The comments
    /// here then say that the thread "has the turn".
    turn: Mutex<()>,
    /// Set when a destroy or an abort begins. Each call checks this flag after taking the turn.
    has_ended: AtomicBool,
    /// Set once the destroy or the abort has returned.
    is_gone: AtomicBool,
}

// SAFETY: a communicator may move between threads.
unsafe impl Send for Raw {}
// SAFETY: the `turn` lock lets one thread at a time use the communicator. The only exception is
// `abort`, which explains why it is allowed.
unsafe impl Sync for Raw {}

/// A rank or a size, as NCCL takes it.
fn int(value: usize) -> c_int {
    // A value that does not fit becomes negative, which NCCL refuses.
    c_int::try_from(value).unwrap_or(c_int::MIN)
}

/// The device address of `span`. Panics if the span is shorter than `len` bytes.
fn start(span: Span<'_>, len: usize) -> *mut c_void {
    std::ptr::without_provenance_mut(span.slice(0..len).address() as usize)
}

impl Raw {
    /// Joins a group, on the calling thread's GPU. It waits for the other ranks, with no deadline.
    pub fn init(nccl: &'static Nccl, id: [u8; 128], rank: usize, size: usize) -> Result<Self> {
        let mut comm = null_mut();
        let mut config = sys::Config::BLOCKING;
        let init = nccl.functions.ncclCommInitRankConfig;
        // SAFETY: NCCL reads `config` and writes `comm` before it returns.
        let code = unsafe { init(&mut comm, int(size), sys::UniqueId(id), int(rank), &mut config) };
        nccl.check("ncclCommInitRankConfig", code)?;
        if comm.is_null() {
            return Err(Error::backend("NCCL made no communicator"));
        }
        let raw = Self {
            nccl,
            comm,
            rank,
            size,
            turn: Mutex::default(),
            has_ended: AtomicBool::new(false),
            is_gone: AtomicBool::new(false),
        };
        if let Err(error) = raw.wait_until_ready() {
            raw.abort();
            return Err(error);
        }
        Ok(raw)
    }

    /// Waits for this thread's turn. Fails if the communicator has been ended.
    fn enter(&self) -> Result<MutexGuard<'_, ()>> {
        let turn = lock(&self.turn);
        if self.has_ended.load(SeqCst) {
            return Err(Error::backend("this rank has left the job"));
        }
        Ok(turn)
    }

    /// Takes the turn, or returns `None` if another thread has it.
    fn try_turn(&self) -> Option<MutexGuard<'_, ()>> {
        match self.turn.try_lock() {
            Ok(turn) => Some(turn),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Whether NCCL has finished its last call, so that the next call may be made.
    pub fn is_ready(&self) -> Result<bool> {
        self.status(self.enter()?)
    }

    pub fn wait_until_ready(&self) -> Result<()> {
        let mut status = Ok(false);
        sleep_until(None, || {
            status = self.is_ready();
            !matches!(status, Ok(false))
        });
        status?;
        Ok(())
    }

    /// Fails if one of NCCL's own threads has failed. If another thread has the turn, this returns
    /// `Ok` without checking, rather than wait.
    pub fn check_background(&self) -> Result<()> {
        if let Some(turn) = self.try_turn()
            && !self.has_ended.load(SeqCst)
        {
            self.status(turn)?;
        }
        Ok(())
    }

    /// Whether NCCL has finished its last call. Fails if that call, or one of NCCL's threads, has
    /// failed.
    fn status(&self, _turn: MutexGuard<'_, ()>) -> Result<bool> {
        let mut status = sys::SUCCESS;
        // SAFETY: the communicator is live, and `status` is a place for the result.
        let code = unsafe { (self.nccl.functions.ncclCommGetAsyncError)(self.comm, &mut status) };
        self.nccl.check("ncclCommGetAsyncError", code)?;
        self.is_done("the background", status)
    }

    /// True for success and false for `IN_PROGRESS`. Any other code is an error of `function`.
    fn is_done(&self, function: &str, code: Code) -> Result<bool> {
        self.nccl.check(function, code)?;
        Ok(code == sys::SUCCESS)
    }

    /// Queues `ops` on `stream` as one group, and returns true if they are on the stream now. With
    /// `NCCL_COMM_BLOCKING=0` it may return false, and the caller must then wait until the
    /// communicator [is ready](Self::is_ready).
    pub fn launch(&self, ops: &[Op<'_>], stream: &DeviceStream) -> Result<bool> {
        let _turn = self.enter()?;
        if let [op] = ops {
            return self.call(*op, stream);
        }
        // SAFETY: `ncclGroupStart` takes no arguments. Once started, the group is always ended
        // below.
        let started = unsafe { (self.nccl.functions.ncclGroupStart)() };
        self.nccl.check("ncclGroupStart", started)?;
        // An error here is returned only after the group has been ended.
        let added = ops.iter().try_for_each(|op| self.call(*op, stream).map(drop));
        // SAFETY: this thread has started a group.
        let ended = unsafe { (self.nccl.functions.ncclGroupEnd)() };
        added?;
        self.is_done("ncclGroupEnd", ended)
    }

    /// Calls the NCCL function for `op`. Returns false if NCCL reports that the call is still in
    /// progress. The caller must have the turn.
    fn call(&self, op: Op<'_>, stream: &DeviceStream) -> Result<bool> {
        let Self { nccl: Nccl { functions, newer, .. }, comm, rank, size, .. } = *self;
        let stream = sys::Stream(stream.raw());
        let newer = || newer.as_ref().ok_or_else(|| Error::backend("this NCCL is too old"));
        let on_root = |root: usize, len: usize| if root == rank { len } else { 0 };
        macro_rules! call {
            ($table:expr, $name:ident($($argument:expr),*)) => {{
                let function = $table.$name;
                // SAFETY: the communicator and stream are live. `start` checks that each span has
                // the bytes that NCCL will touch, and spans outlast the work queued on them.
                let code = unsafe { function($($argument,)* comm, stream) };
                self.is_done(stringify!($name), code)
            }};
        }
        match op {
            Op::AllReduce { to, from, arithmetic: Arithmetic { dtype, width, op } } => {
                let len = to.len();
                call!(
                    functions,
                    ncclAllReduce(start(from, len), start(to, len), len / width, dtype, op)
                )
            }
            Op::Reduce { to, from, arithmetic: Arithmetic { dtype, width, op }, root } => {
                let len = from.len();
                let to = start(to, on_root(root, len));
                call!(
                    functions,
                    ncclReduce(start(from, len), to, len / width, dtype, op, int(root))
                )
            }
            Op::ReduceScatter { to, from, arithmetic: Arithmetic { dtype, width, op } } => {
                let len = to.len();
                let from = start(from, len * size);
                call!(functions, ncclReduceScatter(from, start(to, len), len / width, dtype, op))
            }
            Op::Broadcast { to, from, root } => {
                let len = to.len();
                let from = start(from, on_root(root, len));
                call!(functions, ncclBroadcast(from, start(to, len), len, UINT8, int(root)))
            }
            Op::AllGather { to, from } => {
                let len = from.len();
                call!(functions, ncclAllGather(start(from, len), start(to, len * size), len, UINT8))
            }
            Op::AllToAll { to, from } => {
                let len = to.len();
                call!(newer()?, ncclAlltoAll(start(from, len), start(to, len), len / size, UINT8))
            }
            Op::Gather { to, from, root } => {
                let len = from.len();
                let to = start(to, on_root(root, len * size));
                call!(newer()?, ncclGather(start(from, len), to, len, UINT8, int(root)))
            }
            Op::Scatter { to, from, root } => {
                let len = to.len();
                let from = start(from, on_root(root, len * size));
                call!(newer()?, ncclScatter(from, start(to, len), len, UINT8, int(root)))
            }
            Op::Send { from, peer } => {
                let len = from.len();
                call!(functions, ncclSend(start(from, len), len, UINT8, int(peer)))
            }
            Op::Recv { to, peer } => {
                let len = to.len();
                call!(functions, ncclRecv(start(to, len), len, UINT8, int(peer)))
            }
        }
    }

    /// Flushes what has been sent, and frees the communicator. This may block until the other ranks
    /// of this machine have destroyed their communicators too.
    pub fn destroy(&self) {
        let turn = lock(&self.turn);
        let has_ended = self.has_ended.swap(true, SeqCst);
        drop(turn);
        if !has_ended {
            // SAFETY: the communicator is live, and this is its last use.
            unsafe { (self.nccl.functions.ncclCommDestroy)(self.comm) };
            self.is_gone.store(true, SeqCst);
        }
    }

    /// Stops the communicator's kernels, and frees the communicator. NCCL's abort can hang for
    /// ever. Only the first `abort` or `destroy` does anything. Once that first one has returned,
    /// no launch is under way any more.
    pub fn abort(&self) {
        if self.has_ended.swap(true, SeqCst) {
            return;
        }
        // Give a running call some time to return. If the call is still running after that, it is
        // blocked, and a revoke ends it before the abort frees anything.
        let no_call_is_running = sleep_until(Some(BLOCKED_AFTER), || self.try_turn().is_some());
        if !no_call_is_running && let Some(revoke) = &self.nccl.revoke {
            // SAFETY: the communicator is live. Revoking is NCCL's way to end another thread's call
            // on a communicator, and it frees nothing.
            unsafe { (revoke.ncclCommRevoke)(self.comm, 0) };
            self.wait_for_running_call();
        }
        // SAFETY: the communicator is live, and no call on it begins from now on. If this NCCL
        // cannot revoke, another thread may still be blocked in a call. The abort first sets a flag
        // that ends that call, and frees the communicator only after it has waited for the kernels
        // and NCCL's threads. NCCL does not promise that the call has returned by then, but offers
        // no other way to end it.
        unsafe { (self.nccl.functions.ncclCommAbort)(self.comm) };
        self.wait_for_running_call();
        self.is_gone.store(true, SeqCst);
    }

    /// Waits until the thread that has the turn, if any, has returned from NCCL.
    fn wait_for_running_call(&self) {
        drop(lock(&self.turn));
    }

    pub fn destroys_on_its_own_thread(&self) -> bool {
        sys::DESTROYS_ON_A_THREAD.contains(&self.nccl.version)
    }

    /// Whether a destroy or an abort has begun.
    pub fn is_ending(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    /// Whether the communicator has been destroyed or aborted, and no thread is still inside NCCL
    /// for it.
    pub fn is_gone(&self) -> bool {
        self.is_gone.load(SeqCst)
    }
}
