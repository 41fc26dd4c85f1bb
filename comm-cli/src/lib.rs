//! `commctl`: starts, benchmarks and diagnoses jobs. Each subcommand is a module.
//!
//! `unsafe` is confined to `run::process`.

#![deny(unsafe_code)]

mod bench;
mod doctor;
mod run;
mod trace;

use std::process::ExitCode;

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
    #[command(name = run::guardian::SUBCOMMAND, hide = true)]
    Guardian,
}

/// Runs the command line. Internal: the stable interface is that command line.
#[doc(hidden)]
pub fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::main(&args),
        Command::Bench(args) => bench::main(&args),
        Command::Doctor(args) => doctor::main(&args),
        Command::Trace(args) => trace::main(&args),
        Command::Guardian => Ok(run::guardian::main()),
    };
    outcome.unwrap_or_else(|error| {
        complain(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

/// Prints a line to stderr in one write, so that it is not interleaved with the ranks' output.
fn complain(message: impl std::fmt::Display) {
    use std::io::Write;
    // With stderr closed there is nobody left to tell.
    let _ = std::io::stderr().write_all(format!("commctl: {message}\n").as_bytes());
}
