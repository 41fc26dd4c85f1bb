//! Signals to a job that waits: those that end it, the one that asks it, and those that are the program's.

use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{fs, thread};

use comm_api::Result;
use comm_api::prelude::*;
use comm_tests::harness::job::{Job, Launcher, Running};
use comm_tests::harness::trials::{Skip, Trial, need};
use comm_tests::harness::{HAS_MPI, eventually, within};
use rustix::process::Signal;

use crate::programs::program;
use crate::ranks::{all_succeed, hello, job_id, master, start};

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        each_waiting_rank_reports_and_writes_its_trace,
        ranks_under_mpirun_report_too,
        a_rank_that_waits_in_init_reports_and_dies_of_the_signal,
        a_running_job_can_be_asked_and_goes_on,
        a_handler_of_the_programs_is_left_alone,
        a_handler_that_chains_to_ours_is_left_alone,
        an_ignored_signal_stays_ignored,
        a_rank_that_cannot_report_still_dies,
    ]
}

/// Whether a process has a handler for `signal`.
fn catches(pid: &str, signal: Signal) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
    u64::from_str_radix(mask.trim(), 16).unwrap() >> (signal.as_raw() - 1) & 1 == 1
}

/// Waits until the process is in a call that has stalled.
fn await_stall(pid: &str) {
    let limit = Duration::from_secs(20);
    let stalled = within(limit, || catches(pid, Signal::URG).then_some(()));
    assert!(stalled.is_some(), "process {pid} does not listen for signals");
}

/// Starts [`hang`] on four ranks, and returns once three of them wait.
fn hung_job(launcher: Launcher, variables: &str, dir: &tempfile::TempDir) -> Running {
    let job = program("hang")
        .vars(variables)
        .env("COMM_TRACE_DIR", dir.path())
        .under(launcher, 4)
        .spawn();
    for pid in job.lines(3) {
        await_stall(&pid);
    }
    job
}

/// Rank 3 makes no call until there is a file `go` among the traces, and the others wait for it.
pub fn hang() -> Result<()> {
    let world = comm_api::init()?.with_warn_after(None);
    let pair = world.split(Some(usize::from(matches!(world.rank(), 0 | 3))), 0)?.unwrap();
    let go = std::path::Path::new(&std::env::var_os("COMM_TRACE_DIR").unwrap()).join("go");
    let await_go = || eventually("the file", || go.exists().then_some(()));
    if world.rank() == 3 {
        await_go();
        pair.labeled("step").barrier()?;
        world.send(&1u8, 1)?;
        return world.send(&2u8, 2);
    }
    // An earlier call may have stalled too, so the test looks for this one only from now on.
    println!("{}", std::process::id());
    match world.rank() {
        0 => pair.labeled("step").barrier(),
        1 => world.recv(&mut 0u8, 3),
        _ => {
            // As in an async program, no thread waits for this message.
            let started = world.start_recv(vec![0u8], 3);
            await_go();
            started.wait().map(drop)
        }
    }
}

fn assert_reports(stderr: &str, cause: &str) {
    for (call, rank, missing) in
        [("barrier \"step\"", 0, 1), ("recv from rank 3", 1, 3), ("recv from rank 3", 2, 3)]
    {
        let begins = format!("comm: {cause}: {call} has waited ");
        let names = format!(" s on rank {rank}: rank {missing} has not arrived");
        let is_report = |line: &str| line.starts_with(&begins) && line.contains(&names);
        assert!(stderr.lines().any(is_report), "no {begins:?} with {names:?} in:\n{stderr}");
    }
}

fn each_waiting_rank_reports_and_writes_its_trace() {
    for (signal, name) in [(Signal::INT, "SIGINT"), (Signal::TERM, "SIGTERM")] {
        let dir = tempfile::tempdir().unwrap();
        let job = hung_job(Launcher::Commctl, "", &dir);
        job.signal(signal);
        let out = job.wait();
        assert_eq!(out.code(), Some(128 + signal.as_raw()), "{out}");
        assert_reports(&out.stderr, &format!("interrupted by {name}"));
        let trace = Job::commctl("trace").arg(dir.path()).run();
        trace.assert_prints_all(&["3 of 4 ranks", "(written on interrupt)", "Held up by rank 3"]);
        assert!(!trace.stdout.contains("stale"), "{trace}");
    }
}

/// Once one rank has died, the launcher kills the rest. Between machines, a report needs an answer from that rank.
fn ranks_under_mpirun_report_too() -> std::result::Result<(), Skip> {
    need(HAS_MPI, "this build has no MPI")?;
    let dir = tempfile::tempdir().unwrap();
    let job = hung_job(Launcher::mpi().installed()?, "COMM_MPI_SHM=0", &dir);
    job.signal(Signal::TERM);
    assert_reports(&job.wait().stderr, "interrupted by SIGTERM");
    let trace = Job::commctl("trace").arg(dir.path()).run();
    trace.assert_prints_all(&["3 of 4 ranks", "Held up by rank 3"]);
    Ok(())
}

fn a_rank_that_waits_in_init_reports_and_dies_of_the_signal() {
    for meeting in [job_id("interrupted"), master("127.0.0.56")] {
        let rank = hello(&format!("RANK=0 WORLD_SIZE=3 {meeting}")).spawn();
        await_stall(&rank.id().to_string());
        rank.signal(Signal::TERM);
        let out = rank.wait();
        out.assert_prints_all(&["interrupted by SIGTERM: init", "ranks 1-2 have not arrived"]);
        assert_eq!(out.status.unwrap().signal(), Some(libc::SIGTERM), "{out}");
    }
}

fn a_running_job_can_be_asked_and_goes_on() {
    let dir = tempfile::tempdir().unwrap();
    let job = hung_job(Launcher::Commctl, "", &dir);
    for times in [1, 2] {
        job.signal(Signal::URG);
        let answers = || job.stderr().matches("comm: asked by SIGURG").count();
        eventually("the answers", || (answers() == 3 * times).then_some(()));
    }
    assert_reports(&job.stderr(), "asked by SIGURG");
    let trace = Job::commctl("trace").arg(dir.path()).run();
    trace.assert_prints_all(&["(written on request)", "Held up by rank 3"]);
    fs::write(dir.path().join("go"), "").unwrap();
    job.wait().assert_success();
}

static HANDLED: AtomicBool = AtomicBool::new(false);

extern "C" fn note_signal(_: libc::c_int) {
    HANDLED.store(true, SeqCst);
}

/// Handles `SIGTERM`, and returns the disposition that it had.
fn handle_sigterm() -> libc::sighandler_t {
    // SAFETY: the handler only stores to an atomic.
    unsafe { libc::signal(libc::SIGTERM, note_signal as *const () as libc::sighandler_t) }
}

/// Waits in a call for a rank that comes only some time after `meanwhile` has returned.
fn wait_during(meanwhile: impl Fn() + Sync) -> Result<()> {
    comm_api::launch(2, |world| {
        if world.rank() == 1 {
            await_stall("self");
            meanwhile();
            thread::sleep(Duration::from_millis(300));
        }
        world.barrier()
    })?;
    assert!(!catches("self", Signal::URG) && !catches("self", Signal::INT));
    Ok(())
}

fn raise_sigterm() {
    rustix::process::kill_process(rustix::process::getpid(), Signal::TERM).unwrap();
}

fn a_handler_of_the_programs_is_left_alone() {
    assert_eq!(program("own-handler").run().assert_success().stderr, "");
}

pub fn own_handler() -> Result<()> {
    comm_api::init()?.barrier()?;
    assert_eq!(handle_sigterm(), libc::SIG_DFL);
    wait_during(raise_sigterm)?;
    assert!(HANDLED.load(SeqCst) && catches("self", Signal::TERM));
    Ok(())
}

fn a_handler_that_chains_to_ours_is_left_alone() {
    assert_eq!(program("chained-handler").run().assert_success().stderr, "");
}

/// Does as tokio's handler does, if it is installed while a call waits.
pub fn chained_handler() -> Result<()> {
    wait_during(|| {
        let previous =
            eventually("a handler", || catches("self", Signal::TERM).then(handle_sigterm));
        raise_sigterm();
        // SAFETY: the library's handler has this type, and stays loaded.
        let previous: extern "C" fn(libc::c_int) = unsafe { std::mem::transmute(previous) };
        previous(libc::SIGTERM);
    })?;
    assert!(HANDLED.load(SeqCst) && catches("self", Signal::TERM));
    Ok(())
}

fn an_ignored_signal_stays_ignored() {
    let job = job_id("ignored");
    let rank = |rank| {
        let ignoring = Job::shell("trap '' TERM; exec \"$@\"").arg("sh");
        hello(&format!("RANK={rank} WORLD_SIZE=2 {job}")).inside(ignoring)
    };
    let mut ranks = start(1, rank);
    await_stall(&ranks[0].id().to_string());
    ranks[0].signal(Signal::TERM);
    thread::sleep(Duration::from_millis(300));
    ranks.push(rank(1).spawn());
    all_succeed(ranks);
}

fn a_rank_that_cannot_report_still_dies() {
    let out = program("stuck-report").limit(Duration::from_secs(30)).run();
    assert_eq!(out.status.and_then(|status| status.signal()), Some(libc::SIGKILL), "{out}");
}

pub fn stuck_report() -> Result<()> {
    wait_during(|| {
        eventually("a handler", || catches("self", Signal::TERM).then_some(()));
        let _stderr = std::io::stderr().lock();
        raise_sigterm();
        thread::sleep(Duration::from_secs(1000));
    })
}
