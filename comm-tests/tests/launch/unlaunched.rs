//! UCX, which serves jobs that have no MPI launcher, over TCP on loopback. `hosts` has several machines.

use comm_tests::harness::job::{Job, Running};
use comm_tests::harness::trials::{Skip, Trial, need};
use rustix::process::Signal;

use crate::programs::program;
use crate::ranks::{all_succeed, doctor, doctor_elsewhere, master, start};

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        two_machines_fall_back_to_ucx,
        plain_srun_can_force_ucx,
        mpi_is_refused_with_no_mpi_launcher,
        ucx_is_not_loaded_where_another_backend_serves,
        a_missing_or_wrong_ucx_is_a_reason_that_says_what_to_do,
        ucx_leaves_signals_hooks_and_variables_alone,
        ucx_ranks_outlive_a_killed_one,
        an_absent_ucx_rank_is_named,
        a_rank_whose_ucx_cannot_start_is_named,
        a_rank_that_dies_while_memory_is_joined_is_lost,
    ]
}

/// Skips the test unless the library finds a UCX.
pub fn need_ucx() -> Result<(), Skip> {
    let out = doctor("COMM_BACKEND=ucx").run();
    need(!out.stdout.contains("install UCX"), "UCX is not installed")
}

/// Three ranks, of which the first and the last share memory.
fn start_three(host: &str, job: impl Fn(usize) -> Job) -> Result<Vec<Running>, Skip> {
    need_ucx()?;
    let all = format!("COMM_BACKEND=ucx COMM_MPI_MACHINES=0,1,0 {}", master(host));
    let common = || Job::command("env").vars(&all).env("WORLD_SIZE", "3");
    Ok(start(3, |rank| job(rank).inside(common()).env("RANK", rank.to_string())))
}

pub fn until_failure(args: &str) -> Job {
    Job::command(env!("CARGO_BIN_EXE_until-failure")).args(args.split_whitespace())
}

/// They are containers on one host, with user namespaces of their own.
fn two_machines_fall_back_to_ucx() -> Result<(), Skip> {
    need_ucx()?;
    let all = format!("WORLD_SIZE=2 {}", master("127.0.0.40"));
    let ranks = [doctor(&all).vars("RANK=0"), doctor_elsewhere(&all)?.vars("RANK=1")];
    let out = all_succeed(ranks.map(Job::spawn).into());
    out.assert_prints_all(&[
        "ucx       in use",
        "UCX 1.",
        "elsewhere: rank 1",
        "passed on 2 ranks",
    ]);
    Ok(())
}

fn plain_srun_can_force_ucx() -> Result<(), Skip> {
    need_ucx()?;
    let step =
        format!("SLURM_JOB_ID={} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2", std::process::id());
    let all = format!("COMM_BACKEND=ucx {step} {}", master("127.0.0.42"));
    let out = all_succeed(start(2, |rank| doctor(&format!("{all} SLURM_PROCID={rank}"))));
    out.assert_prints_all(&["srun", "ucx       in use", "passed on 2 ranks"]);
    Ok(())
}

fn mpi_is_refused_with_no_mpi_launcher() {
    let all = format!("COMM_BACKEND=mpi WORLD_SIZE=2 {}", master("127.0.0.43"));
    for rank in start(2, |rank| until_failure("").vars(&format!("{all} RANK={rank}"))) {
        rank.wait().assert_error(&["Unsupported", "use mpirun or, between machines, ucx"]);
    }
}

fn ucx_is_not_loaded_where_another_backend_serves() {
    let out = program("ucx-unloaded").env("COMM_UCX_LIB", "/no/such/libucp.so").run();
    out.assert_success().assert_prints("it is loaded only if no other backend can serve");
}

fn a_missing_or_wrong_ucx_is_a_reason_that_says_what_to_do() {
    let with = |library: &str| doctor("COMM_BACKEND=ucx").env("COMM_UCX_LIB", library).run();
    let advice = "COMM_UCX_LIB must name UCX 1.12 or later";
    with("/no/such/libucp.so").assert_error(&[advice, "/no/such/libucp.so", "No such file"]);
    with("libm.so.6").assert_error(&[advice, "libm.so.6 has no ucp_get_version"]);
}

fn ucx_leaves_signals_hooks_and_variables_alone() -> Result<(), Skip> {
    all_succeed(start_three("127.0.0.44", |_| program("ucx-footprint"))?);
    Ok(())
}

/// The long calls are in the middle of transfers that UCX cannot cancel.
fn ucx_ranks_outlive_a_killed_one() -> Result<(), Skip> {
    for (args, victim, status) in
        [("", 0, 1), ("--elements 1000000 --succeed", 1, 0), ("--elements 1000000 --ring", 2, 1)]
    {
        let mut ranks = start_three("127.0.0.45", |_| until_failure(args))?;
        for rank in &ranks {
            rank.lines(1);
        }
        let killed = ranks.remove(victim);
        killed.signal(Signal::KILL);
        for out in ranks.into_iter().map(Running::wait) {
            out.assert_prints_all(&[&format!("with PeerLost [{victim}]"), "was killed"]);
            assert_eq!(out.code(), Some(status), "{out}");
        }
    }
    Ok(())
}

fn an_absent_ucx_rank_is_named() -> Result<(), Skip> {
    let mut ranks = start_three("127.0.0.46", |_| until_failure("--absent 1 --timeout 2"))?;
    let _absent = ranks.remove(1);
    for rank in ranks {
        rank.wait().assert_error(&["rank 1 has not arrived (it is not waiting in any call)"]);
    }
    Ok(())
}

/// The user's variable wins over the library's own setting.
fn a_rank_whose_ucx_cannot_start_is_named() -> Result<(), Skip> {
    let job = |rank| until_failure("").vars(if rank == 1 { "UCX_TLS=none" } else { "" });
    let mut ranks = start_three("127.0.0.47", job)?;
    ranks.remove(1).wait().assert_error(&["ucp_init failed"]);
    for rank in ranks {
        rank.wait().assert_error(&["PeerLost", "lost rank 1", "ucp_init failed"]);
    }
    Ok(())
}

/// The victim dies at the first system call that only joining makes: the first rank on its machine makes
/// the memory, and any other is handed it.
fn a_rank_that_dies_while_memory_is_joined_is_lost() -> Result<(), Skip> {
    need_ucx()?;
    let on_two_machines = "COMM_BACKEND=ucx COMM_MPI_MACHINES=0,0,1,1";
    for (layout, victim) in [(on_two_machines, 2), (on_two_machines, 3), ("", 0), ("", 2)] {
        let store = comm_api::Rendezvous::listen("127.0.0.1:0").unwrap();
        let all = format!("{layout} SIZE=4 VICTIM={victim} STORE={}", store.address());
        let mut ranks = start(4, |rank| program("ucx-join").vars(&format!("{all} GUEST={rank}")));
        ranks.remove(victim).wait().assert_failure();
        all_succeed(ranks);
    }
    Ok(())
}
