//! Seeded random programs against the sequential model. A failure names its seed and step.

use comm_api::Result;
use comm_api::prelude::*;
use comm_tests::soak::{Program, Tally};

use crate::scenario::{Rank, Scenario, Stage};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("random_on_2_ranks", 2, |rank| run(rank, 100_000)).judged(whole),
    Scenario::new("random_on_4_ranks", 4, |rank| run(rank, 20_000)).judged(whole),
    Scenario::new("random_on_3_ranks_in_small_chunks", 3, |rank| run(rank, 2000)).judged(in_chunks),
    Scenario::new("random_on_5_ranks_in_small_chunks", 5, |rank| run(rank, 2000)).judged(in_chunks),
];

fn whole(stage: &Stage) {
    Program::prepare(stage.job(), stage.path).run().assert_success();
}

fn in_chunks(stage: &Stage) {
    Program::prepare(stage.job(), stage.path).env("COMM_CHUNK_BYTES", "256").run().assert_success();
}

fn run(rank: &Rank, longest: usize) -> Result<()> {
    let mut tally = Tally::default();
    // One for each way to panic.
    for index in 0..5 {
        let seed = (rank.path as usize * 100 + rank.size() * 10 + index) as u64;
        let outcome = Program { seed, steps: 250, longest }.run(rank, &mut tally);
        outcome.unwrap_or_else(|fault| panic!("seed {seed}: {fault}"));
    }
    assert!(tally.kinds().iter().all(|&(count, _)| count > 0), "{tally:?}");
    Ok(())
}
