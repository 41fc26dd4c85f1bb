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

/// Whoever runs `doctor` is watching, and should not wait the library's ten minutes.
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

/// As much as the job got through.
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
    let outcome = world.clone().map_err(Into::into).and_then(|world| examine(&world, &mut report));
    report.error = outcome.as_ref().err().map(crate::output::describe);
    if report.launcher.as_ref().is_none_or(|launcher| launcher.place.rank == 0) {
        #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
        report.system.inspect_mpi();
        #[cfg(feature = "nccl")]
        report.system.inspect_gpus();
        crate::output::print(if args.json { json(&report) } else { text::render(&report) })?;
    }
    // A rank that fails has its launcher end the others, so rank 0 must have printed by then.
    _ = world.and_then(|world| world.barrier());
    outcome.map(|()| ExitCode::SUCCESS)
}

fn config() -> Config {
    let config = Config::new().allow_shared_gpus();
    match env_var("COMM_TIMEOUT", "", |_| Some(())) {
        Ok(None) => config.timeout(DEFAULT_TIMEOUT),
        _ => config,
    }
}

/// Fills in as much of the report as the job gets through.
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
    // Large enough to take the chunked path.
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
    let backends = world.iter().flat_map(|(_, selection)| {
        let reasons = BackendKind::ALL.map(|kind| (kind.to_string(), selection.why_not(kind)));
        reasons.map(|(name, why)| json!({"name": name, "usable": why.is_none(), "reason": why}))
    });
    let machines = machines.iter().map(|(host, ranks)| json!({"host": host, "ranks": ranks}));
    let limits = BTreeMap::from_iter(system.limits.map(|(key, _, limit)| (key, limit)));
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
        "backends": Vec::from_iter(backends), "machines": Vec::from_iter(machines),
    });
    format!("{report:#}")
}
