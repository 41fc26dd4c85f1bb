//! Loads and identifies MPI libraries, and records the one library that this process uses.

use std::error::Error as _;
use std::ffi::{CStr, OsStr};
use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::path::Path;
use std::sync::OnceLock;

use comm_core::base::peer_text;
use libc::{RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOLOAD, RTLD_NOW};
use libloading::os::unix;

use super::abi;
use super::table::{MAX_TEXT, Table};

/// A symbol that only a real MPI library defines. A preloaded profiler defines the `MPI_` names
/// too, but not the `PMPI_` names.
const REAL_MPI_SYMBOL: &str = "PMPI_Init_thread";

static IN_USE: OnceLock<(Table, Library)> = OnceLock::new();

/// Libraries that understand the same launchers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// MPICH, and those derived from it, such as Intel MPI and MVAPICH.
    Mpich,
    /// Open MPI, and those derived from it.
    OpenMpi,
}

/// An MPI library. It displays as its version and path.
#[derive(Clone, Debug)]
pub struct Library {
    /// The name and version that the library reports.
    pub version: String,
    /// The file, for people to read.
    pub path: String,
    /// The library's family, which decides the launchers that it works with.
    pub family: Family,
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.version, self.path)
    }
}

/// The linked library, or the one that has been loaded.
pub fn library() -> Option<&'static Library> {
    #[cfg(feature = "mpi")]
    IN_USE.get_or_init(|| identify(super::linked::table()));
    IN_USE.get().map(|(_, library)| library)
}

#[inline]
pub(super) fn table() -> &'static Table {
    &IN_USE.get().expect("MPI is started only once there is a library").0
}

/// Asks the library behind `table` for its version and its path, and corrects the table for that
/// version.
fn identify(mut table: Table) -> (Table, Library) {
    let mut text = vec![0u8; MAX_TEXT + 1];
    let mut len = 0;
    // SAFETY: the buffer has the length that MPI asks for, and the call is allowed at any time.
    unsafe { table.MPI_Get_library_version(text.as_mut_ptr().cast(), &mut len) };
    // The name and the version end at the first comma or line break. Details of the build follow.
    let first = text.split(|byte| b"\n,".contains(byte)).next().unwrap_or_default();
    // Each run of white space becomes a single space.
    let version = peer_text(first).split_whitespace().collect::<Vec<_>>().join(" ");
    abi::correct_known_faults(&version, &mut table.constants);
    let family = if version.contains("Open MPI") { Family::OpenMpi } else { Family::Mpich };
    let path = path_of_library_at(table.functions.MPI_Get_library_version);
    (table, Library { version, path, family })
}

/// The path of the loaded library that contains `address`, or an empty string if it is unknown.
fn path_of_library_at(address: usize) -> String {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `info` is a valid `Dl_info` both as zeros and after `dladdr` has filled it in. Its
    // `dli_fname` is then null, or a C string that lives as long as the library.
    unsafe {
        libc::dladdr(address as *const _, info.as_mut_ptr());
        let name = info.assume_init().dli_fname;
        if name.is_null() { String::new() } else { peer_text(CStr::from_ptr(name).to_bytes()) }
    }
}

/// A shared library, which is never closed: MPI's dependencies start threads and set signal
/// handlers.
struct Opened(ManuallyDrop<unix::Library>);

impl Opened {
    /// Calls `dlopen` with `RTLD_NOW` and `flags`. The error is the loader's own message.
    fn new(name: &OsStr, flags: libc::c_int) -> Result<Self, String> {
        // SAFETY: loading runs the library's initializers, and it is one that the user has
        // installed.
        match unsafe { unix::Library::open(Some(name), RTLD_NOW | flags) } {
            Ok(library) => Ok(Self(ManuallyDrop::new(library))),
            Err(error) => Err(error.source().unwrap_or(&error).to_string()),
        }
    }

    /// The global symbols: those of the program, of the libraries that it links or preloads, and of
    /// any that were loaded with `RTLD_GLOBAL`.
    fn global() -> Self {
        Self(ManuallyDrop::new(unix::Library::this()))
    }

    /// The address of the symbol `name`, or `None` if the library does not define it.
    fn find(&self, name: &str) -> Option<usize> {
        // SAFETY: the symbol is neither read nor called here. Only its address is taken.
        let symbol = unsafe { self.0.get::<*const ()>(name) }.ok()?;
        let address = symbol.as_raw_ptr();
        if address.is_null() { None } else { Some(address as usize) }
    }

    /// Builds the table and the description of this library, or says why it is not a usable MPI.
    fn mpi(&self) -> Result<(Table, Library), String> {
        // SAFETY: the library is never closed, and only an MPI has symbols with MPI's names.
        unsafe { abi::table(&|name| self.find(name)) }.map(identify)
    }
}

/// Returns the path of an MPI that other code has already loaded into this process, either globally
/// or privately under one of `sonames`.
pub fn already_loaded<'a>(sonames: impl Iterator<Item = &'a str>) -> Option<String> {
    if let Some(address) = Opened::global().find(REAL_MPI_SYMBOL) {
        return Some(path_of_library_at(address));
    }
    for name in sonames {
        // With `RTLD_NOLOAD`, opening succeeds only if the library has been loaded before.
        if let Ok(opened) = Opened::new(name.as_ref(), RTLD_NOLOAD)
            && let Some(address) = opened.find(REAL_MPI_SYMBOL)
        {
            return Some(path_of_library_at(address));
        }
    }
    None
}

/// Opens a library to find out which MPI it is. Its symbols stay private, so it cannot interfere
/// with another MPI. Fails if it is not a usable MPI, or if a different MPI's symbols are already
/// global in this process.
pub fn inspect(name: &Path) -> Result<Library, String> {
    let opened = Opened::new(name.as_ref(), RTLD_LOCAL)?;
    let (_, library) = opened.mpi().map_err(|why| format!("{}: {why}", name.display()))?;
    if let Some(other) = Opened::global().find(REAL_MPI_SYMBOL)
        && Some(other) != opened.find(REAL_MPI_SYMBOL)
    {
        return Err(format!("{library}: this process has another, {}", path_of_library_at(other)));
    }
    Ok(library)
}

/// Makes an [inspected](inspect) library this process's MPI, unless the process already has one.
pub fn adopt(name: &Path) -> Result<&'static Library, String> {
    // Open MPI's plugins need its symbols to be global.
    Opened::new(name.as_ref(), RTLD_GLOBAL)?;
    // Symbols are looked up globally, so that a preloaded profiler's definitions win, as they do in
    // a linked program.
    let found = Opened::global().mpi()?;
    Ok(&IN_USE.get_or_init(|| found).1)
}
