//! The long job: every result is checked, and what each rank holds must not grow.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use comm_api::prelude::*;
use comm_tests::harness::process::{descriptors_of, is_shared_memory};
use comm_tests::soak::{Dice, Program, Tally};
use rustix::process::getpid;

use crate::{Options, Verdict, remains};

/// Buffers that are kept between calls grow to the largest call so far, so memory may rise this much
/// with no leak. A million operations that each leaked 5 bytes would exceed it.
const SLACK_KIB: u64 = 4 << 10;

pub fn run(options: &Options) -> Verdict {
    if options.operations == 0 {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let job = options.job("endure", folder.path(), options.seed)?;
    // With a fixed threshold glibc gives freed memory back, where it would keep megabytes per thread.
    let job = job.env("MALLOC_MMAP_THRESHOLD_", "131072");
    let limit = Duration::from_secs(120 + options.operations / 50);
    let outcome = job.args([options.operations.to_string()]).limit(limit).run();
    if !outcome.status.is_some_and(|status| status.success()) || outcome.stderr.contains("comm: ") {
        return Err(outcome.to_string().into());
    }
    print!("{}", outcome.stdout);
    let ranks = remains::registered(folder.path(), options.ranks).ok_or("a rank did not run")?;
    remains::check_gone(&ranks)?;
    println!("no wrong result and nothing left over, in {:.0?}", outcome.elapsed);
    Ok(())
}

/// What a rank holds between two programs, when it has no group but the world.
#[derive(Clone, Copy, Debug)]
struct Holdings {
    private_kib: u64,
    shared_kib: u64,
    descriptors: u64,
    threads: u64,
}

impl Holdings {
    /// It pauses first, since workers end a moment after their groups.
    fn measure(world: &AnyCommunicator) -> Result<Self, Box<dyn std::error::Error>> {
        world.barrier()?;
        std::thread::sleep(Duration::from_secs(1));
        let (status, descriptors) =
            (fs::read_to_string("/proc/self/status")?, descriptors_of(getpid()));
        let field = |name: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(name));
            let number = value.and_then(|value| value.split_whitespace().next()?.parse().ok());
            number.ok_or_else(|| format!("/proc/self/status has no {name}"))
        };
        // The file's own size in pages counts ranges that no rank maps any more.
        let ours = descriptors.iter().filter(|(_, target)| is_shared_memory(target));
        let blocks = ours.map(|(path, _)| fs::metadata(path).map(|file| file.blocks()));
        let holdings = Self {
            private_kib: field("RssAnon:")?,
            shared_kib: blocks.sum::<Result<u64, _>>()? / 2,
            descriptors: descriptors.len() as u64,
            threads: field("Threads:")?,
        };
        world.barrier()?;
        Ok(holdings)
    }
}

/// One rank of the long job. The first tenth of it brings every buffer to its full size.
pub fn play(folder: &Path, seed: u64, operations: u64) -> Verdict {
    let world = comm_api::init()?;
    remains::register(folder, world.rank())?;
    let (mut dice, mut tally) = (Dice::new(seed), Tally::default());
    let mut run_until = |calls: u64| -> Result<Holdings, Box<dyn std::error::Error>> {
        let mut fewest = 0;
        while fewest < calls {
            let longest = if dice.below(8) == 0 { 200_000 } else { 2000 };
            let program = Program { seed: dice.roll(), steps: 1000, longest };
            program.run(&world, &mut tally).map_err(|fault| fault.to_string())?;
            world.all_reduce_into(&mut fewest, &tally.calls, ReduceOp::Min)?;
        }
        Holdings::measure(&world)
    };
    let (early, late) = (run_until(operations / 10)?, run_until(operations)?);
    let Tally { calls, started, disagreements, splits, late_messages } = tally;
    let both = |part: fn(&Holdings) -> u64| format!("{} -> {}", part(&early), part(&late));
    println!(
        "rank {}: {calls} calls ({started} started, {disagreements} disagreements, {splits} splits, \
         {late_messages} late messages); private KiB {}, shared KiB {}, descriptors {}, threads {}",
        world.rank(),
        both(|held| held.private_kib),
        both(|held| held.shared_kib),
        both(|held| held.descriptors),
        both(|held| held.threads),
    );
    let has_grown = late.private_kib > early.private_kib + SLACK_KIB
        || late.shared_kib > early.shared_kib + SLACK_KIB
        || late.descriptors > early.descriptors
        || late.threads > early.threads;
    if has_grown {
        return Err(format!("rank {} has grown from {early:?} to {late:?}", world.rank()).into());
    }
    Ok(())
}
