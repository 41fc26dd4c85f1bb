//! Reproducible mode gives the same bits on every backend, layout and buffer length.
//!
//! Each job compares every bit with one recording of torch's left fold, so jobs that pass on the
//! same number of ranks agree with each other too.

use crate::paths::Path;

fn gives_the_left_fold(path: Path) {
    let folds = "reproducible/ torch/*/fold/blocking results/ grid/*reduce*f*/blocking";
    path.check(&format!("--reproducible {folds}"), None);
    path.check("--reproducible reproducible/ --exclude=001", Some(128));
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
fn on_several_machines() {
    crate::paths::LAYOUTS.into_iter().for_each(gives_the_left_fold);
}
