//! A tensor's memory, as the library's buffers.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use comm_api::{DType, Device, Result, View, ViewMut};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::error::invalid;

/// What `_tensors.py` makes of a contiguous CPU tensor: its owner, address, count and dtype.
#[derive(FromPyObject)]
pub struct Memory(Py<PyAny>, usize, usize, PyBackedStr);

/// The tensors of one call. It must outlive that call's use of the views that it has made.
#[derive(Default)]
pub struct Borrowed {
    owners: Vec<Py<PyAny>>,
    /// The addresses of each view, and whether it is written.
    ranges: Vec<(Range<usize>, bool)>,
}

impl Borrowed {
    /// A view to read. `None` gives an empty one.
    pub fn input(&mut self, memory: Option<Memory>) -> Result<View<'static>> {
        let (data, dtype, count) = self.hold(memory, false)?;
        // SAFETY: the owner, which `self` holds, keeps these elements allocated. As with every backend of
        // torch's, the program leaves them alone until the call ends; and `check` rules out that the call
        // itself writes them.
        unsafe { View::from_raw_parts(data, dtype, &[count], Device::Cpu) }
    }

    /// A view to write. `None` gives an empty one.
    pub fn output(&mut self, memory: Option<Memory>) -> Result<ViewMut<'static>> {
        let (data, dtype, count) = self.hold(memory, true)?;
        // SAFETY: as in `input`; and `check` rules out that the call has another view of them.
        unsafe { ViewMut::from_raw_parts(data, dtype, &[count], Device::Cpu) }
    }

    fn hold(&mut self, memory: Option<Memory>, writes: bool) -> Result<(*mut u8, DType, usize)> {
        let Some(Memory(owner, address, count, dtype)) = memory else {
            return Ok((std::ptr::null_mut(), DType::U8, 0));
        };
        let dtype: DType = dtype.parse()?;
        self.owners.push(owner);
        if count > 0 {
            let end = address.saturating_add(count.saturating_mul(dtype.size()));
            self.ranges.push((address..end, writes));
        }
        Ok((with_exposed_provenance_mut(address), dtype, count))
    }

    /// Fails if a view to write overlaps another. A call with several views must pass this before it runs.
    pub fn check(&mut self) -> Result<()> {
        self.ranges.sort_unstable_by_key(|(range, _)| range.start);
        let (mut end_of_any, mut end_of_written) = (0, 0);
        for (range, writes) in &self.ranges {
            if range.start < if *writes { end_of_any } else { end_of_written } {
                return Err(invalid(
                    "a tensor that it writes shares memory with another of its tensors",
                ));
            }
            end_of_any = end_of_any.max(range.end);
            if *writes {
                end_of_written = range.end;
            }
        }
        Ok(())
    }
}
