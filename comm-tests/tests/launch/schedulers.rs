//! A program that a cluster's scheduler starts directly, with the variables that each was seen to set.

use std::process::Command;

use comm_tests::harness::eventually;
use comm_tests::harness::job::{Job, commctl};
use comm_tests::harness::trials::Trial;

use crate::programs::{HELLO, program};
use crate::ranks::{all_succeed, doctor, hello, master, start};

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        kubeflows_pods_are_one_world,
        a_pod_that_cannot_join_fails,
        a_rank_can_still_run_a_program_alone,
        task_0_of_a_heterogeneous_job_need_not_be_on_the_first_host,
        #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
        crays_srun_is_not_taken_for_pmi,
    ]
}

fn kubeflows_pods_are_one_world() {
    let master = master("127.0.0.50").replace("MASTER_", "PET_MASTER_");
    let pod = |rank| doctor(&format!("PET_NNODES=3 PET_NODE_RANK={rank} {master}"));
    let out = all_succeed(start(3, |rank| pod(rank).vars("PET_NPROC_PER_NODE=auto")));
    out.assert_prints_all(&["Kubeflow (rank 0 of 3)", "passed on 3 ranks"]);
    assert_eq!(out.stderr, "");

    let out = all_succeed(start(3, |rank| pod(rank).vars("PET_NPROC_PER_NODE=8")));
    out.assert_prints_all(&["PET_NPROC_PER_NODE is 8", "`commctl run`", "passed on 3 ranks"]);
}

fn a_pod_that_cannot_join_fails() {
    for (variables, expected) in [
        ("PET_NNODES=2", "PET_NODE_RANK is not"),
        ("PET_NNODES=1:4", "PET_NNODES is \"1:4\""),
        ("PET_NNODES=2 PET_NODE_RANK=1", "MASTER_ADDR is not set"),
    ] {
        hello(variables).run().assert_error(&[expected]);
    }
    hello("PET_NNODES=1").run().assert_success().assert_prints("rank 0 of 1");
}

/// Its `commctl run` must not take the pods for its own machines.
fn a_rank_can_still_run_a_program_alone() {
    let pods = format!("PET_NNODES=2 COMM_TIMEOUT=10 {}", master("127.0.0.58"));
    let pod = |rank| program("spawn-alone").vars(&format!("{pods} PET_NODE_RANK={rank}"));
    all_succeed(start(2, pod)).assert_prints("rank 0 of 1");
}

pub fn spawn_alone() -> comm_api::Result<()> {
    comm_api::init()?;
    let child = Command::new(commctl()).args(["run", "-n", "1", HELLO]).status().unwrap();
    assert!(child.success());
    Ok(())
}

/// As under `srun -w 127.0.0.52 -n1 P : -w 127.0.0.51 -n3 P`.
fn task_0_of_a_heterogeneous_job_need_not_be_on_the_first_host() {
    let step = format!(
        "SLURM_JOB_ID={} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 \
         SLURM_STEP_NODELIST=127.0.0.[51-52] SLURM_STEP_TASKS_PER_NODE=3,1 COMM_TIMEOUT=20",
        std::process::id()
    );
    let task = |rank: usize| -> Job {
        let node = match rank.checked_sub(1) {
            None => "SLURMD_NODENAME=127.0.0.52 SLURM_NODEID=0 SLURM_LOCALID=0".to_owned(),
            Some(local) => {
                format!("SLURMD_NODENAME=127.0.0.51 SLURM_NODEID=1 SLURM_LOCALID={local}")
            }
        };
        doctor(&format!("{step} {node} SLURM_PROCID={rank}"))
    };
    // Task 0 could not listen at another node's address, so somebody must do that before it comes.
    let mut tasks: Vec<_> = (1..4).map(|rank| task(rank).spawn()).collect();
    let listens = || std::fs::read_to_string("/proc/net/tcp").unwrap().contains(": 3300007F:");
    eventually("the first host to listen", || (listens() || tasks[1].has_ended()).then_some(()));
    tasks.insert(0, task(0).spawn());
    all_succeed(tasks).assert_prints_all(&["the rendezvous at 127.0.0.51:", "passed on 4 ranks"]);
}

#[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
fn crays_srun_is_not_taken_for_pmi() -> Result<(), comm_tests::harness::trials::Skip> {
    crate::unlaunched::need_ucx()?;
    let step = format!(
        "SLURM_JOB_ID={} SLURM_STEP_ID=3 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2) \
         PMI_SIZE=2 {}",
        std::process::id(),
        master("127.0.0.53")
    );
    let task = |rank| format!("{step} SLURM_PROCID={rank} PMI_RANK={rank} PALS_RANKID={rank}");
    let tasks = [doctor(&task(0)), crate::ranks::doctor_elsewhere(&task(1))?];
    let out = all_succeed(tasks.map(Job::spawn).into());
    out.assert_prints_all(&["srun (rank 0 of 2)", "elsewhere: rank 1", "passed on 2 ranks"]);
    Ok(())
}
