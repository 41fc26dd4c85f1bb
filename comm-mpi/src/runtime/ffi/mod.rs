//! Every MPI call that this crate makes. The `mpi` crate's safe layer discards return codes and
//! finalizes on drop, so this uses its raw bindings.
//!
//! One lock serialises the calls, none of which blocks while it is held. That needs no more than
//! `MPI_THREAD_SERIALIZED`, and lets a call be refused once MPI has been finalized.

mod comm;
mod deadline;
mod flush;
mod pid_namespace;
mod process;
mod request;

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Mutex;
use std::thread::ThreadId;

use comm_core::base::{lock, peer_text};
use comm_core::{Error, Result};
use mpi::ffi;

pub use comm::{Address, Comm};
pub use deadline::abort_after;
pub use pid_namespace::prepare_for_pid_namespace;
pub use process::{abort, abort_with, close, finalize, library_version, start};
pub use request::{BorrowedRequest, OwnedRequest, Request, Sum, test_abandoned};

enum Access {
    Closed,
    /// MPI's thread level does not allow more.
    Only(ThreadId),
    Open,
}

static ACCESS: Mutex<Access> = Mutex::new(Access::Closed);

thread_local! {
    static INSIDE_MPI: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is in one of our MPI calls, with the lock held. An exit hook can be, since some
/// MPIs call `exit` on a fatal error and in `MPI_Abort`.
pub fn is_inside_mpi() -> bool {
    INSIDE_MPI.get()
}

fn check(name: &str, code: c_int) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let (mut text, mut len) = ([0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1], 0);
    // SAFETY: the buffer has the length that MPI asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    Err(Error::backend(format!("{name} failed: {}", peer_text(&text))))
}

fn inside_mpi(function: impl FnOnce() -> c_int) -> c_int {
    INSIDE_MPI.set(true);
    let code = function();
    INSIDE_MPI.set(false);
    code
}

/// Makes one call, if MPI is up and this thread may.
fn call(name: &str, function: impl FnOnce() -> c_int) -> Result<()> {
    match *lock(&ACCESS) {
        Access::Closed => Err(Error::backend("MPI has been finalized")),
        Access::Only(thread) if thread != std::thread::current().id() => Err(Error::backend(
            "MPI was initialized for one thread; other threads and started calls need \
             `mpi::initialize_with_threading(Threading::Multiple)`",
        )),
        _ => check(name, inside_mpi(function)),
    }
}
