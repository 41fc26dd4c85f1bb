//! The values that fill a benchmark's buffers, which any rank can work out for any other.
//!
//! They are pseudo-random whole numbers, small enough that every partial sum is exact in the
//! dtype. So a result is compared exactly, whatever order a backend adds in.

use anyhow::Result;
use comm_api::{Complex, Device, Element, F8E4M3, F8E5M2, Tensor, bf16, f16};
use comm_core::base::mix;

/// Values repeat with this period, so that filling and checking run at the speed of a copy. The
/// period is prime, so that a chunk or shard at the wrong offset does not match the values that are
/// expected there.
const PERIOD: usize = 8191;
/// At most this many ranks contribute to one element of a sum, and the rest give 0. Which ranks
/// contribute varies from element to element.
const MAX_ADDENDS: usize = 8;

/// Whose sequence of values a segment comes from.
#[derive(Clone, Copy)]
pub enum Origin {
    Rank(usize),
    /// The sum over all ranks.
    Sum,
}

/// Consecutive elements of an origin's sequence.
#[derive(Clone, Copy)]
pub struct Segment {
    pub origin: Origin,
    pub start: usize,
    pub len: usize,
}

pub trait Value: Element {
    /// The type can represent every whole number up to this exactly.
    const EXACT: u64;
    fn of(number: u64) -> Self;
}

macro_rules! values {
    ($($type:ty, $exact:expr, $of:expr;)*) => {
        $(impl Value for $type {
            const EXACT: u64 = $exact;
            fn of(number: u64) -> Self {
                $of(number)
            }
        })*
    };
}

values! {
    f16, 1 << 11, |n| f16::from_f32(n as f32);
    bf16, 1 << 8, |n| bf16::from_f32(n as f32);
    f32, 1 << 24, |n| n as f32;
    f64, 1 << 53, |n| n as f64;
    i8, i8::MAX as u64, |n| n as i8;
    i16, i16::MAX as u64, |n| n as i16;
    i32, i32::MAX as u64, |n| n as i32;
    i64, i64::MAX as u64, |n| n as i64;
    u8, u8::MAX as u64, |n| n as u8;
    u16, u16::MAX as u64, |n| n as u16;
    u32, u32::MAX as u64, |n| n as u32;
    u64, u64::MAX - 1, |n| n;
    bool, 1, |n| n != 0;
    F8E4M3, 1 << 4, |n| F8E4M3::from_f32(n as f32);
    F8E5M2, 1 << 3, |n| F8E5M2::from_f32(n as f32);
    Complex<f32>, 1 << 24, |n| Complex::new(n as f32, -2.0 * n as f32);
    Complex<f64>, 1 << 53, |n| Complex::new(n as f64, -2.0 * n as f64);
}

#[derive(Clone, Copy)]
pub struct Values {
    pub seed: u64,
    pub ranks: usize,
    /// Whether the values will be summed, which limits their size.
    pub summed: bool,
}

impl Values {
    /// A tensor on `device` that holds `segments`.
    pub fn tensor<T: Value>(self, segments: &[Segment], device: Device) -> Result<Tensor> {
        let mut tensor =
            Tensor::zeros(T::DTYPE, &[segments.iter().map(|segment| segment.len).sum()])?;
        let mut rest = tensor.as_mut_slice::<T>()?;
        for segment in segments {
            let period = self.period(segment);
            let elements = rest.split_off_mut(..segment.len).unwrap_or_default();
            for chunk in elements.chunks_mut(PERIOD) {
                chunk.copy_from_slice(&period[..chunk.len()]);
            }
        }
        Ok(tensor.into_device(device)?)
    }

    /// Describes the first of `elements` that differs from `segments`.
    pub fn first_wrong<T: Value>(self, elements: &[T], segments: &[Segment]) -> Option<String> {
        let mut index = 0;
        for segment in segments {
            let period = self.period::<T>(segment);
            for chunk in elements[index..index + segment.len].chunks(PERIOD) {
                if *chunk != period[..chunk.len()] {
                    let at = chunk.iter().zip(&period).position(|(found, right)| found != right)?;
                    let found = chunk[at];
                    let right = period[at];
                    return Some(format!("element {} is {found:?}, not {right:?}", index + at));
                }
                index += chunk.len();
            }
        }
        None
    }

    /// The first values of `segment`, up to one period. The rest of the segment repeats these
    /// values.
    fn period<T: Value>(self, segment: &Segment) -> Vec<T> {
        let positions =
            (0..segment.len.min(PERIOD)).map(|offset| (segment.start + offset) % PERIOD);
        positions.map(|position| T::of(self.number::<T>(segment.origin, position))).collect()
    }

    /// The number at `position` in the sequence of `origin`.
    fn number<T: Value>(self, origin: Origin, position: usize) -> u64 {
        // For a sum, each addend is at most `greatest`, so that the total stays within `T::EXACT`.
        let addends = self.ranks.min(MAX_ADDENDS).min(T::EXACT as usize);
        let greatest = if self.summed { T::EXACT / addends as u64 } else { T::EXACT };
        let draw = |rank: usize| {
            let seed_of_rank = mix(self.seed, (rank as u64) << 32);
            mix(seed_of_rank, position as u64) % (greatest + 1)
        };
        // Only `addends` consecutive ranks contribute to the sum at this position. The first of
        // them moves on by one rank at each position.
        let mut contributors = (position..position + addends).map(|turn| turn % self.ranks);
        match origin {
            Origin::Sum => contributors.map(draw).sum(),
            Origin::Rank(rank) => {
                let gives_zero = self.summed && !contributors.any(|other| other == rank);
                if gives_zero { 0 } else { draw(rank) }
            }
        }
    }
}
