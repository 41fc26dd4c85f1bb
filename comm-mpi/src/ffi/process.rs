//! The calls that concern the whole process: MPI's start and its endings.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::ptr::null_mut;
use std::time::Duration;

use comm_core::{Error, ErrorKind, Result};

use super::{Access, Handle, abort_after, check, inside_mpi, set_access, table};

/// How long `MPI_Abort` gets before the process aborts itself. `MPI_Abort` waits for the launcher
/// or calls `exit`, and either can hang.
const ABORT_WAIT: Duration = Duration::from_secs(10);

/// Who has initialized MPI.
#[derive(Clone, Copy, PartialEq)]
pub enum Starter {
    Library,
    Program,
}

/// Whether anything in this process has initialized MPI, even if it has since been finalized.
pub fn is_initialized() -> bool {
    let mut initialized = 0;
    // SAFETY: the call is allowed at any time, and the pointer is to a local.
    unsafe { table().MPI_Initialized(&mut initialized) };
    initialized != 0
}

/// Initializes MPI unless the program already has, and returns which of the two did. It also
/// arranges for `on_finalize` to be called when `MPI_Finalize` begins, and decides from MPI's
/// thread level which threads may call MPI.
///
/// Call this only once. Initializing MPI blocks until every rank has begun to do the same.
pub fn start(on_finalize: fn()) -> Result<Starter> {
    let mpi = table();
    let mut finalized = 0;
    // SAFETY: the call is allowed at any time, and the pointer is to a local.
    check("MPI_Finalized", unsafe { mpi.MPI_Finalized(&mut finalized) })?;
    if finalized != 0 {
        return Err(Error::new(ErrorKind::Launch, "MPI has been finalized, and cannot restart"));
    }

    let starter = if is_initialized() { Starter::Program } else { Starter::Library };
    let mut level = 0;
    if starter == Starter::Library {
        // If asked for a higher level, Open MPI would pass over a UCX that was built without
        // threads, and use TCP.
        let wanted = mpi.constants.thread_serialized;
        // SAFETY: MPI has not been initialized, it allows null arguments, and `level` is a local.
        let code = unsafe { mpi.MPI_Init_thread(null_mut(), null_mut(), wanted, &mut level) };
        check("MPI_Init_thread", code)?;
    }
    // SAFETY: MPI has been initialized, and the pointer is to a local.
    check("MPI_Query_thread", unsafe { mpi.MPI_Query_thread(&mut level) })?;
    call_at_finalize(on_finalize)?;

    // Our lock serialises only our own MPI calls. A program that has initialized MPI may make calls
    // of its own at the same time, so in that case other threads need `MPI_THREAD_MULTIPLE`.
    let needed = match starter {
        Starter::Library => mpi.constants.thread_serialized,
        Starter::Program => mpi.constants.thread_multiple,
    };
    let this_thread = std::thread::current().id();
    set_access(if level >= needed { Access::Open } else { Access::Only(this_thread, starter) });
    Ok(starter)
}

/// Has `hook` called when `MPI_Finalize` begins. MPI must have been initialized.
///
/// The hook is stored as an attribute of `MPI_COMM_SELF`. The standard says that `MPI_Finalize`
/// deletes those before it does anything else.
fn call_at_finalize(hook: fn()) -> Result<()> {
    /// The attribute's delete callback, which runs the hook.
    extern "C" fn deleted<Comm>(_: Comm, _: c_int, hook: *mut c_void, _: *mut c_void) -> c_int {
        // SAFETY: the attribute's value is the `fn()` that is set below.
        let hook = unsafe { std::mem::transmute::<*mut c_void, fn()>(hook) };
        // A panic must not unwind into MPI's C code, and there is no caller to report it to.
        _ = std::panic::catch_unwind(hook);
        0
    }
    /// The attribute's copy callback, which MPI calls when the communicator is duplicated.
    extern "C" fn copied<Comm>(
        _: Comm,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        flag: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI passes a place for the answer. A 0 says that duplicates do not get the hook.
        unsafe { flag.write(0) };
        0
    }

    let mpi = table();
    // The callbacks take a communicator by value, so their types depend on the ABI's handle size.
    let (copied, deleted) = if mpi.constants.has_int_handles {
        (copied::<c_int> as *mut c_void, deleted::<c_int> as *mut c_void)
    } else {
        (copied::<Handle> as *mut c_void, deleted::<Handle> as *mut c_void)
    };
    let mut key = 0;
    // SAFETY: both functions have the types that this ABI expects, and `key` is a local.
    let code = unsafe { mpi.MPI_Comm_create_keyval(copied, deleted, &mut key, null_mut()) };
    check("MPI_Comm_create_keyval", code)?;
    // SAFETY: the communicator and the key are live, and MPI only stores the value.
    let code = unsafe { mpi.MPI_Comm_set_attr(mpi.constants.comm_self, key, hook as *mut c_void) };
    check("MPI_Comm_set_attr", code)
}

/// Refuses all of this library's MPI calls from now on. Returns true if calls were allowed until
/// now, so only the first of several callers gets true.
pub fn close() -> bool {
    !matches!(set_access(Access::Closed), Access::Closed)
}

/// Finalizes MPI, unless it has already been finalized or aborted.
pub fn finalize() {
    let was_open = close();
    if was_open {
        // SAFETY: MPI is up, and none of our calls is running or can start.
        unsafe { table().MPI_Finalize() };
    }
}

/// Ends the whole job, unless MPI has been finalized.
pub fn abort(status: i32) {
    super::flush::flush_output();
    // The timer ends the process if `MPI_Abort` hangs. If it cannot start, the abort goes ahead
    // without it.
    let _timer = abort_after(ABORT_WAIT, format!("MPI_Abort has not returned in {ABORT_WAIT:?}"));
    // `MPI_Abort` may run the exit hooks, which lock `ACCESS`. So it does not go through `call`,
    // which would hold that lock meanwhile.
    let was_open = close();
    if was_open {
        // SAFETY: MPI is up, and none of our calls is running or can start.
        inside_mpi(|mpi| unsafe { mpi.MPI_Abort(mpi.constants.comm_world, status) });
    }
}

/// Prints `message`, and ends the job.
pub fn abort_with(message: &str) -> ! {
    // The abort must happen even if the message cannot be written.
    _ = std::io::stderr().write_all(format!("comm: {message}\n").as_bytes());
    abort(1);
    std::process::abort()
}
