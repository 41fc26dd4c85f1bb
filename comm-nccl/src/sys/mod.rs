//! NCCL's C declarations, looked up at run time. This is the part that an `nccl-sys` crate would
//! play. `scripts/nccl-abi` checks all of it against NVIDIA's `nccl.h`.
//!
//! Enumerations are open integers, since a newer NCCL may return a code that is unknown here.

#[cfg(test)]
mod abi;

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ops::{Range, RangeInclusive};

use libloading::Library;

/// `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Code(pub c_int);

/// `ncclDataType_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct DataType(c_int);

/// `ncclRedOp_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct RedOp(c_int);

/// What an `ncclComm_t` points to.
#[repr(C)]
pub struct Comm([u8; 0]);

/// A `cudaStream_t`, which is the driver's `CUstream`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Stream(pub *mut c_void);

/// `ncclUniqueId`, which is passed by value.
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// The start of `ncclConfig_t`. NCCL reads `size` bytes, and has defaults for the rest.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// Unused. It fills what would be padding, which NCCL would read as this field.
    cga_cluster_size: c_int,
}

impl Config {
    /// For a blocking communicator, unless `NCCL_COMM_BLOCKING=0` overrides that.
    pub const BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: MAGIC,
        version: OLDEST_VERSION as c_uint,
        blocking: 1,
        cga_cluster_size: UNSET,
    };
}

/// The oldest supported NCCL: 2.19.3. Earlier versions can corrupt data, or cannot be aborted from
/// another thread.
pub const OLDEST_VERSION: c_int = 21903;
/// The first version that reduces fp8: 2.24.3.
pub const FP8_VERSION: c_int = 22403;
/// The first version that tells GPUs apart by their UUIDs, and not by their PCI addresses: 2.30.7.
pub const MIG_VERSION: c_int = 23007;
/// The first version with everything in [`NewerFunctions`]: 2.28.3.
pub const NEWER_VERSION: c_int = 22803;
/// The first version with `ncclCommRevoke`: 2.28.7.
pub const REVOKE_VERSION: c_int = 22807;
/// These versions unload a network plugin with the last communicator that uses it, and forget its
/// name. Later communicators then fall back to sockets.
pub const FORGETS_PLUGIN: RangeInclusive<c_int> = 22803..=22907;
/// These versions destroy a communicator on a thread of their own.
pub const DESTROYS_ON_A_THREAD: Range<c_int> = 22203..22803;

/// Each row gives the name in `nccl.h`, for the ABI check.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr, $in_c:ident;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        fn constants() -> Vec<(&'static str, u32)> {
            vec![$((stringify!($in_c), abi::bits(&$name))),*]
        }
    };
}

constants! {
    SUCCESS: Code = Code(0), ncclSuccess;
    UNHANDLED_CUDA_ERROR: Code = Code(1), ncclUnhandledCudaError;
    INVALID_USAGE: Code = Code(5), ncclInvalidUsage;
    REMOTE_ERROR: Code = Code(6), ncclRemoteError;
    IN_PROGRESS: Code = Code(7), ncclInProgress;

    INT8: DataType = DataType(0), ncclInt8;
    UINT8: DataType = DataType(1), ncclUint8;
    INT32: DataType = DataType(2), ncclInt32;
    UINT32: DataType = DataType(3), ncclUint32;
    INT64: DataType = DataType(4), ncclInt64;
    UINT64: DataType = DataType(5), ncclUint64;
    FLOAT16: DataType = DataType(6), ncclFloat16;
    FLOAT32: DataType = DataType(7), ncclFloat32;
    FLOAT64: DataType = DataType(8), ncclFloat64;
    BFLOAT16: DataType = DataType(9), ncclBfloat16;
    FLOAT8_E4M3: DataType = DataType(10), ncclFloat8e4m3;

    SUM: RedOp = RedOp(0), ncclSum;
    PROD: RedOp = RedOp(1), ncclProd;
    MAX: RedOp = RedOp(2), ncclMax;
    MIN: RedOp = RedOp(3), ncclMin;
    AVG: RedOp = RedOp(4), ncclAvg;

    UNSET: c_int = c_int::MIN, NCCL_CONFIG_UNDEF_INT;
    MAGIC: c_uint = 0xcafe_beef, NCCL_API_MAGIC;
}

/// Declares tables of NCCL's functions. Parameters keep their names from `nccl.h`, so that the ABI
/// check notices if two parameters of the same type are swapped.
macro_rules! functions {
    ($(struct $table:ident { $(fn $name:ident($($arg:ident: $type:ty),*) -> $out:ty;)* })*) => {$(
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($arg: $type),*) -> $out,)*
        }

        impl $table {
            /// Fails with the name of a function that is missing.
            pub fn find(library: &'static Library) -> Result<Self, &'static str> {
                Ok(Self {$(
                    // SAFETY: the field has the type that `nccl.h` gives to this name, and the
                    // library is never unloaded.
                    $name: *unsafe { library.get(stringify!($name)) }.or(Err(stringify!($name)))?,
                )*})
            }

            #[cfg(test)]
            const DECLARATIONS: &[abi::Declaration] = &[$(
                (stringify!($name), &[$((stringify!($arg), stringify!($type))),*], stringify!($out))
            ),*];
        }
    )*};
}

functions! {
    struct Version {
        fn ncclGetVersion(version: *mut c_int) -> Code;
    }

    struct Functions {
        fn ncclGetErrorString(result: Code) -> *const c_char;
        fn ncclGetLastError(comm: *mut Comm) -> *const c_char;
        fn ncclGetUniqueId(uniqueId: *mut UniqueId) -> Code;
        fn ncclCommInitRankConfig(
            comm: *mut *mut Comm, nranks: c_int, commId: UniqueId, rank: c_int, config: *mut Config
        ) -> Code;
        fn ncclCommGetAsyncError(comm: *mut Comm, asyncError: *mut Code) -> Code;
        fn ncclCommDestroy(comm: *mut Comm) -> Code;
        fn ncclCommAbort(comm: *mut Comm) -> Code;
        fn ncclGroupStart() -> Code;
        fn ncclGroupEnd() -> Code;
        fn ncclAllReduce(
            sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: DataType,
            op: RedOp, comm: *mut Comm, stream: Stream
        ) -> Code;
        fn ncclReduce(
            sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: DataType,
            op: RedOp, root: c_int, comm: *mut Comm, stream: Stream
        ) -> Code;
        fn ncclReduceScatter(
            sendbuff: *const c_void, recvbuff: *mut c_void, recvcount: usize, datatype: DataType,
            op: RedOp, comm: *mut Comm, stream: Stream
        ) -> Code;
        fn ncclBroadcast(
            sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: DataType,
            root: c_int, comm: *mut Comm, stream: Stream
        ) -> Code;
        fn ncclAllGather(
            sendbuff: *const c_void, recvbuff: *mut c_void, sendcount: usize, datatype: DataType,
            comm: *mut Comm, stream: Stream
        ) -> Code;
        fn ncclSend(
            sendbuff: *const c_void, count: usize, datatype: DataType, peer: c_int,
            comm: *mut Comm, stream: Stream
        ) -> Code;
        fn ncclRecv(
            recvbuff: *mut c_void, count: usize, datatype: DataType, peer: c_int,
            comm: *mut Comm, stream: Stream
        ) -> Code;
    }

    struct Revoke {
        fn ncclCommRevoke(comm: *mut Comm, revokeFlags: c_int) -> Code;
    }

    struct NewerFunctions {
        fn ncclAlltoAll(
            sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: DataType,
            comm: *mut Comm, stream: Stream
        ) -> Code;
        fn ncclGather(
            sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: DataType,
            root: c_int, comm: *mut Comm, stream: Stream
        ) -> Code;
        fn ncclScatter(
            sendbuff: *const c_void, recvbuff: *mut c_void, count: usize, datatype: DataType,
            root: c_int, comm: *mut Comm, stream: Stream
        ) -> Code;
    }
}
