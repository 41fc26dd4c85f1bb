//! Runs the conformance suite on the job that it is started in.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use comm_api::prelude::*;
use comm_api::{Config, Result};
use comm_tests::harness::Place;
use comm_tests::suite::{self, Options, Sharing};

/// Checks every operation's results, on whichever backend the launcher gives.
///
/// Start it as `mpirun -n 4 conformance` or `commctl run -n 4 -- conformance`. It exits non-zero
/// if a case fails on any rank, or if none runs.
#[derive(Parser)]
struct Arguments {
    /// Run only the cases whose name contains one of these; `*` matches anything
    filters: Vec<String>,
    /// Leave out the cases whose name contains this
    #[arg(long, value_name = "FILTER")]
    exclude: Vec<String>,
    /// Run only shard I of N, counted from 0
    #[arg(long, value_name = "I/N", value_parser = shard)]
    shard: Option<(u64, u64)>,
    /// Print the cases' names instead of running them
    #[arg(long)]
    list: bool,
    /// Run this many ranks as threads of one process, with no launcher
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Where the buffers live: cpu, cuda (the communicator's GPU) or cuda:N
    #[arg(long, default_value = "cpu")]
    device: Place,
    /// Which buffers come from `alloc`
    #[arg(long, default_value = "ordinary")]
    buffers: Sharing,
    /// Turn on reproducible mode, and require the bits of a left fold everywhere
    #[arg(long)]
    reproducible: bool,
    /// Also run the cases past 2^31 elements, which need 7 GiB on each rank
    #[arg(long)]
    huge: bool,
}

fn shard(text: &str) -> std::result::Result<(u64, u64), &'static str> {
    let numbers = text.split_once('/').and_then(|(i, n)| i.parse().ok().zip(n.parse().ok()));
    numbers.filter(|(index, count)| index < count).ok_or("expected I/N, with I below N")
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    let config = Config::new().reproducible(arguments.reproducible);
    let passed = match arguments.threads {
        Some(n) => {
            !comm_api::launch_with(config, n, |comm| run(&comm, &arguments))?.contains(&false)
        }
        None => run(&comm_api::init_with(config)?, &arguments)?,
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run(comm: &AnyCommunicator, arguments: &Arguments) -> Result<bool> {
    let device = arguments.device.on(comm);
    let options = Options {
        device,
        sharing: arguments.buffers,
        reproducible: arguments.reproducible,
        filters: arguments.filters.clone(),
        excludes: arguments.exclude.clone(),
        shard: arguments.shard,
        huge: arguments.huge,
    };
    let (speaks, ranks) = (comm.rank() == 0, comm.size());
    if arguments.list {
        let names = suite::list(ranks, &options);
        if speaks {
            // A reader such as `head` may close the pipe early.
            _ = names.iter().try_for_each(|name| writeln!(io::stdout(), "{name}"));
        }
        return Ok(!names.is_empty());
    }

    if speaks {
        let mode = if options.reproducible { ", reproducible" } else { "" };
        println!("conformance: {ranks} ranks on {}, buffers on {device}{mode}", comm.backend());
        #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
        if let Some(library) =
            comm_mpi::library().filter(|_| comm.backend() == comm_api::BackendKind::Mpi)
        {
            println!("library: {library}");
        }
        #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
        if let Some(library) = comm_ucx::loaded() {
            println!("library: {library}");
        }
    }
    let report = suite::check_conformance(comm, &options)?;
    if report.stopped {
        eprintln!("{report}");
        return Ok(false);
    }
    if speaks {
        println!("{report}");
    }
    // A launcher ends the job when a rank fails, so none exits before the summary is out.
    comm.barrier()?;
    Ok(report.passed())
}
