//! `commctl doctor`: joins the job as any program would, and reports what it found on the way.

mod system;
mod text;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use comm_api::prelude::*;
use comm_api::{BackendKind, Config, Launcher, Selection};
use comm_core::base::{RankList, env_var, peer_text};
use serde_json::json;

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

/// What `doctor` has found. If the job failed to start, some of it is missing.
struct Report {
    system: System,
    launcher: Option<Launcher>,
    /// The backend in use, and how it was chosen.
    world: Option<(BackendKind, &'static Selection)>,
    /// Each machine's host name and ranks.
    machines: Vec<(String, Vec<usize>)>,
    /// `None` if the job started and the checked collective passed.
    error: Option<String>,
}

pub fn main(args: &Args) -> Result<ExitCode> {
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
    if report.launcher.as_ref().is_none_or(|launcher| launcher.place.rank == 0) {
        #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
        report.system.inspect_mpi();
        #[cfg(feature = "nccl")]
        report.system.inspect_gpus();
        crate::output::print(if args.json { json(&report) } else { text::render(&report) })?;
    }
    // When a rank exits with a failure, its launcher ends the others. So no rank may exit before
    // rank 0 has printed.
    if let Ok(world) = world {
        _ = world.barrier();
    }
    outcome.map(|()| ExitCode::SUCCESS)
}

fn config() -> Config {
    let config = Config::new().allow_shared_gpus();
    match env_var("COMM_TIMEOUT", "", |_| Some(())) {
        Ok(None) => config.timeout(DEFAULT_TIMEOUT),
        _ => config,
    }
}

/// Adds the backend and the machines to `report`, and checks a collective. What was added stays
/// there if a later step fails.
fn examine(world: &AnyCommunicator, report: &mut Report) -> Result<()> {
    let selection = comm_api::selection().context("init has kept no selection")?;
    report.world = Some((world.backend(), selection));
    let mut name = report.system.host.as_bytes().to_vec();
    name.resize(HOST_BYTES, 0);
    let mut names = vec![0u8; HOST_BYTES * world.size()];
    world.all_gather_base(&mut names, &name)?;
    for ranks in selection.machines.clone() {
        let host = peer_text(&names[ranks[0] * HOST_BYTES..][..HOST_BYTES]);
        report.machines.push((host, ranks));
    }
    // This many elements are enough to take the path for long buffers.
    let wrong = crate::bench::wrong_ranks_of_all_reduce(world, 1 << 17)?;
    ensure!(wrong.is_empty(), "all_reduce gave a wrong result on {}", RankList(&wrong));
    Ok(())
}

fn json(Report { system, launcher, world, machines, error }: &Report) -> String {
    let launcher = launcher.as_ref().map(|it| {
        json!({
            "name": it.name, "rank": it.place.rank, "size": it.place.size,
            "variables": it.variables, "warning": it.warning,
        })
    });
    let mut backends = Vec::new();
    if let Some((_, selection)) = world {
        for kind in BackendKind::ALL {
            let why = selection.why_not(kind);
            backends
                .push(json!({"name": kind.to_string(), "usable": why.is_none(), "reason": why}));
        }
    }
    let machines = machines.iter().map(|(host, ranks)| json!({"host": host, "ranks": ranks}));
    let limits = BTreeMap::from_iter(system.limits.iter().map(|limit| (limit.key, limit.value)));
    let system = json!({
        "host": system.host, "cores": system.cores, "vector_instructions": system.vector_instructions,
        "mpi_version": system.mpi_version, "mpi_path": system.mpi_path,
        "mpi_reason": system.mpi_reason, "ucx": system.ucx, "nccl_version": system.nccl_version,
        "driver_version": system.driver_version, "gpus": system.gpus, "limits": limits,
    });
    let report = json!({
        "version": env!("CARGO_PKG_VERSION"), "system": system, "launcher": launcher, "error": error,
        "channel": world.map(|(_, selection)| &selection.channel),
        "backend": world.map(|(backend, _)| backend.to_string()),
        "backends": backends, "machines": Vec::from_iter(machines),
    });
    format!("{report:#}")
}
