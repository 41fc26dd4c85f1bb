//! Adds environment variables safely while other threads run. Variables are the only way to give
//! `MPI_Init` settings.
//!
//! `setenv` may free the array that another thread is reading. So this builds a new array and swaps
//! the pointer, and never frees either. A change that another thread makes at that moment may be
//! lost.

use std::ffi::{CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Release;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Adds the `new` variables, which must not be set already.
pub fn add_variables<'a>(new: impl Iterator<Item = (&'a str, &'a str)>) {
    let new = new.map(|(name, value)| (name.into(), value.into()));
    let mut array = Vec::new();
    for (name, value) in std::env::vars_os().chain(new) {
        // This fails only for a NUL byte, which no variable can hold.
        if let Ok(entry) = CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()) {
            array.push(entry.into_raw());
        }
    }
    array.push(null_mut());
    // SAFETY: the new array ends in a null pointer, and neither it nor its strings are ever freed.
    // Another thread that reads `environ` gets either the old pointer or the new one, and both
    // point to complete arrays. `Release` keeps the writes to the array before this store.
    unsafe { AtomicPtr::from_ptr(&raw mut environ) }.store(array.leak().as_mut_ptr(), Release);
}
