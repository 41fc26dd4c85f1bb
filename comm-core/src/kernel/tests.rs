//! The kernels against `half`'s conversions and against each other, on each instruction set here.

use half::{bf16, f16};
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
