//! The job that duplicates and drops its world, with the fewest tags that MPI promises and a small
//! limit on the size of files.

use std::path::Path;
use std::time::Duration;

use comm_api::prelude::*;
use comm_tests::soak::{Shim, duplicate_and_drop};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::holdings::{Growth, Holdings};
use crate::{Options, Verdict, remains};

const MAX_TAG: u32 = 32_767;

/// As `ulimit -f` sets it. It bounds the offsets in shared memory, to about 50 groups of 3 ranks.
const FILE_BYTES: u64 = 1 << 30;

pub fn run(options: &Options) -> Verdict {
    if options.cycles == 0 {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let mut job = options.job("cycle", folder.path(), options.seed)?;
    if options.path.is_mpi() {
        job = Shim::MaxTag(MAX_TAG).preload(job, folder.path());
    }
    let limit = Duration::from_secs(120 + options.cycles / 200);
    options.run_long(job.args([options.cycles.to_string()]).limit(limit), folder.path())
}

/// One rank of the job. The first tenth of it brings every buffer to its full size.
pub fn play(folder: &Path, seed: u64, cycles: u64) -> Verdict {
    setrlimit(Resource::Fsize, Rlimit { current: Some(FILE_BYTES), maximum: Some(FILE_BYTES) })?;
    let world = comm_api::init()?;
    remains::register(folder, world.rank())?;
    let run = |seed, cycles| {
        duplicate_and_drop(&world, seed, cycles).map_err(|fault| fault.to_string())?;
        Holdings::measure(&world)
    };
    let growth = Growth(run(seed, cycles / 10)?, run(!seed, cycles - cycles / 10)?);
    println!("rank {}: {cycles} groups made and dropped; {growth}", world.rank());
    growth.check(world.rank())
}
