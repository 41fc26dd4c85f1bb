//! The table of the MPI that the `mpi` crate links, whatever its ABI. That crate's safe layer discards
//! return codes and finalizes on drop, so only its raw bindings are used.

use std::ffi::c_int;
use std::mem::offset_of;

use mpi::ffi;

use super::table::{Constants, Functions, Handle, MAX_TEXT, Status, Table};

const _: () = {
    assert!(size_of::<ffi::MPI_Status>() <= size_of::<Status>());
    assert!(size_of::<ffi::MPI_Request>() == size_of::<ffi::MPI_Comm>());
    assert!(ffi::MPI_MAX_ERROR_STRING as usize <= MAX_TEXT);
    assert!(ffi::MPI_MAX_LIBRARY_VERSION_STRING as usize <= MAX_TEXT);
};

pub fn table() -> Table {
    // SAFETY: the statics are constants.
    let constants = unsafe {
        Constants {
            has_int_handles: size_of::<ffi::MPI_Comm>() == size_of::<c_int>(),
            comm_world: Handle::of(ffi::RSMPI_COMM_WORLD),
            comm_self: Handle::of(ffi::RSMPI_COMM_SELF),
            uint8: Handle::of(ffi::RSMPI_UINT8_T),
            int64: Handle::of(ffi::RSMPI_INT64_T),
            sum: Handle::of(ffi::RSMPI_SUM),
            errors_return: Handle::of(ffi::RSMPI_ERRORS_RETURN),
            request_null: Handle::of(ffi::RSMPI_REQUEST_NULL),
            any_source: ffi::RSMPI_ANY_SOURCE,
            any_tag: ffi::RSMPI_ANY_TAG,
            tag_ub: ffi::MPI_TAG_UB as c_int,
            thread_serialized: ffi::RSMPI_THREAD_SERIALIZED,
            thread_multiple: ffi::RSMPI_THREAD_MULTIPLE,
            status_ignore: ffi::RSMPI_STATUS_IGNORE as usize,
            source_index: offset_of!(ffi::MPI_Status, MPI_SOURCE) / size_of::<c_int>(),
        }
    };
    Table { functions: Functions::linked(), constants }
}
