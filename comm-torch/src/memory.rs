//! A tensor's memory as the library's buffers, and the library's memory for a tensor.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use comm_api::{DType, Device, Result, Tensor, View, ViewMut};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::error::bad_argument;

/// What `_tensors.py` makes of a contiguous CPU tensor.
#[derive(FromPyObject)]
pub struct Memory {
    /// It keeps the elements allocated.
    #[pyo3(item(0))]
    owner: Py<PyAny>,
    #[pyo3(item(1))]
    address: usize,
    #[pyo3(item(2))]
    count: usize,
    #[pyo3(item(3))]
    dtype: PyBackedStr,
}

/// The tensors of one call. It must outlive that call's use of the views that it has made.
#[derive(Default)]
pub struct Borrowed {
    owners: Vec<Py<PyAny>>,
    spans: Vec<Span>,
}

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
    /// A view to read. `None` gives an empty one.
    pub fn input(&mut self, memory: Option<Memory>) -> PyResult<View<'static>> {
        let Elements { start, dtype, count } = self.hold(memory, Access::Read)?;
        // SAFETY: the owner, which `self` holds, keeps these elements allocated. As with every backend of
        // torch's, the program leaves them alone until the call ends. The call itself does not write them, since
        // it runs only if `has_overlap` is false.
        let view = unsafe { View::from_raw_parts(start, dtype, &[count], Device::Cpu) };
        view.map_err(bad_argument)
    }

    /// A view to write. `None` gives an empty one.
    pub fn output(&mut self, memory: Option<Memory>) -> PyResult<ViewMut<'static>> {
        let Elements { start, dtype, count } = self.hold(memory, Access::Write)?;
        // SAFETY: as in `input`. `has_overlap` also rules out that the call has another view of them.
        let view = unsafe { ViewMut::from_raw_parts(start, dtype, &[count], Device::Cpu) };
        view.map_err(bad_argument)
    }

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

    /// True if a view to write overlaps another view. Such a call must not run.
    pub fn has_overlap(&mut self) -> bool {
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

/// Bytes from the library's `alloc`, which last as long as this does.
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
