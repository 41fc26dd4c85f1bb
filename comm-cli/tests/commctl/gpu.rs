//! `commctl` and `init` with the `nccl` feature, on the GPU simulator. No real GPU is used.

use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::job::{COMMCTL, Job, commctl, doctor_under, run};
use crate::launch::{doctor, master, unshared};

/// A folder in which the simulator goes by the names of the driver and of NCCL.
struct Simulator(TempDir);

impl Simulator {
    fn new() -> Self {
        let library = std::env::current_exe().unwrap().with_file_name("libcomm_sim.so");
        let folder = tempfile::tempdir().unwrap();
        for name in ["libcuda.so", "libnccl.so.2"] {
            std::os::unix::fs::symlink(&library, folder.path().join(name)).unwrap();
        }
        Self(folder)
    }

    fn under<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("LD_LIBRARY_PATH", self.0.path()).env("CUDA_VISIBLE_DEVICES", "0,1,2")
    }
}

#[test]
fn doctor_shows_nccl_in_use_with_its_versions_and_gpus() {
    let simulator = Simulator::new();
    let report = run(doctor_under(simulator.under(&mut commctl("run -n 3"))).arg("--json"))
        .succeeded()
        .json();
    assert_eq!(
        (&report["backend"], &report["machines"][0]["ranks"]),
        (&json!("nccl"), &json!([0, 1, 2]))
    );
    let system = &report["system"];
    assert!(system["nccl_version"].as_str().unwrap().starts_with("2."), "{system}");
    assert!(system["driver_version"].as_str().unwrap().starts_with("for CUDA 1"), "{system}");
    assert_eq!(system["gpus"].as_array().unwrap().len(), 3);
}

#[test]
fn bench_checks_device_buffers_on_nccl_and_on_the_fallback() {
    let simulator = Simulator::new();
    for (forced, backend) in [("", "nccl"), ("local", "local")] {
        let mut bench = commctl("bench -n 3 --device cuda --shape 3x1001 --dtype bf16 --iters 2");
        let out = run(simulator.under(&mut bench).env("COMM_BACKEND", forced)).succeeded();
        assert!(
            out.stdout.starts_with(&format!("backend {backend}, ranks 3, device cuda:0")),
            "{out:?}"
        );
        assert_eq!(out.stdout.matches(" ok\n").count(), 9, "{out:?}");
    }
}

#[test]
fn doctor_names_the_rank_whose_missing_nccl_made_all_fall_back() {
    let simulator = Simulator::new();
    let ranks =
        format!("[ $RANK != 1 ] || export COMM_NCCL_LIB=/no/nccl.so; exec {COMMCTL} doctor");
    let out = run(simulator.under(commctl("run -n 3 -- sh -c").arg(ranks))).succeeded();
    out.saying(&["not usable: on rank 1, NCCL cannot be loaded", "local     in use"]);
}

#[test]
fn nccl_spans_two_machines_with_no_mpi() {
    let (simulator, master) = (Simulator::new(), master("127.0.0.6"));
    let variables = |rank| format!("RANK={rank} LOCAL_RANK={rank} WORLD_SIZE=2 {master}");
    let script = format!("hostname elsewhere; {} exec {COMMCTL} doctor", variables(1));
    let Some(mut elsewhere) = unshared("-u", &script) else { return };
    let second = Job::start(simulator.under(&mut elsewhere));
    let out = run(simulator.under(&mut doctor(&variables(0)))).succeeded();
    out.saying(&[
        "nccl      in use",
        "local     not usable",
        "elsewhere: rank 1",
        "passed on 2 ranks",
    ]);
    second.finish().succeeded();
}
