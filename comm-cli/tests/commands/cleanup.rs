//! `commctl run` leaves no process of its job behind, and signals no other.

use std::os::fd::OwnedFd;
use std::time::Duration;

use comm_tests::harness::job::{Job, Running};
use comm_tests::harness::trials::{Skip, Trial, trial};
use comm_tests::harness::{eventually, within};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open, pidfd_send_signal};

use crate::output::full_pipe;
use crate::run::{script, sorted, state};

/// Prints its id, and stays.
const PROGRAM: &str = "sh -c 'echo $$; exec sleep 100'";

/// Ways for a rank to put `PROGRAM` outside its own process group.
const WRAPPERS: [(&str, &str); 4] = [
    ("own_group", "timeout 60 PROGRAM; echo"),
    ("own_session", "setsid PROGRAM & wait"),
    ("daemon", "(setsid PROGRAM &); sleep 100"),
    (
        "ignoring_signals",
        "trap '' TERM; setsid timeout 60 setsid env --ignore-signal PROGRAM & wait",
    ),
];

pub fn trials() -> Vec<Trial> {
    let mut trials = comm_tests::trials![
        a_daemon_ends_with_a_job_that_succeeds_or_fails,
        a_wrapped_program_gets_the_signal_once_and_its_grace,
        killing_commctls_whole_group_leaves_nothing,
        killing_the_ranks_parent_leaves_nothing_and_is_a_failure,
        killing_a_suspended_commctl_leaves_nothing,
        a_full_stderr_does_not_keep_the_job_alive,
        children_that_commctl_inherits_are_left_alone,
        the_proc_of_an_outer_pid_namespace_is_enough,
        orphans_do_not_pile_up_as_zombies,
        an_inherited_sigchld_setting_loses_no_status,
    ];
    for (name, wrapper) in WRAPPERS {
        for (signal_name, signal) in [("sigterm", Signal::TERM), ("sigkill", Signal::KILL)] {
            let name = format!("cleanup::nothing_is_left_after_{signal_name}::{name}");
            trials.push(trial(name, move || nothing_is_left_after(signal, wrapper)));
        }
    }
    trials
}

/// Processes of the test's job. They are killed with this, so that a failed test leaves nothing.
struct Watched(Vec<(String, OwnedFd)>);

impl Watched {
    /// Those whose ids are the first `count` lines of the job's output.
    fn printed_by(job: &Running, count: usize) -> Self {
        let handle = |id: &str| pidfd_open(pid(id), PidfdFlags::empty()).unwrap();
        Self(job.lines(count)[..count].iter().map(|id| (id.clone(), handle(id))).collect())
    }

    fn running(&self) -> usize {
        self.0.iter().filter(|(id, _)| state(id).is_some()).count()
    }

    #[track_caller]
    fn assert_all_end(&self) {
        let ended = within(Duration::from_secs(20), || (self.running() == 0).then_some(()));
        assert!(ended.is_some(), "{} of the job's processes live on", self.running());
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.iter().for_each(|(_, handle)| _ = pidfd_send_signal(handle, Signal::KILL));
    }
}

fn pid(id: &str) -> Pid {
    Pid::from_raw(id.parse().unwrap()).unwrap()
}

fn wrapped(options: &str, wrapper: &str) -> Job {
    script(options, &wrapper.replace("PROGRAM", PROGRAM))
}

fn nothing_is_left_after(signal: Signal, wrapper: &str) {
    let job = wrapped("-n 3 --grace 0.2", wrapper).spawn();
    let programs = Watched::printed_by(&job, 3);
    job.signal(signal);
    let out = job.wait();
    if signal == Signal::TERM {
        assert_eq!((out.code(), programs.running()), (Some(143), 0), "{out}");
    }
    programs.assert_all_end();
}

fn a_daemon_ends_with_a_job_that_succeeds_or_fails() {
    for code in [0, 3] {
        let (reader, writer) = std::io::pipe().unwrap();
        let job = wrapped("-n 1", &format!("setsid PROGRAM & read line; exit {code}"));
        let job = job.stdin(reader).spawn();
        let daemon = Watched::printed_by(&job, 1);
        drop(writer);
        assert_eq!((job.wait().code(), daemon.running()), (Some(code), 0));
    }
}

fn a_wrapped_program_gets_the_signal_once_and_its_grace() {
    let program = "trap 'echo term; n=5' TERM; n=600; echo up; \
                   while [ $n -gt 0 ]; do sleep 0.1; n=$((n - 1)); done; echo saved";
    for wrapper in [r#"sh -c "$SAVER"; echo"#, r#"setsid sh -c "$SAVER" & wait"#] {
        let job = script("-n 2 --grace 100", wrapper).env("SAVER", program).spawn();
        job.lines(2);
        job.signal(Signal::TERM);
        let out = job.wait();
        assert_eq!(sorted(&out.stdout), ["saved", "saved", "term", "term", "up", "up"], "{out}");
        assert_eq!(out.code(), Some(143));
    }
}

fn killing_commctls_whole_group_leaves_nothing() {
    // `setsid` becomes commctl, which then leads a group of its own.
    let job = wrapped("-n 2", WRAPPERS[0].1).inside(Job::command("setsid")).spawn();
    let programs = Watched::printed_by(&job, 2);
    kill_process_group(pid(&job.id().to_string()), Signal::KILL).unwrap();
    programs.assert_all_end();
}

fn killing_the_ranks_parent_leaves_nothing_and_is_a_failure() {
    let job = wrapped("-n 1", "echo $PPID; timeout 60 PROGRAM; echo").spawn();
    let both = Watched::printed_by(&job, 2);
    pidfd_send_signal(&both.0[0].1, Signal::KILL).unwrap();
    let out = job.wait();
    assert_eq!((out.code(), both.running()), (Some(137), 0), "{out}");
    out.assert_error(&["supervisor process was killed by SIGKILL"]);
}

fn killing_a_suspended_commctl_leaves_nothing() {
    let job = wrapped("-n 2", WRAPPERS[1].1).spawn();
    let programs = Watched::printed_by(&job, 2);
    job.signal(Signal::TSTP);
    eventually("commctl to stop", || state(&job.id().to_string()).filter(|&state| state == 'T'));
    job.signal(Signal::KILL);
    programs.assert_all_end();
}

fn a_full_stderr_does_not_keep_the_job_alive() {
    let (unread, stderr) = full_pipe();
    rustix::io::ioctl_fionbio(&stderr, false).unwrap();
    let (stdin, go) = std::io::pipe().unwrap();
    let job = wrapped("-n 2 --grace 0", "[ $RANK = 1 ] && exec PROGRAM; read line; exit 5");
    let job = job.stdin(stdin).stderr(stderr).spawn();
    let rank_1 = Watched::printed_by(&job, 1);
    drop(go);
    rank_1.assert_all_end();
    drop(unread);
    assert_eq!(job.wait().code(), Some(5));
}

fn children_that_commctl_inherits_are_left_alone() {
    // As with `commctl run .. > >(tee log)`, the shell's child becomes commctl's.
    let (stdin, go) = std::io::pipe().unwrap();
    let job =
        Job::shell(r#"sleep 100 & echo $!; exec "$COMMCTL" run -n 2 cat"#).stdin(stdin).spawn();
    let bystander = Watched::printed_by(&job, 1);
    drop(go);
    job.wait().assert_success();
    assert_eq!(bystander.running(), 1);
}

fn the_proc_of_an_outer_pid_namespace_is_enough() -> Result<(), Skip> {
    // The shell is the namespace's first process, so the namespace outlives commctl.
    let check = r#"
        bystander=$(sleep 100 >/dev/null & echo $!)
        daemon=$("$COMMCTL" run -n 1 -- sh -c "$DAEMON")
        kill -0 $bystander && echo spared
        kill -0 $daemon || echo ended"#;
    let daemon = "echo $(setsid sh -c 'echo $$; exec sleep 100 >/dev/null' &)";
    let out = Job::shell(check).env("DAEMON", daemon).unshared("--pid --fork --kill-child")?.run();
    assert_eq!(out.assert_success().stdout, "spared\nended\n");
    Ok(())
}

fn orphans_do_not_pile_up_as_zombies() {
    let job = script("-n 1", "(sleep 0.1 & echo $!); exec sleep 100").spawn();
    let entry = format!("/proc/{}", job.lines(1)[0]);
    eventually("the orphan to be reaped", || (!std::fs::exists(&entry).unwrap()).then_some(()));
}

fn an_inherited_sigchld_setting_loses_no_status() {
    for setting in ["--ignore-signal=CHLD", "--block-signal=CHLD"] {
        let out = script("-n 2", "exit 9").inside(Job::command("env").arg(setting)).run();
        assert_eq!(out.code(), Some(9), "{out}");
    }
}
