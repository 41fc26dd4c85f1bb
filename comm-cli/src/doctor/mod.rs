//! `commctl doctor`: joins the job as any program would, and reports what it found on the way.

mod report;
mod system;
mod text;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use comm_api::prelude::*;
use comm_api::{Config, Launcher};
use comm_core::base::{RankList, env_var, peer_text};

use report::{Report, json};
use system::System;

/// The timeout unless `COMM_TIMEOUT` is set. Someone is watching `doctor`, and should not wait for
/// the library's ten minutes.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// Linux's limit on a host name.
const HOST_BYTES: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// Start this many ranks [default: join the launcher's job]
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::run::rank_count())]
    ranks: Option<u16>,
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

/// Joins the job, checks a collective, and prints the report. The report is printed even if `init`
/// or the check fails. If `-n` asks for ranks that no launcher has started, this process instead
/// starts that many copies of itself.
pub fn main(args: &Args) -> Result<ExitCode> {
    // If this fails, `init_with` below fails in the same way, and the report shows that error.
    let launcher = Launcher::detect(&config()).ok();
    if let (Some(ranks), Some(launcher)) = (args.ranks, &launcher)
        && crate::run::needs_own_ranks(ranks, launcher)?
    {
        return crate::run::this_command_as_ranks(ranks);
    }
    let system = System::inspect();
    let mut report = Report { system, launcher, world: None, machines: Vec::new(), error: None };
    let world = comm_api::init_with(config());
    let outcome = match &world {
        Ok(world) => examine(world, &mut report),
        Err(error) => Err(error.clone().into()),
    };
    report.error = outcome.as_ref().err().map(crate::output::describe);
    // Rank 0 prints the report. A process that cannot tell its rank does so too.
    if report.launcher.as_ref().is_none_or(|launcher| launcher.place.rank == 0) {
        report.system.inspect_network();
        #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
        report.system.inspect_mpi();
        #[cfg(feature = "nccl")]
        report.system.inspect_gpus();
        crate::output::print(if args.json { json(&report) } else { text::render(&report) })?;
    }
    // When a rank exits with a failure, its launcher ends the others. So no rank may exit before
    // rank 0 has printed.
    if let Ok(world) = world {
        // The report is complete, so a failure of this barrier changes nothing.
        _ = world.barrier();
    }
    outcome.map(|()| ExitCode::SUCCESS)
}

fn config() -> Config {
    let config = Config::new().allow_shared_gpus();
    // Only the variable's presence matters here. `init` parses it, and reports a wrong value.
    let is_timeout_unset = matches!(env_var("COMM_TIMEOUT", "", |_| Some(())), Ok(None));
    if is_timeout_unset { config.timeout(DEFAULT_TIMEOUT) } else { config }
}

/// Adds the backend and the machines to `report`, and checks a collective. If a step fails,
/// `report` keeps what the earlier steps have added.
fn examine(world: &AnyCommunicator, report: &mut Report) -> Result<()> {
    let selection = comm_api::selection().context("init has kept no selection")?;
    report.world = Some((world.backend(), selection));
    let mut name = report.system.host.as_bytes().to_vec();
    name.resize(HOST_BYTES, 0);
    let mut names = vec![0u8; HOST_BYTES * world.size()];
    world.all_gather_base(&mut names, &name)?;
    for ranks in selection.machines.clone() {
        // The ranks of a machine have one host name, so the first rank's is used.
        let host = peer_text(&names[ranks[0] * HOST_BYTES..][..HOST_BYTES]);
        report.machines.push((host, ranks));
    }
    // This many elements are enough to take the path for long buffers.
    let wrong = crate::bench::wrong_ranks_of_all_reduce(world, 1 << 17)?;
    ensure!(wrong.is_empty(), "all_reduce gave a wrong result on {}", RankList(&wrong));
    Ok(())
}
