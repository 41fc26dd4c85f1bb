//! `commctl run`: starts a job's ranks on this machine, and sees them to their end.

mod children;
mod cluster;
mod environment;
mod front;
mod layout;
mod process;
mod relay;
mod signals;
mod supervisor;

use std::ffi::OsString;
use std::io;
use std::process::ExitCode;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use clap::value_parser;
use comm_api::Launcher;
use rustix::io::Errno;

use cluster::Cluster;
use layout::Layout;
use supervisor::Supervisor;

/// More ranks than this on one machine is a typing error, and would be a fork bomb.
const MAX_RANKS: u16 = 4096;
const DEFAULT_GRACE: &str = "2";

#[derive(clap::Args, Default)]
pub struct Args {
    /// How many ranks to start on this machine [default: Kubeflow's PET_NPROC_PER_NODE]
    #[arg(short = 'n', long, value_name = "N", value_parser = rank_count())]
    #[arg(visible_alias = "nproc-per-node", alias = "nproc_per_node")]
    ranks: Option<u16>,
    /// How many machines the job has. Each runs this command [default: srun's or Kubeflow's, or 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    nnodes: Option<u16>,
    /// This machine's number, from 0 [default: srun's or Kubeflow's, or 0]
    #[arg(long, alias = "node_rank", value_name = "INDEX")]
    node_rank: Option<u16>,
    /// The name or address of machine 0 [default: srun's or Kubeflow's]
    #[arg(long, alias = "master_addr", value_name = "HOST")]
    master_addr: Option<String>,
    /// A free port on machine 0 [default: srun's or Kubeflow's, or 29500, or on one machine any]
    #[arg(long, alias = "master_port", value_name = "PORT")]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    master_port: Option<u16>,
    /// Start all ranks of all machines again after a failure, up to this many times
    #[arg(long, alias = "max_restarts", value_name = "N", default_value = "0")]
    max_restarts: u32,
    /// Start each line of output with its rank
    #[arg(long)]
    prefix: bool,
    /// Seconds that ranks get to end by themselves, after a failure and again after a signal
    #[arg(long, value_name = "SECONDS", default_value = DEFAULT_GRACE, value_parser = seconds)]
    grace: Duration,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The parser of every `-n`.
pub fn rank_count() -> clap::builder::RangedI64ValueParser<u16> {
    value_parser!(u16).range(1..=i64::from(MAX_RANKS))
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let layout = Layout::new(args)?;
    let cluster = Cluster::new(args, &layout)?;
    // A shell may have left this process children, as with `> >(tee log)`. In that case it adopts
    // no orphans, since it could not tell theirs from the job's.
    let adopts = !children::exist() && children::adopt_orphans();
    let (reader, writer) = io::pipe().map_err(with_limit)?;
    let code = match process::fork().map_err(with_limit).context("cannot start a process")? {
        Some(supervisor) => {
            drop(reader);
            front::wait(supervisor, writer, adopts)?
        }
        None => {
            drop(writer);
            Supervisor::new(args, &layout, cluster, reader)?.run()
        }
    };
    Ok(code.into())
}

fn spawn_thread<T: Send + 'static>(
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    thread::Builder::new().spawn(body).map_err(with_limit).context("cannot start a thread")
}

/// Names the limit behind a failure to make a process, a thread or a pipe.
fn with_limit(error: io::Error) -> Error {
    match Errno::from_io_error(&error) {
        Some(Errno::AGAIN) => {
            anyhow!("{error}; raise the limit on processes and threads (ulimit -u)")
        }
        Some(Errno::MFILE) => anyhow!("{error}; raise the limit on open files (ulimit -n)"),
        _ => error.into(),
    }
}

/// Returns true if a command with this `-n` must start its own ranks, and false if it joins the job
/// of its `launcher`. Fails if the launcher has started a different number of ranks.
pub fn needs_own_ranks(ranks: u16, launcher: &Launcher) -> Result<bool> {
    let size = launcher.place.size;
    if usize::from(ranks) == size {
        return Ok(false);
    }
    let name = launcher.name;
    ensure!(size == 1, "-n is {ranks}, but {name} started {size} ranks; leave -n out to join them");
    Ok(true)
}

/// Starts `ranks` copies of this `commctl` command, as one job.
pub fn this_command_as_ranks(ranks: u16) -> Result<ExitCode> {
    let program = std::env::current_exe().context("cannot find commctl's own file")?;
    let command = std::iter::once(program.into()).chain(std::env::args_os().skip(1)).collect();
    let grace = seconds(DEFAULT_GRACE)?;
    main(&Args { ranks: Some(ranks), nnodes: Some(1), grace, command, ..Args::default() })
}
