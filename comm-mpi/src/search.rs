//! Chooses the MPI library to load, where none is linked.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use comm_core::base::{lock, package_folders};

use crate::ffi::{self, Family, Library};

const VARIABLE: &str = "COMM_MPI_LIB";

/// The library that a job's launcher needs.
#[derive(Clone, Debug)]
pub struct Wanted {
    /// Those that may understand the launcher, the likeliest first.
    pub families: &'static [Family],
    /// The launcher's executable, if it may have been installed together with its library.
    pub program: Option<PathBuf>,
}

impl Family {
    /// Never `libmpi.so`, which may be either family's. So may the last, until it has been opened.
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
    /// What to do if it does not understand the launcher, and so counts one rank.
    pub fn advice(&self) -> String {
        match cfg!(feature = "mpi") {
            true => format!(
                "this program was built against {self}, so start it with that MPI's own launcher"
            ),
            false => format!("{self} is not the launcher's own library; set {VARIABLE} to that"),
        }
    }
}

/// Gives the process a library without initializing MPI, or says why there is none and what to do. A
/// process has one for life. A linked one is tried under any launcher.
pub fn load(wanted: Wanted) -> Result<Library, String> {
    static LOADING: Mutex<()> = Mutex::new(());
    let _alone = lock(&LOADING);
    let Wanted { families, program } = wanted;
    match ffi::library() {
        Some(linked) if cfg!(feature = "mpi") => Ok(linked.clone()),
        Some(library) => {
            check(library.clone(), families).map_err(|why| format!("this program uses {why}"))
        }
        None => ffi::adopt(&find(families, program.as_deref())?).cloned(),
    }
}

/// The name of the first library that will do.
fn find(families: &[Family], launcher: Option<&Path>) -> Result<PathBuf, String> {
    let fits = |name: &Path| check(ffi::inspect(name)?, families).map(|_| name.to_owned());
    if let Some(name) = std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
        return fits(name.as_ref()).map_err(|why| format!("{VARIABLE} cannot be used: {why}"));
    }
    let sonames = || families.iter().flat_map(|family| family.sonames()).copied();
    if let Some(name) = ffi::already_loaded(sonames()) {
        return fits(name.as_ref()).map_err(|why| format!("this process has loaded {why}"));
    }

    let files_in = |folders: Vec<PathBuf>| {
        let files = folders.into_iter().flat_map(|at| sonames().map(move |name| at.join(name)));
        files.filter(|file| file.exists())
    };
    let candidates = files_in(launcher.map(folders_beside).unwrap_or_default())
        .chain(sonames().map(PathBuf::from))
        .chain(std::iter::once_with(package_folders::libraries).flat_map(files_in));
    let mut refusal = None;
    for name in candidates {
        let is_absent =
            |why: &str| why.contains(&*name.to_string_lossy()) && why.contains("No such file");
        match fits(&name) {
            Ok(name) => return Ok(name),
            Err(why) if is_absent(&why) => {}
            Err(why) => _ = refusal.get_or_insert(format!(" but {} ({why})", name.display())),
        }
    }
    let (refusal, packages) = (refusal.unwrap_or_default(), either(families, Family::packages));
    Err(format!(
        "no library for this job was found{refusal}; install {packages}, or set {VARIABLE} to its path"
    ))
}

fn check(library: Library, families: &[Family]) -> Result<Library, String> {
    match families.contains(&library.family) {
        true => Ok(library),
        false => Err(format!(
            "{library}, but this job needs {} or an MPI derived from it",
            either(families, Family::name)
        )),
    }
}

fn either(families: &[Family], text: fn(Family) -> &'static str) -> String {
    families.iter().copied().map(text).collect::<Vec<_>>().join(" or ")
}

/// Where the library of a launcher in `PREFIX/bin` may be. Older Intel MPIs use `lib/release`.
fn folders_beside(launcher: &Path) -> Vec<PathBuf> {
    let debian = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let folders = |prefix: &Path| ["lib", "lib64", "lib/release", &debian].map(|f| prefix.join(f));
    launcher.ancestors().nth(2).into_iter().flat_map(folders).collect()
}
