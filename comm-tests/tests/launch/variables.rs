//! Jobs whose launcher's variables are set by hand.

use comm_tests::harness::job::{Job, Launcher};
use comm_tests::harness::trials::{Skip, Trial, need_ipv6};

use crate::ranks::{all_succeed, doctor, job_id, master, start};

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        master_addr_may_be_a_name_or_ipv4,
        master_addr_may_be_ipv6_with_or_without_brackets,
        an_absent_rank_is_named_on_every_rank,
        sbatch_without_srun_is_a_world_of_one_with_a_warning,
        srun_meets_on_one_node_and_across_two,
        torchrun_inside_srun_wins_and_a_restart_meets_afresh,
        two_jobs_at_once_never_meet,
        values_may_have_spaces_and_capitals,
        a_bad_variable_is_named,
        a_forced_backend_does_not_fall_back,
        settings_that_differ_fail_on_every_rank,
    ]
}

fn connects_at(host: &str) {
    let master = master(host);
    let jobs = start(3, |rank| doctor(&format!("RANK={rank} WORLD_SIZE=3 {master}")));
    all_succeed(jobs).assert_prints_all(&["the rendezvous at", "passed on 3 ranks"]);
}

fn master_addr_may_be_a_name_or_ipv4() {
    ["localhost", "127.0.0.1"].into_iter().for_each(connects_at);
}

fn master_addr_may_be_ipv6_with_or_without_brackets() -> Result<(), Skip> {
    need_ipv6().map(|()| ["::1", "[::1]"].into_iter().for_each(connects_at))
}

fn an_absent_rank_is_named_on_every_rank() {
    for meeting in [master("127.0.0.2"), job_id("absent")] {
        let jobs =
            start(2, |rank| doctor(&format!("RANK={rank} WORLD_SIZE=3 COMM_TIMEOUT=4 {meeting}")));
        for job in jobs {
            job.wait().assert_error(&["rank 2 has not arrived"]);
        }
    }
}

fn sbatch_without_srun_is_a_world_of_one_with_a_warning() {
    let out =
        doctor("SLURM_JOB_ID=5 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_JOB_NODELIST=n[1-2]").run();
    assert!(out.stderr.contains("srun"), "{out:?}");
    out.assert_success().assert_prints_all(&["passed on 1 rank"]);
}

fn srun_meets_on_one_node_and_across_two() {
    let step =
        format!("SLURM_JOB_ID={} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3", std::process::id());
    for (tasks, channel) in [("3", "shared memory"), ("2,1", "the rendezvous at 127.0.0.3:2")] {
        let nodes = format!("SLURM_STEP_TASKS_PER_NODE={tasks} SLURM_STEP_NODELIST=127.0.0.[3-4]");
        let jobs = start(3, |rank| doctor(&format!("{step} {nodes} SLURM_PROCID={rank}")));
        all_succeed(jobs).assert_prints_all(&["srun (rank 0 of 3)", channel, "passed on 3 ranks"]);
    }
}

fn torchrun_inside_srun_wins_and_a_restart_meets_afresh() {
    let srun = "SLURM_JOB_ID=5 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
    let torchrun =
        format!("TORCHELASTIC_RUN_ID=run-{} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", std::process::id());
    let worker = |rank, attempt| {
        doctor(&format!(
            "{srun} {torchrun} RANK={rank} LOCAL_RANK={rank} TORCHELASTIC_RESTART_COUNT={attempt}"
        ))
    };
    let straggler = worker(0, 0).spawn();
    all_succeed(start(2, |rank| worker(rank, 1)))
        .assert_prints_all(&["torchrun (rank 0 of 2)", "passed on 2 ranks"]);
    all_succeed(vec![straggler, worker(1, 0).spawn()]);
}

fn two_jobs_at_once_never_meet() {
    let jobs = [3, 3, 2].map(|ranks| {
        // Rank 1 comes late, so all the jobs are waiting at once.
        let late = format!(
            "[ $RANK != 1 ] || sleep 0.5; exec $COMMCTL bench --shape {} --iters 1",
            60 * ranks
        );
        (ranks, Job::shell(&late).under(Launcher::Commctl, ranks).spawn())
    });
    for (ranks, job) in jobs {
        job.wait().assert_success().assert_prints_all(&[&format!("ranks {ranks},")]);
    }
}

fn values_may_have_spaces_and_capitals() {
    let jobs = start(2, |rank| {
        let command = doctor(&format!("WORLD_SIZE=2 COMM_BACKEND=Local {}", job_id("spaces")));
        command.env("RANK", format!(" {rank}"))
    });
    all_succeed(jobs).assert_prints_all(&["passed on 2 ranks"]);
}

fn a_bad_variable_is_named() {
    for (variables, expected) in [
        ("RANK=x WORLD_SIZE=2", "RANK is \"x\""),
        ("RANK=2 WORLD_SIZE=2", "RANK is \"2\""),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR"),
        ("COMM_BACKEND=gloo", "COMM_BACKEND"),
        ("COMM_TIMEOUT=soon", "COMM_TIMEOUT"),
    ] {
        doctor(variables).run().assert_error(&[expected]);
    }
}

fn a_forced_backend_does_not_fall_back() {
    let out = doctor("COMM_BACKEND=NCCL").under(Launcher::Commctl, 2).run();
    out.assert_error(&["the nccl backend was asked for, but cannot be used"]);
}

fn settings_that_differ_fail_on_every_rank() {
    for (name, odd) in [("COMM_BACKEND", "local"), ("COMM_CHUNK_BYTES", "128")] {
        let id = job_id(name);
        let jobs = start(3, |rank| {
            doctor(&format!("RANK={rank} WORLD_SIZE=3 {id} {name}={}", ["", odd, ""][rank]))
        });
        for job in jobs {
            job.wait().assert_error(&["ranks disagree on", name, &format!("rank 1 has {odd}")]);
        }
    }
}
