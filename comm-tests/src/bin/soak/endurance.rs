//! The long job: every result is checked, and what each rank holds must not grow.

use std::path::Path;
use std::time::Duration;

use comm_api::prelude::*;
use comm_tests::soak::{Dice, Program, Tally};

use crate::holdings::{Growth, Holdings};
use crate::{Options, Verdict, remains};

pub fn run(options: &Options) -> Verdict {
    if options.operations == 0 {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let job = options.job("endure", folder.path(), options.seed)?;
    let limit = Duration::from_secs(120 + options.operations / 50);
    options.run_long(job.args([options.operations.to_string()]).limit(limit), folder.path())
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
    let growth = Growth(run_until(operations / 10)?, run_until(operations)?);
    let kinds = tally.kinds().map(|(count, name)| format!("{count} {name}")).join(", ");
    println!("rank {}: {} calls ({kinds}); {growth}", world.rank(), tally.calls);
    if let Some((_, name)) = tally.kinds().iter().find(|(count, _)| *count == 0) {
        return Err(format!("rank {} has had no {name}", world.rank()).into());
    }
    growth.check(world.rank())
}
