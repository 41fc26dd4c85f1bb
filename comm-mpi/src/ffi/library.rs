//! The process's one MPI library: what it is, and how a file becomes it.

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

/// Every MPI defines it, and a preloaded profiler, which has the other names, does not.
const MARK: &str = "PMPI_Init_thread";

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
    /// Its name and version, in its own words.
    pub version: String,
    /// The file, for people to read.
    pub path: String,
    /// Whose launchers it understands.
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
    IN_USE.get_or_init(|| described(super::linked::table()));
    IN_USE.get().map(|(_, library)| library)
}

#[inline]
pub(super) fn table() -> &'static Table {
    &IN_USE.get().expect("MPI is started only once there is a library").0
}

fn described(mut table: Table) -> (Table, Library) {
    let (mut text, mut len) = (vec![0u8; MAX_TEXT + 1], 0);
    // SAFETY: the buffer has the length that MPI asks for, and the call is allowed at any time.
    unsafe { table.MPI_Get_library_version(text.as_mut_ptr().cast(), &mut len) };
    let first = text.split(|byte| b"\n,".contains(byte)).next().unwrap_or_default();
    let version = peer_text(first).split_whitespace().collect::<Vec<_>>().join(" ");
    abi::allow_for(&version, &mut table.constants);
    let family = if version.contains("Open MPI") { Family::OpenMpi } else { Family::Mpich };
    let path = file_with(table.functions.MPI_Get_library_version);
    (table, Library { version, path, family })
}

/// The path of the library that has this address.
fn file_with(address: usize) -> String {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: the pointer is to a local, which is valid as zeros and once it is filled in. Its name is
    // then null, or a string that lives as long as the library.
    unsafe {
        libc::dladdr(address as *const _, info.as_mut_ptr());
        let name = info.assume_init().dli_fname;
        if name.is_null() { String::new() } else { peer_text(CStr::from_ptr(name).to_bytes()) }
    }
}

/// A shared library, which is never closed: MPI's dependencies start threads and set signal handlers.
struct Opened(ManuallyDrop<unix::Library>);

impl Opened {
    fn new(name: &OsStr, flags: libc::c_int) -> Result<Self, String> {
        // SAFETY: loading runs the library's initializers, and it is one that the user has installed.
        match unsafe { unix::Library::open(Some(name), RTLD_NOW | flags) } {
            Ok(library) => Ok(Self(ManuallyDrop::new(library))),
            Err(error) => Err(error.source().unwrap_or(&error).to_string()),
        }
    }

    /// The program, with what it links or preloads, and what has been loaded for all to use.
    fn global() -> Self {
        Self(ManuallyDrop::new(unix::Library::this()))
    }

    fn find(&self, name: &str) -> Option<usize> {
        // SAFETY: only its address is taken.
        let symbol = unsafe { self.0.get::<*const ()>(name) }.ok()?;
        Some(symbol.as_raw_ptr() as usize).filter(|&address| address != 0)
    }

    fn mpi(&self) -> Result<(Table, Library), String> {
        // SAFETY: it is never closed, and no other interface has MPI's names.
        unsafe { abi::table(&|name| self.find(name)) }.map(described)
    }
}

/// The file of the MPI that other code has brought into this process: for all to use, or else for
/// itself under one of these names.
pub fn already_loaded<'a>(mut sonames: impl Iterator<Item = &'a str>) -> Option<String> {
    let private = |name: &str| Opened::new(name.as_ref(), RTLD_NOLOAD).ok()?.find(MARK);
    Opened::global().find(MARK).or_else(|| sonames.find_map(private)).map(file_with)
}

/// Opens a library to see what it is. It stays private, and so harms no other MPI.
pub fn inspect(name: &Path) -> Result<Library, String> {
    let opened = Opened::new(name.as_ref(), RTLD_LOCAL)?;
    let (_, library) = opened.mpi().map_err(|why| format!("{}: {why}", name.display()))?;
    match Opened::global().find(MARK).filter(|&other| Some(other) != opened.find(MARK)) {
        Some(other) => Err(format!("{library}: this process has another, {}", file_with(other))),
        None => Ok(library),
    }
}

/// Makes a library that has been inspected the process's, unless that already has one.
pub fn adopt(name: &Path) -> Result<&'static Library, String> {
    // Open MPI's plugins need its symbols to be global.
    Opened::new(name.as_ref(), RTLD_GLOBAL)?;
    // As in a linked program, the first definition of each counts, which may be a profiler's.
    let found = Opened::global().mpi()?;
    Ok(&IN_USE.get_or_init(|| found).1)
}
