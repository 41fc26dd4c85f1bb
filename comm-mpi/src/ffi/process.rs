//! The calls that concern the whole process: MPI's start and its endings.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::ptr::null_mut;
use std::time::Duration;

use comm_core::{Error, ErrorKind, Result};

use super::{Access, Handle, abort_after, check, inside_mpi, set_access, table};

/// `MPI_Abort` waits for the launcher or calls `exit`, and either can hang.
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

/// Initializes MPI unless the program has, and has `on_finalize` called as `MPI_Finalize` begins. It is
/// called once, and blocks until every rank has called it.
pub fn start(on_finalize: fn()) -> Result<Starter> {
    extern "C" fn deleted<Comm>(_: Comm, _: c_int, hook: *mut c_void, _: *mut c_void) -> c_int {
        // SAFETY: the attribute's value is the `fn()` that `start` set.
        let hook = unsafe { std::mem::transmute::<*mut c_void, fn()>(hook) };
        _ = std::panic::catch_unwind(hook);
        0
    }
    extern "C" fn copied<Comm>(
        _: Comm,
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

    let (mpi, constants) = (table(), table().constants);
    let (copied, deleted) = match constants.has_int_handles {
        true => (copied::<c_int> as *mut c_void, deleted::<c_int> as *mut c_void),
        false => (copied::<Handle> as *mut c_void, deleted::<Handle> as *mut c_void),
    };
    let (mut initialized, mut finalized, mut level, mut key) = (0, 0, 0, 0);
    // SAFETY: every pointer is to a local, or null where MPI allows it; the first two calls are allowed
    // at any time and the rest follow initialization.
    unsafe {
        check("MPI_Finalized", mpi.MPI_Finalized(&mut finalized))?;
        check("MPI_Initialized", mpi.MPI_Initialized(&mut initialized))?;
        if finalized != 0 {
            return Err(Error::new(
                ErrorKind::Launch,
                "MPI has been finalized, and cannot restart",
            ));
        } else if initialized == 0 {
            // Asked for more, Open MPI would pass over a UCX that was built without threads, and use TCP.
            let wanted = constants.thread_serialized;
            check(
                "MPI_Init_thread",
                mpi.MPI_Init_thread(null_mut(), null_mut(), wanted, &mut level),
            )?;
        }
        check("MPI_Query_thread", mpi.MPI_Query_thread(&mut level))?;
        let created = mpi.MPI_Comm_create_keyval(copied, deleted, &mut key, null_mut());
        check("MPI_Comm_create_keyval", created)?;
        let hook = on_finalize as *mut c_void;
        check("MPI_Comm_set_attr", mpi.MPI_Comm_set_attr(constants.comm_self, key, hook))?;
    }
    let starter = if initialized == 0 { Starter::Library } else { Starter::Program };
    // The lock does not keep a worker's calls apart from those of a program that uses MPI itself.
    let needed = match starter {
        Starter::Library => constants.thread_serialized,
        Starter::Program => constants.thread_multiple,
    };
    let this_thread = std::thread::current().id();
    set_access(if level >= needed { Access::Open } else { Access::Only(this_thread, starter) });
    Ok(starter)
}

/// Refuses all calls from now on. Returns whether they were allowed until now.
pub fn close() -> bool {
    !matches!(set_access(Access::Closed), Access::Closed)
}

pub fn finalize() {
    if close() {
        // SAFETY: MPI is up, and none of our calls is running or can start.
        unsafe { table().MPI_Finalize() };
    }
}

/// Ends the whole job, unless MPI has been finalized.
pub fn abort(status: i32) {
    super::flush::flush_output();
    let _timer = abort_after(ABORT_WAIT, format!("MPI_Abort has not returned in {ABORT_WAIT:?}"));
    // The lock is not held during the call, which may run the exit hooks.
    if close() {
        // SAFETY: MPI is up, and none of our calls is running or can start.
        inside_mpi(|mpi| unsafe { mpi.MPI_Abort(mpi.constants.comm_world, status) });
    }
}

/// Prints `message`, and ends the job.
pub fn abort_with(message: &str) -> ! {
    _ = std::io::stderr().write_all(format!("comm: {message}\n").as_bytes());
    abort(1);
    std::process::abort()
}
