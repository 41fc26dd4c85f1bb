//! The kernels against `half`'s and `float8`'s conversions and against each other, on each
//! instruction set here.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use num_complex::Complex;
use proptest::prelude::*;

use super::{Isa, Operand, Reducer, Reduction};
use crate::base::{DType, Element, ReduceOp};

fn fold_bytes(isa: Isa, reduction: Reduction, inputs: &[&[u8]]) -> Vec<u8> {
    let (mut out, mut echo) = (inputs[0].to_vec(), vec![0; inputs[0].len()]);
    let rest = inputs[1..].iter().map(|input| Operand::Bytes(input));
    let operands = std::iter::once(Operand::Output).chain(rest);
    Reducer::with_isa(isa).fold(reduction, &mut out, Some(&mut echo), operands);
    assert_eq!(out, echo);
    out
}

#[track_caller]
fn assert_folds_to<T: Element>(op: ReduceOp, inputs: &[&[T]], expected: &[T]) {
    let reduction = Reduction::new(T::DTYPE, op, inputs.len()).unwrap();
    let inputs: Vec<&[u8]> = inputs.iter().map(|input| bytemuck::cast_slice(input)).collect();
    for isa in Isa::available() {
        let out = fold_bytes(isa, reduction, &inputs);
        let mut pairs = out.chunks(size_of::<T>()).zip(expected);
        let wrong = pairs.position(|(got, expected)| got != bytemuck::bytes_of(expected));
        assert_eq!(wrong, None, "{isa} {} {op}", T::DTYPE);
    }
}

fn check_every_value<T: Element>(from_bits: fn(u16) -> T, widen: fn(T) -> f32, to: fn(f32) -> T) {
    let all: Vec<T> = (0..=u16::MAX).map(from_bits).collect();
    for step in [1u16, 3, 1021, 40503] {
        let other: Vec<T> = (0..=u16::MAX).map(|n| from_bits(n.wrapping_mul(step) ^ 1)).collect();
        let expect = |op: fn(f32, f32) -> f32| -> Vec<T> {
            let results = all.iter().zip(&other).map(|(&a, &b)| op(widen(a), widen(b)));
            results
                .map(|x| if x.is_nan() { to(f32::from_bits(0x7fc0_0000)) } else { to(x) })
                .collect()
        };
        assert_folds_to(ReduceOp::Sum, &[&all, &other], &expect(|a, b| a + b));
        assert_folds_to(ReduceOp::Prod, &[&all, &other], &expect(|a, b| a * b));
        assert_folds_to(ReduceOp::Avg, &[&all, &other], &expect(|a, b| (a + b) / 2.0));
    }
}

#[test]
fn every_half_value_rounds_as_the_half_crate_does() {
    check_every_value(f16::from_bits, f16::to_f32, f16::from_f32);
    check_every_value(bf16::from_bits, bf16::to_f32, bf16::from_f32);
}

/// The `float8` crate's rounding, with our NaN.
fn e4m3(value: f32) -> F8E4M3 {
    if value.is_nan() { F8E4M3::from_bits(0x7f) } else { F8E4M3::from_f32(value) }
}

/// Likewise, but the crate saturates where we overflow: from half a step past the greatest number.
fn e5m2(value: f32) -> F8E5M2 {
    match value {
        _ if value.is_nan() => F8E5M2::from_bits(0x7e),
        61440.0.. => F8E5M2::from_bits(0x7c),
        ..=-61440.0 => F8E5M2::from_bits(0xfc),
        _ => F8E5M2::from_f32(value),
    }
}

fn check_every_pair<T: Element>(from_bits: fn(u8) -> T, widen: fn(&T) -> f32, to: fn(f32) -> T) {
    let [a, b] =
        [0, 8].map(|shift| Vec::from_iter((0..=u16::MAX).map(|n| from_bits((n >> shift) as u8))));
    let check = |op, model: fn(f32, f32) -> f32| {
        let results = a.iter().zip(&b).map(|(a, b)| to(model(widen(a), widen(b))));
        assert_folds_to(op, &[&a, &b], &results.collect::<Vec<_>>());
    };
    fn numbers(a: f32, b: f32) -> impl Iterator<Item = f32> {
        [a, b].into_iter().filter(|value| !value.is_nan())
    }
    check(ReduceOp::Sum, |a, b| a + b);
    check(ReduceOp::Prod, |a, b| a * b);
    check(ReduceOp::Avg, |a, b| (a + b) / 2.0);
    check(ReduceOp::Min, |a, b| numbers(a, b).min_by(f32::total_cmp).unwrap_or(f32::NAN));
    check(ReduceOp::Max, |a, b| numbers(a, b).max_by(f32::total_cmp).unwrap_or(f32::NAN));
}

#[test]
fn every_pair_of_fp8_values_is_reduced_in_f32_and_rounded_once() {
    check_every_pair(F8E4M3::from_bits, F8E4M3::to_f32, e4m3);
    check_every_pair(F8E5M2::from_bits, F8E5M2::to_f32, e5m2);
}

/// What a sum of `dtype` makes of partial results, as between machines.
fn rounded(dtype: DType, values: &[f32]) -> Vec<u8> {
    let mut out = vec![0; values.len()];
    Reduction::new(dtype, ReduceOp::Sum, 2).unwrap().end(&mut out, bytemuck::cast_slice(values));
    out
}

#[test]
fn partial_results_round_to_fp8_at_and_around_every_tie() {
    // Every value and tie of either format is a bf16.
    let near = |high: u32| [high << 16, high << 16 | 1, high << 16 | 0xffff].map(f32::from_bits);
    let values: Vec<f32> = (0..=0xffff).flat_map(near).collect();
    let (narrow, wide) = (rounded(DType::F8E4M3, &values), rounded(DType::F8E5M2, &values));
    for (at, &value) in values.iter().enumerate() {
        assert_eq!(
            (narrow[at], wide[at]),
            (e4m3(value).to_bits(), e5m2(value).to_bits()),
            "{value}"
        );
    }
}

/// The expected bytes are those of `Tensor.to` in torch 2.13.
#[test]
fn fp8_overflows_as_in_torch() {
    let values = [448.0, 465.0, 57344.0, 61439.0, 61440.0, f32::INFINITY, f32::NEG_INFINITY];
    assert_eq!(rounded(DType::F8E4M3, &values), [0x7e, 0x7e, 0x7e, 0x7e, 0x7e, 0x7e, 0xfe]);
    assert_eq!(rounded(DType::F8E5M2, &values), [0x5f, 0x5f, 0x7b, 0x7b, 0x7c, 0x7c, 0xfc]);
}

#[test]
fn complex_numbers_multiply_as_pairs_and_add_as_parts() {
    let all = |re, im| [Complex::<f32>::new(re, im); 19];
    let inputs: [&[_]; 3] = [&all(1.0, 2.0), &all(3.0, -1.0), &all(2.0, 0.5)];
    assert_folds_to(ReduceOp::Prod, &inputs, &all(7.5, 12.5));
    assert_folds_to(ReduceOp::Sum, &inputs, &all(6.0, 1.5));
    assert_folds_to(ReduceOp::Avg, &inputs, &all(2.0, 0.5));
}

#[test]
fn min_and_max_skip_nan_and_order_zeros() {
    let nan = f32::from_bits(0x7fc0_0000);
    let a = [nan, 1.0, -nan, 0.0, -0.0].repeat(9);
    let b = [2.0, nan, -nan, -0.0, 0.0].repeat(9);
    assert_folds_to(ReduceOp::Min, &[&a, &b], &[2.0, 1.0, nan, -0.0, -0.0].repeat(9));
    assert_folds_to(ReduceOp::Max, &[&a, &b], &[2.0, 1.0, nan, 0.0, 0.0].repeat(9));
}

#[test]
fn integer_avg_divides_the_wrapped_sum_by_any_rank_count() {
    assert_folds_to(ReduceOp::Avg, &[&[1i8, -1][..]; 300], &[0, 0]);
    assert_folds_to(ReduceOp::Avg, &[&[i32::MIN, 7], &[1, -14], &[0, 0]], &[-715_827_882, -2]);
    assert_folds_to(ReduceOp::Avg, &[&[u64::MAX - 2], &[1]], &[u64::MAX / 2]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, failure_persistence: None, ..Default::default() })]

    #[test]
    fn blocks_give_the_bits_of_single_elements(bytes in prop::collection::vec(any::<u8>(), 864)) {
        let inputs: Vec<&[u8]> = bytes.chunks(288).collect();
        let pairs = DType::ALL.iter().flat_map(|&d| ReduceOp::ALL.iter().map(move |&op| (d, op)));
        for reduction in pairs.filter_map(|(dtype, op)| Reduction::new(dtype, op, 3).ok()) {
            let size = reduction.dtype().size();
            let singly: Vec<u8> = (0..288).step_by(size).flat_map(|at| {
                let elements: Vec<_> = inputs.iter().map(|input| &input[at..at + size]).collect();
                fold_bytes(Isa::available()[0], reduction, &elements)
            }).collect();
            for isa in Isa::available() {
                prop_assert_eq!(&fold_bytes(isa, reduction, &inputs), &singly, "{} {:?}", isa, reduction);
            }
        }
    }
}
