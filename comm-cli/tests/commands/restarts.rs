//! `commctl run --max-restarts`.

use std::collections::BTreeSet;

use comm_tests::harness::eventually;
use comm_tests::harness::job::{Job, commctl};
use comm_tests::harness::trials::Trial;
use rustix::process::Signal;

use crate::run::{script, sorted};

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        each_attempt_is_a_new_job_until_one_succeeds,
        the_last_attempt_gives_the_status_and_none_leaves_a_descriptor,
        each_attempt_keeps_its_traces,
        a_signal_ends_the_job_for_good,
        a_program_that_cannot_start_is_not_tried_again,
    ]
}

/// A failed attempt's exit notice must not reach the next.
fn each_attempt_is_a_new_job_until_one_succeeds() {
    let ranks = "echo id $COMM_JOB_ID $TORCHELASTIC_RESTART_COUNT $TORCHELASTIC_MAX_RESTARTS
                 case $RANK$TORCHELASTIC_RESTART_COUNT in 20|11) exit 9;; esac; exec $0 doctor";
    let out = script("-n 3 --max_restarts 5 --grace 30", ranks).arg(commctl()).run();
    assert_eq!(out.assert_success().stdout.matches("passed on 3 ranks").count(), 1, "{out}");
    let ids = out.stdout.lines().filter_map(|line| line.strip_prefix("id ")?.split_once(' '));
    let (ids, counts): (BTreeSet<_>, BTreeSet<_>) = ids.unzip();
    assert_eq!((ids.len(), Vec::from_iter(counts)), (3, vec!["0 5", "1 5", "2 5"]));
    assert!(out.stderr.contains("restart 2 of 5") && !out.stderr.contains("restart 3"), "{out}");
}

fn the_last_attempt_gives_the_status_and_none_leaves_a_descriptor() {
    let ranks = "[ $RANK = 0 ] || exit $((TORCHELASTIC_RESTART_COUNT + 10)); exec sleep 100";
    let run = script("-n 2 --max-restarts 20 --grace 0.01 --prefix", ranks);
    let out = run.inside(Job::shell("ulimit -n 30; exec \"$@\"").arg("sh")).run();
    assert_eq!(out.assert_error(&["restart 20 of 20"]).code(), Some(30), "{out}");
}

fn each_attempt_keeps_its_traces() {
    let dir = tempfile::tempdir().unwrap();
    let job = script("-n 1 --max-restarts 1", "$0 doctor; exit 1").arg(commctl());
    job.env("COMM_TRACE_DIR", dir.path()).run().assert_failure();
    for file in ["rank-0.jsonl", "restart-1/rank-0.jsonl"] {
        assert!(dir.path().join(file).exists(), "{file}");
    }
}

/// It comes once to a sound job, and once while a failed one has its grace.
fn a_signal_ends_the_job_for_good() {
    for (failing, status) in [(9, 130), (1, 4)] {
        let ranks = format!("echo up; [ $RANK != {failing} ] || exit 4; exec sleep 1000");
        let job = script("-n 2 --max-restarts 3 --grace 100", &ranks).spawn();
        job.lines(2);
        eventually("the failure", || {
            (failing > 1 || job.stderr().contains("rank 1")).then_some(())
        });
        job.signal(Signal::INT);
        let out = job.wait();
        assert_eq!((out.code(), sorted(&out.stdout)), (Some(status), vec!["up", "up"]), "{out}");
    }
}

fn a_program_that_cannot_start_is_not_tried_again() {
    let out = Job::commctl("run -n 2 --max-restarts 3 /no/such/program").run();
    assert_eq!((out.code(), out.stderr.lines().count()), (Some(127), 1), "{out}");
}
