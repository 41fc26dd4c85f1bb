//! What each operator does to two values in registers. Nothing here branches, so all of it
//! vectorises.

use std::hint::select_unpredictable;

use num_complex::Complex;

/// A type in which a fold holds its running value.
pub(super) trait Accumulator: Copy {
    fn divide(self, divisor: usize) -> Self;

    /// The value to store: every NaN becomes the same NaN.
    #[inline(always)]
    fn canonical(self) -> Self {
        self
    }
}

pub(super) trait Operator<T> {
    fn apply(a: T, b: T) -> T;

    /// The result, given the fold over all `ranks`.
    #[inline(always)]
    fn finish(folded: T, _ranks: usize) -> T {
        folded
    }
}

pub(super) struct Add;
pub(super) struct Mul;
pub(super) struct Least;
pub(super) struct Greatest;
pub(super) struct And;
pub(super) struct Or;
pub(super) struct Xor;
pub(super) struct Mean;

impl<T: Accumulator> Operator<T> for Mean
where
    Add: Operator<T>,
{
    #[inline(always)]
    fn apply(a: T, b: T) -> T {
        Add::apply(a, b)
    }

    #[inline(always)]
    fn finish(sum: T, ranks: usize) -> T {
        sum.divide(ranks)
    }
}

macro_rules! operators {
    ($type:ty: $($operator:ident |$a:ident, $b:ident| $result:expr;)*) => {$(
        impl Operator<$type> for $operator {
            #[inline(always)]
            fn apply($a: $type, $b: $type) -> $type {
                $result
            }
        }
    )*};
}

// The divisor may not fit a narrow type, so each `$type` is divided as its `$wide` type.
macro_rules! integers {
    ($($type:ident $wide:ident),*) => {$(
        impl Accumulator for $type {
            #[inline(always)]
            fn divide(self, divisor: usize) -> Self {
                (self as $wide / divisor.max(1) as $wide) as $type
            }
        }

        operators! { $type:
            Add |a, b| a.wrapping_add(b);
            Mul |a, b| a.wrapping_mul(b);
            Least |a, b| a.min(b);
            Greatest |a, b| a.max(b);
        }
    )*};
}

// Integers of up to 32 bits are divided as f64. That is precise enough to truncate to the exact
// quotient, and unlike integer division it vectorises.
integers!(i8 f64, i16 f64, i32 f64, u8 f64, u16 f64, u32 f64, i64 i64, u64 u64);

operators! { u8:
    And |a, b| a & b;
    Or |a, b| a | b;
    Xor |a, b| a ^ b;
}

// Two floats that compare equal can differ only in the sign of zero. So for a tie, `Least` ORs
// their bits and gets -0, and `Greatest` ANDs them and gets +0.
macro_rules! floats {
    ($($type:ident $nan:literal),*) => {$(
        impl Accumulator for $type {
            #[inline(always)]
            fn divide(self, divisor: usize) -> Self {
                self / divisor as $type
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                // Select between bit patterns and not between floats, because the compiler is free
                // to replace one float NaN with another.
                $type::from_bits(if self.is_nan() { $nan } else { self.to_bits() })
            }
        }

        operators! { $type:
            Add |a, b| a + b;
            Mul |a, b| a * b;
            Least |a, b| {
                let least = select_unpredictable((a < b) | b.is_nan(), a.to_bits(), b.to_bits());
                $type::from_bits(least | select_unpredictable(a == b, a.to_bits(), 0))
            };
            Greatest |a, b| {
                let greatest = select_unpredictable((a > b) | b.is_nan(), a.to_bits(), b.to_bits());
                $type::from_bits(greatest & select_unpredictable(a == b, a.to_bits(), !0))
            };
        }

        impl Accumulator for Complex<$type> {
            #[inline(always)]
            fn divide(self, divisor: usize) -> Self {
                Self::new(self.re.divide(divisor), self.im.divide(divisor))
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                Self::new(self.re.canonical(), self.im.canonical())
            }
        }

        operators! { Complex<$type>:
            Mul |a, b| Complex::new(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re);
        }
    )*};
}

floats!(f32 0x7fc0_0000, f64 0x7ff8_0000_0000_0000);
