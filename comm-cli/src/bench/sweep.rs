//! The sizes to time, with nccl-tests' options for them.

use anyhow::{Context, Result, ensure};

const DEFAULT: [usize; 6] = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20];
/// The most sizes in a sweep. More than this must come from a typing error.
const MAX_SIZES: usize = 10_000;

#[derive(clap::Args, Default, PartialEq)]
pub struct Sweep {
    /// The first size, in bytes or with K, M or G [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = bytes)]
    minbytes: Option<usize>,
    /// The last size [default: 64M]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = bytes)]
    maxbytes: Option<usize>,
    /// What each size is multiplied by [default: 2]
    #[arg(short = 'f', long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    stepfactor: Option<u32>,
    /// What is added to each size instead
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = bytes, conflicts_with = "stepfactor")]
    stepbytes: Option<usize>,
}

impl Sweep {
    /// The sizes to time, in bytes. With none of the options, these are a few sizes over the whole
    /// range.
    pub fn sizes(&self) -> Result<Vec<usize>> {
        if *self == Self::default() {
            return Ok(DEFAULT.into());
        }
        let [smallest, .., largest] = DEFAULT;
        // A bound that is left out takes its default, unless that would cross the other bound.
        let first = match (self.minbytes, self.maxbytes) {
            (Some(first), _) => first,
            (None, Some(last)) => smallest.min(last),
            (None, None) => smallest,
        };
        let last = self.maxbytes.unwrap_or(largest.max(first));
        ensure!(first <= last, "-b is {first} bytes, which is more than -e");
        ensure!(self.stepbytes != Some(0), "-i must be above 0");
        let next = |&size: &usize| match self.stepbytes {
            Some(step) => size.checked_add(step),
            None if size == 0 => Some(1),
            None => size.checked_mul(self.stepfactor.unwrap_or(2) as usize),
        };
        let sizes = std::iter::successors(Some(first), next).take_while(|&size| size <= last);
        let sizes: Vec<_> = sizes.take(MAX_SIZES + 1).collect();
        ensure!(sizes.len() <= MAX_SIZES, "that is more than {MAX_SIZES} sizes; raise -i");
        Ok(sizes)
    }
}

/// Takes `4096`, `4K`, `0.5m` and `1GB`, in powers of 1024.
fn bytes(text: &str) -> Result<usize> {
    let text = text.trim().to_ascii_uppercase();
    let text = text.strip_suffix('B').unwrap_or(&text);
    let (number, unit): (&str, u32) = if let Some(number) = text.strip_suffix('K') {
        (number, 1 << 10)
    } else if let Some(number) = text.strip_suffix('M') {
        (number, 1 << 20)
    } else if let Some(number) = text.strip_suffix('G') {
        (number, 1 << 30)
    } else {
        (text, 1)
    };
    let number = number.parse::<f64>().ok().filter(|&number| number >= 0.0);
    let number = number.context("write a number of bytes, or one with K, M or G")?;
    let bytes = number * f64::from(unit);
    ensure!(bytes < (isize::MAX / 2) as f64, "it overflows the address space");
    Ok(bytes as usize)
}
