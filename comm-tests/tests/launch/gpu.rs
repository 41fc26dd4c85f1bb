//! `commctl` and `init` with the `nccl` feature, on the GPU simulator. No real GPU is used.

use comm_tests::harness::job::{Job, Launcher};
use comm_tests::harness::simulator::with_gpus;
use comm_tests::harness::trials::{Skip, Trial};
use serde_json::json;

use crate::ranks::{all_succeed, doctor, doctor_elsewhere, master};

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        doctor_shows_nccl_in_use_with_its_versions_and_gpus,
        bench_checks_device_buffers_on_nccl_and_on_the_fallback,
        doctor_names_the_rank_whose_missing_nccl_made_all_fall_back,
        nccl_spans_two_machines_with_no_mpi,
        with_one_gpu_bench_and_doctor_fall_back_and_say_so,
        the_survivors_of_a_kill_connect_again_on_nccl,
    ]
}

fn with_3_gpus(job: Job) -> Job {
    with_gpus(job).env("CUDA_VISIBLE_DEVICES", "0,1,2")
}

fn doctor_shows_nccl_in_use_with_its_versions_and_gpus() {
    let report = with_3_gpus(Job::commctl("doctor --json").under(Launcher::Commctl, 3))
        .run()
        .assert_success()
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

fn bench_checks_device_buffers_on_nccl_and_on_the_fallback() {
    for (forced, backend) in [("", "nccl"), ("local", "local")] {
        let bench = Job::commctl("bench -n 3 --device cuda --shape 3x1001 --dtype bf16 --iters 2");
        let out = with_3_gpus(bench).env("COMM_BACKEND", forced).run();
        out.assert_success();
        assert!(
            out.stdout.starts_with(&format!("backend {backend}, ranks 3, device cuda:0")),
            "{out:?}"
        );
        assert_eq!(out.stdout.matches(" ok\n").count(), 9, "{out:?}");
    }
}

fn doctor_names_the_rank_whose_missing_nccl_made_all_fall_back() {
    let script = "[ $RANK != 1 ] || export COMM_NCCL_LIB=/no/nccl.so; exec $COMMCTL doctor";
    let out = with_3_gpus(Job::shell(script).under(Launcher::Commctl, 3)).run();
    out.assert_success().assert_prints_all(&[
        "not usable: on rank 1, install NCCL",
        "NCCL cannot be loaded: /no/nccl.so",
        "local     in use",
    ]);
}

fn with_one_gpu_bench_and_doctor_fall_back_and_say_so() {
    let run = |job: Job| with_gpus(job).env("CUDA_VISIBLE_DEVICES", "0").run();
    let bench = |args| Job::commctl(&format!("bench -n 2 --shape 1000 --iters 2 {args}"));
    for (args, device) in [("", "cpu"), ("--device cuda", "cuda:0")] {
        let out = run(bench(args));
        out.assert_success().assert_prints(&format!("backend local, ranks 2, device {device}"));
        assert_eq!(out.stdout.matches(" ok\n").count(), 9, "{out}");
    }
    let shared = "ranks 0-1 are on the same GPU";
    run(bench("").env("COMM_BACKEND", "nccl")).assert_error(&[shared]);
    run(Job::commctl("doctor")).assert_success().assert_prints("nccl      in use");
    let out = run(Job::commctl("doctor").under(Launcher::Commctl, 2));
    out.assert_success().assert_prints_all(&[&format!("not usable: {shared}"), "local     in use"]);
    run(Job::command(crate::programs::HELLO).under(Launcher::Commctl, 2)).assert_error(&[shared]);
}

fn the_survivors_of_a_kill_connect_again_on_nccl() {
    for host_channel in ["1", "0"] {
        let job =
            with_gpus(Job::command(env!("CARGO_BIN_EXE_recovery"))).env("COMM_BACKEND", "nccl");
        let out = job.env("COMM_NCCL_HOST_CHANNEL", host_channel).run();
        assert_eq!(out.assert_success().stdout.matches("the sum is right").count(), 3, "{out}");
    }
}

fn nccl_spans_two_machines_with_no_mpi() -> Result<(), Skip> {
    let master = master("127.0.0.6");
    let variables = |rank| format!("RANK={rank} LOCAL_RANK={rank} WORLD_SIZE=2 {master}");
    let ranks = [doctor(&variables(0)), doctor_elsewhere(&variables(1))?];
    all_succeed(ranks.map(|rank| with_3_gpus(rank).spawn()).into()).assert_prints_all(&[
        "nccl      in use",
        "local     not usable",
        "elsewhere: rank 1",
        "passed on 2 ranks",
    ]);
    Ok(())
}
