//! `commctl trace` on files that are too large or not plain text, under caps on memory and time.

use std::fs;
use std::path::Path;

use comm_tests::harness::job::Job;
use comm_tests::harness::trials::Trial;
use tempfile::tempdir;

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        a_line_past_the_limit_is_refused_and_the_rest_is_used,
        lines_within_the_limit_take_little_memory,
        a_file_that_never_ends_is_refused,
        ten_times_the_calls_fit_in_ten_times_the_cap,
        no_control_character_reaches_the_terminal,
    ]
}

/// What `commctl` may map before it has read anything.
const BASE_MIB: usize = 32;

fn header(rank: usize, size: usize) -> String {
    format!(
        "{{\"type\":\"header\",\"format\":\"comm-trace\",\"version\":1,\"job\":\"1\",\"rank\":{rank},\
         \"size\":{size},\"host\":\"a\",\"reason\":\"stall\",\"written_ns\":9}}\n"
    )
}

fn group(id: usize, size: usize) -> String {
    format!("{{\"type\":\"group\",\"id\":\"{id}\",\"ranks\":{:?}}}\n", Vec::from_iter(0..size))
}

/// The first collective of a group, with these further fields.
fn call(group: usize, fields: &str) -> String {
    format!(
        "{{\"type\":\"call\",\"group\":\"{group}\",\"seq\":0,\"operation\":\"barrier\",\"start_ns\":1{fields}}}\n"
    )
}

const END: &str = "{\"type\":\"end\"}\n";

/// `commctl trace`, with `mib` for its data and `seconds` of CPU time.
fn capped(dir: &Path, mib: usize, seconds: usize) -> Job {
    let kib = (BASE_MIB + mib) << 10;
    Job::shell(&format!("ulimit -d {kib}; ulimit -t {seconds}; exec $COMMCTL trace $0")).arg(dir)
}

fn a_line_past_the_limit_is_refused_and_the_rest_is_used() {
    let dir = tempdir().unwrap();
    let long = call(0, &format!(",\"new\":[{}0]", "0,".repeat(24_000_000)));
    let text = [header(0, 2), group(0, 2), call(0, ",\"label\":\"kept\""), long.clone()].concat();
    fs::write(dir.path().join("rank-0.jsonl"), text).unwrap();
    fs::write(dir.path().join("rank-1.jsonl"), long).unwrap();
    capped(dir.path(), 16, 2).run().assert_success().assert_prints_all(&[
        "rank-0.jsonl: line 4 is longer than the limit of 8 MiB",
        "rank-1.jsonl: not used: line 1 is longer than the limit of 8 MiB",
        "barrier \"kept\"",
    ]);
}

fn lines_within_the_limit_take_little_memory() {
    let dir = tempdir().unwrap();
    let zeros = format!(",\"new\":[{}0]", "0,".repeat(1_500_000));
    let padded_header = header(0, 1).replace("}\n", &format!("{zeros}}}\n"));
    let text = [padded_header, group(0, 1), call(0, &zeros), END.into()].concat();
    fs::write(dir.path().join("rank-0.jsonl"), text).unwrap();
    let out = capped(dir.path(), 0, 20).run();
    out.assert_success().assert_prints("rank 0: barrier: still waiting");
}

fn a_file_that_never_ends_is_refused() {
    let dir = tempdir().unwrap();
    std::os::unix::fs::symlink("/dev/zero", dir.path().join("rank-0.jsonl")).unwrap();
    Job::command("mkfifo").arg(dir.path().join("rank-1.jsonl")).run().assert_success();
    let job = capped(dir.path(), 16, 2).limit(std::time::Duration::from_secs(20));
    job.run().assert_error(&["rank-0.jsonl: not used: it is not a regular file", "rank-1.jsonl"]);
}

/// Each call is in a group of its own, and has ended on rank 0 alone.
fn ten_times_the_calls_fit_in_ten_times_the_cap() {
    for scale in [1, 10] {
        let dir = tempdir().unwrap();
        for (rank, fields) in [(0, ",\"end_ns\":20"), (1, "")] {
            let calls = (0..3000 * scale).map(|id| group(id, 2) + &call(id, fields));
            let text = header(rank, 2) + &calls.collect::<String>() + END;
            fs::write(dir.path().join(format!("rank-{rank}.jsonl")), text).unwrap();
        }
        let out = capped(dir.path(), 8 * scale, scale).run();
        out.assert_success().assert_prints("Traces of 2 of 2 ranks");
    }
}

fn no_control_character_reaches_the_terminal() {
    let is_plain = |text: &str| text.chars().all(|c| c == '\n' || !c.is_control());
    let parent = tempdir().unwrap();
    let dir = parent.path().join("\x1b[31mtraces");
    fs::create_dir(&dir).unwrap();
    let out = Job::commctl("trace").arg(&dir).run();
    assert!(is_plain(&out.assert_failure().stderr), "{out:?}");

    // U+009B is the one-character form of ESC [.
    let label = ",\"label\":\"\\u001b[31mred\\u009b0m\\u007f\"";
    fs::write(dir.join("rank-0.jsonl"), header(0, 1) + &group(0, 1) + &call(0, label)).unwrap();
    let timeline = parent.path().join("timeline.json");
    let out = Job::commctl("trace").arg(&dir).arg("--timeline").arg(&timeline).run();
    assert!(is_plain(&out.assert_success().stdout), "{out:?}");
    let timeline = fs::read_to_string(timeline).unwrap();
    assert!(is_plain(&timeline), "{timeline:?}");
    let timeline: serde_json::Value = serde_json::from_str(&timeline).unwrap();
    assert_eq!(timeline["traceEvents"][2]["args"]["label"], "\x1b[31mred\u{9b}0m\x7f");
}
