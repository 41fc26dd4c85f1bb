//! A tensor's memory as the library's buffers, and the library's memory for a tensor.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use comm_api::{DType, Device, Result, Tensor, View, ViewMut};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::error::bad_argument;

/// The description of a contiguous CPU tensor, which `_tensors.py` passes as a tuple.
#[derive(FromPyObject)]
pub struct Memory {
    /// The Python object that owns the memory. Holding it keeps `address` valid.
    #[pyo3(item(0))]
    owner: Py<PyAny>,
    #[pyo3(item(1))]
    address: usize,
    #[pyo3(item(2))]
    count: usize,
    #[pyo3(item(3))]
    dtype: PyBackedStr,
}

/// Keeps the tensors of one call alive, and makes views of them. The views claim to be `'static`,
/// so the `Borrowed` must be kept until the call has finished with the views.
#[derive(Default)]
pub struct Borrowed {
    owners: Vec<Py<PyAny>>,
    spans: Vec<Span>,
}

/// The address range of one view, and whether the call writes to it.
struct Span {
    addresses: Range<usize>,
    access: Access,
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
}

struct Elements {
    start: *mut u8,
    dtype: DType,
    count: usize,
}

impl Borrowed {
    /// Holds the tensor, and returns a read-only view of it. `None` gives an empty view.
    pub fn input(&mut self, memory: Option<Memory>) -> PyResult<View<'static>> {
        let Elements { start, dtype, count } = self.hold(memory, Access::Read)?;
        // SAFETY: `self` holds the tensor's owner, which keeps the elements allocated. As with
        // every torch backend, the program must leave the elements alone until the call ends. The
        // call itself does not write them through another view, since it runs only if `has_overlap`
        // is false.
        let view = unsafe { View::from_raw_parts(start, dtype, &[count], Device::Cpu) };
        view.map_err(bad_argument)
    }

    /// Holds the tensor, and returns a writable view of it. `None` gives an empty view.
    pub fn output(&mut self, memory: Option<Memory>) -> PyResult<ViewMut<'static>> {
        let Elements { start, dtype, count } = self.hold(memory, Access::Write)?;
        // SAFETY: the elements stay allocated and the program leaves them alone, as in `input`. The
        // call runs only if `has_overlap` is false, so this is its only view of the elements.
        let view = unsafe { ViewMut::from_raw_parts(start, dtype, &[count], Device::Cpu) };
        view.map_err(bad_argument)
    }

    /// Keeps the tensor's owner alive, and records its address range for `has_overlap`. Returns the
    /// parts from which to make a view.
    fn hold(&mut self, memory: Option<Memory>, access: Access) -> PyResult<Elements> {
        let Some(Memory { owner, address, count, dtype }) = memory else {
            return Ok(Elements { start: std::ptr::null_mut(), dtype: DType::U8, count: 0 });
        };
        let dtype: DType = dtype.parse().map_err(bad_argument)?;
        self.owners.push(owner);
        if count > 0 {
            let end = address.saturating_add(count.saturating_mul(dtype.size()));
            self.spans.push(Span { addresses: address..end, access });
        }
        Ok(Elements { start: with_exposed_provenance_mut(address), dtype, count })
    }

    /// Returns true if a writable view overlaps any other view. Such a call must not run. Read-only
    /// views may overlap each other.
    pub fn has_overlap(&mut self) -> bool {
        // Visit the spans in order of their start. Track the furthest end of all earlier spans, and
        // of the earlier spans that are written. A span that starts before the relevant end
        // overlaps.
        self.spans.sort_unstable_by_key(|span| span.addresses.start);
        let mut end_of_any = 0;
        let mut end_of_written = 0;
        for Span { addresses, access } in &self.spans {
            let must_follow = match access {
                Access::Read => end_of_written,
                Access::Write => end_of_any,
            };
            if addresses.start < must_follow {
                return true;
            }
            end_of_any = end_of_any.max(addresses.end);
            if *access == Access::Write {
                end_of_written = addresses.end;
            }
        }
        false
    }
}

/// Memory from the library's `alloc`. `address` stays valid for as long as the `Allocation` lives.
#[pyclass(frozen, module = "comm_torch._native")]
pub struct Allocation {
    _bytes: Tensor,
    #[pyo3(get)]
    address: usize,
}

impl Allocation {
    pub fn new(mut bytes: Tensor) -> Result<Self> {
        let address = bytes.as_mut_slice::<u64>()?.as_mut_ptr().expose_provenance();
        Ok(Self { _bytes: bytes, address })
    }
}
