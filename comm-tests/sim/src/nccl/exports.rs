//! The `nccl*` functions, written from `nccl.h` and not from the product's declarations.

use std::ffi::{c_char, c_int, c_uint};
use std::hash::{BuildHasher, RandomState};
use std::mem::MaybeUninit;
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;

use super::arithmetic::{Op, Type};
use super::communicator::{self, Communicator, LAST_ERROR, fail, find, ready};
use super::kernel::{Call, Kind};
use super::*;
use crate::control::{add, fires, setting, violation};
use crate::driver::memory::is_device;
use crate::driver::streams::gpu;
use crate::driver::{CAPABILITY, DRIVER_VERSION};

type Out<'a, T> = &'a mut MaybeUninit<T>;

#[repr(C)]
struct UniqueId([u8; 128]);

#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
}

fn is_blocking(config: Option<&Config>) -> Result<bool, Code> {
    let Some(config) = config else { return Ok(true) };
    let valid = config.magic == 0xcafe_beef && config.size >= 20 && config.version >= 21400;
    match config.blocking {
        c_int::MIN | 1 if valid => Ok(true),
        0 if valid => Ok(false),
        _ => Err(fail(INVALID_ARGUMENT, "ncclConfig_t argument not initialized".into())),
    }
}

fn injected(name: &'static str) -> Result<(), Code> {
    if fires(name) {
        Err(fail(SYSTEM_ERROR, format!("an injected fault in {name}")))
    } else {
        Ok(())
    }
}

/// A start may need as much stack as `init.cc` calls safe. The main thread's grows by itself.
fn check_stack() {
    unsafe extern "C" {
        safe fn pthread_self() -> usize;
        fn pthread_getattr_np(thread: usize, attributes: &mut [usize; 16]) -> c_int;
        fn pthread_attr_getstacksize(attributes: &[usize; 16], size: &mut usize) -> c_int;
        fn pthread_attr_destroy(attributes: &mut [usize; 16]) -> c_int;
        safe fn gettid() -> c_int;
    }
    let mut attributes = [0; 16];
    let mut size = 0;
    // SAFETY: the array is larger than a `pthread_attr_t`, which the first call makes in it.
    unsafe {
        assert_eq!(pthread_getattr_np(pthread_self(), &mut attributes), 0);
        pthread_attr_getstacksize(&attributes, &mut size);
        pthread_attr_destroy(&mut attributes);
    }
    if size < 8 << 20 && gettid() as u32 != std::process::id() {
        violation(format!("a communicator is started on a stack of only {size} bytes"));
    }
}

/// A thread's stay in NCCL. An exit would run the library's destructors under it.
struct Inside;

impl Inside {
    fn enter() -> Self {
        unsafe extern "C" {
            safe fn atexit(handler: extern "C" fn()) -> c_int;
        }
        extern "C" fn check() {
            if add("inside", 0) > 0 {
                violation("an exit while a thread is inside NCCL");
            }
        }
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| _ = atexit(check));
        add("inside", 1);
        Self
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        add("inside", -1);
    }
}

macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Code {
            let _inside = Inside::enter();
            injected(stringify!($name)).and_then(|()| $body).err().unwrap_or(SUCCESS)
        }
    )*};
}

exports! {
    fn ncclGetVersion(out: Out<c_int>) {
        out.write(*VERSION);
        Ok(())
    }
    fn ncclGetUniqueId(out: Out<UniqueId>) {
        let random = RandomState::new().hash_one(std::process::id()).to_le_bytes();
        out.write(UniqueId(std::array::from_fn(|index| random[index % 8])));
        Ok(())
    }
    fn ncclCommInitRankConfig(
        out: Out<usize>, size: c_int, id: UniqueId, rank: c_int, config: Option<&Config>
    ) {
        check_stack();
        let device = crate::driver::current().map_err(|_| UNHANDLED_CUDA_ERROR)?;
        if setting("GPU_SIM_NCCL_CUDA", 12) > *DRIVER_VERSION / 1000 {
            let cause = "Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'";
            return Err(fail(UNHANDLED_CUDA_ERROR, cause.into()));
        }
        if !(0..size).contains(&rank) || id.0[8..] != id.0[..120] {
            return Err(fail(INVALID_ARGUMENT, format!("rank {rank} of {size}, or a damaged id")));
        }
        let id = u64::from_le_bytes(id.0[..8].try_into().unwrap());
        let blocking = is_blocking(config)?;
        let communicator = Communicator::new(id, rank as usize, size as usize, device, blocking);
        out.write(communicator.register());
        communicator.perform(|communicator| communicator.initialize())
    }
    fn ncclCommGetAsyncError(handle: usize, out: Out<Code>) {
        out.write(find(handle).status.load(SeqCst));
        Ok(())
    }
    fn ncclCommDestroy(handle: usize) { communicator::destroy(handle) }
    fn ncclCommAbort(handle: usize) {
        communicator::abort(handle);
        Ok(())
    }
    fn ncclCommRevoke(handle: usize, flags: c_int) {
        if flags != 0 {
            return Err(INVALID_ARGUMENT);
        }
        communicator::revoke(handle);
        Ok(())
    }
    fn ncclGroupStart() {
        group::start();
        Ok(())
    }
    fn ncclGroupEnd() { group::end() }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: Code) -> *const c_char {
    let text = match code {
        SUCCESS => c"no error",
        UNHANDLED_CUDA_ERROR => c"unhandled cuda error",
        SYSTEM_ERROR => c"unhandled system error",
        INVALID_ARGUMENT => c"invalid argument",
        INVALID_USAGE => c"invalid usage",
        IN_PROGRESS => c"NCCL operation in progress",
        _ => c"unknown result code",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_handle: usize) -> *const c_char {
    LAST_ERROR.lock().unwrap().as_deref().unwrap_or(c"").as_ptr()
}

fn enqueue(
    (name, kind): (&'static str, Kind),
    (input, output, count): (u64, u64, usize),
    (element, op, peer): (c_int, c_int, c_int),
    (handle, stream): (usize, usize),
) -> Code {
    if matches!(kind, Kind::AlltoAll | Kind::Gather | Kind::Scatter) && *VERSION < 22803 {
        violation(format!("{name} does not exist in NCCL {}", *VERSION));
    }
    let invalid =
        |what: &str, value| fail(INVALID_ARGUMENT, format!("{name}: invalid {what} {value}"));
    let checked = injected(name).and_then(|()| {
        let communicator = ready(handle)?;
        let (rank, size) = (communicator.mesh.rank, communicator.mesh.size);
        let element = Type::from_code(element).ok_or_else(|| invalid("type", element))?;
        if element == Type::E4M3 && (*VERSION < 22403 || *CAPABILITY < 90) {
            return Err(fail(INVALID_ARGUMENT, "FP8 reductions need NCCL 2.24 and sm90".into()));
        }
        if setting("GPU_SIM_NCCL_CUDA", 12) >= 13 && *CAPABILITY < 75 && (size > 1 || op == 4) {
            let cause = "Cuda failure 'no kernel image is available for execution on the device'";
            return Err(fail(UNHANDLED_CUDA_ERROR, cause.into()));
        }
        let op = Op::from_code(op).ok_or_else(|| invalid("reduction operation", op))?;
        if op == Op::Avg && size > 1 {
            add("averages", 1);
        }
        let peer =
            Some(peer as usize).filter(|&p| p < size).ok_or_else(|| invalid("rank", peer))?;
        let call = Call { name, kind, input, output, count, element, op, peer };
        for access in call.accesses(rank, size).iter().filter(|access| access.len > 0) {
            if !is_device(access.address) || access.address % element.bytes() as u64 != 0 {
                violation(format!("{name}: {:#x} is not aligned device memory", access.address));
            }
        }
        // NCCL launches from another thread in non-blocking mode, where handle 2 is another stream.
        if stream == 2 && !communicator.blocking {
            violation(format!("{name}: the per-thread stream on a non-blocking communicator"));
        }
        let mut gpu = gpu();
        let stream = gpu.stream(stream, communicator.device).map_err(|_| UNHANDLED_CUDA_ERROR)?;
        if gpu.device_of(stream) != communicator.device {
            return Err(fail(UNHANDLED_CUDA_ERROR, format!("{name}: another device's stream")));
        }
        Ok((communicator, stream, call))
    });
    group::add(checked).err().unwrap_or(SUCCESS)
}

/// Each row: the function, its kind, its leading arguments, and where they go.
macro_rules! calls {
    ($($name:ident $kind:ident ($($buffer:ident),*; $($int:ident),*) => $from:expr, $to:expr, $rest:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            $($buffer: u64,)* count: usize, $($int: c_int,)* handle: usize, stream: usize
        ) -> Code {
            enqueue((stringify!($name), Kind::$kind), ($from, $to, count), $rest, (handle, stream))
        }
    )*};
}

calls! {
    ncclAllReduce AllReduce (from, to; element, op) => from, to, (element, op, 0);
    ncclReduce Reduce (from, to; element, op, root) => from, to, (element, op, root);
    ncclBroadcast Broadcast (from, to; element, root) => from, to, (element, 0, root);
    ncclAllGather AllGather (from, to; element) => from, to, (element, 0, 0);
    ncclReduceScatter ReduceScatter (from, to; element, op) => from, to, (element, op, 0);
    ncclAlltoAll AlltoAll (from, to; element) => from, to, (element, 0, 0);
    ncclGather Gather (from, to; element, root) => from, to, (element, 0, root);
    ncclScatter Scatter (from, to; element, root) => from, to, (element, 0, root);
    ncclSend Send (from; element, peer) => from, 0, (element, 0, peer);
    ncclRecv Recv (to; element, peer) => 0, to, (element, 0, peer);
}
