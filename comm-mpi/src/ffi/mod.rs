//! Every MPI call that this crate makes. The calls go through the `table` of the process's
//! `library`. That library is either `linked`, or loaded at run time with a known `abi`.
//!
//! One lock serialises the calls, none of which blocks while it is held. That needs no more than
//! `MPI_THREAD_SERIALIZED`, and lets a call be refused once MPI has been finalized.

mod abi;
mod comm;
mod deadline;
mod environment;
mod flush;
#[cfg(test)]
mod headers;
mod library;
#[cfg(feature = "mpi")]
mod linked;
mod pid_namespace;
mod private;
mod process;
mod request;
mod table;

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::ThreadId;

use comm_core::base::{lock, peer_text};
use comm_core::{Error, Result};

pub use comm::Comm;
pub use deadline::abort_after;
pub use library::{Family, Library, adopt, already_loaded, inspect, library};
pub use pid_namespace::prepare_for_pid_namespace;
pub use private::{Address, Private};
pub use process::{Starter, abort, abort_with, close, finalize, start};
pub use request::{Request, Sum, abandon, abandoned_count, advance_abandoned};

use library::table;
use table::{Handle, MAX_TEXT, Status, Table};

/// Which threads may call MPI.
enum Access {
    /// No thread may, because MPI has not been started, or has been finalized or aborted.
    Closed,
    /// MPI's thread level allows only this one thread to call it.
    Only(ThreadId, Starter),
    /// Any thread may, one at a time.
    Open,
}

static ACCESS: Mutex<Access> = Mutex::new(Access::Closed);

/// True if [`ACCESS`] is `Open`. A caller that needs only a hint reads this, and so need not lock
/// `ACCESS`. Every real MPI call locks it and checks again.
static IS_OPEN: AtomicBool = AtomicBool::new(false);

/// Sets which threads may call MPI, and returns the previous setting.
fn set_access(new: Access) -> Access {
    let mut access = lock(&ACCESS);
    IS_OPEN.store(matches!(new, Access::Open), Relaxed);
    std::mem::replace(&mut access, new)
}

thread_local! {
    static INSIDE_MPI: Cell<bool> = const { Cell::new(false) };
}

/// Returns true if this thread is inside one of our MPI calls, and so must not make another. That
/// can be the case in an exit hook, since some MPIs call `exit` on a fatal error and in
/// `MPI_Abort`.
pub fn is_inside_mpi() -> bool {
    INSIDE_MPI.get()
}

/// Turns the `code` that the MPI function `name` has returned into an error, unless it is success.
fn check(name: &str, code: c_int) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let mut text = vec![0u8; MAX_TEXT + 1];
    let mut len = 0;
    // SAFETY: the buffer has the length that MPI asks for.
    unsafe { table().MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    Err(Error::backend(format!("{name} failed: {}", peer_text(&text))))
}

/// Runs `function`, and makes `is_inside_mpi` return true on this thread meanwhile.
fn inside_mpi(function: impl FnOnce(&Table) -> c_int) -> c_int {
    INSIDE_MPI.set(true);
    let code = function(table());
    INSIDE_MPI.set(false);
    code
}

impl Access {
    fn check(&self) -> Result<()> {
        match self {
            Self::Closed => Err(Error::backend("MPI has been finalized")),
            Self::Only(thread, starter) if *thread != std::thread::current().id() => {
                Err(Error::backend(one_thread_advice(*starter)))
            }
            _ => Ok(()),
        }
    }
}

/// The error text for a call from a second thread when MPI allows only one. The remedy depends on
/// who has initialized MPI.
fn one_thread_advice(starter: Starter) -> &'static str {
    match starter {
        Starter::Library => {
            "this MPI allows only one thread, but other threads and started calls need \
             MPI_THREAD_SERIALIZED; MVAPICH grants that with MV2_ENABLE_AFFINITY=0 (from version 3, \
             MVP_ENABLE_AFFINITY=0), and another MPI must be built with support for threads"
        }
        Starter::Program if cfg!(feature = "mpi") => {
            "MPI was initialized for one thread; other threads and started calls need \
             `mpi::initialize_with_threading(Threading::Multiple)`"
        }
        Starter::Program => {
            "this program has initialized MPI for one thread; other threads and started calls need \
             `MPI_Init_thread` with MPI_THREAD_MULTIPLE, or `init` before any other use of MPI"
        }
    }
}

/// Fails unless MPI is up and this thread may call it now.
pub fn check_access() -> Result<()> {
    if is_inside_mpi() {
        return Err(Error::backend("MPI is ending the process"));
    }
    if is_open_to_any_thread() { Ok(()) } else { lock(&ACCESS).check() }
}

/// Whether any thread may call MPI through this library now, including a background thread.
pub fn is_open_to_any_thread() -> bool {
    IS_OPEN.load(Relaxed)
}

/// Runs `function`, which calls the MPI function `name`, under the lock that serialises MPI calls.
/// Fails if MPI is not running, if this thread may not call MPI, or if `function` returns an error
/// code.
fn call(name: &str, function: impl FnOnce(&Table) -> c_int) -> Result<()> {
    let access = lock(&ACCESS);
    access.check()?;
    check(name, inside_mpi(function))
}
