//! `commctl trace`: explains a job from its ranks' flight recorders.

mod analysis;
mod file;
mod job;
mod report;
mod slowest;
mod timeline;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};

use crate::output::{describe, print, printable};

#[derive(clap::Args)]
pub struct Args {
    /// The directory that the job's COMM_TRACE_DIR named
    dir: PathBuf,
    /// Also write a timeline, for Perfetto or chrome://tracing
    #[arg(long, value_name = "FILE")]
    timeline: Option<PathBuf>,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    // An error may quote a file's name or contents.
    explain(args).map_err(|error| anyhow!(printable(&describe(&error))))?;
    Ok(ExitCode::SUCCESS)
}

fn explain(args: &Args) -> Result<()> {
    let job = job::Job::read(&args.dir)?;
    if let Some(path) = &args.timeline {
        let written = std::fs::write(path, timeline::json(&job));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    for line in report::lines(&job) {
        print(printable(&line))?;
    }
    Ok(())
}
