//! The functions and constants of one MPI library, in a form that fits every ABI. `linked` or `abi`
//! fills the table, and `scripts/mpi-abi` checks it against the libraries' own headers.

use std::ffi::{c_char, c_int, c_void};
use std::mem::{transmute, transmute_copy};

/// Enough bytes for any library's version or error string.
pub const MAX_TEXT: usize = 8192;

/// An MPI handle of any kind. In most ABIs a handle is a pointer. In MPICH's ABI it is an `int`,
/// which is stored in the first bytes of this value. So MPI can write either form through a `*mut
/// Handle`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Handle {
    /// Wraps `raw`, a handle of the type that the library's header defines.
    pub fn of<T: Copy>(raw: T) -> Self {
        const { assert!(size_of::<T>() == size_of::<c_int>() || size_of::<T>() == size_of::<Self>()) };
        let mut handle = Self::default();
        // SAFETY: the assertion shows that `T` fits in a `Handle`. `T` is an `int` or a pointer, so
        // it has no padding that would leave bytes of `handle` uninitialized.
        unsafe { (&raw mut handle).cast::<T>().write_unaligned(raw) };
        handle
    }
}

/// Enough space for any library's `MPI_Status`.
#[derive(Default)]
#[repr(C, align(8))]
pub struct Status(pub [c_int; 16]);

#[derive(Clone, Copy)]
pub struct Constants {
    pub has_int_handles: bool,
    pub comm_world: Handle,
    pub comm_self: Handle,
    pub uint8: Handle,
    pub int64: Handle,
    pub sum: Handle,
    pub errors_return: Handle,
    pub request_null: Handle,
    pub any_source: c_int,
    pub any_tag: c_int,
    pub tag_ub: c_int,
    pub thread_serialized: c_int,
    pub thread_multiple: c_int,
    /// The address that is `MPI_STATUS_IGNORE`.
    pub status_ignore: usize,
    /// Which `int` of a status is its `MPI_SOURCE`.
    pub source_index: usize,
}

pub struct Table {
    pub functions: Functions,
    pub constants: Constants,
}

/// Converts an argument to the form that it has in an ABI whose handles are `int`s.
trait Argument {
    type Narrow;

    fn narrow(self) -> Self::Narrow;
}

impl Argument for Handle {
    type Narrow = c_int;

    fn narrow(self) -> c_int {
        // SAFETY: a `Handle` is at least as long as an `int`, and any bytes are a valid `int`.
        unsafe { transmute_copy(&self) }
    }
}

/// Implements `Argument` for the types that have the same form in every ABI.
macro_rules! unchanged {
    ($($($generic:ident)? => $type:ty,)*) => {$(
        impl<$($generic)?> Argument for $type {
            type Narrow = Self;

            fn narrow(self) -> Self {
                self
            }
        }
    )*};
}

unchanged! {
    => c_int,
    T => *const T,
    T => *mut T,
}

// Each of these aliases has the name of a type in `mpi.h`, without its `MPI_` prefix.
type Comm = Handle;
type Datatype = Handle;
type Errhandler = Handle;
type Op = Handle;
type Request = Handle;
type CopyFunction = c_void;
type DeleteFunction = c_void;

/// Declares MPI's functions. Each becomes an address in `Functions`, and an unsafe method of
/// [`Table`] that calls that address. The method passes handles as `int`s or as pointers, whichever
/// the library's ABI needs. Its caller must keep to the MPI standard.
macro_rules! functions {
    ($(fn $name:ident($($arg:ident: $type:ty),*);)*) => {
        /// The functions' addresses.
        #[allow(non_snake_case)]
        pub struct Functions {
            $(pub $name: usize,)*
        }

        impl Functions {
            #[cfg(feature = "mpi")]
            pub fn linked() -> Self {
                Self { $($name: mpi::ffi::$name as *const () as usize,)* }
            }

            /// Fails with the name of a function that `find` does not have.
            pub fn find(find: impl Fn(&str) -> Option<usize>) -> Result<Self, &'static str> {
                Ok(Self { $($name: find(stringify!($name)).ok_or(stringify!($name))?,)* })
            }

            /// Each function's name, and its parameters' types.
            #[cfg(test)]
            pub const DECLARATIONS: &[(&str, &[&str])] =
                &[$((stringify!($name), &[$(stringify!($type)),*])),*];
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Table {$(
            #[inline]
            pub unsafe fn $name(&self, $($arg: $type),*) -> c_int {
                type Narrow = unsafe extern "C" fn($(<$type as Argument>::Narrow),*) -> c_int;
                type Wide = unsafe extern "C" fn($($type),*) -> c_int;
                let address = self.functions.$name;
                // SAFETY: the function has this type in the library's ABI, and is never unloaded.
                unsafe {
                    if self.constants.has_int_handles {
                        transmute::<usize, Narrow>(address)($($arg.narrow()),*)
                    } else {
                        transmute::<usize, Wide>(address)($($arg),*)
                    }
                }
            }
        )*}
    };
}

functions! {
    fn MPI_Get_library_version(text: *mut c_char, len: *mut c_int);
    fn MPI_Error_string(code: c_int, text: *mut c_char, len: *mut c_int);
    fn MPI_Initialized(flag: *mut c_int);
    fn MPI_Finalized(flag: *mut c_int);
    fn MPI_Init_thread(argc: *mut c_int, argv: *mut *mut *mut c_char, wanted: c_int, level: *mut c_int);
    fn MPI_Query_thread(level: *mut c_int);
    fn MPI_Finalize();
    fn MPI_Abort(comm: Comm, status: c_int);

    fn MPI_Comm_rank(comm: Comm, rank: *mut c_int);
    fn MPI_Comm_size(comm: Comm, size: *mut c_int);
    fn MPI_Comm_idup(comm: Comm, copy: *mut Comm, request: *mut Request);
    fn MPI_Comm_set_errhandler(comm: Comm, handler: Errhandler);
    fn MPI_Comm_create_keyval(
        copied: *mut CopyFunction, deleted: *mut DeleteFunction, key: *mut c_int, state: *mut c_void
    );
    fn MPI_Comm_set_attr(comm: Comm, key: c_int, value: *mut c_void);
    fn MPI_Comm_get_attr(comm: Comm, key: c_int, value: *mut c_void, found: *mut c_int);

    fn MPI_Isend(
        data: *const c_void, len: c_int, dtype: Datatype, to: c_int, tag: c_int, comm: Comm,
        request: *mut Request
    );
    fn MPI_Irecv(
        room: *mut c_void, len: c_int, dtype: Datatype, from: c_int, tag: c_int, comm: Comm,
        request: *mut Request
    );
    fn MPI_Iallreduce(
        input: *const c_void, output: *mut c_void, len: c_int, dtype: Datatype, op: Op, comm: Comm,
        request: *mut Request
    );
    fn MPI_Iprobe(from: c_int, tag: c_int, comm: Comm, found: *mut c_int, status: *mut Status);
    fn MPI_Get_count(status: *const Status, dtype: Datatype, len: *mut c_int);
    fn MPI_Test(request: *mut Request, done: *mut c_int, status: *mut Status);
    fn MPI_Test_cancelled(status: *const Status, cancelled: *mut c_int);
    fn MPI_Cancel(request: *mut Request);
}
