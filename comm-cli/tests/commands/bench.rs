//! `commctl bench`.

use comm_tests::harness::bench::{assert_full_report, every_operation};
use comm_tests::harness::job::{Job, commctl};
use comm_tests::harness::trials::Trial;

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        every_operation_passes_on_its_own_ranks,
        the_table_names_the_backend_and_has_a_row_for_each_operation,
        the_sweep_rounds_up_to_equal_parts,
        it_takes_nccl_tests_spellings,
        under_a_launcher_it_joins_the_job,
        a_backend_can_be_forced,
        bad_arguments_are_named,
    ]
}

fn every_operation_passes_on_its_own_ranks() {
    assert_full_report(&every_operation().args(["-n", "4"]).run(), "local");
}

fn the_table_names_the_backend_and_has_a_row_for_each_operation() {
    for (args, ranks) in [
        ("--shape 15x7 --dtype bool", 1),
        ("-n 3 --shape 15x7 --dtype complex128", 3),
        ("-n 3 --shape 0", 3),
        ("-n 5 --shape 15,7 --dtype bf16", 5),
    ] {
        let out = Job::commctl(&format!("bench --iters 2 {args}")).run();
        out.assert_success();
        assert!(
            out.stdout.starts_with(&format!("backend local, ranks {ranks}, device cpu")),
            "{out}"
        );
        assert_eq!(out.stdout.lines().filter(|line| line.ends_with(" ok")).count(), 9, "{out}");
        assert_eq!(out.stderr, "", "a progress bar is only for a terminal");
    }
}

fn the_sweep_rounds_up_to_equal_parts() {
    let report =
        Job::commctl("bench -n 3 --op scatter --iters 1 --json").run().assert_success().json();
    let bytes: Vec<_> =
        report["results"].as_array().unwrap().iter().map(|row| &row["bytes"]).collect();
    assert_eq!(bytes, [12, 4104, 65544, 1_048_584, 16_777_224, 67_108_872]);
}

fn it_takes_nccl_tests_spellings() {
    for (args, op, expected) in [
        ("allreduce -b 8 -e 1K -f 4", "all_reduce", &[8, 32, 128, 512][..]),
        ("--op alltoall -b 1 -e 64 -d half -w 0", "all_to_all", &[0, 6, 12, 18, 36, 66]),
        ("reduce_perf --minbytes 0.5k --maxbytes 1K --stepbytes 256", "reduce", &[512, 768, 1024]),
        ("all_gather_perf -e 24 --datatype double --warmup_iters 2", "all_gather", &[24]),
    ] {
        let out = Job::commctl(&format!("bench -n 3 --iters 1 --json {args}")).run();
        let report = out.assert_success().json();
        let rows = report["results"].as_array().unwrap();
        assert!(rows.iter().all(|row| row["op"] == op), "{out}");
        assert_eq!(Vec::from_iter(rows.iter().map(|row| row["bytes"].as_u64().unwrap())), expected);
    }
}

fn under_a_launcher_it_joins_the_job() {
    let nested =
        |args| Job::commctl("run -n 2").arg(commctl()).args(["bench", "--shape=6", args]).run();
    nested("--op=p2p").assert_success().assert_prints_all(&["ranks 2"]);
    nested("-n3").assert_error(&["-n is 3, but commctl run started 2 ranks"]);
}

fn a_backend_can_be_forced() {
    let bench = |backend: &str| {
        let job = Job::commctl("bench -n 2 --shape 6 --iters 1 --backend").arg(backend);
        job.env("COMM_BACKEND", "mpi").run()
    };
    bench("Local").assert_success().assert_prints("backend local, ranks 2");
    bench("nccl").assert_error(&["the nccl backend was asked for"]);
    bench("gloo").assert_error(&["--backend", "expected one of"]);
}

fn bad_arguments_are_named() {
    for (args, expected) in [
        ("--op sum", "all_reduce"),
        ("--dtype u128", "unknown dtype \"u128\""),
        ("--shape 3,x", "is not a length"),
        ("--shape 4294967296x4294967296", "overflows"),
        ("--shape 4611686018427387904", "overflows the address space"),
        ("--shape 1152921504606846976 --op broadcast", "not enough memory"),
        ("--shape 7 --op all_gather", "do not divide by 2"),
        ("-b 2M -e 1M", "-b is 2097152 bytes, which is more than -e"),
        ("-b 8T", "K, M or G"),
        ("-b nan", "K, M or G"),
        ("-e 1e30", "overflows the address space"),
        ("-f 1", "--stepfactor"),
        ("-i 0", "above 0"),
        ("-i 1", "more than 10000 sizes"),
        ("-f 2 -i 8", "cannot be used with"),
        ("-b 8 --shape 2", "cannot be used with"),
        ("--iters 0", "--iters"),
        ("--device tpu", "unknown device"),
        ("--device cuda:99 --shape 2", "cuda"),
        ("--fast", "--fast"),
    ] {
        Job::commctl(&format!("bench -n 2 {args}")).run().assert_error(&[expected]);
    }
}
