//! `commctl doctor`: joins the job as any program would, and reports what it found on the way.

mod system;
mod text;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use comm_api::prelude::*;
use comm_api::{BackendKind, Config, Launcher};
use comm_core::base::{RankList, env_var, peer_text};
use serde::Serialize;

use system::{GpuSupport, System};

/// Whoever runs `doctor` is watching, and should not wait the library's ten minutes.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// Linux's limit on a host name.
const HOST_BYTES: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Report<'a> {
    version: &'static str,
    system: System,
    launcher: Option<Launch<'a>>,
    channel: Option<&'static str>,
    /// The one in use.
    backend: Option<String>,
    backends: Vec<Candidate>,
    machines: Vec<Machine>,
    /// `None` if the job started and the checked collective passed.
    error: Option<String>,
}

#[derive(Serialize)]
struct Launch<'a> {
    name: &'a str,
    rank: usize,
    size: usize,
    variables: BTreeMap<&'a str, &'a str>,
    warning: Option<&'a str>,
}

#[derive(Serialize)]
struct Candidate {
    name: String,
    usable: bool,
    reason: Option<&'static str>,
}

#[derive(Serialize)]
struct Machine {
    host: String,
    ranks: Vec<usize>,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let launcher = Launcher::detect_with(&config()).ok();
    let mut report = Report {
        version: env!("CARGO_PKG_VERSION"),
        system: System::inspect(),
        launcher: launcher.as_ref().map(|launcher| Launch {
            name: launcher.name(),
            rank: launcher.rank(),
            size: launcher.size(),
            variables: launcher.variables().collect(),
            warning: launcher.warning(),
        }),
        ..Report::default()
    };
    let world = comm_api::init_with(config());
    let outcome = world.clone().map_err(Into::into).and_then(|world| examine(&world, &mut report));
    report.error = outcome.as_ref().err().map(crate::output::describe);
    if launcher.as_ref().is_none_or(|launcher| launcher.rank() == 0) {
        report.system.gpu = GpuSupport::inspect();
        let text =
            if args.json { serde_json::to_string_pretty(&report)? } else { text::render(&report) };
        crate::output::print(text)?;
    }
    // A rank that fails has its launcher end the others, so rank 0 must have printed by then.
    _ = world.and_then(|world| world.barrier());
    outcome.map(|()| ExitCode::SUCCESS)
}

fn config() -> Config {
    match env_var("COMM_TIMEOUT", "", |_| Some(())) {
        Ok(None) => Config::new().timeout(DEFAULT_TIMEOUT),
        _ => Config::new(),
    }
}

/// Fills in as much of the report as the job gets through.
fn examine(world: &AnyCommunicator, report: &mut Report) -> Result<()> {
    report.backend = Some(world.backend().to_string());
    let selection = comm_api::selection().context("init has kept no selection")?;
    report.channel = Some(selection.channel());
    for kind in BackendKind::ALL {
        let (name, reason) = (kind.to_string(), selection.why_not(kind));
        report.backends.push(Candidate { name, usable: reason.is_none(), reason });
    }
    let mut name = report.system.host.as_bytes().to_vec();
    name.resize(HOST_BYTES, 0);
    let mut names = vec![0u8; HOST_BYTES * world.size()];
    world.all_gather_base(&mut names, &name)?;
    for ranks in selection.machines.clone() {
        let host = peer_text(&names[ranks[0] * HOST_BYTES..][..HOST_BYTES]);
        report.machines.push(Machine { host, ranks });
    }
    // Large enough to take the chunked path.
    let wrong = crate::bench::wrong_ranks_of_all_reduce(world, 1 << 17)?;
    ensure!(wrong.is_empty(), "all_reduce gave a wrong result on {}", RankList(&wrong));
    Ok(())
}
