//! The synchronized gather.

use std::time::Duration;

use comm_api::parallel::SyncGather;
use comm_api::prelude::*;
use comm_api::{ErrorKind, Result};
use ndarray::{ArrayD, Axis, Dimension, Slice};

use crate::{Check, Rank, assert_fails};

pub const CHECKS: &[Check] = &[
    ("gather/every_dim", 1, forward_and_backward_along_every_dim),
    ("gather/no_group", 1, no_group_is_the_identity),
    ("gather/metrics", 1, forward_and_backward_are_counted_apart),
    ("gather/bad_arguments", 1, bad_arguments_fail_everywhere),
    ("gather/not_equal", 2, declared_sizes_are_checked),
    ("gather/no_deadline", 2, the_groups_deadline_does_not_apply),
    ("gather/deadline", 2, a_timeout_says_what_was_gathered),
];

/// Distinct whole numbers.
fn numbered(shape: &[usize]) -> ArrayD<f32> {
    ArrayD::from_shape_fn(shape, |at| at.slice().iter().fold(0, |n, digit| 32 * n + digit) as f32)
}

fn forward_and_backward_along_every_dim(rank: &Rank) -> Result<()> {
    let upload = |array: &ArrayD<f32>| rank.tensor(array.iter().copied(), array.shape());
    let check = |found: &Tensor, expected: &ArrayD<f32>| {
        rank.assert_holds(found, &expected.iter().copied().collect::<Vec<_>>(), expected.shape());
    };
    let uneven: Vec<_> = (0..rank.size).map(|index| [3, 0, 1, 2][index % 4]).collect();
    let cases = [(uneven, false), (vec![2; rank.size], true), (vec![0; rank.size], true)];
    for (dim, (sizes, equal)) in (0..3).flat_map(|dim| cases.iter().map(move |case| (dim, case))) {
        let mut shape = [2, 3, 4];
        shape[dim] = sizes.iter().sum();
        let (whole, start) = (numbered(&shape), sizes[..rank.index].iter().sum::<usize>());
        let own =
            whole.slice_axis(Axis(dim), Slice::from(start..start + sizes[rank.index])).to_owned();
        let gather = SyncGather::new(Some(&rank.comm)).dim(dim).equal_sizes(*equal);

        let (all, found_sizes) = gather.forward(&upload(&own)?)?;
        check(&all, &whole);
        assert_eq!(&found_sizes, sizes);

        let (weight, weights) = (rank.index + 1, rank.size * (rank.size + 1) / 2);
        let gradient = upload(&(&whole * weight as f32))?;
        check(&gather.backward(&gradient, sizes)?, &(&own * weights as f32));
        check(&gather.sum_gradients(false).backward(&gradient, sizes)?, &(&own * weight as f32));
    }
    Ok(())
}

fn no_group_is_the_identity(rank: &Rank) -> Result<()> {
    let (gather, values) = (SyncGather::new(None).dim(1), [1i32, 2, 3, 4, 5, 6]);
    let (all, sizes) = gather.forward(&rank.tensor(values, &[2, 3])?)?;
    rank.assert_holds(&all, &values, &[2, 3]);
    assert_eq!(sizes, [3]);
    rank.assert_holds(&gather.backward(&all, &sizes)?, &values, &[2, 3]);
    assert_fails(gather.forward(&values), ErrorKind::InvalidArgument, "dim 1 is out of range");
    for sizes in [&[2][..], &[1, 2], &[]] {
        assert_fails(gather.backward(&all, sizes), ErrorKind::InvalidArgument, "add up to 3");
    }
    Ok(())
}

fn forward_and_backward_are_counted_apart(rank: &Rank) -> Result<()> {
    let gather = SyncGather::new(Some(&rank.comm)).label("text");
    let input = rank.tensor([1f32; 6], &[2, 3])?;
    gather.forward(&input)?;
    gather.forward(&input)?;
    let (all, sizes) = gather.clone().equal_sizes(true).forward(&input)?;
    gather.backward(&all, &sizes)?;
    gather.sum_gradients(false).backward(&all, &sizes)?;
    rank.comm.synchronize()?;

    let (metrics, bytes) = (rank.comm.metrics(), 24 * rank.size as u64);
    let labeled = metrics.iter().filter(|metric| !metric.label.is_empty());
    let found: Vec<_> =
        labeled.map(|m| (m.label.as_str(), m.operation, m.calls, m.bytes)).collect();
    let expected = [
        ("text/backward", "reduce_scatter_split", 1, bytes),
        ("text/forward", "all_gather_base", 1, bytes),
        ("text/forward", "all_gather_cat", 2, 2 * bytes),
    ];
    assert_eq!(found, expected);
    Ok(())
}

fn bad_arguments_fail_everywhere(rank: &Rank) -> Result<()> {
    let input = rank.tensor([1f32], if rank.is_last() { &[] } else { &[1] })?;
    let gather = SyncGather::new(Some(&rank.comm));
    for equal in [false, true] {
        let result = gather.clone().equal_sizes(equal).forward(&input);
        rank.assert_last_refused(result, "dim 0 is out of range for shape []");
    }
    let rows = rank.size + usize::from(rank.is_last());
    let result = gather.backward(&rank.tensor(vec![1f32; rows], &[rows])?, &vec![1; rank.size]);
    rank.assert_last_refused(result, "the sizes add up to");
    Ok(())
}

fn declared_sizes_are_checked(rank: &Rank) -> Result<()> {
    for dim in 0..2 {
        let mut shape = [2, 2];
        shape[dim] += usize::from(rank.is_last());
        let input = rank.tensor(vec![1f32; shape[0] * shape[1]], &shape)?;
        let result = SyncGather::new(Some(&rank.comm)).dim(dim).equal_sizes(true).forward(&input);
        let error = assert_fails(result, ErrorKind::Mismatch, &format!("has shape {shape:?}"));
        assert_eq!(error.ranks(), [rank.size - 1]);
    }
    Ok(())
}

fn the_groups_deadline_does_not_apply(rank: &Rank) -> Result<()> {
    let gather = SyncGather::new(Some(&rank.comm.with_timeout(Duration::from_millis(1))));
    for gather in [gather.clone(), gather.timeout(None)] {
        if rank.is_last() {
            std::thread::sleep(Duration::from_millis(150));
        }
        assert_eq!(gather.forward(&rank.tensor([1f32], &[1])?)?.1, vec![1; rank.size]);
    }
    Ok(())
}

fn a_timeout_says_what_was_gathered(rank: &Rank) -> Result<()> {
    if rank.index != 0 {
        return Ok(());
    }
    let gather = SyncGather::new(Some(&rank.comm)).dim(1).label("image");
    let result =
        gather.timeout(Duration::from_millis(200)).forward(&rank.tensor([0f32; 6], &[2, 3])?);
    let words = [
        "\"image/forward\" timed out after 0.2 s on rank 0",
        "shape [2, 3], and gathers along dim 1",
    ];
    comm_tests::harness::expect_error(result, ErrorKind::Timeout, &words);
    Ok(())
}
