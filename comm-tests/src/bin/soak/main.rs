//! The soak: a long job of mixed operations, one that makes and drops groups, and then many short jobs
//! in which a rank is killed.
//!
//! `scripts/soak` builds and runs it. The jobs' ranks are this same program.

mod cycles;
mod endurance;
mod holdings;
mod kills;
mod remains;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use comm_tests::harness::job::Job;
use comm_tests::harness::path::Path;
use comm_tests::soak::{PLANTED, Program};

/// Checks that a long job stays right and flat, and that a killed rank never hangs the others.
#[derive(Parser)]
#[command(args_override_self = true)]
struct Options {
    /// local, mpi-shm, mpi-alone or mpi-machines
    #[arg(long, default_value = "local", value_parser = path)]
    path: Path,
    /// The ranks in each job
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(2..))]
    ranks: u16,
    /// The calls that each rank of the long job makes
    #[arg(long, default_value_t = 1_000_000)]
    operations: u64,
    /// The groups that the second job makes and drops, under `ulimit -f` and with 32,767 MPI tags
    #[arg(long, default_value_t = 0)]
    cycles: u64,
    /// The jobs in which a rank is killed
    #[arg(long, default_value_t = 200)]
    kills: u64,
    /// Decides the operations, and who is killed when
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[command(subcommand)]
    role: Option<Role>,
}

/// What a rank of one of the jobs does.
#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Endure { folder: PathBuf, seed: u64, operations: u64 },
    #[command(hide = true)]
    Cycle { folder: PathBuf, seed: u64, cycles: u64 },
    #[command(hide = true)]
    AwaitKill { folder: PathBuf, seed: u64 },
}

type Verdict = Result<(), Box<dyn std::error::Error>>;

fn path(name: &str) -> Result<Path, String> {
    match Path::named(name).filter(|path| Path::PROCESSES.contains(path)) {
        Some(path) if path.needs_a_library() && !comm_tests::harness::HAS_MPI => {
            Err("this program was built without MPI".into())
        }
        path => path.ok_or_else(|| "there is no such path".into()),
    }
}

impl Options {
    fn job(&self, role: &str, folder: &std::path::Path, seed: u64) -> std::io::Result<Job> {
        let job =
            Program::prepare(self.path.job(self.ranks.into(), std::env::current_exe()?), self.path);
        // Otherwise Open MPI's launcher waits a second before it kills a dead rank's peers.
        let job = job.env("OMPI_MCA_odls_base_sigkill_timeout", "0");
        // A hang shows as a timeout that names its cause.
        Ok(job.args([role]).args([folder]).args([seed.to_string()]).env("COMM_TIMEOUT", "60"))
    }

    /// Runs a job that must succeed, warn of nothing but planted stalls and unreceived messages, and leave nothing.
    fn run_long(&self, job: Job, folder: &std::path::Path) -> Verdict {
        // With a fixed threshold glibc gives freed memory back, where it would keep megabytes per thread.
        let outcome = job.env("MALLOC_MMAP_THRESHOLD_", "131072").run();
        let is_warning = |line: &str| {
            line.contains("comm: ") && !line.contains(PLANTED) && !line.contains("never received")
        };
        if outcome.code() != Some(0) || outcome.stderr.lines().any(is_warning) {
            return Err(outcome.to_string().into());
        }
        print!("{}", outcome.stdout);
        remains::check_gone(&remains::registered(folder, self.ranks).ok_or("a rank did not run")?)?;
        println!("no wrong result and nothing left over, in {:.0?}", outcome.elapsed);
        Ok(())
    }
}

fn main() -> ExitCode {
    let options = Options::parse();
    let verdict = match &options.role {
        Some(Role::Endure { folder, seed, operations }) => {
            endurance::play(folder, *seed, *operations)
        }
        Some(Role::Cycle { folder, seed, cycles }) => cycles::play(folder, *seed, *cycles),
        Some(Role::AwaitKill { folder, seed }) => kills::play(folder, *seed),
        None => [endurance::run, cycles::run, kills::run].iter().try_for_each(|run| run(&options)),
    };
    verdict.map_or_else(
        |cause| {
            eprintln!("soak: {cause}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
