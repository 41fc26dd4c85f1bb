//! `commctl run`: starts a job's ranks on this machine, and sees them to their end.

mod children;
mod environment;
mod front;
mod process;
mod relay;
mod signals;
mod supervisor;

use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::process::ExitCode;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use clap::value_parser;
use rustix::io::Errno;

use supervisor::Supervisor;

/// More ranks than this on one machine is a typing error, and would be a fork bomb.
const MAX_RANKS: i64 = 4096;
const DEFAULT_GRACE: &str = "2";

#[derive(clap::Args, Default)]
pub struct Args {
    /// How many ranks to start on this machine
    #[arg(short = 'n', long, value_name = "N", value_parser = rank_count())]
    #[arg(visible_alias = "nproc-per-node", alias = "nproc_per_node")]
    ranks: u16,
    /// How many machines the job has. Each runs this command, with its own --node-rank
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u16).range(1..))]
    nnodes: u16,
    /// This machine's number, from 0
    #[arg(long, alias = "node_rank", value_name = "INDEX", default_value = "0")]
    node_rank: u16,
    /// The name or address of machine 0
    #[arg(long, alias = "master_addr", value_name = "HOST")]
    master_addr: Option<String>,
    /// A free port on machine 0 [default: 29500, or on one machine any]
    #[arg(long, alias = "master_port", value_name = "PORT")]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    master_port: Option<u16>,
    /// Start all ranks again after a failure, up to this many times. For one machine only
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

impl Args {
    fn check(&self) -> Result<()> {
        let Self { nnodes, node_rank, .. } = *self;
        ensure!(
            node_rank < nnodes,
            "--node-rank is {node_rank}, but must be below --nnodes {nnodes}"
        );
        if nnodes > 1 {
            let has_host = self.master_addr.as_ref().is_some_and(|host| !host.trim().is_empty());
            ensure!(has_host, "--nnodes {nnodes} needs --master-addr, the host of --node-rank 0");
            ensure!(
                self.max_restarts == 0,
                "--max-restarts is for one machine; across machines, have torchrun or the scheduler \
                 restart the job"
            );
        }
        Ok(())
    }

    /// The ranks of the job that run on this machine.
    fn own_ranks(&self) -> Range<usize> {
        let first = usize::from(self.node_rank) * usize::from(self.ranks);
        first..first + usize::from(self.ranks)
    }
}

/// The parser of every `-n`.
pub fn rank_count() -> clap::builder::RangedI64ValueParser<u16> {
    value_parser!(u16).range(1..=MAX_RANKS)
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

pub fn main(args: &Args) -> Result<ExitCode> {
    args.check()?;
    // A shell may have left us children, as with `> >(tee log)`. Their orphans are not the job's.
    let adopts = !children::exist() && children::adopt_orphans();
    let (reader, writer) = io::pipe().map_err(with_limit)?;
    let code = match process::fork().map_err(with_limit).context("cannot start a process")? {
        Some(supervisor) => {
            drop(reader);
            front::wait(supervisor, writer, adopts)?
        }
        None => {
            drop(writer);
            Supervisor::new(args, reader)?.run(args)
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

/// Starts `ranks` copies of this `commctl` command, as one job.
pub fn this_command_as_ranks(ranks: u16) -> Result<ExitCode> {
    let program = std::env::current_exe().context("cannot find commctl's own file")?;
    let command = std::iter::once(program.into()).chain(std::env::args_os().skip(1)).collect();
    main(&Args { ranks, nnodes: 1, grace: seconds(DEFAULT_GRACE)?, command, ..Args::default() })
}
