//! Makes checked calls over and over, with new data each time, and says when and how that fails.

use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use clap::Parser;
use comm_api::prelude::*;
use comm_api::{Device, Result};
use comm_tests::harness::Place;

/// Each rank prints `rank R is process P` after its first round, and at the end
/// `rank R failed at MILLISECONDS with KIND [RANKS]: ERROR`. The time is since 1970. A rank that finds a
/// wrong value, or a write to its buffer after the failure, prints a line with `WRONG` and aborts.
#[derive(Parser)]
struct Arguments {
    /// The length of the buffers, of 4-byte elements
    #[arg(long, default_value = "1")]
    elements: usize,
    /// Pass messages round a ring before each all-reduce
    #[arg(long)]
    ring: bool,
    /// Broadcast from each rank in turn before each all-reduce
    #[arg(long)]
    broadcast: bool,
    /// Where the buffers live: cpu or cuda
    #[arg(long, default_value = "cpu")]
    device: Place,
    /// This rank sleeps for two deadlines after its first round
    #[arg(long, value_name = "RANK")]
    absent: Option<usize>,
    /// The deadline of the calls after the first round
    #[arg(long, value_name = "SECONDS", default_value = "600")]
    timeout: f64,
    /// After the failure, watch the buffer for this long
    #[arg(long, value_name = "SECONDS", default_value = "0")]
    watch: f64,
    /// Exit with 0 after the failure
    #[arg(long)]
    succeed: bool,
}

/// What the buffer is filled with after the failure.
const UNTOUCHED: u32 = 0xdead_beef;

fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    let world = comm_api::init()?;
    let rank = world.rank();
    let timeout = Duration::from_secs_f64(arguments.timeout);
    let mut rounds = Rounds::new(&world, &arguments)?;
    rounds.take_one(&world)?;
    println!("rank {rank} is process {}", std::process::id());
    if arguments.absent == Some(rank) {
        std::thread::sleep(2 * timeout);
    }
    let world = world.with_timeout(timeout);
    let error = loop {
        if let Err(error) = rounds.take_one(&world) {
            break error;
        }
    };
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
    if rounds.device == Device::Cpu {
        rounds.data.as_mut_slice::<u32>()?.fill(UNTOUCHED);
    }
    println!("rank {rank} failed at {now} with {:?} {:?}: {error}", error.kind(), error.ranks());
    if rounds.device == Device::Cpu {
        std::thread::sleep(Duration::from_secs_f64(arguments.watch));
        rounds.check("after the failure, the buffer", |_| UNTOUCHED)?;
    }
    Ok(if arguments.succeed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

struct Rounds<'a> {
    arguments: &'a Arguments,
    device: Device,
    /// The output of every call. So a call that writes nothing leaves the data of the one before.
    data: Tensor,
    calls: u32,
}

/// The element at `index` of what `rank` gives in its call number `call`.
fn element(call: u32, rank: usize, index: usize) -> u32 {
    (call.wrapping_mul(1_000_003).wrapping_add(index as u32)).wrapping_mul(2 * rank as u32 + 1)
}

impl<'a> Rounds<'a> {
    fn new(world: &AnyCommunicator, arguments: &'a Arguments) -> Result<Self> {
        let device = arguments.device.on(world);
        let len = arguments.elements;
        let data = Tensor::from_vec(vec![0u32; len], &[len])?.to_device(device)?;
        Ok(Self { arguments, device, data, calls: 0 })
    }

    /// The number of the next call, and `rank`'s input for it.
    fn next_input(&mut self, rank: usize) -> Result<(u32, Tensor)> {
        self.calls = self.calls.wrapping_add(1);
        let len = self.arguments.elements;
        let values = (0..len).map(|index| element(self.calls, rank, index)).collect();
        Ok((self.calls, Tensor::from_vec(values, &[len])?.to_device(self.device)?))
    }

    fn take_one(&mut self, world: &AnyCommunicator) -> Result<()> {
        let rank = world.rank();
        let size = world.size();
        if self.arguments.ring {
            let before = (rank + size - 1) % size;
            let (call, input) = self.next_input(rank)?;
            world.send_recv(&mut self.data, before, &input, (rank + 1) % size)?;
            self.check("a message", |index| element(call, before, index))?;
        }
        if self.arguments.broadcast {
            let (call, input) = self.next_input(rank)?;
            let root = call as usize % size;
            if rank == root {
                self.data = input;
            }
            world.broadcast(&mut self.data, root)?;
            self.check("a broadcast", |index| element(call, root, index))?;
        }
        let (call, input) = self.next_input(rank)?;
        world.all_reduce_into(&mut self.data, &input, ReduceOp::Sum)?;
        world.synchronize()?;
        // The first `size` odd numbers add up to its square.
        self.check("a sum", |index| element(call, 0, index).wrapping_mul((size * size) as u32))
    }

    fn check(&self, what: &str, expected: impl Fn(usize) -> u32) -> Result<()> {
        let values = self.data.to_vec::<u32>()?;
        if let Some(index) = (0..values.len()).find(|&index| values[index] != expected(index)) {
            println!("WRONG: {what} has {} at {index}, not {}", values[index], expected(index));
            std::process::abort();
        }
        Ok(())
    }
}
