//! Reproducible mode gives the same bits on every backend, layout and buffer length.
//!
//! Each job compares every bit with one recording of torch's left fold, so jobs that pass on the
//! same number of ranks agree with each other too.

use comm_tests::harness::is_full;
use comm_tests::harness::path::Path;

use crate::paths::Setup;

fn gives_the_left_fold(setup: Setup) {
    if is_full() {
        setup.check("--reproducible", None);
        return setup.check("--reproducible", Some(64));
    }
    let torch = "reproducible/ torch/all_reduce/*/fold/blocking";
    // Arbitrary bits include subnormals, overflow, both zeros and NaNs with payloads.
    let cases = format!("--reproducible {torch} grid/*reduce*f*/bits/blocking");
    setup.check(&cases, None);
    setup.check(&format!("{cases} --exclude=/9001 --exclude=/70001"), Some(128));
}

#[test]
fn on_the_local_backend() {
    for (path, ranks) in
        [(Path::Threads, 1), (Path::Local, 3), (Path::Threads, 4), (Path::Local, 5)]
    {
        gives_the_left_fold(Setup::new(path, ranks));
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs an MPI launcher")]
fn on_mpi() {
    for (path, ranks) in [(Path::Mpi, 3), (Path::MpiAlone, 3), (Path::MpiAlone, 4)] {
        gives_the_left_fold(Setup::new(path, ranks));
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs an MPI launcher")]
fn on_mpi_over_several_machines() {
    crate::paths::LAYOUTS.into_iter().for_each(gives_the_left_fold);
}
