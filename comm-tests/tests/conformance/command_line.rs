//! What the `conformance` binary prints, and its exit status.

use comm_tests::harness::job::{Job, Launcher, Outcome};

fn conformance(args: &str) -> Outcome {
    Job::new(Launcher::Alone, 1, env!("CARGO_BIN_EXE_conformance")).args(args.split(' ')).run()
}

#[test]
fn it_lists_the_cases_that_its_filters_select() {
    let outcome = conformance("--list results/bool_*/started avg_truncates --exclude dropped");
    let expected = [
        "results/avg_truncates/blocking",
        "results/avg_truncates/started",
        "results/bool_sum/started",
        "results/bool_prod/started",
    ];
    assert_eq!(outcome.assert_success().stdout.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn shards_cover_every_case_once() {
    let list = |args: &str| -> Vec<String> {
        conformance(args).assert_success().stdout.lines().map(Into::into).collect()
    };
    let mut whole = list("--list results/");
    let shards = [0, 1, 2].map(|i| list(&format!("--list results/ --shard {i}/3")));
    assert!(shards.iter().all(|shard| shard.len().abs_diff(whole.len() / 3) <= 1), "{shards:?}");
    let mut shards = shards.concat();
    whole.sort();
    shards.sort();
    assert_eq!(shards, whole);
}

#[test]
fn it_counts_skips_with_their_reason() {
    conformance("--threads 2 results/running_sum results/group_broadcast results/scalar/")
        .assert_success()
        .assert_prints("skipped 3: needs 3 ranks")
        .assert_prints("skipped 1: needs 4 ranks")
        .assert_prints("ok: 1 passed, 0 failed, 4 skipped");
}

#[test]
fn it_fails_if_nothing_runs() {
    conformance("no_such_case").assert_failure().assert_prints("no case ran");
    conformance("results/group_broadcast").assert_failure().assert_prints("no case ran");
}

#[test]
fn it_stops_and_fails_at_an_unexpected_error() {
    conformance("--threads 2 --device cuda:4096 results/bool_sum")
        .assert_failure()
        .assert_prints("FAILED results/bool_sum/blocking on rank 1: stopped by")
        .assert_prints("0 passed, 1 failed, 0 skipped, 2 not reached");
}

#[test]
fn it_refuses_a_bad_flag_by_name() {
    for args in ["--shard 3/3", "--shard 0/0", "--device tpu", "--threads many"] {
        conformance(args).assert_failure().assert_prints(args.split(' ').next().unwrap());
    }
}
