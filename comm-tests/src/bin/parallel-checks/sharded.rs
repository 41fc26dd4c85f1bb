//! Sharded parameters.

use comm_api::parallel::{ShardedParameters, shares};
use comm_api::prelude::*;
use comm_api::{Result, bf16};

use crate::{Check, Rank};

pub const CHECKS: &[Check] = &[
    ("sharded/any_length", 1, any_length_from_any_root),
    ("sharded/from_shard", 1, pieces_of_any_lengths_are_sharded_evenly),
    ("sharded/bad_arguments", 1, bad_arguments_fail_everywhere),
];

fn any_length_from_any_root(rank: &Rank) -> Result<()> {
    for length in [0, 1, rank.size, 2 * rank.size + 1, 251] {
        let root = length % rank.size;
        let whole: Vec<_> = (0..length).map(|at| bf16::from_f32(at as f32)).collect();
        let mut parameters = if rank.index == root {
            ShardedParameters::scatter(&rank.comm, &rank.tensor(whole.clone(), &[length])?, root)?
        } else {
            ShardedParameters::scatter(&rank.comm, &true, root)?
        };
        let range = parameters.range();
        assert_eq!(range.len(), length / rank.size + usize::from(rank.index < length % rank.size));
        rank.assert_holds(parameters.shard(), &whole[range.clone()], &[range.len()]);
        rank.assert_holds(&parameters.gather()?, &whole, &[length]);

        let gradients =
            rank.tensor((0..length).map(|at| (at * (rank.index + 1)) as f32), &[length])?;
        let sum = |at: usize| (at * rank.size * (rank.size + 1) / 2) as f32;
        let found = parameters.reduce_scatter(&gradients, ReduceOp::Sum)?;
        rank.assert_holds(&found, &range.clone().map(sum).collect::<Vec<_>>(), &[range.len()]);

        *parameters.shard_mut() = found;
        rank.assert_holds(
            &parameters.gather()?,
            &(0..length).map(sum).collect::<Vec<_>>(),
            &[length],
        );
    }
    Ok(())
}

fn pieces_of_any_lengths_are_sharded_evenly(rank: &Rank) -> Result<()> {
    for (length, saved_by) in [(0, 1), (1, 4), (23, 1), (23, 2), (23, rank.size), (251, 7)] {
        let whole: Vec<_> = (0..length).map(|at| at as f32).collect();
        // Each rank reads its share of the files that `saved_by` ranks wrote, which may be none.
        let files = shares(&rank.comm, saved_by).swap_remove(rank.index);
        let piece = &whole[length * files.start / saved_by..length * files.end / saved_by];
        let piece = rank.tensor(piece.iter().copied(), &[piece.len()])?;
        let parameters = ShardedParameters::from_shard(&rank.comm, &piece)?;
        let range = shares(&rank.comm, length).swap_remove(rank.index);
        assert_eq!(parameters.range(), range);
        rank.assert_holds(parameters.shard(), &whole[range.clone()], &[range.len()]);
        rank.assert_holds(&parameters.gather()?, &whole, &[length]);
    }
    Ok(())
}

fn bad_arguments_fail_everywhere(rank: &Rank) -> Result<()> {
    let zeros = |shape: &[usize]| Tensor::zeros(DType::F32, shape)?.to_device(rank.device);
    let on_last = |odd: &[usize]| zeros(if rank.is_last() { odd } else { &[6] });
    let scatter = |whole, root| ShardedParameters::scatter(&rank.comm, &whole, root);
    let last = rank.size - 1;
    rank.assert_last_refused(scatter(zeros(&[2, 3])?, last), "must be flat, but has shape [2, 3]");
    let root = if rank.is_last() { rank.size } else { 0 };
    rank.assert_last_refused(scatter(zeros(&[6])?, root), "is out of range");
    let resumed = ShardedParameters::from_shard(&rank.comm, &on_last(&[2, 3])?);
    rank.assert_last_refused(resumed, "must be flat");

    let mut parameters = scatter(zeros(&[6])?, 0)?;
    let reduce = |gradients| parameters.reduce_scatter(&gradients, ReduceOp::Avg);
    rank.assert_last_refused(reduce(on_last(&[7])?), "7 gradients for 6 parameters");
    rank.assert_last_refused(reduce(on_last(&[6, 1])?), "must be flat");
    if rank.is_last() {
        *parameters.shard_mut() = zeros(&[9])?;
    }
    rank.assert_last_refused(parameters.gather(), "the shard has shape [9]");
    Ok(())
}
