//! Loads one `libucp`, and turns its status codes into words.

use std::error::Error as _;
use std::ffi::CStr;
use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::path::Path;

use comm_core::base::peer_text;
use libloading::os::unix;

use crate::sys::{Functions, ucs_status_t};
use crate::{hooks, signals};

/// The oldest supported version. The declarations in `sys` follow its header.
pub(crate) const LEAST_VERSION: [u32; 3] = [1, 12, 0];

/// A UCX library. It displays as its version and path.
pub struct Library {
    /// Its major, minor and release numbers.
    pub version: [u32; 3],
    /// The file, for people to read.
    pub path: String,
    pub(crate) functions: Functions,
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, release] = self.version;
        write!(f, "UCX {major}.{minor}.{release} ({})", self.path)
    }
}

impl Library {
    /// Loads `name`, or says why it cannot be used.
    pub(crate) fn open(name: &Path) -> Result<Self, String> {
        let library = dlopen(name)?;
        // SAFETY: a library that has all these symbols is UCX. `library` is closed only if this
        // function returns an error, and `functions` is then not used again.
        let functions = unsafe { Functions::find(&library) }.map_err(|missing| {
            format!("{} has no {missing}, so it is no UCX 1.12 or later", name.display())
        })?;
        let mut version = [0; 3];
        let [major, minor, release] = &mut version;
        // SAFETY: the pointers are to locals, and the call is allowed at any time.
        unsafe { (functions.ucp_get_version)(major, minor, release) };
        let path = path_of_library_at(functions.ucp_get_version as *const ());
        let opened = Self { version, path, functions };
        if version < LEAST_VERSION {
            return Err(format!("{opened} is too old"));
        }
        // UCX may start threads of its own, so the library is never closed.
        _ = ManuallyDrop::new(library);
        Ok(opened)
    }

    /// UCX's words for `status`.
    pub(crate) fn describe(&self, status: ucs_status_t) -> String {
        // SAFETY: `ucs_status_string` returns a NUL-terminated string for any status.
        peer_text(unsafe { CStr::from_ptr((self.functions.ucs_status_string)(status)) }.to_bytes())
    }
}

/// Loads `libucp`, and keeps it from changing the program's signal handlers and memory functions.
fn dlopen(name: &Path) -> Result<libloading::Library, String> {
    // SAFETY: loading runs the library's initializers, and it is one that the user has installed.
    let open =
        |name: &Path, flags| unsafe { unix::Library::open(Some(name), libc::RTLD_NOW | flags) };
    let load = || match open(name, libc::RTLD_LOCAL) {
        Ok(library) => Ok(libloading::Library::from(library)),
        // The error's source holds the dynamic loader's own message.
        Err(error) => Err(error.source().unwrap_or(&error).to_string()),
    };
    // If the program has already loaded UCX itself, leave its signal handlers and hooks alone.
    // With `RTLD_NOLOAD`, opening succeeds only if the library has been loaded before.
    if open("libucs.so.0".as_ref(), libc::RTLD_NOLOAD).is_ok() {
        return load();
    }
    // Loading UCX replaces signal handlers and patches `mmap` and others. The patching is prevented
    // beforehand, and the handlers are put back afterwards.
    let signals = signals::Saved::now();
    let hooks = hooks::Disarmed::before_loading(name);
    let library = load()?;
    signals.restore(&library);
    if let Some(hooks) = hooks {
        hooks.after_loading();
    }
    Ok(library)
}

/// The path of the loaded library that contains `address`.
fn path_of_library_at(address: *const ()) -> String {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `info` is a valid `Dl_info` both as zeros and after `dladdr` has filled it in. Its
    // `dli_fname` is then null, or a C string that lives as long as the library.
    unsafe {
        libc::dladdr(address.cast(), info.as_mut_ptr());
        let name = info.assume_init().dli_fname;
        if name.is_null() { String::new() } else { peer_text(CStr::from_ptr(name).to_bytes()) }
    }
}
