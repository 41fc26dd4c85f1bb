//! `commctl bench`: times operations and checks their results.

mod args;
mod benchmark;
mod operation;
mod shape;
mod sweep;
mod table;
mod values;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use comm_api::prelude::*;
use comm_api::{Config, Device, Launcher};

use crate::output::print;
pub use args::Args;
use args::DeviceChoice;
use benchmark::Benchmark;
use operation::Operation;
use shape::Shape;

/// Times and checks every row as one rank of a job. If `-n` asks for ranks that no launcher has
/// started, this process instead starts that many copies of itself.
pub fn main(args: &Args) -> Result<ExitCode> {
    let launcher = Launcher::detect(&Config::new())?;
    let ranks = args.ranks.map_or(launcher.place.size, usize::from);
    let rows = rows(args, ranks)?;
    if let Some(own) = args.ranks
        && crate::run::needs_own_ranks(own, &launcher)?
    {
        return crate::run::this_command_as_ranks(own);
    }

    let mut config = Config::new().allow_shared_gpus();
    if let Some(backend) = args.backend {
        config = config.backend(backend);
    }
    if let DeviceChoice::Given(gpu @ Device::Cuda(_)) = args.device {
        config = config.device(gpu);
    }
    let comm = comm_api::init_with(config)?;
    let device = match args.device {
        DeviceChoice::Given(device) => device,
        DeviceChoice::OwnGpu if comm.device() != Device::Cpu => comm.device(),
        DeviceChoice::OwnGpu => Device::Cuda(comm_core::gpu::ordinal_for(comm.local_rank())?),
    };
    let results = table::measure(args, &comm, device, &rows)?;
    if args.json && comm.rank() == 0 {
        let report = serde_json::json!({
            "backend": comm.backend().to_string(),
            "ranks": ranks,
            "device": device.to_string(),
            "dtype": args.dtype.to_string(),
            "results": results,
        });
        print(format_args!("{report:#}"))?;
    }
    // When a rank exits with a failure, its launcher ends the others. So no rank may exit before
    // rank 0 has printed.
    comm.barrier()?;
    let wrong = results.iter().filter(|result| !result.wrong_ranks.is_empty()).count();
    ensure!(wrong == 0, "{wrong} of {} results are wrong", results.len());
    Ok(ExitCode::SUCCESS)
}

/// Lists the operations and shapes to time. The result depends only on the arguments and `ranks`,
/// so every rank gets the same list or the same error.
fn rows(args: &Args, ranks: usize) -> Result<Vec<(Operation, Shape)>> {
    let Args { dtype, shape, .. } = args;
    let named = [&args.operations[..], &args.op].concat();
    let ops = if named.is_empty() { Operation::value_variants() } else { &named };
    let sizes = args.sweep.sizes()?;
    let mut rows = Vec::new();
    for &op in ops {
        let parts = if op.is_sharded() { ranks } else { 1 };
        let Some(shape) = shape else {
            // With no `--shape`, use the sweep's sizes, rounded up so that the ranks get equal
            // parts. Rounding can make neighbouring sizes equal, so duplicates are removed.
            let count = |bytes: &usize| (bytes / dtype.size()).next_multiple_of(parts);
            let mut counts: Vec<_> = sizes.iter().map(count).collect();
            counts.dedup();
            rows.extend(counts.into_iter().map(|count| (op, Shape::flat(count))));
            continue;
        };
        let count = shape.count;
        let fits =
            count.checked_mul(dtype.size()).is_some_and(|bytes| bytes <= isize::MAX as usize);
        ensure!(fits, "--shape {shape} of {dtype} overflows the address space");
        ensure!(
            count.is_multiple_of(parts),
            "{op} gives each rank an equal part, but the {count} elements of --shape {shape} do not divide by {ranks}"
        );
        rows.push((op, shape.clone()));
    }
    Ok(rows)
}

/// Runs a checked f32 all-reduce on the communicator's own device. Returns the ranks that got it
/// wrong.
pub fn wrong_ranks_of_all_reduce(comm: &AnyCommunicator, count: usize) -> Result<Vec<usize>> {
    let op = Operation::AllReduce;
    let shape = &Shape::flat(count);
    let benchmark =
        Benchmark { comm, device: comm.device(), op, shape, warmup: 0, iters: 1, seed: 0 };
    Ok(benchmark.run(DType::F32)?.wrong_ranks)
}
