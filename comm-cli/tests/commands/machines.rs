//! `commctl run` on several machines, which here are several `commctl`s on one.

use std::net::TcpListener;

use comm_tests::harness::eventually;
use comm_tests::harness::job::{Job, commctl};
use comm_tests::harness::trials::Trial;
use rustix::process::Signal;

use crate::run::{script, sorted};

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        two_runs_with_different_arguments_stay_apart,
        kubeflow_gives_the_machines,
        kubeflow_may_leave_the_number_of_ranks_to_the_pod,
        srun_gives_the_machines,
        machine_0_is_sruns_first_host_in_a_heterogeneous_job,
        two_steps_with_one_command_have_different_ids,
        several_tasks_on_a_node_are_refused,
        flags_and_inner_launchers_win_over_the_scheduler,
        a_failure_restarts_machines_whose_ranks_have_succeeded,
        the_last_failure_ends_every_machine,
        a_machine_that_does_not_come_back_is_named,
        a_machine_may_come_back,
        a_signal_on_one_machine_ends_them_all,
        another_job_and_other_options_are_turned_away,
    ]
}

const SHOW: &str = "echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR";

/// A free port at a loopback address that only one test uses.
fn free_port(host: &str) -> u16 {
    TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().port()
}

/// The options that make `machines` machines meet at `host`.
fn meeting_at(host: &str, machines: usize) -> String {
    format!("--nnodes {machines} --master-addr {host} --master-port {}", free_port(host))
}

fn two_runs_with_different_arguments_stay_apart() {
    let meeting = meeting_at("127.0.0.60", 2);
    let machine = |index: usize, argument: &str| {
        let options = format!("-n 1 {meeting} --node-rank {index}");
        script(&options, "exec $0 doctor").arg(commctl()).arg(argument)
    };
    let first = machine(0, "1").spawn();
    machine(1, "1000").run().assert_error(&["belongs to another job", "COMM_JOB_ID"]);
    machine(1, "1").run().assert_success();
    first.wait().assert_success().assert_prints("passed on 2 ranks");
}

fn kubeflow_gives_the_machines() {
    let port = free_port("127.0.0.61");
    let pod = |index: usize| {
        Job::commctl("run").arg(commctl()).arg("doctor").vars(&format!(
            "PET_NNODES=2 PET_NODE_RANK={index} PET_NPROC_PER_NODE=2 \
             PET_MASTER_ADDR=127.0.0.61 PET_MASTER_PORT={port}"
        ))
    };
    let second = pod(1).spawn();
    let address = format!("127.0.0.61:{port}");
    pod(0).run().assert_success().assert_prints_all(&[&address, "passed on 4 ranks"]);
    second.wait().assert_success();

    // A PyTorchJob sets these too, but they count pods and not ranks.
    let pytorch_job = "PET_NNODES=3 PET_NODE_RANK=2 PET_MASTER_ADDR=localhost RANK=2 WORLD_SIZE=6";
    let out = script("-n 2", SHOW).vars(pytorch_job).run();
    assert_eq!(sorted(&out.assert_success().stdout), ["4 0 6 localhost", "5 1 6 localhost"]);

    script("-n 1", SHOW).vars("PET_NNODES=1:4").run().assert_error(&["PET_NNODES is \"1:4\""]);
    script("-n 1", SHOW).vars("PET_NNODES=2").run().assert_error(&["PET_NODE_RANK is not"]);
}

fn kubeflow_may_leave_the_number_of_ranks_to_the_pod() {
    let run = |ranks: &str| script("", "echo $RANK").env("PET_NPROC_PER_NODE", ranks).run();
    let cores = std::thread::available_parallelism().unwrap().get();
    for ranks in ["auto", "cpu"] {
        assert_eq!(run(ranks).assert_success().stdout.lines().count(), cores);
    }
    run("gpu").assert_error(&["PET_NPROC_PER_NODE", "no GPU"]);
    run("many").assert_error(&["PET_NPROC_PER_NODE is \"many\""]);
    run("").assert_error(&["-n"]);
}

/// The variables of one of two tasks on two nodes.
fn srun_task(task: usize, hosts: &str, node: &str) -> String {
    format!(
        "SLURM_JOB_ID={} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 \
         SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_PROCID={task} SLURM_NODEID={task} SLURM_LOCALID=0 \
         SLURM_STEP_NODELIST={hosts} SLURMD_NODENAME={node}",
        std::process::id()
    )
}

fn srun_gives_the_machines() {
    let task = |index: usize, node: &str| {
        let variables = srun_task(index, "127.0.0.[62-63]", node);
        Job::commctl("run -n 2").arg(commctl()).arg("doctor").vars(&variables)
    };
    let second = task(1, "127.0.0.63").spawn();
    let out = task(0, "127.0.0.62").run();
    out.assert_success().assert_prints_all(&["127.0.0.62:2", "passed on 4 ranks"]);
    second.wait().assert_success();
}

fn machine_0_is_sruns_first_host_in_a_heterogeneous_job() {
    let first_rank = |task: usize, node: &str| {
        let out = script("-n 1", SHOW).vars(&srun_task(task, "127.0.0.[62-63]", node)).run();
        out.assert_success().stdout.clone()
    };
    assert_eq!(first_rank(0, "127.0.0.63"), "1 0 2 127.0.0.62\n");
    assert_eq!(first_rank(1, "127.0.0.62"), "0 0 2 127.0.0.62\n");
}

fn two_steps_with_one_command_have_different_ids() {
    let id = |step: usize, task: usize| {
        let options = format!("-n 1 --nnodes 2 --node-rank {task} --master-addr localhost");
        let job = script(&options, "echo $MASTER_PORT $COMM_JOB_ID");
        let job = job.vars(&srun_task(task, "127.0.0.[62-63]", ""));
        job.env("SLURM_STEP_ID", step.to_string()).run().assert_success().stdout.clone()
    };
    assert!(id(0, 0).starts_with("29500 "));
    assert_eq!(id(0, 0), id(0, 1));
    assert_ne!(id(0, 0), id(1, 0));
}

fn several_tasks_on_a_node_are_refused() {
    let task = srun_task(0, "127.0.0.[62-63]", "127.0.0.62");
    let crowded = format!("{task} SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2)");
    let out = script("-n 2", SHOW).vars(&crowded).run();
    out.assert_error(&["4 tasks on 2 nodes", "--ntasks-per-node=1", "--nnodes 1"]);
    assert_eq!(script("-n 1", SHOW).vars(&crowded).run().stdout, "0 0 1 127.0.0.1\n");
}

fn flags_and_inner_launchers_win_over_the_scheduler() {
    let task = srun_task(1, "127.0.0.[62-63]", "127.0.0.63");
    let place = |options: &str, variables: &str| {
        let out = script(&format!("-n 1 {options}"), SHOW).vars(&task).vars(variables).run();
        out.assert_success().stdout.trim().to_owned()
    };
    assert_eq!(place("", ""), "1 0 2 127.0.0.62");
    assert_eq!(place("--nnodes 2", ""), "1 0 2 127.0.0.62");
    assert_eq!(place("--master-addr localhost", ""), "1 0 2 localhost");
    assert_eq!(place("", "MASTER_ADDR=localhost"), "1 0 2 localhost");
    assert_eq!(place("--nnodes 3 --node-rank 2 --master-addr localhost", ""), "2 0 3 localhost");
    let alone = "0 0 1 127.0.0.1";
    assert_eq!(place("--nnodes 1", "SLURM_STEP_NODELIST=[bad"), alone);
    assert_eq!(place("", "SLURM_PTY_PORT=1"), alone);
    assert_eq!(place("", "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4"), alone);
    assert_eq!(place("", "COMM_JOB_ID=outer RANK=1 WORLD_SIZE=4 GROUP_RANK=1"), alone);
}

/// One machine of a job that may be restarted twice.
fn restartable(meeting: &str, index: usize, ranks: &str) -> Job {
    script(&format!("-n 1 --max-restarts 2 --grace 0.1 {meeting} --node-rank {index}"), ranks)
}

fn a_failure_restarts_machines_whose_ranks_have_succeeded() {
    let meeting = meeting_at("127.0.0.64", 3);
    // In the first attempt, rank 0 has succeeded and rank 1 hangs when rank 2 fails.
    let ranks = "echo $TORCHELASTIC_RESTART_COUNT $COMM_JOB_ID
                 case $RANK$TORCHELASTIC_RESTART_COUNT in 10) exec sleep 1000;; 20|01) sleep 0.3; exit 9;; esac";
    let machines = [0, 1, 2].map(|index| restartable(&meeting, index, ranks).spawn());
    let outcomes = machines.map(|machine| machine.wait());
    for out in &outcomes {
        assert_eq!(out.assert_success().stdout, outcomes[0].stdout, "{out}");
    }
    let attempts = outcomes[0].stdout.lines().filter_map(|line| line.split_once(' '));
    let (numbers, ids): (Vec<_>, Vec<_>) = attempts.unzip();
    assert_eq!(numbers, ["0", "1", "2"]);
    assert!(ids[0] != ids[1] && ids[1] != ids[2], "{ids:?}");
    outcomes[1].assert_prints_all(&["machine 2", "rank 2 exited with status 9", "restart 2 of 2"]);
}

fn the_last_failure_ends_every_machine() {
    let meeting = meeting_at("127.0.0.65", 2);
    let ranks = "echo up; [ $RANK = 0 ] || exit 7";
    for machine in [0, 1].map(|index| restartable(&meeting, index, ranks).spawn()) {
        let out = machine.wait();
        assert_eq!((out.code(), out.stdout.lines().count()), (Some(7), 3), "{out}");
    }
}

fn a_machine_that_does_not_come_back_is_named() {
    let lose = |host: &str, victim: usize| {
        let meeting = meeting_at(host, 3);
        let machine = |index| restartable(&meeting, index, "echo up; exec sleep 1000");
        let mut machines: Vec<_> =
            (0..3).map(|index| machine(index).vars("COMM_TIMEOUT=3").spawn()).collect();
        let lost = machines.remove(victim);
        lost.lines(1);
        lost.signal(Signal::KILL);
        let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        for survivor in machines {
            survivor
                .wait()
                .assert_error(&[&format!("machine {victim} ({name}) has not come back")]);
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| lose("127.0.0.66", 0));
        lose("127.0.0.67", 2);
    });
}

fn a_machine_may_come_back() {
    for victim in [0, 1] {
        let meeting = meeting_at("127.0.0.68", 2);
        let ranks =
            "echo $TORCHELASTIC_RESTART_COUNT; [ $TORCHELASTIC_RESTART_COUNT = 1 ] || sleep 1000";
        let survivor = restartable(&meeting, 1 - victim, ranks).spawn();
        let lost = restartable(&meeting, victim, ranks).spawn();
        survivor.lines(1);
        lost.lines(1);
        lost.signal(Signal::KILL);
        eventually("the loss", || survivor.stderr().contains("lost machine").then_some(()));
        assert_eq!(restartable(&meeting, victim, ranks).run().assert_success().stdout, "1\n");
        assert_eq!(survivor.wait().assert_success().stdout, "0\n1\n");
    }
}

fn a_signal_on_one_machine_ends_them_all() {
    let meeting = meeting_at("127.0.0.69", 3);
    let machines =
        [0, 1, 2].map(|index| restartable(&meeting, index, "echo up; exec sleep 1000").spawn());
    for machine in &machines {
        machine.lines(1);
    }
    machines[1].signal(Signal::TERM);
    let outcomes = machines.map(|machine| machine.wait());
    for out in &outcomes {
        assert_eq!((out.code(), out.stdout.as_str()), (Some(143), "up\n"), "{out}");
    }
    outcomes[2].assert_prints_all(&["machine 1", "SIGTERM"]);
}

fn another_job_and_other_options_are_turned_away() {
    let meeting = meeting_at("127.0.0.70", 2);
    let first = restartable(&meeting, 0, "echo ours").spawn();
    restartable(&meeting, 1, "echo theirs").run().assert_error(&["another job"]);
    let other_options = format!("-n 2 --max-restarts 2 {meeting} --node-rank 1");
    script(&other_options, "echo ours").run().assert_error(&["-n 2", "-n 1"]);
    restartable(&meeting, 1, "echo ours").run().assert_success();
    first.wait().assert_success();
}
