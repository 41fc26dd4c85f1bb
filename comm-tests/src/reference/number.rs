//! Each dtype's bits as a number and back, written from the formats' definitions.

use comm_api::DType;

/// What kind of number each component of a dtype is. A complex number has two components, the suite's
/// struct has three, and any other element is its only one.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Number {
    Float(Float),
    Integer(Integer),
    Bool,
}

impl Number {
    pub fn of(dtype: DType) -> Self {
        use DType::*;
        let width = 8 * component_size(dtype) as u32;
        match dtype {
            F8E4M3 => Self::Float(Float::E4M3),
            F8E5M2 => Self::Float(Float { exponent: 5, fraction: 2 }),
            F16 => Self::Float(Float { exponent: 5, fraction: 10 }),
            BF16 => Self::Float(Float { exponent: 8, fraction: 7 }),
            F32 | ComplexF32 => Self::Float(Float::SINGLE),
            F64 | ComplexF64 => Self::Float(Float::DOUBLE),
            U8 | U16 | U32 | U64 | Struct => Self::Integer(Integer { width, signed: false }),
            I8 | I16 | I32 | I64 => Self::Integer(Integer { width, signed: true }),
            Bool => Self::Bool,
            other => panic!("the suite does not know dtype {other}"),
        }
    }
}

/// What `DType::Struct` stands for in the suite. Its size divides no chunk or cache line.
pub(crate) type Record = [u32; 3];

/// The bytes in one element.
pub(crate) fn element_size(dtype: DType) -> usize {
    if dtype == DType::Struct { size_of::<Record>() } else { dtype.size() }
}

/// The bytes in one component.
pub(crate) fn component_size(dtype: DType) -> usize {
    match dtype {
        DType::Struct | DType::ComplexF32 => 4,
        DType::ComplexF64 => 8,
        _ => dtype.size(),
    }
}

/// A two's complement or unsigned integer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Integer {
    width: u32,
    signed: bool,
}

impl Integer {
    /// The value of the low bits, so this also wraps.
    pub fn decode(self, bits: u64) -> i128 {
        let value = i128::from(bits) & ((1 << self.width) - 1);
        let negative = self.signed && value >> (self.width - 1) == 1;
        if negative { value - (1 << self.width) } else { value }
    }
}

/// An IEEE 754 binary format, by the widths of its fields; or E4M3.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Float {
    exponent: i32,
    fraction: i32,
}

impl Float {
    pub const SINGLE: Self = Self { exponent: 8, fraction: 23 };
    pub const DOUBLE: Self = Self { exponent: 11, fraction: 52 };
    /// Has no infinity: only all ones is NaN, and what is too large becomes the greatest number.
    const E4M3: Self = Self { exponent: 4, fraction: 3 };

    /// The format in which the CPU holds a running result.
    pub fn accumulator(self) -> Self {
        if self == Self::DOUBLE { self } else { Self::SINGLE }
    }

    /// The format in which NCCL holds one. It is not given fp8, which the CPU reduces.
    pub fn accumulator_on_nccl(self) -> Self {
        if self.sign_bit() == 0x80 { Self::SINGLE } else { self }
    }

    /// The greatest relative error of one rounding. Whole numbers up to its inverse are exact.
    pub fn roundoff(self) -> f64 {
        power_of_two(-self.fraction - 1)
    }

    /// The least value above zero.
    pub fn tiniest(self) -> f64 {
        self.decode(1)
    }

    /// The nearest value that the format has.
    pub fn round(self, value: f64) -> f64 {
        self.decode(self.encode(value))
    }

    pub fn decode(self, bits: u64) -> f64 {
        if self == Self::DOUBLE {
            return f64::from_bits(bits);
        }
        let one = 1 << self.fraction;
        let magnitude = bits & (self.sign_bit() - 1);
        let value = match (magnitude >> self.fraction) as i32 {
            _ if magnitude > self.greatest() => f64::NAN,
            _ if magnitude == self.greatest() && self != Self::E4M3 => f64::INFINITY,
            0 => magnitude as f64 * self.spacing(1),
            field => (one + magnitude % one) as f64 * self.spacing(field),
        };
        if bits & self.sign_bit() == 0 { value } else { -value }
    }

    /// Rounds to nearest, ties to even. Every NaN becomes the positive quiet one with no payload.
    pub fn encode(self, value: f64) -> u64 {
        if value.is_nan() {
            return if self == Self::E4M3 {
                0x7f
            } else {
                self.greatest() | 1 << (self.fraction - 1)
            };
        }
        if self == Self::DOUBLE {
            return value.to_bits();
        }
        let field = ((value.abs().to_bits() >> 52) as i32 - 1023 + self.bias()).max(1);
        let steps = (value.abs() / self.spacing(field)).round_ties_even() as u64;
        // The leading one of a normal number, or a carry out of the fraction, adds to the field.
        let magnitude = ((field as u64 - 1) << self.fraction).saturating_add(steps);
        magnitude.min(self.greatest()) | if value.is_sign_negative() { self.sign_bit() } else { 0 }
    }

    /// The gap between neighbouring values that have this exponent field.
    fn spacing(self, field: i32) -> f64 {
        power_of_two(field - self.bias() - self.fraction)
    }

    fn bias(self) -> i32 {
        (1 << (self.exponent - 1)) - 1
    }

    /// The bits of the greatest value that is not NaN.
    fn greatest(self) -> u64 {
        if self == Self::E4M3 { 0x7e } else { ((1 << self.exponent) - 1) << self.fraction }
    }

    fn sign_bit(self) -> u64 {
        1 << (self.exponent + self.fraction)
    }
}

pub(crate) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

#[cfg(test)]
mod tests {
    use comm_api::{bf16, f16};

    use super::*;

    #[test]
    fn half_formats_agree_with_the_half_crate_at_and_around_every_tie() {
        let check = |dtype, decode: fn(u16) -> f32, encode: fn(f32) -> u16| {
            let Number::Float(format) = Number::of(dtype) else { panic!("{dtype} is a float") };
            for bits in (0..u16::MAX).filter(|&bits| !decode(bits).is_nan()) {
                assert_eq!(format.decode(bits.into()).to_bits(), f64::from(decode(bits)).to_bits());
                let tie = decode(bits) / 2.0 + decode(bits + 1) / 2.0;
                for value in [decode(bits), decode(bits) * 1.5, tie, tie.next_up(), tie.next_down()]
                {
                    if !value.is_nan() {
                        assert_eq!(
                            format.encode(value.into()),
                            u64::from(encode(value)),
                            "{value}"
                        );
                    }
                }
            }
        };
        check(DType::F16, |b| f16::from_bits(b).to_f32(), |v| f16::from_f32(v).to_bits());
        check(DType::BF16, |b| bf16::from_bits(b).to_f32(), |v| bf16::from_f32(v).to_bits());
    }
}
