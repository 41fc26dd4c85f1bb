//! Reductions as NCCL computes them: rounded at every hop of a ring that starts at a different
//! rank for each part of the buffer.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
}

impl Op {
    pub fn from_code(code: i32) -> Option<Self> {
        [Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg].get(code as usize).copied()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Int {
        bytes: usize,
        signed: bool,
    },
    Float {
        bytes: usize,
        fraction: u32,
    },
    /// fp8, of which only the minimum and maximum are simulated.
    E4M3,
}

impl Type {
    pub fn from_code(code: i32) -> Option<Self> {
        let int = |bytes| Self::Int { bytes, signed: code % 2 == 0 };
        Some(match code {
            0 | 1 => int(1),
            2 | 3 => int(4),
            4 | 5 => int(8),
            6 => Self::Float { bytes: 2, fraction: 10 },
            7 => Self::Float { bytes: 4, fraction: 23 },
            8 => Self::Float { bytes: 8, fraction: 52 },
            9 => Self::Float { bytes: 2, fraction: 7 },
            10 => Self::E4M3,
            _ => return None,
        })
    }

    pub fn bytes(self) -> usize {
        let (Self::Int { bytes, .. } | Self::Float { bytes, .. }) = self else { return 1 };
        bytes
    }
}

/// Reduces one buffer from each rank.
pub fn reduce(inputs: &[Vec<u8>], kind: Type, op: Op) -> Vec<u8> {
    (0..inputs.len()).map(|part| reduce_part(inputs, kind, op, part)).collect::<Vec<_>>().concat()
}

/// One of as many parts of [`reduce`]'s result as there are ranks.
pub fn reduce_part(inputs: &[Vec<u8>], kind: Type, op: Op, part: usize) -> Vec<u8> {
    // With the width a constant, an element is one load and not a loop.
    match kind.bytes() {
        1 => reduce_elements::<1>(inputs, kind, op, part),
        2 => reduce_elements::<2>(inputs, kind, op, part),
        4 => reduce_elements::<4>(inputs, kind, op, part),
        _ => reduce_elements::<8>(inputs, kind, op, part),
    }
}

/// Which of `count` elements are in a part.
pub fn part_of(count: usize, part: usize, ranks: usize) -> Range<usize> {
    (part * count).div_ceil(ranks)..((part + 1) * count).div_ceil(ranks)
}

fn reduce_elements<const WIDTH: usize>(
    inputs: &[Vec<u8>],
    kind: Type,
    op: Op,
    part: usize,
) -> Vec<u8> {
    let (ranks, width) = (inputs.len(), WIDTH);
    let indices = part_of(inputs[0].len() / width, part, ranks);
    let hops: Vec<_> = (0..ranks).map(|hop| &inputs[(part + 1 + hop) % ranks]).collect();
    let mut out = Vec::with_capacity(indices.len() * width);
    for index in indices {
        let ring = hops.iter().map(|input| {
            input[index * WIDTH..][..WIDTH].iter().rfold(0, |bits, &b| bits << 8 | u64::from(b))
        });
        let bits = match kind {
            Type::Int { signed, .. } => integers(ring, 64 - 8 * width as u32, signed, op),
            Type::Float { fraction, .. } => floats(ring, Format { width, fraction }, op),
            Type::E4M3 => extreme_e4m3(ring, op),
        };
        out.extend_from_slice(&bits.to_le_bytes()[..width]);
    }
    out
}

fn integers(ring: impl ExactSizeIterator<Item = u64>, spare: u32, signed: bool, op: Op) -> u64 {
    let value = |bits: u64| match signed {
        true => i128::from(((bits << spare) as i64) >> spare),
        false => i128::from(bits << spare >> spare),
    };
    let ranks = ring.len() as i128;
    let folded = ring.reduce(|a, b| match op {
        Op::Sum | Op::Avg => a.wrapping_add(b),
        Op::Prod => a.wrapping_mul(b),
        Op::Max => value(a).max(value(b)) as u64,
        Op::Min => value(a).min(value(b)) as u64,
    });
    let folded = folded.unwrap();
    if op == Op::Avg { (value(folded) / ranks) as u64 } else { folded }
}

/// E4M3 has no infinity, and one NaN of each sign. A hop goes through f16, which keeps all but that sign.
fn extreme_e4m3(ring: impl Iterator<Item = u64>, op: Op) -> u64 {
    let key = |&bits: &u64| if bits < 0x80 { bits as i64 } else { 0x7f - bits as i64 };
    let hop = |a, b| {
        let numbers = [a, b].into_iter().filter(|bits| bits & 0x7f != 0x7f);
        let extreme = match op {
            Op::Max => numbers.max_by_key(key),
            Op::Min => numbers.min_by_key(key),
            _ => crate::control::violation("NCCL rounds fp8 at every hop, which is not simulated"),
        };
        extreme.unwrap_or(0x7f)
    };
    ring.reduce(hop).unwrap()
}

// An f64 has over twice the digits of the narrower types, so rounding twice is harmless.
#[inline(always)]
fn floats(ring: impl ExactSizeIterator<Item = u64>, format: Format, op: Op) -> u64 {
    let round = |x| format.round(x);
    let share = if op == Op::Avg { round(1.0 / ring.len() as f64) } else { 1.0 };
    let mut terms = ring.map(|bits| round(format.decode(bits) * share));
    let mut folded = terms.next().unwrap();
    for term in terms {
        folded = match op {
            Op::Sum | Op::Avg => round(folded + term),
            Op::Prod => round(folded * term),
            Op::Max => folded.max(term),
            Op::Min => folded.min(term),
        };
    }
    format.encode(folded)
}

#[derive(Clone, Copy)]
struct Format {
    width: usize,
    fraction: u32,
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Format {
    /// Of a 16-bit format: the bits of infinity, and the exponent of the least normal number.
    fn limits(self) -> (u64, i32) {
        (0x7fff >> self.fraction << self.fraction, 2 - (1 << (14 - self.fraction)))
    }

    #[inline(always)]
    fn decode(self, bits: u64) -> f64 {
        match self.width {
            8 => return f64::from_bits(bits),
            4 => return f32::from_bits(bits as u32).into(),
            _ => {}
        }
        let ((infinity, least), magnitude) = (self.limits(), bits & 0x7fff);
        let value = if magnitude >= infinity {
            if magnitude == infinity { f64::INFINITY } else { f64::NAN }
        } else {
            let binade = (magnitude >> self.fraction).max(1) - 1;
            let steps = magnitude - (binade << self.fraction);
            steps as f64 * power_of_two(least + binade as i32 - self.fraction as i32)
        };
        if bits & 0x8000 == 0 { value } else { -value }
    }

    /// The value that `encode` keeps, without the cost of making its bits.
    #[inline(always)]
    fn round(self, value: f64) -> f64 {
        match self.width {
            8 => return value,
            4 => return (value as f32).into(),
            _ => {}
        }
        let least = self.limits().1;
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).clamp(least, 200);
        // The last place of this number is the format's, so adding it rounds there.
        let large = power_of_two(exponent + 52 - self.fraction as i32);
        let rounded = value.abs() + large - large;
        (if rounded >= power_of_two(2 - least) { f64::INFINITY } else { rounded }).copysign(value)
    }

    fn encode(self, value: f64) -> u64 {
        match self.width {
            8 => return value.to_bits(),
            4 => return (value as f32).to_bits().into(),
            _ if value.is_nan() => return 0x7fff,
            _ => {}
        }
        let (infinity, least) = self.limits();
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).clamp(least, 200);
        let steps = (value.abs() * power_of_two(self.fraction as i32 - exponent)).round_ties_even();
        let magnitude = (((exponent - least) as u64) << self.fraction).saturating_add(steps as u64);
        magnitude.min(infinity) | u64::from(value.is_sign_negative()) << 15
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn halves(code: i32, op: Op, ranks: &[[u16; 3]]) -> Vec<u16> {
        let inputs: Vec<_> = ranks.iter().map(|r| r.map(u16::to_le_bytes).concat()).collect();
        let out = reduce(&inputs, Type::from_code(code).unwrap(), op);
        out.chunks(2).map(|pair| u16::from_le_bytes([pair[0], pair[1]])).collect()
    }

    #[test]
    fn every_half_survives_a_round_trip_and_ties_go_to_even() {
        for fraction in [7, 10] {
            let format = Format { width: 2, fraction };
            for bits in 0..format.limits().0 - 1 {
                assert_eq!(format.encode(-format.decode(bits)), bits | 0x8000);
                let middle = (format.decode(bits) + format.decode(bits + 1)) / 2.0;
                assert_eq!(format.encode(middle), bits + bits % 2);
            }
        }
        let f16 = Format { width: 2, fraction: 10 };
        assert_eq!([0x3c00, 0x7bff, 1].map(|b| f16.decode(b)), [1.0, 65504.0, 0.5f64.powi(24)]);
        assert_eq!(
            [65519.0, 65520.0, f64::INFINITY].map(|x| f16.encode(x)),
            [0x7bff, 0x7c00, 0x7c00]
        );
    }

    #[test]
    fn rounding_gives_the_value_that_encoding_does() {
        for format in [7, 10].map(|fraction| Format { width: 2, fraction }) {
            let greatest = format.decode(format.limits().0 - 1);
            let past_the_end = [1.0004, 1.001, 1.003, 1.01, 1e200].map(|factor| greatest * factor);
            let middles = (0..format.limits().0)
                .map(|bits| (format.decode(bits) + format.decode(bits + 1)) / 2.0);
            for value in middles
                .chain(past_the_end)
                .chain([0.0])
                .flat_map(|x| [x.next_down(), x, -x, x.next_up()])
            {
                assert_eq!(
                    format.round(value).to_bits(),
                    format.decode(format.encode(value)).to_bits()
                );
            }
            assert!(format.round(f64::NAN).is_nan());
        }
    }

    #[test]
    fn bf16_rounds_at_every_hop_so_the_sum_depends_on_the_position() {
        let (one, big, bigger) = (0x3f80, 0x4380, 0x4381); // 1, 256, 258
        assert_eq!(halves(9, Op::Sum, &[[big; 3], [one; 3], [one; 3]]), [bigger, big, big]);
    }

    #[test]
    fn a_float_average_scales_first_and_an_integer_one_wraps_first() {
        assert_eq!(halves(6, Op::Avg, &[[0x78e2; 3]; 2]), [0x78e2; 3]); // 40000
        let i8 = Type::from_code(0).unwrap();
        assert_eq!(reduce(&[vec![120, 255], vec![100, 254]], i8, Op::Avg), [-18i8 as u8, 255]);
    }
}
