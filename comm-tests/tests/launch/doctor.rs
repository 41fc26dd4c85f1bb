//! `commctl doctor`.

use comm_tests::harness::HAS_MPI;
use comm_tests::harness::job::{Job, Launcher};
use comm_tests::harness::trials::Trial;
use serde_json::json;

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        alone_it_explains_every_backend,
        under_a_launcher_one_rank_reports_for_all,
        it_starts_ranks_of_its_own,
        a_failed_start_is_reported_with_the_rest,
    ]
}

fn alone_it_explains_every_backend() {
    let report = Job::commctl("doctor --json").run().assert_success().json();
    assert_eq!(
        (&report["launcher"]["name"], &report["backend"]),
        (&json!("none"), &json!("local"))
    );
    let [nccl, mpi, local, ucx] = &report["backends"].as_array().unwrap()[..] else {
        panic!("{report}")
    };
    assert_eq!(*local, json!({"name": "local", "usable": true, "reason": null}));
    assert_eq!((&nccl["usable"], &mpi["usable"]), (&json!(false), &json!(false)));
    assert_eq!((&ucx["name"], &ucx["usable"]), (&json!("ucx"), &json!(false)));
    let fix = if HAS_MPI { "use mpirun" } else { "`mpi` feature" };
    assert!(mpi["reason"].as_str().unwrap().contains(fix), "{mpi}");
    let [version, path, reason] =
        ["mpi_version", "mpi_path", "mpi_reason"].map(|key| report["system"][key].is_string());
    let is_installed = cfg!(feature = "mpi") || Launcher::mpi().installed().is_ok();
    assert!(version || !(HAS_MPI && is_installed), "{report}");
    assert_eq!((path, version != reason), (version, HAS_MPI), "{report}");
    assert!(report["system"]["limits"]["open_files"].as_u64().unwrap() > 0);
    let interfaces = report["system"]["interfaces"].as_array().unwrap();
    assert!(interfaces.contains(&json!({"name": "lo", "address": "127.0.0.1"})), "{report}");
}

fn under_a_launcher_one_rank_reports_for_all() {
    let out = Job::commctl("doctor").under(Launcher::Commctl, 3).run();
    out.assert_success().assert_prints_all(&[
        "commctl run (rank 0 of 3)",
        "WORLD_SIZE=3",
        ": ranks 0-2",
        "passed on 3 ranks",
    ]);
    assert_eq!(out.stdout.matches("launcher ").count(), 1);
}

fn it_starts_ranks_of_its_own() {
    let out = Job::commctl("doctor -n 3").run();
    out.assert_success().assert_prints_all(&["commctl run (rank 0 of 3)", "passed on 3 ranks"]);
    let out = Job::commctl("doctor -n 3").under(Launcher::Commctl, 2).run();
    out.assert_error(&["-n is 3, but commctl run started 2 ranks"]);
}

fn a_failed_start_is_reported_with_the_rest() {
    let out = Job::commctl("doctor --json").env("COMM_BACKEND", "nccl").run();
    let report = out.assert_error(&["nccl backend was asked for"]).json();
    assert!(report["error"].is_string() && report["backend"].is_null(), "{report}");
    assert!(report["system"]["vector_instructions"].is_string());
}
