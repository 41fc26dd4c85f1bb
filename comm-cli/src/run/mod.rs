//! `commctl run`: starts the ranks of a job on this machine and sees it to its end.

mod children;
mod front;
mod process;
mod relay;
mod signals;
mod supervisor;

use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, ExitCode, Stdio};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use comm_core::base::nonce;
use rustix::io::Errno;

use supervisor::Supervisor;

/// More ranks than this on one machine is a typing error, and would be a fork bomb.
const MAX_RANKS: i64 = 4096;
const DEFAULT_GRACE: &str = "2";

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = rank_count())]
    ranks: u16,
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
    clap::value_parser!(u16).range(1..=MAX_RANKS)
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let id = format!("{:016x}{:016x}", nonce(), nonce());
    // The port is for other programs, such as torch. Ours open none on one machine, so a
    // sandbox with no loopback is not an error.
    let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|socket| socket.local_addr());
    let port = free.map_or(29500, |address| address.port());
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
            let ranks = (0..args.ranks).map(|rank| rank_command(args, &id, port, rank));
            Supervisor::new(args, &id, reader)?.run(ranks)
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
    main(&Args { ranks, prefix: false, grace: seconds(DEFAULT_GRACE)?, command })
}

fn rank_command(args: &Args, job_id: &str, port: u16, rank: u16) -> Command {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    // An enclosing torchrun's variables would pass this job off as that one.
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"TORCHELASTIC_") {
            command.env_remove(name);
        }
    }
    let numbers = [
        ("RANK", rank),
        ("LOCAL_RANK", rank),
        ("WORLD_SIZE", args.ranks),
        ("LOCAL_WORLD_SIZE", args.ranks),
        ("GROUP_RANK", 0),
        ("GROUP_WORLD_SIZE", 1),
        ("MASTER_PORT", port),
    ];
    command.envs(numbers.map(|(name, number)| (name, number.to_string())));
    command.env("MASTER_ADDR", "127.0.0.1").env("COMM_JOB_ID", job_id);
    if rank > 0 {
        command.stdin(Stdio::null());
    }
    if args.prefix {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
    }
    command
}
