//! Ranks that are confined as a container confines them, by real namespaces and filters.

use std::time::Duration;

use comm_tests::harness::job::{Job, Launcher};
use comm_tests::harness::trials::{Skip, Trial, need};
use comm_tests::harness::{HAS_MPI, is_full, shard_argument};

use crate::programs::{HELLO, program};
use crate::ranks::{doctor, doctor_elsewhere, hello, job_id, master};

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        a_small_dev_shm_and_no_network_are_enough,
        ranks_on_two_machines_are_told_what_they_need,
        forbidden_cross_process_reads_are_no_obstacle,
        main_jobs_under_commctl_run,
        main_jobs_under_mpirun,
        main_jobs_in_pid_namespaces_under_commctl_run,
        main_jobs_in_pid_namespaces_under_mpirun,
        #[cfg(not(any(feature = "mpi", feature = "mpi-dynamic")))]
        two_mpich_jobs_in_pid_namespaces_stay_apart,
        ranks_meet_from_pid_user_and_uts_namespaces_of_their_own,
        a_network_namespace_of_its_own_is_named,
        host_names_that_get_into_master_addr_are_named,
        another_user_is_named,
        a_rank_with_no_descriptor_left_says_so_at_once,
    ]
}

fn a_small_dev_shm_and_no_network_are_enough() -> Result<(), Skip> {
    let script = "mount -t tmpfs -o size=64m tmpfs /dev/shm; $COMMCTL doctor
        $COMMCTL bench -n 3 --op all_reduce,all_gather --shape 6291456x3 --iters 1
        echo left: $(ls /dev/shm).";
    let out = Job::shell(script).unshared("--mount --net")?.run();
    out.assert_success().assert_prints_all(&["/dev/shm: 64.00 MiB", "75497472", "left: ."]);
    Ok(())
}

fn ranks_on_two_machines_are_told_what_they_need() -> Result<(), Skip> {
    let master = master("127.0.0.5");
    let variables = |rank| format!("RANK={rank} WORLD_SIZE=2 COMM_UCX_LIB=/no/libucp.so {master}");
    let advice = if HAS_MPI { "COMM_UCX_LIB must name UCX" } else { "turn on the `ucx`" };
    for job in [doctor(&variables(0)), doctor_elsewhere(&variables(1))?].map(Job::spawn) {
        let apart = "rank 1 does not share rank 0's machine";
        job.wait().assert_error(&["no backend can serve", apart, advice]);
    }
    Ok(())
}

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
        Job::commctl("bench -n 3 --shape 3x1048576 --iters 1").run()
    });
    assert_eq!(confined.join().unwrap().assert_success().stdout.matches(" ok\n").count(), 9);
}

/// As Docker's: the rank is process 1, and `/proc` shows no other.
const OWN_PIDS: &str = "--pid --fork --mount-proc --kill-child";

/// Runs the README's program and the conformance suite, sampled unless `COMM_TEST_FULL=1`.
fn main_jobs_pass(launcher: Launcher, namespaces: Option<&str>) -> Result<(), Skip> {
    let run = |program: Job| {
        let rank = match namespaces {
            Some(options) => program.unshared(options)?,
            None => program,
        };
        // The harness leaves each MPI only a transport that does not cross PID namespaces.
        let transports = namespaces.map_or("", |_| "OMPI_MCA_btl=self,vader,tcp UCX_TLS=self,sysv");
        let job = rank.under(launcher.installed()?, 3).vars(transports);
        Ok(job.limit(Duration::from_secs(if is_full() { 3600 } else { 120 })).run())
    };
    let backend = if HAS_MPI && launcher != Launcher::Commctl { "mpi" } else { "local" };
    run(hello(""))?.assert_success().assert_prints(&format!("rank 2 of 3 on {backend}: mean 1"));
    let shard = shard_argument(&format!("{launcher:?} in {namespaces:?}"), 16);
    let sample = ["--exclude=long/", &shard].into_iter().filter(|_| !is_full());
    let out = run(Job::command(env!("CARGO_BIN_EXE_conformance")).args(sample))?;
    out.assert_success().assert_prints_all(&[&format!("3 ranks on {backend}"), " 0 failed"]);
    Ok(())
}

fn main_jobs_under_commctl_run() -> Result<(), Skip> {
    main_jobs_pass(Launcher::Commctl, None)
}

fn main_jobs_under_mpirun() -> Result<(), Skip> {
    main_jobs_pass(Launcher::mpi(), None)
}

fn main_jobs_in_pid_namespaces_under_commctl_run() -> Result<(), Skip> {
    main_jobs_pass(Launcher::Commctl, Some(OWN_PIDS))
}

fn main_jobs_in_pid_namespaces_under_mpirun() -> Result<(), Skip> {
    main_jobs_pass(Launcher::mpi(), Some(OWN_PIDS))
}

/// Without MPI, only its proxy process tells one job of MPICH's from another.
#[cfg(not(any(feature = "mpi", feature = "mpi-dynamic")))]
fn two_mpich_jobs_in_pid_namespaces_stay_apart() -> Result<(), Skip> {
    let mut jobs = Vec::new();
    for (options, ranks) in [(OWN_PIDS, 2), (OWN_PIDS, 3), ("--pid --fork", 2), ("--pid --fork", 3)]
    {
        let late = Job::shell("[ $PMI_RANK != 1 ] || sleep 0.5; \"$@\"; exit $?").arg("sh");
        let rank = hello("COMM_TIMEOUT=20").unshared(options)?.inside(late);
        jobs.push((rank.under(Launcher::Mpich.installed()?, ranks).spawn(), ranks));
    }
    for (job, ranks) in jobs {
        job.wait().assert_success().assert_prints(&format!("rank 1 of {ranks} on local"));
    }
    Ok(())
}

/// Three ranks under `commctl run`, each of which runs the README's program through `wrapper`.
fn wrapped(wrapper: &str) -> Result<Job, Skip> {
    let script = Job::shell(&format!("exec {wrapper} $0")).arg(HELLO).vars("COMM_TIMEOUT=10");
    // One user namespace around all lets a test that is not root make the others.
    script.inside(Job::commctl("run -n 3 --grace 30 --")).unshared("")
}

fn ranks_meet_from_pid_user_and_uts_namespaces_of_their_own() -> Result<(), Skip> {
    for wrapper in [
        "unshare --pid --fork",
        "unshare --map-user=$((RANK + 100))",
        "unshare --uts sh -c 'hostname host-$RANK; exec $0'",
        "unshare -r --pid --fork --mount-proc --ipc --uts sh -c 'hostname host-$RANK; $0'",
    ] {
        wrapped(wrapper)?.run().assert_success().assert_prints("rank 2 of 3 on local");
    }
    Ok(())
}

fn a_network_namespace_of_its_own_is_named() -> Result<(), Skip> {
    let out = wrapped("unshare --net")?.vars("COMM_TIMEOUT=0.5").run();
    out.assert_error(&["Timeout: ", "rank 0 has not arrived"]);
    assert_eq!(
        out.stderr.matches("this rank has a network namespace of its own").count(),
        3,
        "{out}"
    );
    // With its ancestors hidden, a rank can only say what to compare.
    let out = wrapped(&format!("unshare --net {OWN_PIDS}"))?.vars("COMM_TIMEOUT=0.5").run();
    out.assert_error(&["must share a network namespace", "this rank has net:["]);
    Ok(())
}

fn host_names_that_get_into_master_addr_are_named() -> Result<(), Skip> {
    let job = format!("WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 COMM_TIMEOUT=0.5 {}", master("127.0.0.1"));
    let script = "hostname host-$RANK; MASTER_ADDR=$(hostname) exec $0";
    let rank =
        |rank| Job::shell(script).arg(HELLO).vars(&format!("{job} RANK={rank}")).unshared("--uts");
    for (rank, job) in [rank(0)?, rank(1)?].map(Job::spawn).into_iter().enumerate() {
        job.wait().assert_error(&["must agree on", &format!("MASTER_ADDR=host-{rank}")]);
    }
    Ok(())
}

fn another_user_is_named() -> Result<(), Skip> {
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    need(rustix::process::geteuid().is_root() && map.contains("4294967295"), "it needs root")?;
    let job = format!("WORLD_SIZE=2 {}", job_id("another-user"));
    let _first = hello(&job).vars("RANK=0").spawn();
    let out = program("another-user").vars(&job).vars("RANK=1 COMM_TIMEOUT=3").run();
    out.assert_error(&["rank 0 has not arrived", "runs as another user"]);
    Ok(())
}

fn a_rank_with_no_descriptor_left_says_so_at_once() {
    let shared_memory = job_id("descriptors");
    let _first = hello(&format!("RANK=0 WORLD_SIZE=2 {shared_memory}")).spawn();
    for (name, endpoint) in [
        ("one-descriptor", &shared_memory),
        ("no-descriptor", &shared_memory),
        ("no-descriptor", &master("127.0.0.14")),
    ] {
        let out =
            program(name).vars(&format!("RANK=1 WORLD_SIZE=2 COMM_TIMEOUT=10 {endpoint}")).run();
        out.assert_error(&["Launch: ", "Too many open files", "`ulimit -n`"]);
    }
}
