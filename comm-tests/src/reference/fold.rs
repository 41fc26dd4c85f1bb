//! Reductions, one element at a time, and how far a correct result may be from each.
//!
//! # The tolerance
//!
//! With unit roundoff `u`, `k` roundings in any order leave a sum within `γ·M` of the true one,
//! where `γ = (1 + u)^k - 1` and `M = Σ|x|`; for a product, `M = Π|x|`. On `n` ranks, `k` is `n - 1`,
//! or `n + 1` for `Avg`, which may multiply by a rounded `1/n`, and whose `M` is divided by `n`.
//! The left fold here and the backend each err by at most their own `γ·M`, so the backend's value
//! is within the sum of the two of the fold's. Both ends of that interval are then rounded to the
//! dtype, since rounding keeps order. For f16 and bf16 on the CPU, where `u` is f32's, the ends
//! nearly always round to one value, so a second rounding along the way does not pass.
//!
//! There is no tolerance where no order can round: whole numbers whose `M` is at most `1/u`.
//!
//! A complex sum is that of each part. A complex multiplication errs by at most `√5·u` of the result's
//! modulus (Brent, Percival and Zimmermann, 2007), so each part of a product has that in place of `u`.

use comm_api::{DType, ReduceOp};

use super::number::{Float, Integer, Number};
use super::{Expected, Rounding};
use crate::reference::array::Array;

/// Whether `op` is defined for `dtype`.
pub fn is_defined(dtype: DType, op: ReduceOp) -> bool {
    match op {
        _ if dtype == DType::Struct => false,
        ReduceOp::Min | ReduceOp::Max => !is_complex(dtype),
        ReduceOp::BitAnd | ReduceOp::BitOr | ReduceOp::BitXor => !dtype.is_float(),
        ReduceOp::Avg => dtype != DType::Bool,
        _ => true,
    }
}

fn is_complex(dtype: DType) -> bool {
    matches!(dtype, DType::ComplexF32 | DType::ComplexF64)
}

/// The left fold of every rank's input. `op` must [be defined](is_defined) for their dtype.
pub fn reduce(inputs: &[Array], op: ReduceOp, rounding: Rounding) -> Expected {
    let Array { dtype, shape, .. } = &inputs[0];
    let column = |at| inputs.iter().map(move |input| input.bits(at));
    let (bits, slacks): (Vec<u64>, Vec<Option<f64>>) = (0..inputs[0].components())
        .map(|at| match Number::of(*dtype) {
            Number::Bool => (fold_bools(column(at), op), None),
            Number::Integer(format) => (fold_integers(format, column(at), op), None),
            Number::Float(format) if is_complex(*dtype) && op == ReduceOp::Prod => {
                let parts = column(at & !1).zip(column(at | 1));
                let values: Vec<_> =
                    parts.map(|(re, im)| [re, im].map(|x| format.decode(x))).collect();
                let part = complex_product(format, &values)[at & 1];
                (format.encode(part), complex_slack(format, &values, rounding))
            }
            Number::Float(format) => {
                let values: Vec<f64> = column(at).map(|bits| format.decode(bits)).collect();
                let held = fold_floats(format.accumulator(), &values, op);
                (format.encode(held), slack(format, &values, op, held, rounding))
            }
        })
        .unzip();
    let doubles = if is_complex(*dtype) { DType::ComplexF64 } else { DType::F64 };
    let slack = slacks.iter().any(Option::is_some).then(|| {
        Array::from_bits(doubles, shape, slacks.iter().map(|s| s.unwrap_or(0.0).to_bits()))
    });
    Expected { array: Array::from_bits(*dtype, shape, bits), slack, sizes: Vec::new() }
}

/// Jittor's mean of integers: their wrapped sum as a float, divided by `ranks`.
pub(super) fn float_mean(sum: &Array, ranks: usize) -> Array {
    let Number::Integer(format) = Number::of(sum.dtype) else { panic!("not integers") };
    let sums = (0..sum.count()).map(|at| format.decode(sum.bits(at)));
    let flat = match sum.dtype.size() {
        8 => Array::of(&sums.map(|sum| sum as f64 / ranks as f64).collect::<Vec<_>>()),
        _ => Array::of(&sums.map(|sum| sum as f32 / ranks as f32).collect::<Vec<_>>()),
    };
    flat.reshaped(&sum.shape)
}

fn fold_bools(column: impl ExactSizeIterator<Item = u64>, op: ReduceOp) -> u64 {
    let (ranks, trues) = (column.len(), column.filter(|&bits| bits != 0).count());
    u64::from(match op {
        ReduceOp::Sum | ReduceOp::Max | ReduceOp::BitOr => trues > 0,
        ReduceOp::Prod | ReduceOp::Min | ReduceOp::BitAnd => trues == ranks,
        ReduceOp::BitXor => trues % 2 == 1,
        _ => panic!("{op} is not defined for bool"),
    })
}

fn fold_integers(format: Integer, column: impl ExactSizeIterator<Item = u64>, op: ReduceOp) -> u64 {
    let divisor = if op == ReduceOp::Avg { column.len() as i128 } else { 1 };
    let step = |a: i128, b: i128| match op {
        ReduceOp::Sum | ReduceOp::Avg => a + b,
        ReduceOp::Prod => a.wrapping_mul(b),
        ReduceOp::Min => a.min(b),
        ReduceOp::Max => a.max(b),
        ReduceOp::BitAnd => a & b,
        ReduceOp::BitOr => a | b,
        ReduceOp::BitXor => a ^ b,
        _ => panic!("the reference does not know {op}"),
    };
    let total = column.map(|bits| format.decode(bits)).reduce(step).expect("a rank");
    (format.decode(total as u64) / divisor) as u64
}

/// Doing each step in f64 and rounding it to f32 gives f32's own result, as f64 is more than twice
/// as precise.
fn fold_floats(held: Float, values: &[f64], op: ReduceOp) -> f64 {
    let numbers = values.iter().copied().filter(|value| !value.is_nan());
    let fold = |step: fn(f64, f64) -> f64| {
        values[1..].iter().fold(values[0], |total, &value| held.round(step(total, value)))
    };
    match op {
        ReduceOp::Sum => fold(|a, b| a + b),
        ReduceOp::Avg => held.round(fold(|a, b| a + b) / values.len() as f64),
        ReduceOp::Prod => fold(|a, b| a * b),
        ReduceOp::Min => numbers.min_by(f64::total_cmp).unwrap_or(f64::NAN),
        ReduceOp::Max => numbers.max_by(f64::total_cmp).unwrap_or(f64::NAN),
        _ => panic!("{op} is not defined for floats"),
    }
}

/// Each of the four products, and their difference and sum, is rounded.
fn complex_product(held: Float, values: &[[f64; 2]]) -> [f64; 2] {
    values[1..].iter().fold(values[0], |[a, b], &[c, d]| {
        let [ac, bd, ad, bc] = [a * c, b * d, a * d, b * c].map(|product| held.round(product));
        [held.round(ac - bd), held.round(ad + bc)]
    })
}

/// How far each part of a product of finite `values` may be from the left fold's.
fn complex_slack(format: Float, values: &[[f64; 2]], how: Rounding) -> Option<f64> {
    let modulus: f64 = values.iter().map(|[re, im]| re.hypot(*im)).product();
    let roundings = values.len() as f64 - 1.0;
    let error = (roundings * (5f64.sqrt() * format.roundoff()).ln_1p()).exp_m1() * modulus;
    (how != Rounding::Reproducible).then_some(2.0 * error)
}

/// How far the result may be from `held` once that is rounded, or `None` if its bits are fixed.
fn slack(format: Float, values: &[f64], op: ReduceOp, held: f64, how: Rounding) -> Option<f64> {
    let theirs = match how {
        Rounding::Reproducible => return None,
        Rounding::Cpu => format.accumulator(),
        Rounding::Nccl => format.accumulator_on_nccl(),
    };
    // Only reproducible mode fixes a NaN's pattern, and which of two zeros is the less.
    if matches!(op, ReduceOp::Min | ReduceOp::Max) || !held.is_finite() {
        return (held.is_nan() || held == 0.0).then_some(0.0);
    }

    let (ranks, sizes) = (values.len(), values.iter().map(|value| value.abs()));
    let magnitude: f64 = if op == ReduceOp::Prod { sizes.product() } else { sizes.sum() };
    let divides_exactly = op != ReduceOp::Avg || ranks.is_power_of_two();
    let whole = values.iter().all(|value| value.fract() == 0.0);
    if whole && divides_exactly && magnitude * theirs.roundoff() <= 1.0 {
        return None;
    }

    let (roundings, magnitude) = match op {
        ReduceOp::Avg => (ranks as f64 + 1.0, magnitude / ranks as f64),
        _ => (ranks as f64 - 1.0, magnitude),
    };
    // A step that underflows errs by up to the tiniest value instead.
    let error = |held: Float| {
        (roundings * held.roundoff().ln_1p()).exp_m1() * magnitude + roundings * held.tiniest()
    };
    let reach = error(format.accumulator()) + error(theirs);
    let [low, result, high] = [held - reach, held, held + reach].map(|value| format.round(value));
    Some((high - result).max(result - low))
}

#[cfg(test)]
mod tests {
    use comm_api::{Complex, F8E4M3, bf16};

    use super::*;

    fn sum_accepts<T: comm_api::Element>(inputs: [T; 3], rounding: Rounding, result: T) -> bool {
        let expected = reduce(&inputs.map(|x| Array::of(&[x])), ReduceOp::Sum, rounding);
        expected.check(&Array::of(&[result]).into()).is_ok()
    }

    #[test]
    fn the_tolerance_allows_another_order_and_little_more() {
        let inputs = [0.1f32, 0.2, 0.4];
        let (left, right) = ((0.1f32 + 0.2) + 0.4, (0.1f32 + 0.4) + 0.2);
        assert_ne!(left, right);
        assert!(sum_accepts(inputs, Rounding::Cpu, right));
        assert!(!sum_accepts(inputs, Rounding::Cpu, f32::from_bits(left.to_bits() + 4)));
        assert!(!sum_accepts(inputs, Rounding::Cpu, f32::NAN));
        assert!(sum_accepts(inputs, Rounding::Reproducible, left));
        assert!(!sum_accepts(inputs, Rounding::Reproducible, right));
    }

    #[test]
    fn each_part_of_a_complex_product_is_checked() {
        let inputs = [(1.0f32, 2.0), (3.0, -1.0), (0.5, 0.25)];
        let inputs = inputs.map(|(re, im)| Array::of(&[Complex::new(re, im)]));
        let expected = reduce(&inputs, ReduceOp::Prod, Rounding::Cpu);
        let accepts =
            |re, im| expected.check(&Array::of(&[Complex::<f32>::new(re, im)]).into()).is_ok();
        assert!(accepts(1.25, 3.75) && accepts(1.25, 3.75f32.next_up()));
        assert!(!accepts(1.25001, 3.75) && !accepts(1.25, 3.75001) && !accepts(1.25, -3.75));
    }

    #[test]
    fn no_backend_may_round_fp8_at_every_step() {
        let inputs = [16.0, 0.75, 0.75].map(F8E4M3::from_f32);
        for rounding in [Rounding::Cpu, Rounding::Nccl] {
            assert!(sum_accepts(inputs, rounding, F8E4M3::from_f32(18.0)));
            assert!(!sum_accepts(inputs, rounding, F8E4M3::from_f32(16.0)));
        }
    }

    #[test]
    fn only_nccl_may_round_a_half_type_at_every_step() {
        let (inputs, lossy) = ([256.0, 0.75, 0.75].map(bf16::from_f32), bf16::from_f32(256.0));
        assert!(sum_accepts(inputs, Rounding::Cpu, bf16::from_f32(258.0)));
        assert!(!sum_accepts(inputs, Rounding::Cpu, lossy));
        assert!(sum_accepts(inputs, Rounding::Nccl, lossy));
    }
}
