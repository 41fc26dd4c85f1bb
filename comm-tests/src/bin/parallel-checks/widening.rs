//! 16-bit gradients in f32 buckets.

use comm_api::parallel::{GradientBuckets, Parameter};
use comm_api::prelude::*;
use comm_api::{ErrorKind, Result, bf16, f16};

use crate::{Check, Rank, assert_fails};

pub const CHECKS: &[Check] = &[
    ("widening/sums", 1, sums_keep_the_bits_that_16_would_lose),
    ("widening/bad_dtypes", 2, other_dtypes_fail_everywhere),
];

fn sums_keep_the_bits_that_16_would_lose(rank: &Rank) -> Result<()> {
    let parameters =
        [("b", DType::BF16), ("h", DType::F16), ("f", DType::F32)].map(|(name, dtype)| {
            Parameter::new(name, dtype, &[2]).average_in(DType::F32).device(rank.device)
        });
    let mut buckets = GradientBuckets::new(&rank.comm, &parameters, usize::MAX)?;
    let (large, small) = ([4096f32, -8192.0], [1f32, (2 * rank.index) as f32]);
    buckets.accumulate("b", &rank.tensor(large.map(bf16::from_f32), &[2])?)?;
    buckets.push("b", &rank.tensor(small.map(bf16::from_f32), &[2])?)?;
    buckets.accumulate("h", &rank.tensor(large, &[2])?)?;
    buckets.push("h", &rank.tensor(small.map(f16::from_f32), &[2])?)?;
    assert_fails(buckets.push("f", &[bf16::ONE; 2]), ErrorKind::InvalidArgument, "has 2 bf16");
    buckets.push("f", &small)?;
    buckets.finish()?;
    rank.comm.synchronize()?;
    assert_eq!(rank.comm.metrics().get("", "all_reduce").map(|sum| sum.bytes), Some(24));

    let (expected, mut wide) = ([4097.0, (rank.size - 1) as f32 - 8192.0], [0f32; 2]);
    for name in ["b", "h"] {
        buckets.read(name, &mut wide)?;
        // NCCL multiplies by a rounded 1/size.
        assert!(wide.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.01), "{name}: {wide:?}");
    }
    let mut rounded = rank.tensor([f16::ZERO; 2], &[2])?;
    buckets.read("h", &mut rounded)?;
    rank.assert_holds(&rounded, &wide.map(f16::from_f32), &[2]);
    let mut rounded = [bf16::ZERO; 2];
    buckets.read("b", &mut rounded)?;
    assert_eq!(rounded, expected.map(bf16::from_f32));
    assert_fails(buckets.read("h", &mut rounded), ErrorKind::InvalidArgument, "has 2 f16");
    Ok(())
}

fn other_dtypes_fail_everywhere(rank: &Rank) -> Result<()> {
    let with_last_in = |dtype| {
        let dtype = if rank.is_last() { dtype } else { DType::BF16 };
        let parameter = Parameter::new("w", DType::BF16, &[2]).average_in(dtype);
        GradientBuckets::new(&rank.comm, &[parameter], 0)
    };
    rank.assert_last_refused(with_last_in(DType::F16), "cannot be averaged in f16");
    assert_fails(with_last_in(DType::F32), ErrorKind::Mismatch, "as f32 in bucket 0");
    Ok(())
}
