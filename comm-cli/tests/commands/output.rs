//! `commctl` delivers all of its output, or fails and says why. So it does at a resource limit.

use std::fs::File;
use std::io::{PipeReader, PipeWriter, read_to_string};
use std::thread;
use std::time::Duration;

use comm_tests::harness::job::Job;
use comm_tests::harness::trials::Trial;
use comm_tests::harness::{eventually, within};
use rustix::io::ioctl_fionbio;
use rustix::process::Signal;

use crate::run::{script, state};
use crate::trace::sample;

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        prefixed_output_into_a_full_disk_is_an_error,
        prefixed_output_into_a_closed_pipe_is_an_error,
        prefixed_output_waits_for_a_non_blocking_pipe,
        reports_wait_for_a_non_blocking_pipe,
        reports_into_a_full_disk_are_an_error,
        a_signal_ends_the_wait_for_a_reader_with_a_failure,
        a_thread_limit_is_named,
        a_descriptor_limit_is_named,
    ]
}

fn full_disk() -> File {
    File::options().write(true).open("/dev/full").unwrap()
}

fn prefixed_output_into_a_full_disk_is_an_error() {
    let out = script("-n 3 --prefix", "echo result").stdout(full_disk()).run();
    out.assert_error(&["output is lost: cannot write to stdout: No space left"]);
    assert_eq!((out.code(), out.stderr.matches("output is lost").count()), (Some(1), 1));
    script("-n 3 --prefix", "echo warning >&2").stderr(full_disk()).run().assert_failure();
    // A rank's own failure says more.
    assert_eq!(script("-n 1 --prefix", "echo a; exit 7").stdout(full_disk()).run().code(), Some(7));
}

fn prefixed_output_into_a_closed_pipe_is_an_error() {
    for program in ["echo result", "yes"] {
        let (_, closed) = std::io::pipe().unwrap();
        // Another test's child, between its fork and exec, may hold the other end for a moment.
        eventually("the pipe to close", || rustix::io::write(&closed, b"x").err());
        let out = script("-n 2 --prefix", program).stdout(closed).run();
        out.assert_error(&["cannot write to stdout: Broken pipe"]);
    }
}

/// A non-blocking pipe that is full of zeros.
pub fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, writer) = std::io::pipe().unwrap();
    ioctl_fionbio(&writer, true).unwrap();
    while rustix::io::write(&writer, &[0; 4096]).is_ok() {}
    (reader, writer)
}

/// The output of a job that succeeds, read from a non-blocking pipe only after it has had to wait.
fn read_late(job: Job) -> String {
    let (reader, writer) = full_pipe();
    let mut job = job.stdout(writer).spawn();
    within(Duration::from_secs(1), || job.has_ended().then_some(()));
    let text = thread::spawn(|| read_to_string(reader).unwrap());
    job.wait().assert_success();
    text.join().unwrap().trim_start_matches('\0').into()
}

fn prefixed_output_waits_for_a_non_blocking_pipe() {
    for count in [10, 30000] {
        let text = read_late(Job::commctl(&format!("run -n 3 --prefix seq {count}")));
        for prefix in ["[0] ", "[1] ", "[2] "] {
            let numbers =
                text.lines().filter_map(|line| line.strip_prefix(prefix)?.parse::<u32>().ok());
            assert!(numbers.eq(1..=count), "{prefix}lost lines");
        }
    }
}

fn reports_wait_for_a_non_blocking_pipe() {
    let report = read_late(Job::commctl("trace").arg(sample()));
    assert_eq!(report, include_str!("../traces/format-1.txt"));
    let table = read_late(Job::commctl("bench -n 2 --shape 8 --iters 1"));
    assert_eq!(table.matches(" ok\n").count(), 9, "{table}");
}

fn reports_into_a_full_disk_are_an_error() {
    for job in [
        Job::commctl("trace").arg(sample()),
        Job::commctl("bench -n 2 --shape 8 --iters 1"),
        Job::commctl("bench -n 2 --shape 8 --iters 1 --json"),
        Job::commctl("--help"),
    ] {
        job.stdout(full_disk()).run().assert_error(&["cannot write to stdout: No space left"]);
    }
    let timeline = Job::commctl("trace --timeline /dev/full").arg(sample());
    timeline.run().assert_error(&["cannot write /dev/full: No space left"]);
}

fn a_signal_ends_the_wait_for_a_reader_with_a_failure() {
    let (unread, writer) = full_pipe();
    ioctl_fionbio(&writer, false).unwrap();
    let mut job = script("-n 1 --prefix", "echo $$ >&2; echo result").stdout(writer).spawn();
    let rank = eventually("the rank's id", || {
        Some(job.stderr().strip_prefix("[0] ")?.strip_suffix('\n')?.to_owned())
    });
    eventually("the rank to end", || state(&rank).is_none().then_some(()));
    // One signal may be taken for the rank, if commctl has not yet seen it end.
    eventually("commctl to end", || {
        job.signal(Signal::TERM);
        within(Duration::from_millis(300), || job.has_ended().then_some(()))
    });
    job.wait().assert_failure();
    drop(unread);
}

fn a_thread_limit_is_named() {
    // No limit binds root, but a stack that cannot be mapped fails in the same way.
    let job =
        Job::commctl("run -n 2 --prefix true").env("RUST_MIN_STACK", (1u64 << 60).to_string());
    job.run().assert_error(&["cannot start a thread", "ulimit -u"]);
}

fn a_descriptor_limit_is_named() {
    let out = Job::shell(r#"ulimit -n 32; exec "$COMMCTL" run -n 40 --prefix sleep 100"#).run();
    out.assert_error(&["cannot start sleep as rank", "ulimit -n"]);
}
