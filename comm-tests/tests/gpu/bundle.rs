//! The `run` of the check bundle, on one simulated GPU, with this build's programs.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use comm_tests::harness::commctl;
use comm_tests::harness::job::{Job, Outcome};
use comm_tests::harness::simulator::with_gpus;

/// Runs it with a `conformance` that hangs, and is deaf to SIGTERM. Returns the archive's summary too.
fn run(args: &str) -> (Outcome, String) {
    let folder = tempfile::tempdir().unwrap();
    let file = |name| folder.path().join(name);
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/gpu-check-run");
    fs::copy(script, file("run")).unwrap();
    fs::write(file("VERSION"), "test").unwrap();
    fs::write(file("conformance"), "#!/bin/sh\ntrap '' TERM; exec sleep 1000").unwrap();
    fs::set_permissions(file("conformance"), fs::Permissions::from_mode(0o755)).unwrap();
    symlink(commctl(), file("commctl")).unwrap();
    symlink(crate::CHECKS, file("gpu-checks")).unwrap();
    let job = with_gpus(Job::shell(&format!("exec bash run --out results {args}")));
    let job = job.env("CUDA_VISIBLE_DEVICES", "0").env("PYTHON", "false");
    let outcome = job.current_dir(folder.path()).run();
    let archived = Job::shell("tar -xOf results/results.tar.gz summary.txt");
    (outcome, archived.current_dir(folder.path()).run().stdout)
}

#[test]
fn chosen_steps_run_and_a_missing_torch_is_a_counted_skip() {
    let (outcome, summary) = run("--quick torch per-thread");
    outcome.assert_success().assert_prints(&summary);
    let words = ["1 x Simulated GPU", "ok      per-thread", "1 steps passed, 0 failed, 1 skipped"];
    assert!(words.iter().all(|it| summary.contains(it)), "{outcome}");
    run("per-thred").0.assert_error(&["there is no step or option per-thred"]);
}

/// Without the limit, the hung step would outlast the job's.
#[test]
fn a_step_that_hangs_leaves_the_next_its_turn() {
    let (outcome, summary) = run("--seconds 20 conformance torch");
    outcome.assert_failure();
    let words = ["no time conformance", "skipped torch", "1 had no time"];
    assert!(words.iter().all(|it| summary.contains(it)), "{outcome}");
}

#[test]
fn a_check_that_waits_for_a_stream_which_it_holds_fails_and_does_not_hang() {
    let outcome = crate::Route::Nccl.checks(2, "endless-hold").run();
    outcome.assert_error(&["a stream has been held for too long"]);
}

#[test]
fn the_probes_find_the_simulator_s_guesses() {
    let (outcome, summary) = run("probes");
    outcome.assert_success();
    for answer in [
        "a free of pinned memory: waits, and blocks other threads",
        "NCCL's first connection: waits",
        "NCCL's destroy: waits",
        "another communicator's earlier one: true",
        "a held stream takes, of 5000: 102",
        "a synchronize, a pool's allocation, a pinned allocation, NCCL's destroy",
        "a strided copy takes an odd pitch: false",
        "a kernel whose peer has aborted: ends with a wrong result",
    ] {
        assert!(summary.contains(answer), "{answer}: {outcome}");
    }
}
