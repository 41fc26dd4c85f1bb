//! Safe fronts for the calls on one `ncclComm_t`, which one thread at a time may make.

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
use crate::sys::{self, Code, DataType, RedOp, UINT8};

/// A launch that takes this long is waiting for a peer or the driver, and only an abort will end it.
const BLOCKED_AFTER: Duration = Duration::from_millis(500);

/// A communicator. It leaks unless it is destroyed or aborted, since either can block.
pub struct Raw {
    nccl: &'static Nccl,
    comm: *mut sys::Comm,
    rank: usize,
    size: usize,
    /// Held during each call.
    turn: Mutex<()>,
    /// Set by the thread that ends it. Each call looks here once it has its turn.
    has_ended: AtomicBool,
    /// Set once that thread is done.
    is_gone: AtomicBool,
}

// SAFETY: a communicator may move between threads.
unsafe impl Send for Raw {}
// SAFETY: threads take turns with it, except as `abort` says.
unsafe impl Sync for Raw {}

/// How NCCL reduces: the type, its size in bytes, and the operator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arithmetic(pub DataType, pub usize, pub RedOp);

/// One of NCCL's calls. Where there are two buffers, the output comes first. A buffer that only the
/// root uses may be empty elsewhere.
#[derive(Clone, Copy)]
pub enum Op<'a> {
    AllReduce(Span<'a>, Span<'a>, Arithmetic),
    Reduce(Span<'a>, Span<'a>, Arithmetic, usize),
    ReduceScatter(Span<'a>, Span<'a>, Arithmetic),
    Broadcast(Span<'a>, Span<'a>, usize),
    AllGather(Span<'a>, Span<'a>),
    AllToAll(Span<'a>, Span<'a>),
    Gather(Span<'a>, Span<'a>, usize),
    Scatter(Span<'a>, Span<'a>, usize),
    Send(Span<'a>, usize),
    Recv(Span<'a>, usize),
}

fn int(value: usize) -> c_int {
    // NCCL refuses a negative rank or size.
    c_int::try_from(value).unwrap_or(c_int::MIN)
}

/// The start of `span`, which must have `len` bytes.
fn start(span: Span<'_>, len: usize) -> *mut c_void {
    std::ptr::without_provenance_mut(span.slice(0..len).address() as usize)
}

impl Raw {
    /// Joins a group, on the calling thread's GPU. It waits for the other ranks, with no deadline.
    pub fn init(nccl: &'static Nccl, id: [u8; 128], rank: usize, size: usize) -> Result<Self> {
        let (mut comm, mut config) = (null_mut(), sys::Config::BLOCKING);
        let init = nccl.functions.ncclCommInitRankConfig;
        // SAFETY: NCCL reads `config` and writes `comm` before it returns.
        let code = unsafe { init(&mut comm, int(size), sys::UniqueId(id), int(rank), &mut config) };
        nccl.check("ncclCommInitRankConfig", code)?;
        if comm.is_null() {
            return Err(Error::backend("NCCL made no communicator"));
        }
        let (turn, has_ended, is_gone) = Default::default();
        let raw = Self { nccl, comm, rank, size, turn, has_ended, is_gone };
        raw.wait_until_ready().inspect_err(|_| raw.abort()).map(|()| raw)
    }

    fn enter(&self) -> Result<MutexGuard<'_, ()>> {
        let turn = lock(&self.turn);
        match self.has_ended.load(SeqCst) {
            true => Err(Error::backend("this rank has left the job")),
            false => Ok(turn),
        }
    }

    fn try_turn(&self) -> Option<MutexGuard<'_, ()>> {
        match self.turn.try_lock() {
            Err(TryLockError::Poisoned(turn)) => Some(turn.into_inner()),
            turn => turn.ok(),
        }
    }

    /// Whether the last call has been carried out, so that the next may be made.
    pub fn is_ready(&self) -> Result<bool> {
        self.status(self.enter()?)
    }

    pub fn wait_until_ready(&self) -> Result<()> {
        let mut status = Ok(false);
        sleep_until(None, || {
            status = self.is_ready();
            !matches!(status, Ok(false))
        });
        status.map(drop)
    }

    /// Fails if one of NCCL's threads has. It does not wait for a call that is under way.
    pub fn check_background(&self) -> Result<()> {
        let turn = self.try_turn().filter(|_| !self.has_ended.load(SeqCst));
        turn.map_or(Ok(()), |turn| self.status(turn).map(drop))
    }

    fn status(&self, _turn: MutexGuard<'_, ()>) -> Result<bool> {
        let mut status = sys::SUCCESS;
        // SAFETY: the communicator is live, and `status` is a place for the result.
        let code = unsafe { (self.nccl.functions.ncclCommGetAsyncError)(self.comm, &mut status) };
        self.nccl.check("ncclCommGetAsyncError", code)?;
        self.nccl.check("the background", status).map(|()| status == sys::SUCCESS)
    }

    /// Queues `ops` on `stream` as one group, and says whether they are on it. With `NCCL_COMM_BLOCKING=0`
    /// they may only be once the communicator [is ready](Self::is_ready).
    pub fn launch(&self, ops: &[Op<'_>], stream: &DeviceStream) -> Result<bool> {
        let (_turn, Nccl { functions, .. }) = (self.enter()?, self.nccl);
        let check = |name, code| self.nccl.check(name, code).map(|()| code == sys::SUCCESS);
        let add = |op: &Op<'_>| {
            self.add(*op, sys::Stream(stream.raw())).and_then(|(name, code)| check(name, code))
        };
        if let [op] = ops {
            return add(op);
        }
        // SAFETY: it takes no arguments, and the group is ended below whatever happens.
        check("ncclGroupStart", unsafe { (functions.ncclGroupStart)() })?;
        let added = ops.iter().try_for_each(|op| add(op).map(drop));
        // SAFETY: this thread has started a group.
        added.and(check("ncclGroupEnd", unsafe { (functions.ncclGroupEnd)() }))
    }

    fn add(&self, op: Op<'_>, stream: sys::Stream) -> Result<(&'static str, Code)> {
        let Self { nccl: Nccl { functions, newer, .. }, comm, rank, size, .. } = *self;
        let newer = || newer.as_ref().ok_or_else(|| Error::backend("this NCCL is too old"));
        let on_root = |root: usize, len: usize| if root == rank { len } else { 0 };
        macro_rules! call {
            ($table:expr, $name:ident($($argument:expr),*)) => {{
                let function = $table.$name;
                // SAFETY: the communicator and stream are live. `start` checks that each span has
                // the bytes that NCCL will touch, and spans outlast the work queued on them.
                (stringify!($name), unsafe { function($($argument,)* comm, stream) })
            }};
        }
        Ok(match op {
            Op::AllReduce(to, from, Arithmetic(kind, width, op)) => {
                let (from, to, len) = (start(from, to.len()), start(to, 0), to.len());
                call!(functions, ncclAllReduce(from, to, len / width, kind, op))
            }
            Op::Reduce(to, from, Arithmetic(kind, width, op), root) => {
                let len = from.len();
                let (from, to) = (start(from, len), start(to, on_root(root, len)));
                call!(functions, ncclReduce(from, to, len / width, kind, op, int(root)))
            }
            Op::ReduceScatter(to, from, Arithmetic(kind, width, op)) => {
                let (from, to, len) = (start(from, to.len() * size), start(to, 0), to.len());
                call!(functions, ncclReduceScatter(from, to, len / width, kind, op))
            }
            Op::Broadcast(to, from, root) => {
                let len = to.len();
                let (from, to) = (start(from, on_root(root, len)), start(to, len));
                call!(functions, ncclBroadcast(from, to, len, UINT8, int(root)))
            }
            Op::AllGather(to, from) => {
                let len = from.len();
                call!(functions, ncclAllGather(start(from, len), start(to, len * size), len, UINT8))
            }
            Op::AllToAll(to, from) => {
                let len = to.len();
                call!(newer()?, ncclAlltoAll(start(from, len), start(to, len), len / size, UINT8))
            }
            Op::Gather(to, from, root) => {
                let len = from.len();
                let (from, to) = (start(from, len), start(to, on_root(root, len * size)));
                call!(newer()?, ncclGather(from, to, len, UINT8, int(root)))
            }
            Op::Scatter(to, from, root) => {
                let len = to.len();
                let (from, to) = (start(from, on_root(root, len * size)), start(to, len));
                call!(newer()?, ncclScatter(from, to, len, UINT8, int(root)))
            }
            Op::Send(from, peer) => {
                call!(functions, ncclSend(start(from, 0), from.len(), UINT8, int(peer)))
            }
            Op::Recv(to, peer) => {
                call!(functions, ncclRecv(start(to, 0), to.len(), UINT8, int(peer)))
            }
        })
    }

    /// Flushes what has been sent, and frees the communicator. It may wait for the other ranks of this
    /// machine to do so.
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

    /// Stops the communicator's kernels, and frees it. It has been known never to return. Once it has, no
    /// launch is under way.
    pub fn abort(&self) {
        if self.has_ended.swap(true, SeqCst) {
            return;
        }
        let is_blocked = !sleep_until(Some(BLOCKED_AFTER), || self.try_turn().is_some());
        if let Some(revoke) = self.nccl.revoke.as_ref().filter(|_| is_blocked) {
            // SAFETY: the communicator is live, and this is NCCL's way to end another thread's call on it.
            // It frees nothing.
            unsafe { (revoke.ncclCommRevoke)(self.comm, 0) };
            drop(lock(&self.turn));
        }
        // SAFETY: the communicator is live, and no call on it begins from now on. If NCCL cannot revoke, a
        // call that has blocked ends at the flag that the abort sets first, while the abort waits for the
        // kernels and NCCL's threads. NCCL does not promise that order, but has no other way to end the call.
        unsafe { (self.nccl.functions.ncclCommAbort)(self.comm) };
        drop(lock(&self.turn));
        self.is_gone.store(true, SeqCst);
    }

    pub fn destroys_on_its_own_thread(&self) -> bool {
        sys::DESTROYS_ON_A_THREAD.contains(&self.nccl.version)
    }

    /// Whether a destroy or an abort has begun.
    pub fn is_ending(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    /// Whether it has been destroyed or aborted, and no thread is inside NCCL for it.
    pub fn is_gone(&self) -> bool {
        self.is_gone.load(SeqCst)
    }
}
