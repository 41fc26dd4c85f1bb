//! Chooses the MPI library to load, where none is linked.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use comm_core::base::{lock, package_folders};

use crate::ffi::{self, Family, Library};

const VARIABLE: &str = "COMM_MPI_LIB";

/// The library that a job's launcher needs.
#[derive(Clone, Debug)]
pub struct Wanted {
    /// The families that may understand the launcher, the likeliest first.
    pub families: &'static [Family],
    /// The launcher's executable, if it may have been installed together with its library.
    pub program: Option<PathBuf>,
}

impl Family {
    /// The file names under which this family's library may be installed. Plain `libmpi.so` is left
    /// out, since it could belong to either family. `libmpi_abi` could too, so it is listed for
    /// both, and its family is checked once it is open.
    fn sonames(self) -> &'static [&'static str] {
        match self {
            Self::Mpich => &["libmpi.so.12", "libmpich.so.12", "libmpi_abi.so.1"],
            Self::OpenMpi => &["libmpi.so.40", "libmpi_abi.so.1"],
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Mpich => "MPICH",
            Self::OpenMpi => "Open MPI",
        }
    }

    fn packages(self) -> &'static str {
        match self {
            Self::Mpich => "MPICH (the package libmpich12, or `pip install mpich`)",
            Self::OpenMpi => "Open MPI (the package libopenmpi3 or libopenmpi40)",
        }
    }
}

impl Library {
    /// What to tell the user if this library does not work with the job's launcher. The symptom is
    /// that each process sees a world of only one rank.
    pub fn advice(&self) -> String {
        if cfg!(feature = "mpi") {
            format!(
                "this program was built against {self}, so start it with that MPI's own launcher"
            )
        } else {
            format!("{self} is not the launcher's own library; set {VARIABLE} to that")
        }
    }
}

/// Loads the MPI library that is `wanted`, without initializing it. The error says why there is
/// none, and what to do.
///
/// A process keeps its first library for life. A linked library is always used, whatever the
/// launcher.
pub fn load(wanted: Wanted) -> Result<Library, String> {
    static LOADING: Mutex<()> = Mutex::new(());
    let _alone = lock(&LOADING);
    let Wanted { families, program } = wanted;
    match ffi::library() {
        Some(linked) if cfg!(feature = "mpi") => Ok(linked.clone()),
        // An earlier call has loaded a library, which must suit this job too.
        Some(library) => {
            check(library.clone(), families).map_err(|why| format!("this program uses {why}"))
        }
        None => {
            let name = find(families, program.as_deref())?;
            ffi::adopt(&name).cloned()
        }
    }
}

/// Finds a library that belongs to one of `families`, and returns the name to load it by.
///
/// If `COMM_MPI_LIB` is set, or else if the process has already loaded an MPI, only that library is
/// considered. Otherwise the search tries the folders beside `launcher`, then the dynamic loader's
/// own search path, and then the folders of Python's packages.
fn find(families: &[Family], launcher: Option<&Path>) -> Result<PathBuf, String> {
    if let Some(name) = std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
        return check_file(name.as_ref(), families)
            .map_err(|why| format!("{VARIABLE} cannot be used: {why}"));
    }
    if let Some(name) = ffi::already_loaded(sonames_of(families)) {
        return check_file(name.as_ref(), families)
            .map_err(|why| format!("this process has loaded {why}"));
    }

    let launcher_folders = match launcher {
        Some(launcher) => folders_beside(launcher),
        None => Vec::new(),
    };
    let beside_launcher = files_in(launcher_folders, families);
    let through_loader = sonames_of(families).map(PathBuf::from);
    // Python's folders are listed only if the search gets that far.
    let in_packages = std::iter::once_with(package_folders::libraries)
        .flat_map(|folders| files_in(folders, families));
    first_usable(beside_launcher.chain(through_loader).chain(in_packages), families)
}

/// The file names under which a library of any of `families` may be installed.
fn sonames_of(families: &[Family]) -> impl Iterator<Item = &'static str> {
    families.iter().flat_map(|family| family.sonames()).copied()
}

/// The files in `folders` that exist and are named like a library of one of `families`.
fn files_in(folders: Vec<PathBuf>, families: &[Family]) -> impl Iterator<Item = PathBuf> {
    folders
        .into_iter()
        .flat_map(move |folder| sonames_of(families).map(move |name| folder.join(name)))
        .filter(|file| file.exists())
}

/// Returns the first of `candidates` that is a usable library of one of `families`. The error says
/// what to install, and names the first candidate that exists but cannot be used.
fn first_usable(
    candidates: impl Iterator<Item = PathBuf>,
    families: &[Family],
) -> Result<PathBuf, String> {
    let mut refusal = String::new();
    for name in candidates {
        let why = match check_file(&name, families) {
            Ok(name) => return Ok(name),
            Err(why) => why,
        };
        // The loader says "No such file" for a missing dependency too, so the text must also name
        // the candidate itself.
        let is_absent = why.contains(&*name.to_string_lossy()) && why.contains("No such file");
        if !is_absent && refusal.is_empty() {
            refusal = format!(" but {} ({why})", name.display());
        }
    }
    let packages = either(families, Family::packages);
    Err(format!(
        "no library for this job was found{refusal}; install {packages}, or set {VARIABLE} to its path"
    ))
}

/// Opens the library `name`, and returns that name if the library belongs to one of `families`.
fn check_file(name: &Path, families: &[Family]) -> Result<PathBuf, String> {
    let library = ffi::inspect(name)?;
    check(library, families)?;
    Ok(name.to_owned())
}

/// Returns `library` if it belongs to one of `families`, and otherwise says what is needed.
fn check(library: Library, families: &[Family]) -> Result<Library, String> {
    if families.contains(&library.family) {
        return Ok(library);
    }
    let needed = either(families, Family::name);
    Err(format!("{library}, but this job needs {needed} or an MPI derived from it"))
}

/// Joins the `text` of each of `families` with "or".
fn either(families: &[Family], text: fn(Family) -> &'static str) -> String {
    families.iter().copied().map(text).collect::<Vec<_>>().join(" or ")
}

/// Where the library of a launcher in `PREFIX/bin` may be. Older Intel MPIs use `lib/release`.
fn folders_beside(launcher: &Path) -> Vec<PathBuf> {
    let Some(bin) = launcher.parent() else { return Vec::new() };
    let Some(prefix) = bin.parent() else { return Vec::new() };
    let debian = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    ["lib", "lib64", "lib/release", &debian].map(|folder| prefix.join(folder)).to_vec()
}
