//! `comm_api::init` in real processes, under each launcher's variables. `commctl doctor` is the
//! program: it joins the job, runs a checked collective, and prints what it found.

use std::net::TcpListener;
use std::process::Command;

use crate::job::{COMMCTL, Job, Outcome, command, commctl, doctor_under, run};

/// `doctor` with these space-separated variables.
pub fn doctor(variables: &str) -> Command {
    let mut command = commctl("doctor");
    command.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
    command
}

fn start(ranks: usize, mut rank: impl FnMut(usize) -> Command) -> Vec<Job> {
    (0..ranks).map(|index| Job::start(&mut rank(index))).collect()
}

/// Rank 0's output, once all have succeeded.
#[track_caller]
fn all_succeed(jobs: Vec<Job>) -> Outcome {
    jobs.into_iter().map(|job| job.finish().succeeded()).collect::<Vec<_>>().swap_remove(0)
}

fn free_port(host: &str) -> Option<u16> {
    Some(TcpListener::bind((host.trim_matches(['[', ']']), 0)).ok()?.local_addr().unwrap().port())
}

/// Variables for a rendezvous at a loopback address that only one test uses.
pub fn master(host: &str) -> String {
    format!("MASTER_ADDR={host} MASTER_PORT={}", free_port(host).unwrap())
}

fn job_id(test: &str) -> String {
    format!("COMM_JOB_ID={test}-{}", std::process::id())
}

#[test]
fn every_spelling_of_master_addr_connects() {
    for host in ["::1", "[::1]", "localhost", "127.0.0.1"] {
        if host.contains(':') && free_port(host).is_none() {
            eprintln!("skipped {host}: this machine has no IPv6 loopback");
            continue;
        }
        let master = master(host);
        let jobs = start(3, |rank| doctor(&format!("RANK={rank} WORLD_SIZE=3 {master}")));
        all_succeed(jobs).saying(&["the rendezvous at", "passed on 3 ranks"]);
    }
}

#[test]
fn an_absent_rank_is_named_on_every_rank() {
    for meeting in [master("127.0.0.2"), job_id("absent")] {
        let jobs =
            start(2, |rank| doctor(&format!("RANK={rank} WORLD_SIZE=3 COMM_TIMEOUT=4 {meeting}")));
        for job in jobs {
            job.finish().failed_saying(&["rank 2 has not arrived"]);
        }
    }
}

#[test]
fn sbatch_without_srun_is_a_world_of_one_with_a_warning() {
    let out =
        run(&mut doctor("SLURM_JOB_ID=5 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_JOB_NODELIST=n[1-2]"));
    assert!(out.stderr.contains("srun"), "{out:?}");
    out.succeeded().saying(&["passed on 1 rank"]);
}

#[test]
fn srun_meets_on_one_node_and_across_two() {
    let step =
        format!("SLURM_JOB_ID={} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3", std::process::id());
    for (tasks, channel) in [("3", "shared memory"), ("2,1", "the rendezvous at 127.0.0.3:2")] {
        let nodes = format!("SLURM_STEP_TASKS_PER_NODE={tasks} SLURM_STEP_NODELIST=127.0.0.[3-4]");
        let jobs = start(3, |rank| doctor(&format!("{step} {nodes} SLURM_PROCID={rank}")));
        all_succeed(jobs).saying(&["srun (rank 0 of 3)", channel, "passed on 3 ranks"]);
    }
}

#[test]
fn torchrun_inside_srun_wins_and_a_restart_meets_afresh() {
    let srun = "SLURM_JOB_ID=5 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
    let torchrun =
        format!("TORCHELASTIC_RUN_ID=run-{} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", std::process::id());
    let worker = |rank, attempt| {
        doctor(&format!(
            "{srun} {torchrun} RANK={rank} LOCAL_RANK={rank} TORCHELASTIC_RESTART_COUNT={attempt}"
        ))
    };
    let straggler = Job::start(&mut worker(0, 0));
    all_succeed(start(2, |rank| worker(rank, 1)))
        .saying(&["torchrun (rank 0 of 2)", "passed on 2 ranks"]);
    all_succeed(vec![straggler, Job::start(&mut worker(1, 0))]);
}

#[test]
fn two_jobs_at_once_never_meet() {
    let jobs = [3, 3, 2].map(|ranks| {
        // Rank 1 comes late, so all the jobs are waiting at once.
        let late = format!(
            "[ $RANK != 1 ] || sleep 0.5; exec {COMMCTL} bench --shape {} --iters 1",
            60 * ranks
        );
        (ranks, Job::start(commctl(&format!("run -n {ranks} -- sh -c")).arg(late)))
    });
    for (ranks, job) in jobs {
        job.finish().succeeded().saying(&[&format!("ranks {ranks},")]);
    }
}

#[test]
fn values_may_have_spaces_and_capitals() {
    let jobs = start(2, |rank| {
        let mut command = doctor(&format!("WORLD_SIZE=2 COMM_BACKEND=Local {}", job_id("spaces")));
        command.env("RANK", format!(" {rank}"));
        command
    });
    all_succeed(jobs).saying(&["passed on 2 ranks"]);
}

#[test]
fn a_bad_variable_is_named() {
    for (variables, expected) in [
        ("RANK=x WORLD_SIZE=2", "RANK is \"x\""),
        ("RANK=2 WORLD_SIZE=2", "RANK is \"2\""),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR"),
        ("COMM_BACKEND=gloo", "COMM_BACKEND"),
        ("COMM_TIMEOUT=soon", "COMM_TIMEOUT"),
    ] {
        run(&mut doctor(variables)).failed_saying(&[expected]);
    }
}

#[test]
fn a_forced_backend_does_not_fall_back() {
    let out = run(doctor_under(commctl("run -n 2").env("COMM_BACKEND", "MPI")));
    out.failed_saying(&["the mpi backend was asked for, but cannot be used"]);
}

#[test]
fn settings_that_differ_fail_on_every_rank() {
    for (name, odd) in [("COMM_BACKEND", "local"), ("COMM_CHUNK_BYTES", "128")] {
        let id = job_id(name);
        let jobs = start(3, |rank| {
            doctor(&format!("RANK={rank} WORLD_SIZE=3 {id} {name}={}", ["", odd, ""][rank]))
        });
        for job in jobs {
            job.finish().failed_saying(&["ranks disagree on", name, &format!("rank 1 has {odd}")]);
        }
    }
}

/// A shell that runs `script` in new namespaces of these kinds, if this user may make them.
pub fn unshared(kinds: &str, script: &str) -> Option<Command> {
    let shell = |script: &str| {
        let mut command = command("unshare");
        command.args(["--map-root-user", kinds, "sh", "-ec", script]);
        command
    };
    let allowed = run(&mut shell("true")).code == Some(0);
    if !allowed {
        eprintln!("skipped: `unshare --map-root-user {kinds}` is not allowed here");
    }
    allowed.then(|| shell(script))
}

#[test]
fn a_small_dev_shm_and_no_network_are_enough() {
    let bench =
        format!("{COMMCTL} bench -n 3 --op all_reduce,all_gather --shape 6291456x3 --iters 1");
    let script = format!(
        "mount -t tmpfs -o size=64m tmpfs /dev/shm; {COMMCTL} doctor; {bench}; echo left: $(ls /dev/shm)."
    );
    if let Some(mut shell) = unshared("-mn", &script) {
        run(&mut shell).succeeded().saying(&["/dev/shm: 64.00 MiB", "75497472", "left: ."]);
    }
}

#[test]
fn ranks_on_two_machines_are_told_what_they_need() {
    let master = master("127.0.0.5");
    let variables = |rank| format!("RANK={rank} WORLD_SIZE=2 {master}");
    let script = format!("hostname elsewhere; {} exec {COMMCTL} doctor", variables(1));
    let Some(mut elsewhere) = unshared("-u", &script) else { return };
    for job in [Job::start(&mut doctor(&variables(0))), Job::start(&mut elsewhere)] {
        job.finish()
            .failed_saying(&["no backend can serve", "rank 1 does not share rank 0's machine"]);
    }
}

#[test]
fn forbidden_cross_process_reads_are_no_obstacle() {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

    let calls = [
        libc::SYS_process_vm_readv,
        libc::SYS_process_vm_writev,
        libc::SYS_ptrace,
        libc::SYS_pidfd_getfd,
    ];
    let rules = calls.into_iter().map(|call| (call, Vec::new())).collect();
    let (refuse, arch) =
        (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH.try_into().unwrap());
    let filter: BpfProgram =
        SeccompFilter::new(rules, SeccompAction::Allow, refuse, arch).unwrap().try_into().unwrap();
    // A filter binds one thread and what it starts, as Docker's binds a container.
    let confined = std::thread::spawn(move || {
        seccompiler::apply_filter(&filter).unwrap();
        run(&mut commctl("bench -n 3 --shape 3x1048576 --iters 1"))
    });
    assert_eq!(confined.join().unwrap().succeeded().stdout.matches(" ok\n").count(), 9);
}
