//! Loads NCCL, and turns its result codes into errors.

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int};
use std::path::{Path, PathBuf};

use comm_core::{Error, ErrorKind, Result};
use libloading::Library;

use crate::sys::{self, Code, Functions, NewerFunctions, Revoke};

pub struct Nccl {
    pub functions: Functions,
    pub newer: Option<NewerFunctions>,
    pub revoke: Option<Revoke>,
    pub version: c_int,
    pub path: PathBuf,
}

/// A result code, as the source of an error.
#[derive(Debug, thiserror::Error)]
#[error("NCCL's result code is {}", .0.0)]
pub struct ResultCode(Code);

impl ResultCode {
    /// Finds NCCL's code among the sources of `error`.
    pub fn of(error: &Error) -> Option<Code> {
        let mut source = error.source()?;
        loop {
            if let Some(Self(code)) = source.downcast_ref() {
                return Some(*code);
            }
            source = source.source()?;
        }
    }
}

/// A version code as major, minor and patch. Up to 2.8 the minor had one digit.
pub fn version_parts(code: c_int) -> (u32, u32, u32) {
    let code = code as u32;
    let major_unit = if code < 10_000 { 1000 } else { 10_000 };
    (code / major_unit, code % major_unit / 100, code % 100)
}

/// # Safety
///
/// `string` is null, or a C string.
unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the pointer is not null, so the caller vouches that it is a C string.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().trim().to_owned()
}

impl Nccl {
    pub fn open(name: &Path) -> Result<Self> {
        let refuse = |cause: String| Error::new(ErrorKind::Unsupported, cause);
        let lacks = |function| refuse(format!("{} has no {function}", name.display()));
        // SAFETY: loading runs the library's initialisers, which are trusted because the user chose
        // or installed the library.
        let library = unsafe { Library::new(name.as_os_str()) }.map_err(|error| {
            refuse(format!("NCCL cannot be loaded: {}", error.source().unwrap_or(&error)))
                .with_source(error)
        })?;
        // NCCL has threads of its own, so it is never unloaded.
        let library = Box::leak(Box::new(library));

        let mut version = 0;
        // SAFETY: `version` is a place for the result. If this fails it stays 0, which is too old.
        unsafe { (sys::Version::find(library).map_err(lacks)?.ncclGetVersion)(&mut version) };
        if version < sys::OLDEST_VERSION {
            let (major, minor, patch) = version_parts(version);
            return Err(refuse(format!("{} is NCCL {major}.{minor}.{patch}", name.display())));
        }
        let mut newer = None;
        if version >= sys::NEWER_VERSION {
            newer = Some(NewerFunctions::find(library).map_err(lacks)?);
        }
        let mut revoke = None;
        if version >= sys::REVOKE_VERSION {
            revoke = Some(Revoke::find(library).map_err(lacks)?);
        }
        let functions = Functions::find(library).map_err(lacks)?;
        Ok(Self { functions, newer, revoke, version, path: name.into() })
    }

    pub fn is_same_library(&self, other: &Self) -> bool {
        std::ptr::fn_addr_eq(self.functions.ncclGetUniqueId, other.functions.ncclGetUniqueId)
    }

    /// Turns the result code of the function `what` into an error. `IN_PROGRESS` is not an error.
    pub fn check(&self, what: &str, code: Code) -> Result<()> {
        if code == sys::SUCCESS || code == sys::IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: the first function takes any code, and the second ignores its communicator. Their
        // strings end with a zero, and are never freed.
        let (name, detail) = unsafe {
            let name = (self.functions.ncclGetErrorString)(code);
            let detail = (self.functions.ncclGetLastError)(std::ptr::null_mut());
            (text(name), text(detail))
        };
        let kind = if code == sys::REMOTE_ERROR { ErrorKind::PeerLost } else { ErrorKind::Backend };
        let error = Error::new(kind, format!("NCCL failed in {what}: {name}"))
            .with_source(ResultCode(code));
        // NCCL keeps one last error for the whole process and never clears it, so the text may be
        // about an earlier call.
        let note = format!("NCCL's last warning, which may be another call's: {detail}");
        Err(if detail.is_empty() { error } else { error.with_note(note) })
    }

    pub fn unique_id(&self) -> Result<[u8; 128]> {
        let mut id = sys::UniqueId([0; 128]);
        // SAFETY: `id` is a place for the result.
        self.check("ncclGetUniqueId", unsafe { (self.functions.ncclGetUniqueId)(&mut id) })?;
        Ok(id.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_codes_of_both_ages_are_read() {
        assert_eq!([2708, 22803].map(version_parts), [(2, 7, 8), (2, 28, 3)]);
    }

    #[test]
    fn a_missing_library_or_symbol_is_named() {
        for (name, cause) in
            [("/no/libnccl.so", "No such file"), ("libc.so.6", "no ncclGetVersion")]
        {
            let error = Nccl::open(name.as_ref()).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            let text = error.to_string();
            assert!([name, cause].iter().all(|part| text.contains(part)), "{text}");
        }
    }
}
