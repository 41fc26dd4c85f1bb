//! The `--shape` option.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub dims: Vec<usize>,
    /// The product of `dims`.
    pub count: usize,
}

impl Shape {
    pub fn flat(count: usize) -> Self {
        Self { dims: vec![count], count }
    }
}

impl FromStr for Shape {
    type Err = Error;

    /// Takes `(2,3)`, `[2, 3]`, `2,3`, `2x3`, `(6,)` and `6`.
    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let between = |open, close| text.strip_prefix(open)?.strip_suffix(close);
        let list = between('(', ')').or(between('[', ']')).unwrap_or(text).trim();
        let dim = |dim: &str| {
            let hint = "write a shape as (1024,4096), 1024x4096 or one number";
            dim.trim().parse().with_context(|| format!("{dim:?} is not a length; {hint}"))
        };
        let list = list.strip_suffix(',').unwrap_or(list);
        let dims: Vec<usize> = list.split([',', 'x', 'X']).map(dim).collect::<Result<_>>()?;
        let count = dims.iter().try_fold(1usize, |count, &dim| count.checked_mul(dim));
        Ok(Self { count: count.context("the number of elements overflows")?, dims })
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.dims.iter().map(usize::to_string).collect::<Vec<_>>().join("x"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_same_shape() {
        for text in ["(1024,4096)", " ( 1024, 4096 ) ", "[1024, 4096]", "1024,4096", "1024x4096"] {
            assert_eq!(text.parse::<Shape>().unwrap().dims, [1024, 4096], "{text}");
        }
        assert_eq!("(6,)".parse::<Shape>().unwrap(), Shape::flat(6));
        for text in ["", "(1,2", "1,,2", "-1", "1.5", "2x", "4294967296x4294967296"] {
            assert!(text.parse::<Shape>().is_err(), "{text}");
        }
    }
}
