//! Keeps UCX from hooking the program's memory functions.
//!
//! As it is loaded, UCX rewrites the first instructions of `mmap`, `munmap`, `madvise` and others
//! in the C library. That can crash a thread which is running one of them just then. UCX offers
//! only a variable to prevent it, and a library must not change the environment.
//!
//! The hooks are in `libucm`, which installs them once, when `libucs` first initializes it. So
//! `libucm` is loaded first, and initialized with its hooks turned off. They serve only UCX's cache
//! of registered memory, which `settings` turns off too.

use std::ffi::{c_int, c_void};
use std::path::Path;

use libloading::os::unix;

/// Where `enable_events` is in `ucm_global_opts`. `scripts/ucx-abi` checks it.
pub const ENABLE_EVENTS_AT: usize = 4;

/// If the user has turned on one of these variables, UCX's hooks are left as they are.
const VARIABLES: [&str; 2] = ["UCX_MEM_EVENTS", "UCX_RCACHE_ENABLE"];

/// Returns true if the environment variable `name` has a value that UCX takes for "yes" or "try".
fn is_turned_on(name: &str) -> bool {
    let Ok(value) = std::env::var(name) else { return false };
    matches!(value.to_lowercase().as_str(), "y" | "yes" | "on" | "1" | "try")
}

/// A `libucm` whose hooks are off.
pub struct Disarmed {
    /// Points to `libucm`'s option that turns the hooks on.
    enable_events: *mut c_int,
    /// Keeps `libucm` loaded, so that `enable_events` stays valid.
    _library: unix::Library,
}

impl Disarmed {
    /// Loads the `libucm` in the same folder as `libucp`, and initializes it with its hooks off.
    /// Returns `None` if there is no usable `libucm` there, or if the user has asked for the hooks.
    pub fn before_loading(libucp: &Path) -> Option<Self> {
        if VARIABLES.into_iter().any(is_turned_on) {
            return None;
        }
        let libucm = libucp.with_file_name("libucm.so.0");
        // SAFETY: `libucm` belongs to the UCX that is about to be loaded. In every version from
        // 1.12, its options have an `int` at this offset, and `ucm_library_init` takes either
        // nothing or a pointer that may be null.
        unsafe {
            let library = unix::Library::open(Some(&libucm), libc::RTLD_LAZY).ok()?;
            let options = *library.get::<*mut u8>("ucm_global_opts").ok()?;
            let initialize =
                *library.get::<unsafe extern "C" fn(*const c_void)>("ucm_library_init").ok()?;
            let enable_events = options.add(ENABLE_EVENTS_AT).cast::<c_int>();
            enable_events.write(0);
            initialize(std::ptr::null());
            Some(Self { enable_events, _library: library })
        }
    }

    /// Turns the hooks off again, since from version 1.13 loading `libucs` replaces the options.
    pub fn after_loading(self) {
        // SAFETY: the library is still loaded, and no thread of UCX's is running yet.
        unsafe { self.enable_events.write(0) };
    }
}
