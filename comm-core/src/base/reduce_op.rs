//! The operators that a reduction can apply.

use std::fmt;
use std::str::FromStr;

use super::{Error, Result, parse_name};

/// How a reduction combines the ranks' elements. Every rank gets the same bits.
///
/// Parses from torch's and Jittor's names too: `add`, `mean`, `product`, `band`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap on overflow. For `bool`, this is a logical OR.
    Sum,
    /// The product. Integers wrap on overflow. For `bool`, this is a logical AND.
    Prod,
    /// The least. NaN is ignored unless all are NaN. Not for complex numbers.
    Min,
    /// The greatest. NaN is ignored unless all are NaN. Not for complex numbers.
    Max,
    /// The sum divided by the number of ranks. Integers are rounded toward zero. Not for `bool`.
    Avg,
    /// Bitwise and. Only for integers and `bool`.
    BitAnd,
    /// Bitwise or. Only for integers and `bool`.
    BitOr,
    /// Bitwise exclusive or. Only for integers and `bool`.
    BitXor,
}

impl ReduceOp {
    #[doc(hidden)]
    pub const ALL: &[ReduceOp] = {
        use ReduceOp::*;
        &[Sum, Prod, Min, Max, Avg, BitAnd, BitOr, BitXor]
    };

    const fn names(self) -> &'static [&'static str] {
        match self {
            Self::Sum => &["sum", "add"],
            Self::Prod => &["prod", "product", "mul", "multiply"],
            Self::Min => &["min", "minimum"],
            Self::Max => &["max", "maximum"],
            Self::Avg => &["avg", "mean", "average"],
            Self::BitAnd => &["band", "bitand", "bit_and", "bitwise_and"],
            Self::BitOr => &["bor", "bitor", "bit_or", "bitwise_or"],
            Self::BitXor => &["bxor", "bitxor", "bit_xor", "bitwise_xor"],
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.names()[0])
    }
}

impl FromStr for ReduceOp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_name("reduce op", text, Self::ALL, Self::names)
    }
}
