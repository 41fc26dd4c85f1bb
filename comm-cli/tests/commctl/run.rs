//! `commctl run`, with shell scripts as ranks.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use rustix::process::Signal;

use crate::job::{COMMCTL, Job, command, commctl, eventually, run};

fn script(options: &str, script: &str) -> Command {
    let mut command = commctl(&format!("run {options} -- sh -c"));
    command.arg(script);
    command
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// The state letter of a process that has not ended.
fn state(pid: &str) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|&state| state != 'Z')
}

fn all_end(pids: &[String]) {
    eventually("the ranks to end", || pids.iter().all(|pid| state(pid).is_none()).then_some(()));
}

#[test]
fn ranks_get_torchruns_variables_and_not_an_outer_torchruns() {
    let show =
        "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR $TORCHELASTIC_RUN_ID";
    let out = run(script("-n 3", show).env("TORCHELASTIC_RUN_ID", "outer").env("RANK", "7"));
    let expected = ["0 0 3 3 127.0.0.1", "1 1 3 3 127.0.0.1", "2 2 3 3 127.0.0.1"];
    assert_eq!(sorted(&out.succeeded().stdout), expected);
}

#[test]
fn each_job_has_its_own_id() {
    let id = || {
        let out = run(script("-n 3", "echo $COMM_JOB_ID").env("COMM_JOB_ID", "outer")).succeeded();
        out.stdout.lines().map(String::from).collect::<BTreeSet<_>>()
    };
    let (first, second) = (id(), id());
    assert_eq!((first.len(), second.len()), (1, 1));
    assert_ne!(first, second);
}

#[test]
fn prefixed_lines_stay_whole_and_on_their_stream() {
    let out =
        run(&mut script("-n 2 --prefix", "printf a; sleep 0.1; echo b; echo e >&2; printf end"));
    assert_eq!(sorted(&out.stdout), ["[0] ab", "[0] end", "[1] ab", "[1] end"]);
    assert_eq!(sorted(&out.stderr), ["[0] e", "[1] e"]);
}

#[test]
fn no_prefixed_output_is_lost_at_the_end() {
    let out = run(&mut commctl("run -n 3 --prefix seq 30000")).succeeded();
    let of_rank_2: Vec<u32> =
        out.stdout.lines().filter_map(|line| line.strip_prefix("[2] ")?.parse().ok()).collect();
    assert_eq!(of_rank_2, (1..=30000).collect::<Vec<_>>());
}

#[test]
fn only_rank_0_reads_stdin() {
    let line = format!("echo hello | {COMMCTL} run -n 3 --prefix cat");
    assert_eq!(run(command("sh").args(["-c", &line])).succeeded().stdout, "[0] hello\n");
}

#[test]
fn a_failure_stops_the_rest_even_if_they_ignore_sigterm() {
    let ranks = "trap '' TERM; [ $RANK = 1 ] && exit 7; sleep 1000";
    let out = run(&mut script("-n 3 --grace 0.1", ranks));
    assert_eq!(out.failed_saying(&["rank 1 exited with status 7", "0, 2"]).code, Some(7));
}

#[test]
fn a_killed_rank_is_named_with_its_signal() {
    let out = run(&mut script("-n 2 --grace 0", "[ $RANK = 0 ] && kill -9 $$; kill -STOP $$"));
    assert_eq!(out.failed_saying(&["rank 0 was killed by SIGKILL"]).code, Some(137));
}

#[test]
fn a_rank_may_work_on_after_the_others_succeed() {
    let out = run(&mut script("-n 3 --grace 0", "[ $RANK != 0 ] || { sleep 0.5; echo done; }"));
    assert_eq!(out.succeeded().stdout, "done\n");
}

#[test]
fn signals_are_forwarded() {
    let ranks =
        "trap 'echo usr1' USR1; trap 'echo term; exit' TERM; echo up; while :; do sleep 0.1; done";
    let job = Job::start(&mut script("-n 2 --grace 100", ranks));
    job.lines(2);
    job.signal(Signal::USR1);
    job.lines(4);
    job.signal(Signal::TERM);
    let out = job.finish();
    assert_eq!(sorted(&out.stdout), ["term", "term", "up", "up", "usr1", "usr1"]);
    assert_eq!(out.code, Some(143));
}

#[test]
fn suspending_commctl_suspends_the_ranks() {
    let job = Job::start(&mut script("-n 1", "echo $$; echo $PPID; exec sleep 1000"));
    let pids = job.lines(2);
    for (signal, expected) in [(Signal::TSTP, 'T'), (Signal::CONT, 'S')] {
        job.signal(signal);
        eventually("the state", || {
            pids.iter().all(|pid| state(pid) == Some(expected)).then_some(())
        });
    }
    job.signal(Signal::TERM);
    assert_eq!(job.finish().code, Some(143));
}

#[test]
fn nothing_outlives_a_killed_commctl_even_behind_a_wrapper() {
    let job = Job::start(&mut script("-n 2", "sleep 1000 & sleep 0.3; echo $$; echo $!; wait"));
    let pids = job.lines(4);
    assert!(pids.iter().all(|pid| state(pid).is_some()));
    job.signal(Signal::KILL);
    job.finish();
    all_end(&pids);
}

#[test]
fn what_a_rank_leaves_behind_ends_with_the_job() {
    let out = run(&mut script("-n 1 --prefix", "sleep 1000 & echo $!")).succeeded();
    all_end(&[out.stdout.trim().strip_prefix("[0] ").unwrap().into()]);
}

#[test]
fn bad_arguments_are_named() {
    run(&mut commctl("run -n 0 true")).failed_saying(&["--ranks", "1..=4096"]);
    run(&mut commctl("run -n 2")).failed_saying(&["PROGRAM"]);
    run(&mut commctl("run -n 2 --grace=-1 true")).failed_saying(&["--grace", "negative"]);
    let out = run(&mut commctl("run -n 2 /no/such/program")).failed_saying(&["/no/such/program"]);
    assert_eq!(out.code, Some(127));
}
