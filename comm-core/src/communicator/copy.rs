//! Copies ranges of any buffers, on the host or a GPU.

use super::{AnyCommunicator, Sealed};
use crate::base::{Error, Result, Settings};
use crate::buffer::{Buffer, BufferMut, Layout};
use crate::gpu::Rows;
use crate::wait::Wait;

/// Consecutive elements for [`copy_ranges`] to move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyRange {
    /// The index in the output of the first element.
    pub to: usize,
    /// The index in the input of the first element.
    pub from: usize,
    /// The number of elements.
    pub count: usize,
}

impl CopyRange {
    /// Whether the range lies within both buffers.
    pub(super) fn fits(self, out: &Layout<'_>, input: &Layout<'_>) -> bool {
        let ends_by =
            |start: usize, end| start.checked_add(self.count).is_some_and(|own| own <= end);
        ends_by(self.to, out.count) && ends_by(self.from, input.count)
    }
}

/// Copies `ranges` of `input` into `out`, in order. Both are seen as flat, and may be on any
/// devices.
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
    let mut out = out.lend_mut()?;
    let input = input.lend()?;
    check_ranges(&out.layout, &input.layout, ranges)?;
    let size = input.layout.dtype.size();
    let row = |start, count| Rows { start: start * size, pitch: 0, len: count * size, count: 1 };
    let rows: Vec<_> = ranges
        .iter()
        .map(|range| (row(range.to, range.count), row(range.from, range.count)))
        .collect();
    let handle = comm.map(Sealed::handle);
    let wait = match handle {
        Some(handle) => handle.shared.wait(&"a copy", &handle.options),
        None => Wait::new(&"a copy", 0, &Settings::default()),
    };
    let given = handle.and_then(|handle| handle.options.stream.as_ref());
    out.memory.bytes().copy_rows(input.memory.bytes(), &rows, given, &wait)?;
    Ok(())
}

/// Fails unless the dtypes are the same and every range fits.
pub(super) fn check_ranges(
    out: &Layout<'_>,
    input: &Layout<'_>,
    ranges: &[CopyRange],
) -> Result<()> {
    if out.dtype == input.dtype && ranges.iter().all(|range| range.fits(out, input)) {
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
