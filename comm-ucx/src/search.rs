//! Finds a UCX, or says which to install.

use std::path::PathBuf;
use std::sync::OnceLock;

use comm_core::base::package_folders;

use crate::Library;

const VARIABLE: &str = "COMM_UCX_LIB";
const NAME: &str = "libucp.so.0";

static FOUND: OnceLock<Result<Library, String>> = OnceLock::new();

/// Returns the process's UCX library, which the first call finds and loads. The error says why no
/// library could be loaded, and what to install.
pub fn load() -> Result<&'static Library, String> {
    FOUND.get_or_init(search).as_ref().map_err(String::clone)
}

/// The process's UCX, if one has been loaded.
pub fn loaded() -> Option<&'static Library> {
    FOUND.get()?.as_ref().ok()
}

/// Loads the library that `COMM_UCX_LIB` names. If that variable is not set, it tries the system's
/// library, and then those that pip and conda have installed.
fn search() -> Result<Library, String> {
    if let Some(chosen) = std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
        return Library::open(chosen.as_ref())
            .map_err(|why| format!("{VARIABLE} must name UCX 1.12 or later, but {why}"));
    }
    // The advice comes first, because a long reason is cut short when the ranks exchange their
    // reasons to choose a backend.
    let mut reason = format!(
        "install UCX 1.12 or later (the package libucx0, conda-forge's ucx, or `pip install \
         libucx-cu12`), or set {VARIABLE} to its {NAME}"
    );
    for name in std::iter::once(NAME.into()).chain(packaged()) {
        match Library::open(&name) {
            Ok(library) => return Ok(library),
            Err(why) => reason += &format!("; {why}"),
        }
    }
    Err(reason)
}

/// The UCX libraries that pip and conda have installed, including the copy in pip's MPICH package.
fn packaged() -> impl Iterator<Item = PathBuf> {
    // The folders are listed only if the system's own UCX cannot be loaded.
    let folders = std::iter::once_with(package_library_folders).flatten();
    folders.map(|folder| folder.join(NAME)).filter(|file| file.exists())
}

/// The folders in which pip or conda may have put UCX: those of pip's `libucx`, the packages'
/// general library folders, and the `mpich` folder within each of those.
fn package_library_folders() -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for site_packages in package_folders::site_packages() {
        folders.push(site_packages.join("libucx/lib"));
    }
    let libraries = package_folders::libraries();
    folders.extend(libraries.iter().cloned());
    folders.extend(libraries.iter().map(|folder| folder.join("mpich")));
    folders
}
