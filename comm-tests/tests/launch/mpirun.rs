//! Real MPI launchers. `COMM_TEST_MPI=openmpi|mpich` says which a build with the `mpi` feature links.

use comm_tests::harness::job::{Job, Launcher};
use comm_tests::harness::trials::{Skip, Trial};

use crate::ranks::doctor;

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        two_jobs_run_at_once_with_or_without_the_feature,
        the_inner_of_mpirun_and_commctl_run_wins,
        #[cfg(feature = "mpi")]
        bench_passes_every_operation,
        #[cfg(feature = "mpi")]
        either_backend_can_be_forced,
        #[cfg(feature = "mpi")]
        the_other_mpis_launcher_is_an_error_that_names_both,
    ]
}

/// What `doctor` says of the backend under the right MPI's launcher.
const IN_USE: &str = if cfg!(feature = "mpi") { "mpi       in use" } else { "local     in use" };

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

#[cfg(feature = "mpi")]
fn bench_passes_every_operation() -> Result<(), Skip> {
    let bench = Job::commctl("bench --shape=(1024,4096) --dtype int64 --iters=5 --json");
    assert_full_report(&bench.under(Launcher::mpi().installed()?, 4).run().assert_success().json());
    Ok(())
}

/// Asserts that all nine operations passed on 4 ranks, with nccl-tests' bandwidths.
#[cfg(feature = "mpi")]
fn assert_full_report(report: &serde_json::Value) {
    assert_eq!(
        (&report["backend"], &report["ranks"], &report["dtype"]),
        (&"mpi".into(), &4.into(), &"i64".into())
    );
    let bus_factors = [
        ("all_reduce", 1.5),
        ("all_gather", 0.75),
        ("reduce_scatter", 0.75),
        ("broadcast", 1.0),
        ("reduce", 1.0),
        ("gather", 0.75),
        ("scatter", 0.75),
        ("all_to_all", 0.75),
        ("p2p", 1.0),
    ];
    let results = report["results"].as_array().unwrap();
    assert_eq!(results.len(), bus_factors.len());
    for (result, (op, factor)) in results.iter().zip(bus_factors) {
        let number = |name: &str| result[name].as_f64().unwrap();
        assert_eq!((&result["op"], number("bytes")), (&op.into(), 33_554_432.0));
        assert_eq!(result["wrong_ranks"], serde_json::json!([]));
        assert!(
            (number("algbw_gb_s") * number("time_us") * 1e3 / number("bytes") - 1.0).abs() < 1e-9
        );
        assert!((number("busbw_gb_s") / number("algbw_gb_s") - factor).abs() < 1e-9, "{op}");
    }
}

#[cfg(feature = "mpi")]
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
    let out = doctor("").under(other, 2).run();
    out.assert_error(&[&started, &format!("built against {}", name(ours))]);
    Ok(())
}
