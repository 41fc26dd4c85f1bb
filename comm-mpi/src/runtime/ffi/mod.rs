//! Every MPI call that this crate makes. They go through the `table` of the process's `library`, which
//! is `linked`, or else loaded and has a known `abi`.
//!
//! One lock serialises the calls, none of which blocks while it is held. That needs no more than
//! `MPI_THREAD_SERIALIZED`, and lets a call be refused once MPI has been finalized.

mod abi;
mod comm;
mod deadline;
mod environment;
mod flush;
mod halt;
#[cfg(test)]
mod headers;
mod library;
#[cfg(feature = "mpi")]
mod linked;
mod pid_namespace;
mod process;
mod request;
mod table;

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Mutex;
use std::thread::ThreadId;

use comm_core::base::{lock, peer_text};
use comm_core::{Error, Result};

pub use comm::{Address, Comm};
pub use deadline::abort_after;
pub use environment::replace_variables;
pub use halt::{halt, halt_on_error, halting_error, is_halted};
pub use library::{Family, Library, adopt, already_loaded, inspect, library};
pub use pid_namespace::prepare_for_pid_namespace;
pub use process::{Started, abort, close, exit_at_once, finalize, is_initialized, start};
pub use request::{BorrowedRequest, OwnedRequest, Request, Sum, release, test_abandoned};

use library::table;
use process::abort_with;
use table::{Handle, MAX_TEXT, Status, Table};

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
    let (mut text, mut len) = (vec![0u8; MAX_TEXT + 1], 0);
    // SAFETY: the buffer has the length that MPI asks for.
    unsafe { table().MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    Err(Error::backend(format!("{name} failed: {}", peer_text(&text))))
}

fn inside_mpi(function: impl FnOnce(&Table) -> c_int) -> c_int {
    INSIDE_MPI.set(true);
    let code = function(table());
    INSIDE_MPI.set(false);
    code
}

/// Makes one call, if MPI is up and this thread may.
fn call(name: &str, function: impl FnOnce(&Table) -> c_int) -> Result<()> {
    match *lock(&ACCESS) {
        Access::Closed => Err(Error::backend("MPI has been finalized")),
        Access::Only(thread) if thread != std::thread::current().id() => Err(Error::backend(
            "MPI was initialized for one thread; other threads and started calls need \
             `mpi::initialize_with_threading(Threading::Multiple)`",
        )),
        _ if is_halted() => Err(halt::refusal()),
        _ => check(name, inside_mpi(function)).inspect_err(halt::note_error),
    }
}
