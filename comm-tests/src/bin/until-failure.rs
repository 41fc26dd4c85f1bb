//! Makes one checked call over and over, and says when and how that fails.

use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use clap::Parser;
use comm_api::prelude::*;
use comm_api::{Device, Result};
use comm_tests::harness::Place;

/// Each rank prints `rank R is process P` after its first call, and at the end
/// `rank R failed at MILLISECONDS with KIND [RANKS]: ERROR`. The time is since 1970.
#[derive(Parser)]
struct Arguments {
    /// The length of the buffers, of 4-byte elements
    #[arg(long, default_value = "1")]
    elements: usize,
    /// Pass messages round a ring before each all-reduce
    #[arg(long)]
    ring: bool,
    /// Where the buffers live: cpu or cuda
    #[arg(long, default_value = "cpu")]
    device: Place,
    /// This rank sleeps for two deadlines after its first call
    #[arg(long, value_name = "RANK")]
    absent: Option<usize>,
    /// The deadline of the calls after the first
    #[arg(long, value_name = "SECONDS", default_value = "600")]
    timeout: u64,
    /// Exit with 0 after the failure
    #[arg(long)]
    succeed: bool,
}

fn main() -> Result<ExitCode> {
    let (arguments, world) = (Arguments::parse(), comm_api::init()?);
    let (rank, device) = (world.rank(), arguments.device.on(&world));
    let timeout = Duration::from_secs(arguments.timeout);
    round(&world, device, &arguments)?;
    println!("rank {rank} is process {}", std::process::id());
    if arguments.absent == Some(rank) {
        std::thread::sleep(2 * timeout);
    }
    let world = world.with_timeout(timeout);
    let error = loop {
        if let Err(error) = round(&world, device, &arguments) {
            break error;
        }
    };
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
    println!("rank {rank} failed at {now} with {:?} {:?}: {error}", error.kind(), error.ranks());
    Ok(if arguments.succeed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn round(world: &AnyCommunicator, device: Device, arguments: &Arguments) -> Result<()> {
    let (rank, size, len) = (world.rank(), world.size(), arguments.elements);
    let own = || Tensor::from_vec(vec![rank as i32; len], &[len])?.to_device(device);
    let (mut data, before) = (own()?, (rank + size - 1) % size);
    if arguments.ring {
        world.send_recv(&mut data, before, &own()?, (rank + 1) % size)?;
    }
    world.all_reduce(&mut data, ReduceOp::Sum)?;
    world.synchronize()?;
    assert!(data.to_vec::<i32>()? == vec![(0..size as i32).sum::<i32>(); len], "a sum is wrong");
    Ok(())
}
