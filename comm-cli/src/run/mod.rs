//! `commctl run`: starts a job's ranks on this machine, and sees them to their end.

mod args;
mod children;
mod cluster;
mod environment;
mod front;
mod layout;
mod limits;
mod process;
mod relay;
mod signals;
mod supervisor;

use std::io;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use comm_api::Launcher;

pub use args::{Args, rank_count};
use cluster::Cluster;
use layout::Layout;
use limits::with_limit;
use supervisor::Supervisor;

/// Forks into two processes. The parent stays as the `front` process, which forwards signals
/// through a pipe. The child becomes the `supervisor`, which starts and watches the ranks.
pub fn main(args: &Args) -> Result<ExitCode> {
    let layout = Layout::new(args)?;
    let cluster = Cluster::new(args, &layout)?;
    // The front process adopts orphans, so that it can kill the job's processes if the supervisor
    // dies. But a shell may have given this process children already, as with `> >(tee log)`. In
    // that case it adopts no orphans, since it could not tell the descendants of those children
    // from the job's processes.
    let adopts = !children::exist() && children::adopt_orphans();
    let (reader, writer) = io::pipe().map_err(with_limit)?;
    let code = match process::fork().map_err(with_limit).context("cannot start a process")? {
        // This is the parent, which stays as the front process.
        Some(supervisor) => {
            drop(reader);
            front::wait(supervisor, writer, adopts)?
        }
        // This is the child, which becomes the supervisor.
        None => {
            drop(writer);
            Supervisor::new(args, &layout, cluster, reader)?.run()
        }
    };
    Ok(code.into())
}

/// `ranks` is the `-n` of `commctl bench` or `commctl doctor`. Returns false if this process is
/// already in a job of that size, and should join it. Returns true if the process is alone, and
/// must start the ranks itself. Fails if the `launcher` has started several ranks, but a different
/// number.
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
    main(&Args::on_this_machine(ranks, command)?)
}
