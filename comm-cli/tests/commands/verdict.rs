//! `commctl trace` says that all was well only if the traces show that.

use std::fs;
use std::time::Duration;

use comm_api::prelude::*;
use comm_tests::harness::eventually;
use comm_tests::harness::job::{Job, Outcome};
use comm_tests::harness::trials::Trial;
use rustix::process::{Signal, getpid, kill_process};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::trace::trace;

const ALL_WELL: &str = "every recorded call succeeded";

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        whole_traces_of_a_success_are_all_well,
        a_missing_stale_or_cut_trace_is_inconclusive,
        a_failed_exit_is_reported,
        an_error_outside_any_call_is_reported,
        many_errors_are_counted_and_not_listed,
        a_wait_that_only_stale_traces_show_is_still_diagnosed,
        a_wait_that_later_calls_disprove_blames_nobody,
        a_real_trace_from_an_early_stall_is_said_to_be_stale,
        a_real_timeout_outlasts_hundreds_of_later_calls,
        a_real_abort_and_a_real_failed_exit_are_reported,
    ]
}

/// One rank's file in a job of 3: a header with these `fields`, and `calls` on the world.
fn file(rank: usize, fields: Value, calls: &[Value]) -> String {
    let with = |mut line: Value, more: &Value| {
        line.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        line
    };
    let header = json!({
        "type": "header", "format": "comm-trace", "version": 1, "job": "1", "rank": rank,
        "size": 3, "host": "a", "reason": "exit", "written_ns": 9000,
    });
    let group = json!({"type": "group", "id": "0", "ranks": [0, 1, 2]});
    let calls = calls.iter().map(|call| with(json!({"type": "call", "group": "0"}), call));
    let lines = [with(header, &fields), group].into_iter().chain(calls);
    lines.chain([json!({"type": "end"})]).map(|line| format!("{line}\n")).collect()
}

fn barrier(seq: u64) -> Value {
    json!({"operation": "barrier", "seq": seq, "start_ns": 10 * seq, "end_ns": 10 * seq + 5})
}

fn succeeded(rank: usize) -> String {
    file(rank, json!({"exit": "success"}), &[barrier(500)])
}

fn report(files: &[String]) -> Outcome {
    let dir = tempdir().unwrap();
    for (index, text) in files.iter().enumerate() {
        fs::write(dir.path().join(format!("rank-{index}.jsonl")), text).unwrap();
    }
    trace(dir.path()).assert_success().clone()
}

#[track_caller]
fn assert_not_all_well(out: &Outcome, words: &[&str]) {
    assert!(!out.stdout.contains(ALL_WELL) && !out.stdout.contains("No divergence"), "{out}");
    out.assert_prints_all(words);
}

fn whole_traces_of_a_success_are_all_well() {
    report(&[0, 1, 2].map(succeeded)).assert_prints(ALL_WELL);
    // Release 0.1.0 does not say how a rank exited.
    report(&[0, 1, 2].map(|rank| file(rank, json!({}), &[barrier(0)]))).assert_prints(ALL_WELL);
}

fn a_missing_stale_or_cut_trace_is_inconclusive() {
    for (third, why) in [
        (String::new(), "rank 2: no trace"),
        (
            file(2, json!({"reason": "stall"}), &[barrier(500)]),
            "rank 2: stale trace, written on stall",
        ),
        (succeeded(2).replace(r#"{"type":"end"}"#, ""), "it is cut off"),
        (succeeded(2).replace(r#""barrier""#, "barrier"), "skipped 1 of its lines"),
    ] {
        assert_not_all_well(&report(&[succeeded(0), succeeded(1), third]), &["Inconclusive", why]);
    }
}

fn a_failed_exit_is_reported() {
    let failed = file(1, json!({"exit": "failure"}), &[barrier(500)]);
    let out = report(&[succeeded(0), failed, succeeded(2)]);
    assert_not_all_well(&out, &["The job failed", "rank 1: exited with a failure"]);
}

fn an_error_outside_any_call_is_reported() {
    let aborted = file(1, json!({"exit": "success", "error": "aborted: NaN\x1b[2J"}), &[]);
    let out = report(&[succeeded(0), aborted, succeeded(2)]);
    assert_not_all_well(&out, &[r"rank 1: a communicator ended: aborted: NaN\u{1b}[2J"]);
}

fn many_errors_are_counted_and_not_listed() {
    let failed = |rank| file(rank, json!({"size": 25, "error": format!("fault {rank}.")}), &[]);
    let out = report(&(0..25).map(failed).collect::<Vec<_>>());
    assert_not_all_well(&out, &["fault 9.", "and 15 more"]);
    assert!(!out.stdout.contains("fault 10."), "{out}");
}

fn stalled(rank: usize, wait: &Value) -> String {
    file(rank, json!({"reason": "stall", "written_ns": 100}), &[barrier(0), wait.clone()])
}

fn a_wait_that_only_stale_traces_show_is_still_diagnosed() {
    let wait = json!({"operation": "barrier", "seq": 1, "start_ns": 10});
    let earlier = file(2, json!({"reason": "stall", "written_ns": 6}), &[barrier(0)]);
    let out = report(&[stalled(0, &wait), stalled(1, &wait), earlier]);
    let facts = ["ranks 0-2: stale trace", "rank 2: not in its stale trace", "Held up by rank 2"];
    assert_not_all_well(&out, &facts);
}

fn a_wait_that_later_calls_disprove_blames_nobody() {
    for wait in [
        json!({"operation": "barrier", "seq": 1, "start_ns": 10}),
        json!({"operation": "recv", "src": 1, "start_ns": 10}),
    ] {
        let out = report(&[stalled(0, &wait), succeeded(1), succeeded(2)]);
        assert_not_all_well(&out, &["rank 0: stale trace", "rank 0: went on from", "Inconclusive"]);
        assert!(!out.stdout.contains("Held up") && !out.stdout.contains("First div"), "{out}");
    }
}

/// Rank 0 stalls once, goes on for longer than the recorder remembers, and is killed.
pub fn stall_and_go_on() -> comm_api::Result<()> {
    let world = comm_api::init()?;
    let traces = std::path::PathBuf::from(std::env::var_os("COMM_TRACE_DIR").unwrap());
    if world.rank() != 0 {
        eventually("rank 0 to stall", || traces.join("rank-0.jsonl").exists().then_some(()));
    }
    (0..400).try_for_each(|_| world.barrier())?;
    if world.rank() == 0 {
        // Its death must not fail the last call of a slower rank.
        eventually("the others to exit", || {
            let exited = |rank| {
                let text = fs::read_to_string(traces.join(format!("rank-{rank}.jsonl")));
                text.is_ok_and(|text| text.contains(r#""reason":"exit""#))
            };
            (exited(1) && exited(2)).then_some(())
        });
        kill_process(getpid(), Signal::KILL).unwrap();
    }
    Ok(())
}

fn a_real_trace_from_an_early_stall_is_said_to_be_stale() {
    let dir = tempdir().unwrap();
    let job = Job::commctl("run -n 3").arg(std::env::current_exe().unwrap()).arg("--stall");
    let job = job.env("COMM_TRACE_DIR", dir.path()).env("COMM_WARN_AFTER", "0.3");
    job.limit(Duration::from_secs(90)).run().assert_error(&["rank 0 was killed by SIGKILL"]);
    let out = trace(dir.path());
    assert_not_all_well(&out, &["rank 0: stale trace, written on stall", "Inconclusive"]);
    assert!(!out.stdout.contains("Held up"), "{out}");
}

/// The ranks of a job in which rank 1 meets with `fault`, and every later call succeeds.
pub fn fail_quietly(fault: &str) -> comm_api::Result<()> {
    let world = comm_api::init()?;
    let side = world.duplicate()?;
    world.barrier()?;
    match (fault, world.rank()) {
        ("timeout", 1) => _ = side.with_timeout(Duration::from_millis(50)).barrier().unwrap_err(),
        ("abort", 1) => side.abort("the loss is NaN"),
        _ => {}
    }
    (0..400).try_for_each(|_| world.barrier())?;
    if (fault, world.rank()) == ("exit", 1) {
        std::process::exit(3);
    }
    Ok(())
}

/// The job's exit code, and the report on it.
fn report_on(fault: &str) -> (Option<i32>, Outcome) {
    let dir = tempdir().unwrap();
    let job = Job::commctl("run -n 3 --grace 100").arg(std::env::current_exe().unwrap());
    let code = job.args(["--fail", fault]).env("COMM_TRACE_DIR", dir.path()).run().code();
    (code, trace(dir.path()))
}

fn a_real_timeout_outlasts_hundreds_of_later_calls() {
    let (code, out) = report_on("timeout");
    assert_not_all_well(&out, &["rank 1: barrier: Timeout", "timed out after 0.05 s"]);
    assert_eq!((code, out.stdout.matches("timed out").count()), (Some(0), 1), "{out}");
}

fn a_real_abort_and_a_real_failed_exit_are_reported() {
    let (_, out) = report_on("abort");
    assert_not_all_well(&out, &["rank 1: a communicator ended: ", "the loss is NaN"]);
    let (code, out) = report_on("exit");
    assert_not_all_well(&out, &["rank 1: exited with a failure"]);
    assert_eq!(code, Some(3));
}
