//! MPI with no MPI launcher, over TCP on loopback. `scripts/namespaces` has the same on several machines.

use comm_tests::harness::job::{Job, Launcher, Running};
use comm_tests::harness::trials::{Skip, Trial, need};
use rustix::process::Signal;

use crate::programs::program;
use crate::ranks::{all_succeed, doctor, doctor_elsewhere, master, start};

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        two_machines_fall_back_to_mpi,
        plain_srun_can_force_mpi,
        a_sample_of_the_suite_passes_on_mpi,
        children_get_the_variables_from_before_mpi,
        a_process_connects_on_mpi_once,
        mpi_ranks_outlive_a_killed_one,
        an_absent_mpi_rank_is_named,
        a_rank_whose_mpi_cannot_start_is_named,
    ]
}

fn need_mpich() -> Result<(), Skip> {
    need(
        !cfg!(feature = "mpi") || Launcher::mpi() == Launcher::Mpich,
        "this build links Open MPI",
    )?;
    Launcher::Mpich.installed().map(drop)
}

/// Three ranks, of which the first and the last share memory.
fn start_three(host: &str, job: impl Fn(usize) -> Job) -> Result<Vec<Running>, Skip> {
    need_mpich()?;
    let all = format!("COMM_BACKEND=mpi COMM_MPI_MACHINES=0,1,0 {}", master(host));
    let common = || Job::command("env").vars(&all).env("WORLD_SIZE", "3");
    Ok(start(3, |rank| job(rank).inside(common()).env("RANK", rank.to_string())))
}

fn until_failure(args: &str) -> Job {
    Job::command(env!("CARGO_BIN_EXE_until-failure")).args(args.split_whitespace())
}

/// They are containers on one host, with user namespaces of their own.
fn two_machines_fall_back_to_mpi() -> Result<(), Skip> {
    need_mpich()?;
    let all = format!("WORLD_SIZE=2 {}", master("127.0.0.40"));
    let ranks = [doctor(&all).vars("RANK=0"), doctor_elsewhere(&all)?.vars("RANK=1")];
    let out = all_succeed(ranks.map(Job::spawn).into());
    out.assert_prints_all(&["mpi       in use", "MPICH", "elsewhere: rank 1", "passed on 2 ranks"]);
    Ok(())
}

fn plain_srun_can_force_mpi() -> Result<(), Skip> {
    need_mpich()?;
    let step =
        format!("SLURM_JOB_ID={} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2", std::process::id());
    let all = format!("COMM_BACKEND=mpi {step} {}", master("127.0.0.42"));
    let out = all_succeed(start(2, |rank| doctor(&format!("{all} SLURM_PROCID={rank}"))));
    out.assert_prints_all(&["srun", "mpi       in use", "passed on 2 ranks"]);
    Ok(())
}

fn a_sample_of_the_suite_passes_on_mpi() -> Result<(), Skip> {
    let sample = ["--shard=0/64", "--exclude=long/"];
    let suite = |_| Job::command(env!("CARGO_BIN_EXE_conformance")).args(sample);
    all_succeed(start_three("127.0.0.43", suite)?).assert_prints_all(&["on mpi", " 0 failed"]);
    Ok(())
}

fn children_get_the_variables_from_before_mpi() -> Result<(), Skip> {
    let job = |_| program("spawn-env").vars("PMI_FD=1000 PMI_SPAWNED=1");
    let out = all_succeed(start_three("127.0.0.44", job)?);
    let mut seen: Vec<_> = out.stdout.lines().filter(|line| line.starts_with("PMI")).collect();
    seen.sort_unstable();
    assert_eq!(seen, ["PMI_FD=1000", "PMI_SPAWNED=1"], "{out}");
    Ok(())
}

fn a_process_connects_on_mpi_once() -> Result<(), Skip> {
    need_mpich()?;
    let store = comm_api::Rendezvous::listen("127.0.0.1:0").unwrap();
    let all = format!("COMM_MPI_MACHINES=0,1,0 STORE={}", store.address());
    all_succeed(start(3, |rank| program("connect-on-mpi").vars(&format!("{all} GUEST={rank}"))));
    Ok(())
}

/// The long calls are in the middle of transfers that MPI cannot cancel.
fn mpi_ranks_outlive_a_killed_one() -> Result<(), Skip> {
    for (args, victim, status) in
        [("", 0, 1), ("--elements 1000000 --succeed", 1, 0), ("--elements 1000000 --ring", 2, 1)]
    {
        let mut ranks = start_three("127.0.0.45", |_| until_failure(args))?;
        ranks.iter().for_each(|rank| _ = rank.lines(1));
        let killed = ranks.remove(victim);
        killed.signal(Signal::KILL);
        for out in ranks.into_iter().map(Running::wait) {
            out.assert_prints_all(&["with PeerLost", &format!("rank {victim}"), "was killed"]);
            assert_eq!(out.code(), Some(status), "{out}");
        }
    }
    Ok(())
}

fn an_absent_mpi_rank_is_named() -> Result<(), Skip> {
    let mut ranks = start_three("127.0.0.46", |_| until_failure("--absent 1 --timeout 2"))?;
    let _absent = ranks.remove(1);
    for rank in ranks {
        rank.wait().assert_error(&["rank 1 has not arrived (it is not waiting in any call)"]);
    }
    Ok(())
}

fn a_rank_whose_mpi_cannot_start_is_named() -> Result<(), Skip> {
    let job = |rank| until_failure("").vars(if rank == 1 { "UCX_TLS=none" } else { "" });
    let mut ranks = start_three("127.0.0.47", job)?;
    ranks.remove(1).wait().assert_failure();
    for rank in ranks {
        rank.wait().assert_error(&["PeerLost", "lost rank 1"]);
    }
    Ok(())
}
