//! `commctl`: starts, benchmarks and diagnoses jobs. Each subcommand is a module.
//!
//! `unsafe` is confined to `run::process`.

#![deny(unsafe_code)]

mod bench;
mod doctor;
mod output;
mod run;
mod trace;

use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;

/// Start, benchmark and diagnose collective-communication jobs.
#[derive(Parser)]
#[command(name = "commctl", version)]
enum Command {
    /// Start N ranks of a program on this machine
    Run(run::Args),
    /// Time operations, and check their results on every rank
    Bench(bench::Args),
    /// Show the launcher, the backends and this machine, and try a collective
    Doctor(doctor::Args),
    /// Merge a job's traces, and say where its ranks diverged
    Trace(trace::Args),
}

/// Runs the command line. Internal: the stable interface is that command line.
#[doc(hidden)]
pub fn main() -> ExitCode {
    let outcome = match Command::try_parse() {
        Ok(Command::Run(args)) => run::main(&args),
        Ok(Command::Bench(args)) => bench::main(&args),
        Ok(Command::Doctor(args)) => doctor::main(&args),
        Ok(Command::Trace(args)) => trace::main(&args),
        Err(error) if error.use_stderr() => error.exit(),
        // This "error" is the text of `--help` or `--version`. Clap's `exit` would hide a failure
        // to print that text.
        Err(text) => text.print().map(|()| ExitCode::SUCCESS).context("cannot write to stdout"),
    };
    outcome.unwrap_or_else(|error| {
        output::complain(output::describe(&error));
        ExitCode::FAILURE
    })
}
