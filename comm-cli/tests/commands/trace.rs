//! `commctl trace`, on jobs with a planted fault and on a kept sample of format 1.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use comm_api::prelude::*;
use comm_tests::harness::job::{Job, Outcome};
use comm_tests::harness::trials::Trial;
use proptest::prelude::*;
use serde_json::Value;
use tempfile::{TempDir, tempdir};

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        a_planted_hang_is_traced_to_its_rank_and_call,
        a_deadlock_names_its_ranks_and_not_the_bystanders,
        receives_left_at_exit_are_no_deadlock,
        a_mismatch_is_shown_and_its_labels_stay_text,
        format_1_is_still_read,
        an_editors_changes_and_later_additions_make_no_difference,
        damaged_files_are_reported_and_the_rest_is_used,
        a_directory_with_no_trace_is_an_error,
        any_numbers_in_a_file_give_a_report,
    ]
}

/// Written by release 0.1.0, from the `hang` below. Never regenerate it: add another beside it.
pub fn sample() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/traces/format-1")
}

fn copy_of_sample() -> TempDir {
    let dir = tempdir().unwrap();
    for file in fs::read_dir(sample()).unwrap().flatten() {
        fs::copy(file.path(), dir.path().join(file.file_name())).unwrap();
    }
    dir
}

fn edit(dir: &TempDir, rank: usize, change: impl FnOnce(String) -> String) {
    let path = dir.path().join(format!("rank-{rank}.jsonl"));
    fs::write(&path, change(fs::read_to_string(&path).unwrap())).unwrap();
}

pub fn trace(dir: &Path) -> Outcome {
    Job::commctl("trace").arg(dir).run()
}

/// How long rank 1 pauses before each step.
const PAUSE: Duration = Duration::from_millis(300);

/// A rank of the jobs below, which run this test program under `commctl run`.
pub fn faulty_rank(fault: &str) -> comm_api::Result<()> {
    let world = comm_api::init()?;
    let rank = world.rank();
    let half = world.split(Some(rank % 2), 0)?.unwrap();
    let mut data = vec![1f32; 100];
    for step in 0..3 {
        if rank == 1 {
            std::thread::sleep(PAUSE);
        }
        world.labeled(&format!("step {step}")).all_reduce(&mut data, ReduceOp::Sum)?;
    }
    let [world, half] = [world, half].map(|comm| comm.with_timeout(Duration::from_secs(2)));
    match (fault, rank) {
        ("hang", 2) => std::thread::sleep(Duration::from_secs(1000)),
        ("hang", 0) => half.labeled("grad/w1").all_reduce(&mut data, ReduceOp::Avg)?,
        ("deadlock", 1 | 3) => world.recv(&mut data, 4 - rank)?,
        ("leftover", 1 | 3) => world.start_recv(vec![0f32; 100], 4 - rank).detach(),
        ("awaited", 1 | 3) => {
            assert!(half.start_recv(data, 1 - half.rank()).wait().is_err());
        }
        ("mismatch", _) => {
            world.labeled(if rank == 3 { "b\x1b[2J\"" } else { "a" }).broadcast(&mut data, 0)?
        }
        _ => {}
    }
    world.with_timeout(Duration::from_secs(60)).barrier()
}

fn plant(fault: &str, dir: &Path) -> Outcome {
    let job = Job::commctl("run -n 4").arg(std::env::current_exe().unwrap());
    job.args(["--plant", fault]).env("COMM_TRACE_DIR", dir).run()
}

fn a_planted_hang_is_traced_to_its_rank_and_call() {
    // An earlier job's files are there, and the hung rank will not replace its own.
    let dir = tempdir().unwrap();
    plant("none", dir.path()).assert_success();
    trace(dir.path()).assert_success().assert_prints_all(&[
        "4 of 4 ranks",
        "No divergence",
        "Slowest: rank ",
    ]);
    assert_pauses_are_recorded(dir.path());

    plant("hang", dir.path())
        .assert_error(&["all_reduce \"grad/w1\" timed out", "has not arrived"]);
    trace(dir.path()).assert_success().assert_prints_all(&[
        "rank-2.jsonl: not used: it is from an earlier job",
        "rank 0: in all_reduce \"grad/w1\", collective 0 of group",
        "First divergence: collective 0 of group",
        "Held up by rank 2:",
        "Slowest: rank ",
    ]);
    assert_pauses_are_recorded(dir.path());
}

/// Checks that rank 1's trace shows its pause before each step. A busy machine can hold up another rank
/// for longer still, so the choice of the slowest rank is checked on the stored traces.
fn assert_pauses_are_recorded(dir: &Path) {
    let text = fs::read_to_string(dir.join("rank-1.jsonl")).unwrap();
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let calls: Vec<_> = lines.filter(|line| line["type"] == "call").collect();
    for step in 0..3 {
        let at = calls.iter().position(|call| call["label"] == format!("step {step}")).unwrap();
        let left = calls[at - 1]["end_ns"].as_u64().unwrap();
        let entered = calls[at]["start_ns"].as_u64().unwrap();
        // Half allows for the calibration of the recorder's clock.
        assert!(Duration::from_nanos(entered - left) >= PAUSE / 2, "{text}");
    }
}

fn a_deadlock_names_its_ranks_and_not_the_bystanders() {
    let dir = tempdir().unwrap();
    plant("deadlock", dir.path()).assert_error(&["timed out"]);
    trace(dir.path())
        .assert_success()
        .assert_prints_all(&["rank 1: in recv from rank 3", "Deadlock: ranks 1, 3 wait"]);
}

fn receives_left_at_exit_are_no_deadlock() {
    let dir = tempdir().unwrap();
    plant("leftover", dir.path()).assert_success();
    trace(dir.path()).assert_success().assert_prints("Unmatched: ranks 1, 3 exited");

    // Waiting for them is one, even if the program then exits with 0.
    plant("awaited", dir.path()).assert_success();
    trace(dir.path()).assert_success().assert_prints("Deadlock: ranks 1, 3 wait");
}

fn a_mismatch_is_shown_and_its_labels_stay_text() {
    let dir = tempdir().unwrap();
    plant("mismatch", dir.path()).assert_error(&["disagree on label"]);
    let timeline = dir.path().join("timeline.json");
    let out = Job::commctl("trace").arg(dir.path()).arg("--timeline").arg(&timeline).run();
    out.assert_success();
    assert!(!out.stdout.contains('\x1b'));
    out.assert_prints_all(&[
        "collective 4 of the world",
        "ranks 0-2: broadcast \"a\"",
        r#"rank 3: broadcast "b\u{1b}[2J\"""#,
    ]);

    let timeline: Value = serde_json::from_slice(&fs::read(timeline).unwrap()).unwrap();
    let events = timeline["traceEvents"].as_array().unwrap();
    let calls: Vec<_> = events.iter().filter(|event| event["ph"] == "X").collect();
    assert_eq!(calls.len(), 4 * 5);
    assert!(
        calls
            .iter()
            .all(|call| call["ts"].as_f64() >= Some(0.0) && call["dur"].as_f64() > Some(0.0))
    );
    assert_eq!(calls.last().unwrap()["args"]["label"], "b\x1b[2J\"");
}

fn format_1_is_still_read() {
    assert_eq!(trace(&sample()).assert_success().stdout, include_str!("../traces/format-1.txt"));
}

fn an_editors_changes_and_later_additions_make_no_difference() {
    let dir = copy_of_sample();
    edit(&dir, 0, |text| format!("\u{feff}\n{}", text.replace('\n', "\r\n\r\n").trim_end()));
    edit(&dir, 1, |text| text.replace("}\n", ",\"new\":[1]}\n"));
    assert_eq!(trace(dir.path()).stdout, trace(&sample()).stdout);

    edit(&dir, 3, |text| text.replacen('\n', "\n{\"type\":\"new\"}\n", 1));
    trace(dir.path())
        .assert_prints_all(&["rank-3.jsonl: passed over 1 of its lines", "ranks 1, 3: in barrier"]);
}

fn damaged_files_are_reported_and_the_rest_is_used() {
    let dir = copy_of_sample();
    edit(&dir, 1, |text| text[..text.find("step 2").unwrap()].into());
    edit(&dir, 3, |text| text.replace("\"version\":1", "\"version\":2"));
    edit(&dir, 0, |text| text.replacen("\"step 0\"", "\"step 0", 1));
    fs::write(dir.path().join("rank-2.jsonl"), "").unwrap();
    trace(dir.path()).assert_success().assert_prints_all(&[
        "rank-0.jsonl: skipped 1 of its lines, first line 4",
        "rank-1.jsonl: it is cut off; calls read before the cut: 3",
        "rank-2.jsonl: not used: it is empty",
        "rank-3.jsonl: not used: it is in format 2",
        "ranks 2-3: no trace",
        "Held up by rank 2:",
    ]);
}

fn a_directory_with_no_trace_is_an_error() {
    trace(tempdir().unwrap().path()).assert_error(&["COMM_TRACE_DIR"]);
    trace(Path::new("/no/such/directory")).assert_error(&["/no/such/directory"]);
}

fn any_numbers_in_a_file_give_a_report() {
    let config = ProptestConfig { cases: 48, failure_persistence: None, ..Default::default() };
    let change = (any::<prop::sample::Index>(), prop::sample::select(&[0, 1, 3, 4, u64::MAX]));
    proptest!(config, |(changes in prop::collection::vec(change, 1..12))| {
        let dir = copy_of_sample();
        edit(&dir, 0, |mut text| {
            for (which, number) in changes {
                let starts: Vec<_> = text.match_indices([':', '[']).map(|(at, _)| at + 1).collect();
                let start = *which.get(&starts);
                let digits = text[start..].bytes().take_while(u8::is_ascii_digit).count();
                if digits > 0 {
                    text.replace_range(start..start + digits, &number.to_string());
                }
            }
            text
        });
        Job::commctl("trace").arg(dir.path()).arg("--timeline").arg(dir.path().join("t")).run().assert_success();
    });
}
