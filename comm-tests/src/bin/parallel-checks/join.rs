//! Ranks that run out of data at different steps.

use comm_api::parallel::{GradientBuckets, Join, Parameter};
use comm_api::prelude::*;
use comm_api::{ErrorKind, Result};

use crate::{Check, Rank, assert_fails};

pub const CHECKS: &[Check] = &[
    ("join/uneven", 1, a_rank_with_no_data_adds_zeros),
    ("join/first", 1, the_loop_can_end_with_the_first_rank),
    ("join/disagree", 2, an_error_ends_the_loop),
];

fn a_rank_with_no_data_adds_zeros(rank: &Rank) -> Result<()> {
    // Rank 1 has no batch at all, and the longest is not the last.
    let batches = |index: usize| [3, 0, 5, 1, 2][index % 5];
    let gradient = |index: usize, step: usize| (60 * (1 + index + 10 * step)) as f64;
    let parameters = ["pushed", "accumulated"]
        .map(|name| Parameter::new(name, DType::F64, &[]).device(rank.device));
    let mut buckets = GradientBuckets::new(&rank.comm, &parameters, 0)?;
    let mut steps = 0;
    for step in Join::new(&rank.comm, 0..batches(rank.index)) {
        let step = step?;
        assert_eq!(step.batch, Some(steps).filter(|&at| at < batches(rank.index)));
        if step.batch.is_some() {
            buckets.push("pushed", &gradient(rank.index, steps))?;
            buckets.accumulate("accumulated", &gradient(rank.index, steps))?;
        }
        buckets.push_rest()?;
        buckets.finish()?;

        let active: Vec<_> = (0..rank.size).filter(|&index| steps < batches(index)).collect();
        assert_eq!(step.active, active.len());
        let sum: f64 = active.iter().map(|&index| gradient(index, steps)).sum();
        for name in ["pushed", "accumulated"] {
            let mut average = 0f64;
            buckets.read(name, &mut average)?;
            let (found, expected) = (average * step.scale(), sum / active.len() as f64);
            assert!((found - expected).abs() < 1e-9, "{name}: {found}, not {expected}");
        }
        steps += 1;
    }
    assert_eq!(Some(steps), (0..rank.size).map(batches).max());
    Ok(())
}

fn the_loop_can_end_with_the_first_rank(rank: &Rank) -> Result<()> {
    let join = Join::new(&rank.comm, 0..1 + rank.size - rank.index).until_first_ends();
    let batches: Result<Vec<_>> = join.map(|step| Ok(step?.batch)).collect();
    assert_eq!(batches?, [Some(0), Some(1)]);
    Ok(())
}

fn an_error_ends_the_loop(rank: &Rank) -> Result<()> {
    let join = Join::new(&rank.comm, 0..3);
    let mut join = if rank.is_last() { join.until_first_ends() } else { join };
    assert_fails(join.next().transpose(), ErrorKind::Mismatch, "join/first");
    assert!(join.next().is_none());
    Ok(())
}
