//! Copies and adds ranges of any buffers, on the host or a GPU.

use super::{AnyCommunicator, Sealed};
use crate::base::{Error, ReduceOp, Result, Settings};
use crate::buffer::{Buffer, BufferMut, Layout, Tensor};
use crate::gpu::Rows;
use crate::kernel::{Operand, Reducer, Reduction};
use crate::wait::Wait;

/// Consecutive elements for [`copy_ranges`] to move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyRange {
    /// The index of the first in the output.
    pub to: usize,
    /// The index of the first in the input.
    pub from: usize,
    /// How many there are.
    pub count: usize,
}

/// Copies `ranges` of `input` into `out`, in order. Both are seen as flat, and may be on any devices.
///
/// No other rank takes part. On a GPU, the copy has the stream and the deadline of `comm`. If the
/// dtypes differ or a range does not fit, it fails and `out` is unchanged.
///
/// ```
/// # use comm_api::compose::{CopyRange, copy_ranges};
/// let mut flat = [0i32; 4];
/// copy_ranges(None, &mut flat, &[1, 2, 3], &[CopyRange { to: 2, from: 1, count: 2 }])?;
/// assert_eq!(flat, [0, 0, 2, 3]);
/// # comm_api::Result::Ok(())
/// ```
pub fn copy_ranges(
    comm: Option<&AnyCommunicator>,
    out: &mut (impl BufferMut + ?Sized),
    input: &(impl Buffer + ?Sized),
    ranges: &[CopyRange],
) -> Result<()> {
    let (mut out, input) = (out.lend_mut()?, input.lend()?);
    check_ranges(&out.layout, &input.layout, ranges)?;
    let size = input.layout.dtype.size();
    let row = |start, count| Rows { start: start * size, pitch: 0, len: count * size, count: 1 };
    let rows: Vec<_> = ranges
        .iter()
        .map(|range| (row(range.to, range.count), row(range.from, range.count)))
        .collect();
    let (mut target, source, handle) =
        (out.memory.bytes(), input.memory.bytes(), comm.map(Sealed::handle));
    let wait = match handle {
        Some(handle) => handle.shared.wait(&"a copy", &handle.options),
        None => Wait::new(&"a copy", 0, &Settings::default()),
    };
    let given = handle.and_then(|handle| handle.options.stream.as_ref());
    target.copy_rows(source, &rows, given, &wait).map(drop)
}

/// Adds all of `input` to the elements of `sums` from `at`, as [`ReduceOp::Sum`] would. The sum is
/// made on the host, wherever they are; otherwise it is as [`copy_ranges`].
///
/// ```
/// # use comm_api::{compose::add_into, prelude::*};
/// comm_api::launch(1, |comm| {
///     let mut sums = Tensor::from_vec(vec![1f32, 2.0, 3.0], &[3])?;
///     add_into(&comm, &mut sums, 1, &[10f32, 20.0])?;
///     assert_eq!(sums.as_slice::<f32>()?, [1.0, 12.0, 23.0]);
///     comm_api::Result::Ok(())
/// })?;
/// # comm_api::Result::Ok(())
/// ```
pub fn add_into(
    comm: &AnyCommunicator,
    sums: &mut Tensor,
    at: usize,
    input: &(impl Buffer + ?Sized),
) -> Result<()> {
    let terms = input.lend()?;
    let (dtype, count, comm) = (terms.layout.dtype, terms.layout.count, Some(comm));
    let range = CopyRange { to: at, from: 0, count };
    check_ranges(&sums.layout(), &terms.layout, &[range])?;
    let sum = Reduction::new(dtype, ReduceOp::Sum, 2)?;
    let add = |sums: &mut [u8], terms: &[u8]| {
        let operands = [Operand::Output, Operand::Bytes(terms)];
        Reducer::default().fold(sum, &mut sums[..terms.len()], None, operands);
    };
    if let (Some(sums), Some(terms)) = (sums.plain_bytes_mut(), terms.memory.bytes().host()) {
        add(&mut sums[at * dtype.size()..], terms);
        return Ok(());
    }
    let mut both = Tensor::zeroed(dtype, &[2, count])?;
    copy_ranges(comm, &mut both, sums, &[CopyRange { to: 0, from: at, count }])?;
    copy_ranges(comm, &mut both, input, &[CopyRange { to: count, ..range }])?;
    if let Some(bytes) = both.lend_mut()?.memory.bytes().host() {
        let (sums, terms) = bytes.split_at_mut(bytes.len() / 2);
        add(sums, terms);
    }
    copy_ranges(comm, sums, &both, &[range])
}

fn check_ranges(out: &Layout<'_>, input: &Layout<'_>, ranges: &[CopyRange]) -> Result<()> {
    let fits =
        |start: usize, count, whole| start.checked_add(count).is_some_and(|end| end <= whole);
    let inside = |range: &CopyRange| {
        fits(range.to, range.count, out.count) && fits(range.from, range.count, input.count)
    };
    if out.dtype == input.dtype && ranges.iter().all(inside) {
        return Ok(());
    }
    Err(Error::invalid(format!("a copy from {input} does not fit {out}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_copied_only_if_all_fit() {
        let (mut out, input) = ([0i16; 4], [1i16, 2, 3]);
        let good = CopyRange { to: 2, from: 1, count: 2 };
        for bad in [
            CopyRange { to: 3, ..good },
            CopyRange { from: 2, ..good },
            CopyRange { count: usize::MAX, ..good },
        ] {
            assert!(copy_ranges(None, &mut out, &input, &[good, bad]).is_err());
        }
        assert!(copy_ranges(None, &mut out, &[1u8; 8], &[good]).is_err());
        assert_eq!(out, [0; 4]);
        copy_ranges(None, &mut out, &input, &[good]).unwrap();
        assert_eq!(out, [0, 0, 2, 3]);
    }
}
