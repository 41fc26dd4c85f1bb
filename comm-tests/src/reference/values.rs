//! Seeded inputs, of kinds that each expose a kind of fault.

use comm_api::DType;

use crate::reference::array::Array;
use crate::reference::number::{Float, Number, component_size, element_size, power_of_two};

/// A kind of input. Integers span their whole range in every kind but `Special`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Values {
    /// Any bit pattern. In a float `Sum`, `Prod` or `Avg`, only reproducible mode fixes the result.
    Bits,
    /// Floats that add up without rounding, in any order.
    Whole,
    /// Floats near ±1 with every digit in use, and odd integers: their products stay informative.
    Factors,
    /// Large floats that cancel among small ones, so that the order of a sum shows.
    Cancelling,
    /// NaNs, infinities and both zeros; and integers at the ends of their range.
    Special,
}

impl Values {
    /// One rank's input, for a communicator of `ranks`. Give each rank its own `seed`.
    pub fn generate(self, dtype: DType, shape: &[usize], ranks: usize, seed: u64) -> Array {
        let count = shape.iter().product::<usize>() * element_size(dtype) / component_size(dtype);
        let components = (0..count as u64).map(|index| {
            let random = mix(mix(seed) ^ index);
            match (Number::of(dtype), self) {
                // Mostly false, then mostly true, so that and and or both have both results.
                (Number::Bool, _) => {
                    u64::from(random.is_multiple_of(ranks as u64 + 1)) ^ (index & 1)
                }
                (Number::Float(format), _) => self.float(format, ranks, random),
                (_, Self::Factors) => random | 1,
                (_, Self::Special) => {
                    let top = 1 << (8 * component_size(dtype) - 1);
                    [0, 1, u64::MAX, top, top - 1][(random % 5) as usize]
                }
                _ => random,
            }
        });
        Array::from_bits(dtype, shape, components)
    }

    fn float(self, format: Float, ranks: usize, random: u64) -> u64 {
        let fraction = (random >> 11) as f64 * power_of_two(-53);
        let room = ranks.next_power_of_two() as f64;
        let magnitude = match self {
            Self::Bits => return random,
            // bf16 has every whole number up to 256.
            Self::Whole => (fraction * 256.0 / room).floor() + 1.0,
            Self::Factors => 1.0 + (fraction - 0.5) * (4.0 / room).min(1.0),
            Self::Cancelling if random & 2 == 0 => 32768.0 / room,
            Self::Cancelling => fraction / 64.0,
            // A negative NaN with a payload.
            Self::Special if random % 16 == 15 => return u64::MAX,
            Self::Special => {
                [f64::NAN, f64::INFINITY, 0.0, 0.0, 1.0, 1.0][(fraction * 6.0) as usize]
            }
        };
        format.encode(if random & 1 == 0 { magnitude } else { -magnitude })
    }
}

/// SplitMix64's step: scatters nearby numbers over all 64 bits.
pub(crate) fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
