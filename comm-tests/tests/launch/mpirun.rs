//! Real MPI launchers. `COMM_TEST_MPI=openmpi|mpich` says which is tested.

use comm_tests::harness::HAS_MPI;
use comm_tests::harness::job::{Job, Launcher};
use comm_tests::harness::trials::{Skip, Trial};

use crate::ranks::doctor;

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        two_jobs_run_at_once_with_or_without_the_feature,
        the_inner_of_mpirun_and_commctl_run_wins,
        #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
        bench_passes_every_operation,
        #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
        either_backend_can_be_forced,
        #[cfg(feature = "mpi")]
        the_other_mpis_launcher_is_an_error_that_names_both,
    ]
}

/// What `doctor` says of the backend under the right MPI's launcher.
const IN_USE: &str = if HAS_MPI { "mpi       in use" } else { "local     in use" };

fn name(mpi: Launcher) -> &'static str {
    if mpi == Launcher::OpenMpi { "Open MPI" } else { "MPICH" }
}

fn two_jobs_run_at_once_with_or_without_the_feature() -> Result<(), Skip> {
    let mpi = Launcher::mpi().installed()?;
    // The shell stays between the launcher and the rank, as a wrapper script would.
    for job in [(); 2].map(|()| Job::shell("$COMMCTL doctor && true").under(mpi, 3).spawn()) {
        job.wait().assert_success().assert_prints_all(&[name(mpi), IN_USE, "passed on 3 ranks"]);
    }
    Ok(())
}

fn the_inner_of_mpirun_and_commctl_run_wins() -> Result<(), Skip> {
    let mpi = Launcher::mpi().installed()?;
    let out = doctor("").under(Launcher::Commctl, 3).under(mpi, 1).run();
    out.assert_success().assert_prints_all(&["commctl run (rank 0 of 3)", "local     in use"]);

    let out = doctor("").under(mpi, 3).under(Launcher::Commctl, 1).run();
    out.assert_success()
        .assert_prints_all(&[&format!("launcher  {}", name(mpi)), "passed on 3 ranks"]);
    Ok(())
}

#[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
fn bench_passes_every_operation() -> Result<(), Skip> {
    use comm_tests::harness::bench::{assert_full_report, every_operation};

    assert_full_report(&every_operation().under(Launcher::mpi().installed()?, 4).run(), "mpi");
    Ok(())
}

#[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
fn either_backend_can_be_forced() -> Result<(), Skip> {
    let mpi = Launcher::mpi().installed()?;
    for (forced, expected) in [("MPI", "mpi       in use"), ("local", "local     in use")] {
        let out = doctor("").env("COMM_BACKEND", forced).under(mpi, 2).run();
        out.assert_success().assert_prints(expected);
    }
    Ok(())
}

#[cfg(feature = "mpi")]
fn the_other_mpis_launcher_is_an_error_that_names_both() -> Result<(), Skip> {
    let (ours, other) = (Launcher::mpi(), Launcher::other_mpi().installed()?);
    let started = format!("the launcher is {}", name(other));
    // A linked program loads nothing, even with `mpi-dynamic` on as well.
    let library = if other == Launcher::Mpich { "libmpich.so.12" } else { "libmpi.so.40" };
    let out = doctor("").env("COMM_MPI_LIB", library).under(other, 2).run();
    out.assert_error(&[&started, &format!("built against {}", name(ours))]);
    Ok(())
}
