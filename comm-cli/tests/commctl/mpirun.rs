//! `comm_api::init` under real MPI launchers.
//!
//! They need both MPIs. `COMM_TEST_MPI=openmpi|mpich` says which a build with the `mpi` feature links.

use std::process::Command;

use crate::job::{COMMCTL, Job, command, doctor_under, run};

#[derive(Clone, Copy, PartialEq)]
enum Mpi {
    OpenMpi,
    Mpich,
}

impl Mpi {
    /// The one under test, then the other.
    fn both() -> [Self; 2] {
        match std::env::var("COMM_TEST_MPI").as_deref() {
            Ok("openmpi") | Err(_) => [Self::OpenMpi, Self::Mpich],
            Ok("mpich") => [Self::Mpich, Self::OpenMpi],
            Ok(other) => panic!("COMM_TEST_MPI is {other:?}, not openmpi or mpich"),
        }
    }

    fn name(self) -> &'static str {
        if self == Self::OpenMpi { "Open MPI" } else { "MPICH" }
    }

    fn run(self, ranks: usize) -> Command {
        let mut launcher =
            command(if self == Self::OpenMpi { "mpirun.openmpi" } else { "mpiexec.mpich" });
        if self == Self::OpenMpi {
            launcher.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
            launcher.args(["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]);
        } else {
            launcher.args(["-launcher", "fork", "-iface", "lo", "-genv", "UCX_TLS", "self,posix"]);
        }
        launcher.args(["-n", &ranks.to_string()]);
        launcher
    }
}

#[test]
#[ignore = "needs both MPIs: run scripts/test"]
fn two_jobs_run_at_once_with_or_without_the_feature() {
    let [mpi, _] = Mpi::both();
    let backend = if cfg!(feature = "mpi") { "mpi       in use" } else { "local     in use" };
    // The shell stays between the launcher and the rank, as a wrapper script would.
    let wrapped = format!("{COMMCTL} doctor && true");
    for job in [(); 2].map(|()| Job::start(mpi.run(3).args(["sh", "-c", &wrapped]))) {
        job.finish().succeeded().saying(&[mpi.name(), backend, "passed on 3 ranks"]);
    }
}

#[test]
#[ignore = "needs both MPIs: run scripts/test"]
fn the_inner_of_mpirun_and_commctl_run_wins() {
    let [mpi, _] = Mpi::both();
    let out = run(doctor_under(mpi.run(1).args([COMMCTL, "run", "-n", "3"])));
    out.succeeded().saying(&["commctl run (rank 0 of 3)", "local     in use"]);

    let inner = mpi.run(3);
    let mut outer = crate::job::commctl("run -n 1 --");
    let out = run(doctor_under(outer.arg(inner.get_program()).args(inner.get_args())));
    out.succeeded().saying(&[&format!("launcher  {}", mpi.name()), "passed on 3 ranks"]);
}

#[cfg(feature = "mpi")]
mod with_the_feature {
    use super::*;
    use crate::bench::{EVERY_OP_AT_FULL_SIZE, assert_full_report};

    #[test]
    #[ignore = "needs both MPIs: run scripts/test"]
    fn bench_passes_every_operation() {
        let [mpi, _] = Mpi::both();
        let out = run(mpi.run(4).arg(COMMCTL).args(EVERY_OP_AT_FULL_SIZE.split(' ')));
        assert_full_report(&out.succeeded().json(), "mpi");
    }

    #[test]
    #[ignore = "needs both MPIs: run scripts/test"]
    fn either_backend_can_be_forced() {
        let [mpi, _] = Mpi::both();
        for (forced, expected) in [("MPI", "mpi       in use"), ("local", "local     in use")] {
            run(doctor_under(mpi.run(2).env("COMM_BACKEND", forced)))
                .succeeded()
                .saying(&[expected]);
        }
    }

    #[test]
    #[ignore = "needs both MPIs: run scripts/test"]
    fn the_other_mpis_launcher_is_an_error_that_names_both() {
        let [ours, other] = Mpi::both();
        let started = format!("the launcher is {}", other.name());
        run(doctor_under(&mut other.run(2)))
            .failed_saying(&[&started, &format!("built against {}", ours.name())]);
    }
}
