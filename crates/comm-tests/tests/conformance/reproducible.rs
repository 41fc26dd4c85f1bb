//! Reproducible mode gives the same bits on every backend, layout and buffer length.
//!
//! Each job compares every bit with one recording of torch's left fold, so jobs that pass on the
//! same number of ranks agree with each other too.

use crate::paths::{Path, is_full};

fn gives_the_left_fold(path: Path) {
    if is_full() {
        path.check("--reproducible", None);
        return path.check("--reproducible", Some(64));
    }
    let torch = "reproducible/ torch/all_reduce/*/fold/blocking";
    // Arbitrary bits include subnormals, overflow, both zeros and NaNs with payloads.
    let cases = format!("--reproducible {torch} grid/*reduce*f*/bits/blocking");
    path.check(&cases, None);
    path.check(&format!("{cases} --exclude=/9001 --exclude=/70001"), Some(128));
}

#[test]
fn on_the_local_backend() {
    let paths = [Path::Threads(1), Path::Processes(3), Path::Threads(4), Path::Processes(5)];
    paths.into_iter().for_each(gives_the_left_fold);
}

#[cfg(feature = "mpi")]
#[test]
fn on_mpi() {
    let paths = [Path::Mpi(4), Path::MpiAlone(3), Path::MpiAlone(4), Path::MpiAlone(5)];
    paths.into_iter().for_each(gives_the_left_fold);
}

#[cfg(feature = "mpi")]
#[test]
fn on_mpi_over_several_machines() {
    crate::paths::LAYOUTS.into_iter().for_each(gives_the_left_fold);
}
