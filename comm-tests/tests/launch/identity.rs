//! A process joins its own job, as a rank that no other process has, or it fails.

use std::time::Duration;

use comm_tests::harness::eventually;
use comm_tests::harness::job::{Job, Launcher};
use comm_tests::harness::trials::{Skip, Trial};

use crate::programs::{HELLO, program};
use crate::ranks::{all_succeed, doctor, hello, job_id, master, start};

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        two_programs_on_one_port_stay_apart,
        two_runs_with_different_arguments_stay_apart,
        two_programs_with_one_job_id_are_one_job,
        two_slurm_steps_on_one_port_stay_apart,
        a_step_for_each_rank_is_still_one_job,
        a_rank_claimed_twice_fails_the_start,
        a_child_of_a_rank_is_refused_quickly,
        children_of_all_ranks_are_a_world_of_their_own,
        a_rank_may_exec_or_run_programs_in_turn,
        a_rank_that_exits_before_init_is_lost,
        a_rank_may_leave_its_program_in_the_background,
        a_shell_from_srun_gets_a_hint,
        the_world_outlives_its_handles_and_an_abort_is_for_good,
    ]
}

/// Far below the default deadline, which these jobs must not wait for.
const QUICK: Duration = Duration::from_secs(30);

/// Rank 0 of one job and rank 1 of another must not meet, though their own partners are late.
fn stay_apart(first: Job, second: Job, own_partner: Job) {
    let first = first.spawn();
    second.limit(QUICK).run().assert_error(&["belongs to another job"]);
    all_succeed(vec![first, own_partner.spawn()]);
}

fn two_programs_on_one_port_stay_apart() {
    let master = master("127.0.0.7");
    let variables = |rank| format!("RANK={rank} WORLD_SIZE=2 {master}");
    stay_apart(doctor(&variables(0)), hello(&variables(1)), doctor(&variables(1)));
}

/// MPICH's launcher gives a job no id, and here there is no MPI to meet through.
fn two_runs_with_different_arguments_stay_apart() {
    let mut places = vec!["WORLD_SIZE=2 RANK"];
    if !cfg!(feature = "mpi") {
        places.push("COMM_MPI_LIB=/no/libmpi.so PMI_SIZE=2 PMI_RANK");
    }
    for place in places {
        let master = master("127.0.0.57");
        let run = |rank, argument: &str| hello(&format!("{master} {place}={rank}")).arg(argument);
        stay_apart(run(0, "1"), run(1, "1000"), run(1, "1"));
    }
}

fn two_programs_with_one_job_id_are_one_job() {
    let job = format!("WORLD_SIZE=2 {} {}", master("127.0.0.8"), job_id("two-programs"));
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let other = folder.path().join("other");
    std::fs::hard_link(HELLO, &other).unwrap();
    let ranks = [hello("RANK=0"), Job::command(other).arg("--worker").vars("RANK=1")];
    all_succeed(ranks.map(|rank| rank.vars(&job).spawn()).into()).assert_prints("rank 0 of 2");
}

fn two_slurm_steps_on_one_port_stay_apart() {
    let master = master("127.0.0.9");
    let task = |step, rank| {
        hello(&format!(
            "SLURM_JOB_ID=5 SLURM_STEP_ID={step} SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={rank} \
             RANK={rank} WORLD_SIZE=2 {master}"
        ))
    };
    stay_apart(task(0, 0), task(1, 1), task(0, 1));
}

fn a_step_for_each_rank_is_still_one_job() {
    let master = master("127.0.0.10");
    let step = "SLURM_JOB_ID=5 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0";
    let task =
        |rank| hello(&format!("{step} SLURM_STEP_ID={rank} RANK={rank} WORLD_SIZE=2 {master}"));
    all_succeed(start(2, task)).assert_prints("rank 0 of 2");
}

/// Rank 2 never comes, so the start is still open whenever the others do.
fn a_rank_claimed_twice_fails_the_start() {
    for twice in [0, 1] {
        for endpoint in [master("127.0.0.11"), job_id(&format!("twice-{twice}"))] {
            let rank = |rank| hello(&format!("RANK={rank} WORLD_SIZE=3 {endpoint}")).limit(QUICK);
            let ranks = [0, 1, twice].into_iter().filter(|&rank| rank <= twice);
            // Two that race for one rank's lock fail too, but with the kernel's words.
            let pause = |_: &usize| std::thread::sleep(Duration::from_millis(200));
            for process in ranks.inspect(pause).map(|index| rank(index).spawn()).collect::<Vec<_>>()
            {
                process.wait().assert_error(&[&format!("two processes claim to be rank {twice}")]);
            }
        }
    }
}

fn a_child_of_a_rank_is_refused_quickly() -> Result<(), Skip> {
    let launchers = [Launcher::Commctl, Launcher::mpi().installed()?];
    for job in launchers.map(|it| program("spawn-on-0").under(it, 2).limit(QUICK).spawn()) {
        job.wait().assert_success().assert_prints_all(&[
            "Launch: ",
            "has called `init` as rank 0",
            "the child's status is Some(1)",
            "the parents count 2",
        ]);
    }
    Ok(())
}

fn children_of_all_ranks_are_a_world_of_their_own() {
    for ranks in [1, 2] {
        let out = program("spawn-on-all").under(Launcher::Commctl, ranks).run();
        out.assert_success().assert_prints(&format!("rank 0 of {ranks} on local"));
        assert_eq!(out.stdout.matches("status is Some(0)").count(), ranks, "{out}");
    }
}

/// Rank 1 is later than a rank's child may be.
fn a_rank_may_exec_or_run_programs_in_turn() {
    let in_turn = Job::shell("$0; [ $RANK = 0 ] || sleep 4; $0").arg(HELLO);
    let jobs = [(in_turn, 2), (program("exec"), 1)];
    for (job, runs) in jobs.map(|(job, runs)| (job.under(Launcher::Commctl, 2).spawn(), runs)) {
        let out = job.wait();
        assert_eq!(out.assert_success().stdout.matches("rank 1 of 2").count(), runs, "{out}");
    }
}

fn a_rank_that_exits_before_init_is_lost() {
    for early in [0, 2] {
        let script = Job::shell(&format!("[ $RANK = {early} ] || exec $0")).arg(HELLO);
        let out = script.inside(Job::commctl("run -n 3 --grace 30 --")).limit(QUICK).run();
        let lost = format!("lost rank {early} (it exited with status 0 before it joined");
        out.assert_error(&["PeerLost: "]);
        assert_eq!(out.stderr.matches(&lost).count(), 2, "{out}");
    }
}

fn a_rank_may_leave_its_program_in_the_background() {
    let script = Job::shell("if [ $RANK = 0 ]; then exec $0; fi; (sleep 1; exec $0) &").arg(HELLO);
    script.under(Launcher::Commctl, 2).run().assert_success().assert_prints("rank 0 of 2");
}

fn a_shell_from_srun_gets_a_hint() {
    let step = format!(
        "SLURM_JOB_ID={} SLURM_STEP_ID=9 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 \
         SLURM_STEP_TASKS_PER_NODE=4 SLURM_PTY_PORT=1",
        std::process::id()
    );
    let shell = || Job::shell("$0; exit $?").arg(HELLO).vars(&step);
    let waiting = shell().limit(QUICK).spawn();
    eventually("a warning", || waiting.stderr().contains("`srun --pty`").then_some(()));
    let out = shell().vars("SLURM_STEP_ID=10 COMM_TIMEOUT=0.5").run();
    let error = out.assert_failure().stderr.lines().last().unwrap_or_default();
    assert!(error.contains("ranks 1-3 have not") && error.contains("`srun --pty`"), "{out}");
}

fn the_world_outlives_its_handles_and_an_abort_is_for_good() {
    program("drop-and-abort").run().assert_success();
}
