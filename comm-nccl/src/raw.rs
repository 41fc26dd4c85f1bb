//! Safe fronts for the calls on one `ncclComm_t`. Unless it is a blocking one, none of them waits for a
//! peer, except as it says.
//!
//! NCCL allows one thread at a time, even in `ncclCommGetAsyncError`, so all take `&mut self`.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use comm_core::gpu::{DeviceStream, Span};
use comm_core::{Error, Result};

use crate::library::Nccl;
use crate::sys::{self, Code, DataType, RedOp, UINT8};

/// A communicator. It leaks unless it is destroyed or aborted, since either can block.
pub struct Raw {
    nccl: &'static Nccl,
    comm: *mut sys::Comm,
    rank: usize,
    size: usize,
}

// SAFETY: a communicator may move between threads.
unsafe impl Send for Raw {}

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

/// Where NCCL puts the result of a split, from a thread of its own. It is freed only once filled.
pub struct Child(ManuallyDrop<Box<AtomicPtr<sys::Comm>>>);

fn int(value: usize) -> c_int {
    // NCCL refuses a negative rank or size.
    c_int::try_from(value).unwrap_or(c_int::MIN)
}

/// The start of `span`, which must have `len` bytes.
fn start(span: Span<'_>, len: usize) -> *mut c_void {
    std::ptr::without_provenance_mut(span.slice(0..len).address() as usize)
}

impl Raw {
    /// Begins to join a group, on the calling thread's GPU.
    pub fn init(nccl: &'static Nccl, id: [u8; 128], rank: usize, size: usize) -> Result<Self> {
        let (mut comm, mut config) = (null_mut(), sys::Config::for_version(nccl.version));
        let init = nccl.functions.ncclCommInitRankConfig;
        // SAFETY: NCCL reads `config` and writes `comm` before it returns.
        let code = unsafe { init(&mut comm, int(size), sys::UniqueId(id), int(rank), &mut config) };
        nccl.check("ncclCommInitRankConfig", code)?;
        if comm.is_null() {
            return Err(Error::backend("NCCL made no communicator"));
        }
        Ok(Self { nccl, comm, rank, size })
    }

    /// Whether the last call has been carried out, so that the next may be made.
    pub fn is_ready(&mut self) -> Result<bool> {
        let mut status = sys::SUCCESS;
        // SAFETY: the communicator is live, and `status` is a place for the result.
        let code = unsafe { (self.nccl.functions.ncclCommGetAsyncError)(self.comm, &mut status) };
        self.nccl.check("ncclCommGetAsyncError", code)?;
        self.nccl.check("the background", status).map(|()| status == sys::SUCCESS)
    }

    /// Begins to queue `ops` on `stream` as one group. They are on it once the communicator is ready.
    pub fn launch(&mut self, ops: &[Op<'_>], stream: &DeviceStream) -> Result<()> {
        let Nccl { functions, .. } = self.nccl;
        // SAFETY: it takes no arguments, and the group is ended below whatever happens.
        self.nccl.check("ncclGroupStart", unsafe { (functions.ncclGroupStart)() })?;
        let added = ops.iter().try_for_each(|op| {
            let (name, code) = self.add(*op, sys::Stream(stream.raw()))?;
            self.nccl.check(name, code)
        });
        // SAFETY: this thread has started a group.
        let ended = self.nccl.check("ncclGroupEnd", unsafe { (functions.ncclGroupEnd)() });
        added.and(ended)
    }

    fn add(&mut self, op: Op<'_>, stream: sys::Stream) -> Result<(&'static str, Code)> {
        let Self { nccl: Nccl { functions, newer, .. }, comm, rank, size } = *self;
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

    /// Begins a split. Ranks with one `color` form a group, in the order of their keys.
    pub fn split(&mut self, color: Option<usize>, key: usize) -> Result<Child> {
        let child = Child(ManuallyDrop::new(Box::default()));
        let (color, mut config) =
            (color.map_or(sys::NO_COLOR, int), sys::Config::for_version(self.nccl.version));
        let split = self.nccl.functions.ncclCommSplit;
        // SAFETY: the communicator is live, and the child's place outlives the split.
        let code = unsafe { split(self.comm, color, int(key), child.0.as_ptr(), &mut config) };
        self.nccl.check("ncclCommSplit", code).map(|()| child)
    }

    /// The communicator in a child that [is ready](Child::is_ready).
    pub fn adopt(&self, child: Child, rank: usize, size: usize) -> Result<Self> {
        if !child.is_ready() {
            return Err(Error::backend("NCCL made no communicator"));
        }
        let comm = ManuallyDrop::into_inner(child.0).into_inner();
        Ok(Self { nccl: self.nccl, comm, rank, size })
    }

    /// Begins to flush what has been sent.
    pub fn finalize(&mut self) -> Result<()> {
        // SAFETY: the communicator is live.
        let code = unsafe { (self.nccl.functions.ncclCommFinalize)(self.comm) };
        self.nccl.check("ncclCommFinalize", code)
    }

    /// Frees a finalized communicator. It may wait for the other ranks of this machine to do so.
    pub fn destroy(self) {
        // SAFETY: the communicator is live, and this is its last use.
        unsafe { (self.nccl.functions.ncclCommDestroy)(self.comm) };
    }

    /// Stops the communicator's kernels, and frees it. It has been known never to return.
    pub fn abort(self) {
        // SAFETY: as in `destroy`.
        unsafe { (self.nccl.functions.ncclCommAbort)(self.comm) };
    }
}

impl Child {
    pub fn is_ready(&self) -> bool {
        // Pairs with NCCL's release store, which follows its setting up of the child.
        !self.0.load(Ordering::Acquire).is_null()
    }
}
