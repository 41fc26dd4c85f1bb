//! Every MPI call that this crate makes. The `mpi` crate's safe layer discards return codes and
//! finalizes on drop, so this uses its raw bindings.
//!
//! One lock serialises the calls, none of which blocks while it is held. That needs no more than
//! `MPI_THREAD_SERIALIZED`, and lets a call be refused once MPI has been finalized.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use comm_core::limits::MAX_SEGMENT_BYTES;
use comm_core::{Error, ErrorKind, Result, lock, peer_text};
use mpi::ffi;

enum Access {
    Closed,
    /// MPI's thread level does not allow more.
    Only(ThreadId),
    Open,
}

static ACCESS: Mutex<Access> = Mutex::new(Access::Closed);

fn check(name: &str, code: c_int) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let (mut text, mut len) = ([0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1], 0);
    // SAFETY: the buffer has the length that MPI asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    Err(Error::backend(format!("{name} failed: {}", peer_text(&text))))
}

/// Makes one call, if MPI is up and this thread may.
fn call(name: &str, function: impl FnOnce() -> c_int) -> Result<()> {
    match *lock(&ACCESS) {
        Access::Closed => Err(Error::backend("MPI has been finalized")),
        Access::Only(thread) if thread != std::thread::current().id() => Err(Error::backend(
            "MPI was initialized for one thread; other threads and started calls need \
             `mpi::initialize_with_threading(Threading::Multiple)`",
        )),
        _ => check(name, function()),
    }
}

/// The MPI library's name and version. MPI need not be initialized.
pub fn library_version() -> String {
    let (mut text, mut len) = (vec![0u8; ffi::MPI_MAX_LIBRARY_VERSION_STRING as usize + 1], 0);
    // SAFETY: the buffer has the length that MPI asks for, and the call is allowed at any time.
    unsafe { ffi::MPI_Get_library_version(text.as_mut_ptr().cast(), &mut len) };
    let first = text.split(|byte| b"\n,".contains(byte)).next().unwrap_or_default();
    peer_text(first).split_whitespace().collect::<Vec<_>>().join(" ")
}

/// How MPI came to be running.
#[derive(Clone, Copy)]
pub(super) struct Started {
    pub by_us: bool,
    /// Whether a thread of ours may call MPI whatever the program's threads are doing.
    pub multithreaded: bool,
}

/// Initializes MPI unless the program has, and has `on_finalize` called as `MPI_Finalize` begins. It is
/// called once, and blocks until every rank has called it.
pub(super) fn start(on_finalize: fn()) -> Result<Started> {
    extern "C" fn deleted(_: ffi::MPI_Comm, _: c_int, hook: *mut c_void, _: *mut c_void) -> c_int {
        // SAFETY: the attribute's value is the `fn()` that `start` set.
        let hook = unsafe { std::mem::transmute::<*mut c_void, fn()>(hook) };
        _ = std::panic::catch_unwind(hook);
        0
    }
    extern "C" fn copied(
        _: ffi::MPI_Comm,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        flag: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI passes a place for the answer, which is that duplicates do not get the hook.
        unsafe { flag.write(0) };
        0
    }

    let (mut initialized, mut finalized, mut level, mut key) = (0, 0, 0, 0);
    // SAFETY: every pointer is to a local, or null where MPI allows it; the first two calls are allowed
    // at any time and the rest follow initialization. The `RSMPI_*` statics are constants.
    unsafe {
        check("MPI_Finalized", ffi::MPI_Finalized(&mut finalized))?;
        check("MPI_Initialized", ffi::MPI_Initialized(&mut initialized))?;
        if finalized != 0 {
            return Err(Error::new(
                ErrorKind::Launch,
                "MPI has been finalized, and cannot restart",
            ));
        } else if initialized == 0 {
            let wanted = ffi::RSMPI_THREAD_MULTIPLE;
            check(
                "MPI_Init_thread",
                ffi::MPI_Init_thread(null_mut(), null_mut(), wanted, &mut level),
            )?;
        }
        check("MPI_Query_thread", ffi::MPI_Query_thread(&mut level))?;
        let created =
            ffi::MPI_Comm_create_keyval(Some(copied), Some(deleted), &mut key, null_mut());
        check("MPI_Comm_create_keyval", created)?;
        let hook = on_finalize as *mut c_void;
        check("MPI_Comm_set_attr", ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, hook))?;
        // The lock does not keep a worker's calls apart from those of a program that uses MPI itself.
        let needed = match initialized {
            0 => ffi::RSMPI_THREAD_SERIALIZED,
            _ => ffi::RSMPI_THREAD_MULTIPLE,
        };
        let any_thread = level >= needed;
        *lock(&ACCESS) =
            if any_thread { Access::Open } else { Access::Only(std::thread::current().id()) };
        Ok(Started { by_us: initialized == 0, multithreaded: level >= ffi::RSMPI_THREAD_MULTIPLE })
    }
}

/// Refuses all calls from now on. Returns whether they were allowed until now.
pub(super) fn close() -> bool {
    !matches!(std::mem::replace(&mut *lock(&ACCESS), Access::Closed), Access::Closed)
}

pub(super) fn finalize() {
    if close() {
        // SAFETY: MPI is up, and none of our calls is running or can start.
        unsafe { ffi::MPI_Finalize() };
    }
}

/// Ends the whole job, unless MPI has been finalized.
pub(super) fn abort(status: i32) {
    super::last_words::deliver();
    let access = lock(&ACCESS);
    if !matches!(*access, Access::Closed) {
        // SAFETY: MPI is up, and the static is a constant.
        unsafe { ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, status) };
    }
}

/// Ends the job because MPI may still touch memory that a call must give back.
pub(super) fn abort_with(message: &dyn std::fmt::Display) -> ! {
    let text = format!("comm: {message}; MPI cannot take back a transfer, so the job is aborted\n");
    _ = std::io::stderr().write_all(text.as_bytes());
    abort(1);
    std::process::abort()
}

/// An MPI communicator that is never freed, since freeing one is collective.
#[derive(Clone, Copy)]
pub(super) struct Comm(ffi::MPI_Comm);

// SAFETY: a handle is a plain number or pointer, and every use of one is under the lock.
unsafe impl Send for Comm {}
// SAFETY: as above.
unsafe impl Sync for Comm {}

/// One end of a transfer: a rank of the communicator, and a tag.
#[derive(Clone, Copy)]
pub(super) struct Address {
    pub rank: usize,
    pub tag: c_int,
}

impl Comm {
    pub fn world() -> Self {
        // SAFETY: the static is a constant.
        Self(unsafe { ffi::RSMPI_COMM_WORLD })
    }

    /// Valid while `communicator` is borrowed.
    pub fn of(communicator: &mpi::topology::SimpleCommunicator) -> Self {
        Self(mpi::raw::AsRaw::as_raw(communicator))
    }

    pub fn rank_and_size(self) -> Result<(usize, usize)> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the handle is live, and the pointers are to locals.
        call("MPI_Comm_rank", || unsafe { ffi::MPI_Comm_rank(self.0, &mut rank) })?;
        // SAFETY: as above.
        call("MPI_Comm_size", || unsafe { ffi::MPI_Comm_size(self.0, &mut size) })?;
        Ok((rank as usize, size as usize))
    }

    /// A private copy, whose errors are returned. `finish` must test the request until it is done.
    pub fn duplicate(self, finish: impl FnOnce(&mut Request) -> Result<()>) -> Result<Self> {
        // Leaked, since MPI may write it at any time until the request is done.
        let copy: *mut ffi::MPI_Comm = Box::into_raw(Box::new(self.0));
        // SAFETY: the handle is live, and `copy` is never freed.
        let mut request = Request::begin("MPI_Comm_idup", |raw| unsafe {
            ffi::MPI_Comm_idup(self.0, copy, raw)
        })?;
        finish(&mut request)?;
        // SAFETY: the request is done, so `copy` holds a live handle; the static is a constant.
        let (copy, handler) = unsafe { (*copy, ffi::RSMPI_ERRORS_RETURN) };
        // SAFETY: both handles are live.
        call("MPI_Comm_set_errhandler", || unsafe { ffi::MPI_Comm_set_errhandler(copy, handler) })?;
        Ok(Self(copy))
    }

    /// The largest tag.
    pub fn last_tag() -> Result<c_int> {
        let (mut value, mut found) = (null_mut::<c_int>(), 0);
        // SAFETY: the pointers are to locals, and for this key MPI stores a pointer to an int.
        call("MPI_Comm_get_attr", || unsafe {
            let key = ffi::MPI_TAG_UB as c_int;
            ffi::MPI_Comm_get_attr(Self::world().0, key, (&raw mut value).cast(), &mut found)
        })?;
        // SAFETY: the int is MPI's own, and lives until it is finalized.
        Ok(if found == 0 { 32767 } else { unsafe { *value } })
    }

    /// Receives and forgets the waiting messages with this tag or, with `None`, any. MPI would keep
    /// them for ever, search past them at every receive, and may complain of them when finalized.
    pub fn discard(self, tag: Option<c_int>) {
        // SAFETY: the static is a constant.
        let tag = tag.unwrap_or(unsafe { ffi::RSMPI_ANY_TAG });
        while let Ok(Some(rank)) = self.probe(tag) {
            // The receive matches at once, and dropping the parcel sees it to its end.
            if Parcel::new(vec![0; MAX_SEGMENT_BYTES]).recv(self, 0, Address { rank, tag }).is_err()
            {
                break;
            }
        }
    }

    pub fn barrier(self) -> Result<Request> {
        // SAFETY: the handle is live.
        Request::begin("MPI_Ibarrier", |raw| unsafe { ffi::MPI_Ibarrier(self.0, raw) })
    }

    /// # Safety
    ///
    /// The bytes must stay in place and unchanged until the request is done.
    pub unsafe fn send(self, bytes: &[u8], to: Address) -> Result<Request> {
        let (data, len) = (bytes.as_ptr().cast(), count(bytes)?);
        // SAFETY: the handle is live, and the caller vouches for the memory.
        Request::begin("MPI_Isend", |raw| unsafe {
            ffi::MPI_Isend(data, len, ffi::RSMPI_UINT8_T, to.rank as c_int, to.tag, self.0, raw)
        })
    }

    /// # Safety
    ///
    /// `room` must stay in place and untouched until the request is done.
    pub unsafe fn recv(self, room: &mut [u8], from: Address) -> Result<Request> {
        let (len, data) = (count(room)?, room.as_mut_ptr().cast());
        // SAFETY: the handle is live, and the caller vouches for the memory.
        let mut request = Request::begin("MPI_Irecv", |raw| unsafe {
            ffi::MPI_Irecv(data, len, ffi::RSMPI_UINT8_T, from.rank as c_int, from.tag, self.0, raw)
        })?;
        request.receives = true;
        Ok(request)
    }

    /// The sender of a waiting message with this tag.
    pub fn probe(self, tag: c_int) -> Result<Option<usize>> {
        let (mut found, mut status) = (0, MaybeUninit::<ffi::MPI_Status>::zeroed());
        // SAFETY: the handle is live, and the pointers are to locals.
        call("MPI_Iprobe", || unsafe {
            ffi::MPI_Iprobe(ffi::RSMPI_ANY_SOURCE, tag, self.0, &mut found, status.as_mut_ptr())
        })?;
        // SAFETY: a status holds only integers.
        Ok((found != 0).then(|| unsafe { status.assume_init() }.MPI_SOURCE as usize))
    }
}

fn count(bytes: &[u8]) -> Result<c_int> {
    c_int::try_from(bytes.len()).map_err(|_| Error::backend("a piece is too long for MPI"))
}

/// An operation in flight, or none. Dropping it leaves the operation running.
#[derive(Default)]
pub(super) struct Request {
    raw: Option<ffi::MPI_Request>,
    receives: bool,
}

// SAFETY: as for `Comm`.
unsafe impl Send for Request {}

impl Request {
    fn begin(name: &str, function: impl FnOnce(*mut ffi::MPI_Request) -> c_int) -> Result<Self> {
        // SAFETY: the static is a constant.
        let mut raw = unsafe { ffi::RSMPI_REQUEST_NULL };
        call(name, || function(&mut raw))?;
        Ok(Self { raw: Some(raw), receives: false })
    }

    pub fn is_active(&self) -> bool {
        self.raw.is_some()
    }

    /// Makes progress, and says whether nothing is in flight any more.
    pub fn test(&mut self) -> Result<bool> {
        let Some(raw) = &mut self.raw else { return Ok(true) };
        let mut done = 0;
        // SAFETY: the request is live, since it is forgotten below once MPI has freed it.
        let tested =
            call("MPI_Test", || unsafe { ffi::MPI_Test(raw, &mut done, ffi::RSMPI_STATUS_IGNORE) });
        // SAFETY: the static is a constant.
        if done != 0 || *raw == unsafe { ffi::RSMPI_REQUEST_NULL } {
            self.raw = None;
        }
        tested.map(|()| self.raw.is_none())
    }

    /// Tries to end the operation early, and says whether MPI is done with its memory. A receive that
    /// nothing has matched can be cancelled; a send cannot.
    pub fn recall(&mut self) -> bool {
        if let (Some(raw), true) = (&mut self.raw, std::mem::take(&mut self.receives)) {
            // SAFETY: the request is live.
            _ = call("MPI_Cancel", || unsafe { ffi::MPI_Cancel(raw) });
            let start = Instant::now();
            while matches!(self.test(), Ok(false)) && start.elapsed() < Duration::from_millis(100) {
                std::thread::yield_now();
            }
        }
        _ = self.test();
        !self.is_active()
    }
}

/// A buffer of the library's, which can be given up if its transfer never ends.
#[derive(Default)]
pub(super) struct Parcel {
    bytes: Vec<u8>,
    request: Request,
}

impl Parcel {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { bytes, request: Request::default() }
    }

    /// The buffer, which is empty while a transfer has it.
    pub fn bytes(&mut self) -> &mut [u8] {
        if self.request.is_active() { &mut [] } else { &mut self.bytes }
    }

    pub fn send(&mut self, comm: Comm, part: Range<usize>, to: Address) -> Result<()> {
        assert!(!self.request.is_active(), "a parcel is in flight");
        // SAFETY: while the request is active, `bytes` hides the buffer and `drop` leaks it.
        self.request = unsafe { comm.send(&self.bytes[part], to) }?;
        Ok(())
    }

    /// Receives a message of any length that fits from `at` on.
    pub fn recv(&mut self, comm: Comm, at: usize, from: Address) -> Result<()> {
        assert!(!self.request.is_active(), "a parcel is in flight");
        // SAFETY: as for `send`.
        self.request = unsafe { comm.recv(&mut self.bytes[at..], from) }?;
        Ok(())
    }

    pub fn test(&mut self) -> Result<bool> {
        self.request.test()
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        if !self.request.recall() {
            std::mem::take(&mut self.bytes).leak();
        }
    }
}

/// A request on borrowed memory. It cannot outlive the borrow, since dropping it while MPI has the
/// memory aborts the job.
#[derive(Default)]
pub(super) struct Loan(pub Request);

impl Loan {
    /// Gets the memory back after `error`, or aborts the job with it.
    pub fn recall_after(&mut self, error: &Error) {
        if !self.0.recall() {
            abort_with(error);
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !self.0.recall() {
            abort_with(&"a call ended in the middle of a transfer");
        }
    }
}
