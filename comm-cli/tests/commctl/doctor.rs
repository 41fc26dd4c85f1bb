//! `commctl doctor`.

use serde_json::json;

use crate::job::{commctl, doctor_under, run};

#[test]
fn alone_it_explains_every_backend() {
    let report = run(&mut commctl("doctor --json")).succeeded().json();
    assert_eq!(
        (&report["launcher"]["name"], &report["backend"]),
        (&json!("none"), &json!("local"))
    );
    let [nccl, mpi, local] = &report["backends"].as_array().unwrap()[..] else {
        panic!("{report}")
    };
    assert_eq!(*local, json!({"name": "local", "usable": true, "reason": null}));
    assert_eq!((&nccl["usable"], &mpi["usable"]), (&json!(false), &json!(false)));
    let fix = if cfg!(feature = "mpi") { "use mpirun" } else { "`mpi` feature" };
    assert!(mpi["reason"].as_str().unwrap().contains(fix), "{mpi}");
    assert_eq!(report["system"]["mpi_version"].is_string(), cfg!(feature = "mpi"));
    assert!(report["system"]["limits"]["open_files"].as_u64().unwrap() > 0);
}

#[test]
fn under_a_launcher_one_rank_reports_for_all() {
    let out = run(doctor_under(&mut commctl("run -n 3"))).succeeded();
    let out = out.saying(&[
        "commctl run (rank 0 of 3)",
        "WORLD_SIZE=3",
        ": ranks 0-2",
        "passed on 3 ranks",
    ]);
    assert_eq!(out.stdout.matches("launcher ").count(), 1);
}

#[test]
fn a_failed_start_is_reported_with_the_rest() {
    let out = run(commctl("doctor --json").env("COMM_BACKEND", "nccl"));
    let report = out.failed_saying(&["nccl backend was asked for"]).json();
    assert!(report["error"].is_string() && report["backend"].is_null(), "{report}");
    assert!(report["system"]["vector_instructions"].is_string());
}
