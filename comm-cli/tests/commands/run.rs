//! `commctl run`, with shell scripts as ranks.

use std::collections::BTreeSet;
use std::net::TcpListener;

use comm_tests::harness::eventually;
use comm_tests::harness::job::{Job, commctl};
use comm_tests::harness::process::state_of;
use comm_tests::harness::trials::Trial;
use rustix::process::{Pid, Signal};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        ranks_get_torchruns_variables_and_not_an_outer_torchruns,
        each_job_has_its_own_id,
        each_machine_starts_its_own_ranks_of_one_job,
        the_cores_are_shared_out_unless_the_user_has,
        prefixed_lines_stay_whole_and_on_their_stream,
        no_prefixed_output_is_lost_at_the_end,
        only_rank_0_reads_stdin,
        a_failure_stops_the_rest_even_if_they_ignore_sigterm,
        a_killed_rank_is_named_with_its_signal,
        a_rank_may_work_on_after_the_others_succeed,
        signals_are_forwarded,
        suspending_commctl_suspends_the_ranks,
        nothing_outlives_a_killed_commctl_even_behind_a_wrapper,
        what_a_rank_leaves_behind_ends_with_the_job,
        bad_arguments_are_named,
    ]
}

pub fn script(options: &str, script: &str) -> Job {
    Job::commctl(&format!("run {options} -- sh -c")).arg(script)
}

pub fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// The state letter of a process that has not ended.
pub fn state(pid: &str) -> Option<char> {
    state_of(Pid::from_raw(pid.parse().unwrap()).unwrap())
}

fn all_end(pids: &[String]) {
    eventually("the ranks to end", || pids.iter().all(|pid| state(pid).is_none()).then_some(()));
}

fn ranks_get_torchruns_variables_and_not_an_outer_torchruns() {
    let show =
        "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR $TORCHELASTIC_RUN_ID";
    let out = script("-n 3", show).env("TORCHELASTIC_RUN_ID", "outer").env("RANK", "7").run();
    let expected = ["0 0 3 3 127.0.0.1", "1 1 3 3 127.0.0.1", "2 2 3 3 127.0.0.1"];
    assert_eq!(sorted(&out.assert_success().stdout), expected);
}

fn each_job_has_its_own_id() {
    let id = || {
        let out = script("-n 3", "echo $COMM_JOB_ID").env("COMM_JOB_ID", "outer").run();
        out.assert_success();
        out.stdout.lines().map(String::from).collect::<BTreeSet<_>>()
    };
    let (first, second) = (id(), id());
    assert_eq!((first.len(), second.len()), (1, 1));
    assert_ne!(first, second);
}

fn each_machine_starts_its_own_ranks_of_one_job() {
    let show = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $GROUP_RANK $GROUP_WORLD_SIZE \
                $MASTER_ADDR $MASTER_PORT";
    let options = "--nproc_per_node 2 --nnodes 3 --node_rank 2 --master_addr localhost --prefix";
    assert_eq!(
        sorted(&script(options, show).run().assert_success().stdout),
        ["[4] 4 0 6 2 2 3 localhost 29500", "[5] 5 1 6 2 2 3 localhost 29500"]
    );
    let options = "-n 1 --nnodes 2 --node-rank 1 --master-addr localhost --master-port 7";
    let out =
        script(options, &format!("{show} $COMM_JOB_ID; exit 3")).env("COMM_JOB_ID", "mine").run();
    assert_eq!(out.assert_error(&["rank 1 exited"]).stdout, "1 0 2 1 1 2 localhost 7 mine\n");

    let port = TcpListener::bind("127.0.0.20:0").unwrap().local_addr().unwrap().port();
    let machine = |index| {
        let place = format!("--node-rank {index} --master-addr 127.0.0.20 --master-port {port}");
        script(&format!("--nproc-per-node 2 --nnodes 2 {place}"), "exec $0 doctor").arg(commctl())
    };
    let second = machine(1).spawn();
    let expected = ["commctl run (rank 0 of 4)", "the rendezvous at", "passed on 4 ranks"];
    machine(0).run().assert_success().assert_prints_all(&expected);
    second.wait().assert_success();
}

fn the_cores_are_shared_out_unless_the_user_has() {
    let shares = |ranks: usize, set: &str| {
        let job = script(&format!("-n {ranks}"), "echo $OMP_NUM_THREADS $RAYON_NUM_THREADS");
        job.env_remove("OMP_NUM_THREADS").env_remove("RAYON_NUM_THREADS").vars(set)
    };
    let first = |job: Job| job.run().assert_success().stdout.lines().next().unwrap().to_owned();
    let cores = std::thread::available_parallelism().unwrap().get();
    assert_eq!(first(shares(1, "OMP_NUM_THREADS=")), format!("{cores} {cores}"));
    assert_eq!(first(shares(3, "OMP_NUM_THREADS=77")), format!("77 {}", (cores / 3).max(1)));
    // A process inherits the affinity of the thread that starts it.
    let on_one_core = || {
        let mut core = CpuSet::new();
        core.set(sched_getcpu());
        sched_setaffinity(None, &core).unwrap();
        first(shares(1, "RAYON_NUM_THREADS=5"))
    };
    assert_eq!(std::thread::scope(|scope| scope.spawn(on_one_core).join().unwrap()), "1 5");
}

fn prefixed_lines_stay_whole_and_on_their_stream() {
    let out = script("-n 2 --prefix", "printf a; sleep 0.1; echo b; echo e >&2; printf end").run();
    assert_eq!(sorted(&out.stdout), ["[0] ab", "[0] end", "[1] ab", "[1] end"]);
    assert_eq!(sorted(&out.stderr), ["[0] e", "[1] e"]);
}

fn no_prefixed_output_is_lost_at_the_end() {
    let out = Job::commctl("run -n 3 --prefix seq 30000").run();
    out.assert_success();
    let of_rank_2: Vec<u32> =
        out.stdout.lines().filter_map(|line| line.strip_prefix("[2] ")?.parse().ok()).collect();
    assert_eq!(of_rank_2, (1..=30000).collect::<Vec<_>>());
}

fn only_rank_0_reads_stdin() {
    let line = r#"echo hello | "$COMMCTL" run -n 3 --prefix cat"#;
    assert_eq!(Job::shell(line).run().assert_success().stdout, "[0] hello\n");
}

fn a_failure_stops_the_rest_even_if_they_ignore_sigterm() {
    let ranks = "trap '' TERM; [ $RANK = 1 ] && exit 7; sleep 1000";
    let out = script("-n 3 --grace 0.1", ranks).run();
    assert_eq!(out.assert_error(&["rank 1 exited with status 7", "0, 2"]).code(), Some(7));
}

fn a_killed_rank_is_named_with_its_signal() {
    let out = script("-n 2 --grace 0", "[ $RANK = 0 ] && kill -9 $$; kill -STOP $$").run();
    assert_eq!(out.assert_error(&["rank 0 was killed by SIGKILL"]).code(), Some(137));
}

fn a_rank_may_work_on_after_the_others_succeed() {
    let out = script("-n 3 --grace 0", "[ $RANK != 0 ] || { sleep 0.5; echo done; }").run();
    assert_eq!(out.assert_success().stdout, "done\n");
}

fn signals_are_forwarded() {
    let ranks =
        "trap 'echo usr1' USR1; trap 'echo term; exit' TERM; echo up; while :; do sleep 0.1; done";
    let job = script("-n 2 --grace 100", ranks).spawn();
    job.lines(2);
    job.signal(Signal::USR1);
    job.lines(4);
    job.signal(Signal::TERM);
    let out = job.wait();
    assert_eq!(sorted(&out.stdout), ["term", "term", "up", "up", "usr1", "usr1"]);
    assert_eq!(out.code(), Some(143));
}

fn suspending_commctl_suspends_the_ranks() {
    let job = script("-n 1", "echo $$; exec sleep 1000").spawn();
    let pids = [job.lines(1).remove(0), job.id().to_string()];
    for (signal, expected) in [(Signal::TSTP, 'T'), (Signal::CONT, 'S')] {
        job.signal(signal);
        eventually("the state", || {
            pids.iter().all(|pid| state(pid) == Some(expected)).then_some(())
        });
    }
    job.signal(Signal::TERM);
    assert_eq!(job.wait().code(), Some(143));
}

fn nothing_outlives_a_killed_commctl_even_behind_a_wrapper() {
    let job = script("-n 2", "sleep 1000 & sleep 0.3; echo $$; echo $!; wait").spawn();
    let pids = job.lines(4);
    assert!(pids.iter().all(|pid| state(pid).is_some()));
    job.signal(Signal::KILL);
    job.wait();
    all_end(&pids);
}

fn what_a_rank_leaves_behind_ends_with_the_job() {
    let out = script("-n 1 --prefix", "sleep 1000 & echo $!").run();
    out.assert_success();
    all_end(&[out.stdout.trim().strip_prefix("[0] ").unwrap().into()]);
}

fn bad_arguments_are_named() {
    Job::commctl("run -n 0 true").run().assert_error(&["--ranks", "1..=4096"]);
    Job::commctl("run -n 2").run().assert_error(&["PROGRAM"]);
    Job::commctl("run -n 2 --grace=-1 true").run().assert_error(&["--grace", "negative"]);
    for (args, expected) in [
        ("--nnodes 0", "--nnodes"),
        ("--nnodes 1:4", "--nnodes"),
        ("--nnodes 2", "needs --master-addr"),
        ("--node-rank 1", "must be below --nnodes 1"),
        ("--master-port 0", "--master-port"),
        ("--nnodes 2 --master-addr localhost:1 --max-restarts 1", "not a host name"),
    ] {
        Job::commctl(&format!("run -n 2 {args} true")).run().assert_error(&[expected]);
    }
    let out = Job::commctl("run -n 2 /no/such/program").run();
    out.assert_error(&["/no/such/program"]);
    assert_eq!(out.code(), Some(127));
}
