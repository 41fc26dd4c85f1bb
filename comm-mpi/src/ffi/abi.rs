//! The three ABIs that a loaded MPI may have: how to tell them apart, and their constants.

use std::ffi::c_int;

use super::table::{Constants, Functions, Handle, Table};

#[derive(Clone, Copy)]
enum Abi {
    Mpich,
    OpenMpi,
    /// The ABI that the MPI 5 standard defines.
    Standard,
}

/// Looks up a symbol in a library. Returns its address, or `None` if the library lacks it.
pub type Find<'a> = &'a dyn Fn(&str) -> Option<usize>;

/// Detects the ABI of the library whose symbols `find` looks up, and builds its table of functions
/// and constants. The error says why the library cannot be used.
///
/// # Safety
///
/// The library must never be unloaded. Each of its symbols that has an MPI name must have the type
/// and meaning that MPI specifies.
pub unsafe fn table(find: Find<'_>) -> Result<Table, String> {
    let lacks = |symbol| format!("it has no {symbol}");
    let functions = Functions::find(find).map_err(lacks)?;
    // SAFETY: the caller promises that the library's symbols have the types that MPI specifies.
    let abi = unsafe { detect(find) }?;
    let constants = constants(abi, find).map_err(lacks)?;
    Ok(Table { functions, constants })
}

/// Finds out which ABI a library has. A library with the standard ABI says so when asked. Open
/// MPI's and MPICH's are each recognized by a symbol.
///
/// # Safety
///
/// As for [`table`].
unsafe fn detect(find: Find<'_>) -> Result<Abi, String> {
    let mut major = -1;
    let mut minor = -1;
    if let Some(address) = find("MPI_Abi_get_version") {
        type GetVersion = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
        // SAFETY: the standard gives the function this type, and allows it at any time. A library
        // that does not have the standard ABI reports version -1.
        unsafe { std::mem::transmute::<usize, GetVersion>(address)(&mut major, &mut minor) };
    }
    if major == 1 {
        return Ok(Abi::Standard);
    }
    if major > 1 {
        return Err(format!("it has version {major} of the standard ABI, not version 1"));
    }
    if find("ompi_mpi_comm_world").is_some() {
        return Ok(Abi::OpenMpi);
    }
    // In MPICH's ABI this symbol is `MPI_DUP_FN`, so every library with that ABI exports it.
    if find("MPIR_Dup_fn").is_some() {
        return Ok(Abi::Mpich);
    }
    let why = "its ABI is not MPICH's, Open MPI's or the standard's; a program built with the \
               `mpi` feature can link it";
    Err(why.into())
}

/// Returns the constants of `abi`, or the name of a symbol that is missing. Each row below has the
/// values for MPICH, Open MPI and the standard ABI, in that order. Open MPI's handles are the
/// addresses of symbols.
fn constants(abi: Abi, find: Find<'_>) -> Result<Constants, &'static str> {
    let handle = |mpich: c_int, open_mpi: &'static str, standard: usize| match abi {
        Abi::Mpich => Ok(Handle::of(mpich)),
        Abi::OpenMpi => find(open_mpi).map(Handle::of).ok_or(open_mpi),
        Abi::Standard => Ok(Handle::of(standard)),
    };
    let column = abi as usize;
    Ok(Constants {
        has_int_handles: [true, false, false][column],
        comm_world: handle(0x4400_0000, "ompi_mpi_comm_world", 0x101)?,
        comm_self: handle(0x4400_0001, "ompi_mpi_comm_self", 0x102)?,
        uint8: handle(0x4c00_013b, "ompi_mpi_uint8_t", 0x241)?,
        int64: handle(0x4c00_083a, "ompi_mpi_int64_t", 0x258)?,
        sum: handle(0x5800_0003, "ompi_mpi_op_sum", 0x21)?,
        errors_return: handle(0x5400_0001, "ompi_mpi_errors_return", 0x143)?,
        request_null: handle(0x2c00_0000, "ompi_request_null", 0x180)?,
        any_source: [-2, -1, -1][column],
        any_tag: [-1, -1, -2][column],
        tag_ub: [0x6440_0001, 0, 501][column],
        thread_serialized: [2, 2, 2048][column],
        thread_multiple: [3, 3, 4096][column],
        status_ignore: [1, 0, 0][column],
        source_index: [2, 0, 0][column],
    })
}

/// Corrects `constants` for a known fault of the library whose version string is `version`.
///
/// Up to 2021.18, Intel's `libmpi_abi` reports version 1 of the standard ABI, but has
/// `MPI_ERRORS_RETURN` and `MPI_ERRORS_ABORT` the other way round.
pub fn correct_known_faults(version: &str, constants: &mut Constants) {
    let Some(rest) = version.strip_prefix("Intel(R) MPI Library 2021.") else { return };
    // The update's number follows the year, as the 18 does in `2021.18.1 for Linux* OS`.
    let update = rest.split(['.', ' ']).next().unwrap_or_default();
    let Ok(update) = update.parse::<u32>() else { return };
    // Intel's other library has MPICH's ABI, whose handles are `int`s.
    let is_libmpi_abi = !constants.has_int_handles;
    if is_libmpi_abi && update <= 18 {
        // In the standard ABI, this value is `MPI_ERRORS_ABORT`.
        constants.errors_return = Handle::of(0x142usize);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    extern "C" fn version<const MAJOR: c_int>(major: &mut c_int, _: &mut c_int) -> c_int {
        *major = MAJOR;
        0
    }

    /// `MPI_TAG_UB` of a library with this `MPI_Abi_get_version`, and no symbol that starts as
    /// `absent`.
    fn tag_ub(version: *const (), absent: &[&str]) -> Result<c_int, String> {
        let is_absent = |name: &str| absent.iter().any(|start| name.starts_with(start));
        // SAFETY: of the functions, only `version` is called.
        let table = unsafe { table(&|name| (!is_absent(name)).then_some(version as usize)) };
        table.map(|table| table.constants.tag_ub)
    }

    #[test]
    fn an_abi_is_recognized_or_refused_but_never_guessed() {
        let classic = version::<-1> as *const ();
        assert_eq!(tag_ub(version::<1> as _, &[]), Ok(501));
        assert_eq!(tag_ub(classic, &["MPIR_"]), Ok(0));
        assert_eq!(tag_ub(classic, &["ompi_", "MPI_Abi"]), Ok(0x6440_0001));
        for (version, absent, why) in [
            (version::<2> as _, &[][..], "version 2 of the standard ABI"),
            (classic, &["ompi_", "MPIR_"], "its ABI is not"),
            (classic, &["ompi_request"], "no ompi_request_null"),
            (classic, &["MPI_Comm_idup"], "no MPI_Comm_idup"),
        ] {
            assert!(tag_ub(version, absent).is_err_and(|error| error.contains(why)), "{why}");
        }
    }

    #[test]
    fn only_intels_standard_abi_has_another_errors_return() {
        for (abi, version, expected) in [
            (Abi::Standard, "Intel(R) MPI Library 2021.18.1 for Linux* OS", Handle::of(0x142usize)),
            (Abi::Standard, "Intel(R) MPI Library 2021.17 for Linux* OS", Handle::of(0x142usize)),
            (Abi::Standard, "MPICH Version: 5.0.2", Handle::of(0x143usize)),
            (Abi::Mpich, "Intel(R) MPI Library 2021.18.1 for Linux* OS", Handle::of(0x5400_0001)),
        ] {
            let mut constants = constants(abi, &|_| None).unwrap();
            correct_known_faults(version, &mut constants);
            assert_eq!(constants.errors_return.0, expected.0, "{version}");
        }
    }
}
