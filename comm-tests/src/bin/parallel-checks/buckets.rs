//! Gradient buckets.

use comm_api::parallel::{GradientBuckets, Parameter};
use comm_api::prelude::*;
use comm_api::{ErrorKind, Result, bf16, f16};

use crate::{Check, Rank, assert_fails};

pub const CHECKS: &[Check] = &[
    ("buckets/any_order", 1, any_order),
    ("buckets/start_early", 1, start_once_full_and_in_order),
    ("buckets/mixed", 1, mixed_dtypes_frozen_and_accumulated),
    ("buckets/in_place", 1, gradients_are_written_and_read_in_their_buckets),
    ("buckets/missing", 1, a_missing_gradient_is_named_and_can_follow),
    ("buckets/discard", 1, a_step_can_be_discarded),
    ("buckets/failed_discard", 1, a_discard_hides_no_failure_of_the_communicator),
    ("buckets/misuse", 1, misuse_changes_nothing),
    ("buckets/bad_parameters", 1, bad_parameters_fail_everywhere),
    ("buckets/other_parameters", 2, ranks_compare_their_parameters),
];

const MODEL: [(&str, &[usize]); 6] = [
    ("w1", &[5, 7]),
    ("b1", &[7]),
    ("empty", &[0, 3]),
    ("w2", &[2, 3]),
    ("b2", &[3]),
    ("scale", &[]),
];

/// Makes three buckets: `scale` to `empty`, then `b1`, then `w1`, which is over the size.
const BUCKET_BYTES: usize = 40;

fn model(rank: &Rank, bucket_bytes: usize) -> Result<GradientBuckets> {
    let parameters =
        MODEL.map(|(name, shape)| Parameter::new(name, DType::F32, shape).device(rank.device));
    GradientBuckets::new(&rank.comm, &parameters, bucket_bytes)
}

/// Distinct whole numbers. Rank `r` adds `2 * r`, so the average adds `size - 1`.
fn values(parameter: usize, step: usize, added: usize) -> Vec<f32> {
    let count = MODEL[parameter].1.iter().product();
    (0..count).map(|at: usize| (10_000 * step + 100 * parameter + at + added) as f32).collect()
}

fn push(rank: &Rank, buckets: &mut GradientBuckets, parameter: usize, step: usize) -> Result<()> {
    let (name, shape) = MODEL[parameter];
    buckets.push(name, &rank.tensor(values(parameter, step, 2 * rank.index), shape)?)
}

fn check_averages(rank: &Rank, buckets: &GradientBuckets, step: usize) -> Result<()> {
    for (parameter, (name, shape)) in MODEL.into_iter().enumerate() {
        let expected = values(parameter, step, rank.size - 1);
        let mut on_device = Tensor::zeros(DType::F32, shape)?.to_device(rank.device)?;
        let mut on_host = vec![0f32; expected.len()];
        buckets.read(name, &mut on_device)?;
        buckets.read(name, &mut on_host)?;
        assert_eq!(on_device.to_vec::<f32>()?, on_host);
        // NCCL multiplies by a rounded 1/size.
        let close = |(a, b): (&f32, &f32)| (a - b).abs() <= 4.0 * f32::EPSILON * b;
        assert!(on_host.iter().zip(&expected).all(close), "{name}: {on_host:?}, not {expected:?}");
    }
    Ok(())
}

fn whole_step(rank: &Rank, buckets: &mut GradientBuckets, step: usize) -> Result<()> {
    let mut order = [0, 1, 2, 3, 4, 5];
    order.rotate_left((rank.index + step) % MODEL.len());
    if rank.index % 2 == 1 {
        order.reverse();
    }
    order.into_iter().try_for_each(|parameter| push(rank, buckets, parameter, step))?;
    buckets.finish()?;
    check_averages(rank, buckets, step)
}

fn all_reduces(rank: &Rank) -> Result<(u64, u64)> {
    rank.comm.synchronize()?;
    Ok(rank.comm.metrics().get("", "all_reduce").map_or((0, 0), |sum| (sum.calls, sum.bytes)))
}

fn any_order(rank: &Rank) -> Result<()> {
    for bucket_bytes in [0, BUCKET_BYTES, usize::MAX] {
        let mut buckets = model(rank, bucket_bytes)?;
        (0..3).try_for_each(|step| whole_step(rank, &mut buckets, step))?;
    }
    GradientBuckets::new(&rank.comm, &[], BUCKET_BYTES)?.finish()
}

fn gradients_are_written_and_read_in_their_buckets(rank: &Rank) -> Result<()> {
    const LONG: usize = 50_000;
    let parameters =
        [("w", LONG), ("b", 3)].map(|(name, len)| Parameter::new(name, DType::F64, &[len]));
    let mut buckets = GradientBuckets::new(&rank.comm, &parameters, usize::MAX)?;
    let refused = |outcome: Result<()>, words| {
        comm_tests::harness::expect_error(outcome, ErrorKind::InvalidArgument, &[words]);
    };
    for step in 0..2 {
        refused(buckets.gradient_mut::<f32>("w").map(drop), "holds f64, not f32");
        refused(buckets.push_in_place("w"), "has no gradient");
        let own = (step + 2 * rank.index..).map(|value| value as f64);
        buckets.gradient_mut("w")?.iter_mut().zip(own).for_each(|(to, value)| *to = value);
        buckets.push_in_place("w")?;
        refused(buckets.gradient_mut::<f64>("w").map(drop), "already has its last gradient");
        refused(buckets.average::<f64>("w").map(drop), "has no average");
        buckets.accumulate("b", &[1f64, 2.0, 3.0])?;
        buckets.gradient_mut::<f64>("b")?[1] += 10.0;
        buckets.push("b", &[100f64; 3])?;
        buckets.finish()?;
        // NCCL multiplies by a rounded 1/size.
        let whole =
            |name| buckets.average::<f64>(name).map(|all| all.iter().map(|it| it.round() as usize));
        assert!(
            whole("w")?.eq((step + rank.size - 1..).take(LONG)) && whole("b")?.eq([101, 112, 103])
        );
    }
    Ok(())
}

fn start_once_full_and_in_order(rank: &Rank) -> Result<()> {
    let mut buckets = model(rank, BUCKET_BYTES)?;
    // If a push waited for the peers, rank 0 would never let them begin.
    if rank.index != 0 {
        rank.world.barrier()?;
    }
    [1, 5, 4, 3, 2].into_iter().try_for_each(|parameter| push(rank, &mut buckets, parameter, 0))?;
    if rank.index == 0 {
        rank.world.barrier()?;
    }
    assert_eq!(all_reduces(rank)?, (2, 40 + 28));
    push(rank, &mut buckets, 0, 0)?;
    assert_eq!(all_reduces(rank)?, (3, 40 + 28 + 140));
    buckets.finish()?;

    // Full buckets wait for the first, which lacks only its empty parameter.
    [0, 1, 3, 4, 5].into_iter().try_for_each(|parameter| push(rank, &mut buckets, parameter, 1))?;
    assert_eq!(all_reduces(rank)?.0, 3);
    push(rank, &mut buckets, 2, 1)?;
    assert_eq!(all_reduces(rank)?.0, 6);
    buckets.finish()?;
    check_averages(rank, &buckets, 1)
}

fn mixed_dtypes_frozen_and_accumulated(rank: &Rank) -> Result<()> {
    type Make = fn(&Rank, [f32; 2]) -> Result<Tensor>;
    let kinds: [(&str, DType, Make); 5] = [
        ("f16", DType::F16, |rank, values| rank.tensor(values.map(f16::from_f32), &[2])),
        ("f32", DType::F32, |rank, values| rank.tensor(values, &[2])),
        ("bf16", DType::BF16, |rank, values| rank.tensor(values.map(bf16::from_f32), &[2])),
        ("f64", DType::F64, |rank, values| rank.tensor(values.map(f64::from), &[2])),
        ("more f32", DType::F32, |rank, values| rank.tensor(values, &[2])),
    ];
    let mut parameters = kinds
        .map(|(name, dtype, _)| Parameter::new(name, dtype, &[2]).device(rank.device))
        .to_vec();
    parameters.insert(2, Parameter::new("frozen", DType::I64, &[1000]).frozen(true));
    // Pairs of ranks, whose averages are exact in every dtype and on every backend.
    let pair = rank.comm.split(Some(rank.index / 2), 0)?.expect("a group");
    let mut buckets = GradientBuckets::new(&pair, &parameters, 1 << 20)?;

    // The second step ends with no push, and must not see the first one's sums.
    for (step, pushes) in [true, false].into_iter().enumerate() {
        for micro_batch in 0..3 {
            for (at, (name, _, make)) in kinds.into_iter().enumerate() {
                let value = (at + micro_batch + 2 * pair.rank()) as f32;
                let gradient = make(rank, [value, -2.0 * value])?;
                match micro_batch {
                    2 if pushes => buckets.push(name, &gradient)?,
                    _ => buckets.accumulate(name, &gradient)?,
                }
            }
        }
        buckets.finish()?;
        for (at, (name, dtype, make)) in kinds.into_iter().enumerate() {
            let sum = 3.0 * (at + pair.size()) as f32;
            let (mut found, expected) = (make(rank, [0.0; 2])?, make(rank, [sum, -2.0 * sum])?);
            buckets.read(name, &mut found)?;
            match dtype {
                DType::F16 => assert_eq!(found.to_vec::<f16>()?, expected.to_vec()?),
                DType::BF16 => assert_eq!(found.to_vec::<bf16>()?, expected.to_vec()?),
                DType::F32 => assert_eq!(found.to_vec::<f32>()?, expected.to_vec::<f32>()?),
                _ => assert_eq!(found.to_vec::<f64>()?, expected.to_vec::<f64>()?),
            }
        }
        pair.synchronize()?;
        let (metrics, steps) = (pair.metrics(), step as u64 + 1);
        let sum = metrics.get("", "all_reduce").expect("all-reduces");
        assert_eq!((sum.calls, sum.bytes), (4 * steps, 40 * steps));
    }
    assert_fails(buckets.push("frozen", &0i64), ErrorKind::InvalidArgument, "\"frozen\" is frozen");
    Ok(())
}

fn a_missing_gradient_is_named_and_can_follow(rank: &Rank) -> Result<()> {
    let mut buckets = model(rank, BUCKET_BYTES)?;
    for (missing, (name, _)) in MODEL.into_iter().enumerate() {
        let arrives = |parameter: &usize| *parameter != missing || !rank.is_last();
        (0..6)
            .filter(arrives)
            .try_for_each(|parameter| push(rank, &mut buckets, parameter, missing))?;
        for _attempt in 0..2 {
            rank.assert_last_refused(
                buckets.finish(),
                &format!("no gradient arrived for {name:?}"),
            );
        }
        if rank.is_last() {
            push(rank, &mut buckets, missing, missing)?;
        }
        buckets.finish()?;
        check_averages(rank, &buckets, missing)?;
    }
    assert_eq!(all_reduces(rank)?.0, 3 * 6, "a bucket was averaged twice");

    let many: Vec<_> =
        (0..11).map(|at| Parameter::new(format!("p{at}"), DType::F32, &[1])).collect();
    let result = GradientBuckets::new(&rank.comm, &many, BUCKET_BYTES)?.finish();
    assert_fails(result, ErrorKind::InvalidArgument, "\"p4\", \"p3\" and 3 more");
    Ok(())
}

fn a_step_can_be_discarded(rank: &Rank) -> Result<()> {
    let mut buckets = model(rank, BUCKET_BYTES)?;
    // Each rank has got to another point of the backward pass.
    (2 * rank.index % 6..6).try_for_each(|parameter| push(rank, &mut buckets, parameter, 0))?;
    buckets.discard()?;
    assert_fails(buckets.read("scale", &mut 0f32), ErrorKind::InvalidArgument, "has no average");
    whole_step(rank, &mut buckets, 1)
}

fn a_discard_hides_no_failure_of_the_communicator(rank: &Rank) -> Result<()> {
    let comm = rank.comm.duplicate()?;
    let parameters = ["first", "last"].map(|name| Parameter::new(name, DType::F32, &[]));
    let mut buckets = GradientBuckets::new(&comm, &parameters, size_of::<f32>())?;
    rank.world.barrier()?;
    comm.abort("enough");
    // This starts the bucket of `last`. That of `first` has no gradient.
    buckets.push("last", &1f32)?;
    assert_fails(buckets.discard(), ErrorKind::Backend, "enough");
    Ok(())
}

fn misuse_changes_nothing(rank: &Rank) -> Result<()> {
    let invalid = |result, text| drop(assert_fails(result, ErrorKind::InvalidArgument, text));
    let mut buckets = model(rank, BUCKET_BYTES)?;
    invalid(buckets.push("w3", &0f32), "no parameter \"w3\"");
    invalid(buckets.push("b2", &rank.tensor([0f64; 3], &[3])?), "the gradient has 3 f64");
    invalid(buckets.push("w2", &rank.tensor([0f32; 6], &[3, 2])?), "6 f32 of shape [3, 2]");
    invalid(buckets.accumulate("b2", &[0f32; 4]), "\"b2\" has 3 f32 of shape [3], but");
    (0..6).try_for_each(|parameter| push(rank, &mut buckets, parameter, 0))?;
    invalid(buckets.push("scale", &0f32), "already has its last gradient");
    invalid(buckets.accumulate("scale", &0f32), "already has its last gradient");
    invalid(buckets.read("scale", &mut 0f32), "call `finish` first");
    buckets.finish()?;
    invalid(buckets.read("b2", &mut [0f32; 2]), "`out` has 2 f32");
    check_averages(rank, &buckets, 0)
}

fn bad_parameters_fail_everywhere(rank: &Rank) -> Result<()> {
    let good = Parameter::new("w", DType::F32, &[2]);
    for (bad, text) in [
        (good.clone(), "two parameters are called \"w\""),
        (Parameter::new("steps", DType::I64, &[]), "\"steps\" is i64"),
        (Parameter::new("vast", DType::F32, &[usize::MAX, 2]), "overflows; it is that of \"vast\""),
    ] {
        let parameters = [good.clone(), bad];
        let given = &parameters[..1 + usize::from(rank.is_last())];
        rank.assert_last_refused(GradientBuckets::new(&rank.comm, given, BUCKET_BYTES), text);
    }
    Ok(())
}

fn ranks_compare_their_parameters(rank: &Rank) -> Result<()> {
    let [a, b] = ["a", "b"].map(|name| Parameter::new(name, DType::F32, &[2]));
    let usual = [a.clone(), b.clone()];
    for (odd, bytes, text) in [
        ([b.clone(), a.clone()], 64, "has \"a\" (f32 [2]) in bucket 0, where rank 0 has \"b\""),
        ([a.frozen(true), b], 64, "has no more parameters, where rank 0 has \"a\""),
        (usual.clone(), 8, "in bucket 1, where rank 0 has \"a\" (f32 [2]) in bucket 0"),
    ] {
        let (given, bytes) = if rank.is_last() { (&odd, bytes) } else { (&usual, 64) };
        let error =
            assert_fails(GradientBuckets::new(&rank.comm, given, bytes), ErrorKind::Mismatch, text);
        assert_eq!(error.ranks(), [rank.size - 1]);
    }
    Ok(())
}
