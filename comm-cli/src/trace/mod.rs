//! `commctl trace`: explains a job from its ranks' flight recorders.

mod analysis;
mod file;
mod job;
mod report;
mod slowest;
mod timeline;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

#[derive(clap::Args)]
pub struct Args {
    /// The directory that the job's COMM_TRACE_DIR named
    dir: PathBuf,
    /// Also write a timeline, for Perfetto or chrome://tracing
    #[arg(long, value_name = "FILE")]
    timeline: Option<PathBuf>,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let job = job::Job::read(&args.dir)?;
    if let Some(path) = &args.timeline {
        let written = std::fs::write(path, timeline::events(&job).to_string());
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    for line in report::lines(&job) {
        crate::output::print(printable(&line))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Escapes whatever a terminal would act on, or would not show.
fn printable(text: &str) -> String {
    let escaped =
        |c: char| if "\"'\\".contains(c) { c.to_string() } else { c.escape_debug().to_string() };
    text.chars().map(escaped).collect()
}
