//! Groups that are made and dropped for ever, with few MPI tags.

use comm_api::ErrorKind::Backend;
use comm_api::Result;
use comm_api::prelude::*;
use comm_tests::harness::path::Path;
use comm_tests::soak::{Shim, duplicate_and_drop};

use crate::scenario::{Rank, Scenario, Stage, expect};

/// Enough for 100 groups.
const MAX_TAG: u32 = 1600;
const SPANNING: &[Path] = &[Path::MpiAlone, Path::MpiMachines];

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("tags_are_reused_and_late_messages_stay_out", 3, |rank| cycle(rank, 1500))
        .on(SPANNING)
        .judged(with_few_tags),
    // In so large a group, most ranks hear of a drop only by way of others.
    Scenario::new("tags_are_reused_on_18_ranks", 18, |rank| cycle(rank, 25))
        .on(&[Path::MpiAlone])
        .judged(|stage| with_tags(stage, 240)),
    Scenario::new("tags_run_out_only_with_live_groups", 2, hold_all_tags)
        .on(SPANNING)
        .judged(with_few_tags),
];

fn with_tags(stage: &Stage, max_tag: u32) {
    let outcome = Shim::MaxTag(max_tag).preload(stage.job(), &stage.marks.0).run();
    outcome.assert_success();
    // MPICH complains of any message that is left when it is finalized. Our own warning is due.
    assert_eq!(outcome.stdout, "");
    assert!(outcome.stderr.lines().all(|line| line.contains("never received")), "{outcome}");
}

fn with_few_tags(stage: &Stage) {
    with_tags(stage, MAX_TAG);
}

fn cycle(rank: &Rank, cycles: u64) -> Result<()> {
    duplicate_and_drop(rank, 1, cycles).unwrap_or_else(|fault| panic!("{fault}"));
    Ok(())
}

/// All the tags are taken, given back at once, and taken again. An aborted group's come back too.
fn hold_all_tags(rank: &Rank) -> Result<()> {
    let take_all = || (0..99).map(|_| rank.duplicate()).collect::<Result<Vec<_>>>();
    take_all()?.iter().for_each(|group| group.abort("enough"));
    drop(take_all()?);
    let _held = take_all()?;
    expect(rank.duplicate(), Backend, &[], &["tags for only 100 communicators"]);
    Ok(())
}
