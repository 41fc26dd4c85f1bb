//! The driver's types in a build without `cuda`. These types have no values, so code that uses them
//! compiles but is never reached.

#![allow(missing_docs)]

use std::convert::Infallible;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::time::Duration;

use super::{Dependencies, KernelCall, Rows, Span};
use crate::base::{Device, ElementType, Error, ErrorKind, Result};
use crate::wait::Wait;

pub(crate) const IS_BUILT: bool = false;
pub(crate) type BoxedBuffer<'a> = DeviceBuffer<'a>;

/// Always fails, with the error that names the missing feature.
pub fn ordinal_for(local_rank: usize) -> Result<usize> {
    Gpu::get(local_rank).map(|_| 0)
}

#[inline(always)]
pub(crate) fn run_started<T>(_: &[DeviceStream], call: impl FnOnce() -> T) -> T {
    call()
}

pub(crate) fn is_in_started_call() -> bool {
    false
}

impl Gpu {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        let cause = format!("cuda:{ordinal} needs comm-api's `cuda` feature");
        Err(Error::new(ErrorKind::Unsupported, cause))
    }
}

/// Declares types that have no values, and their functions. A function's first argument is of such
/// a type, so the function can never be called. The brackets before a function's name hold
/// `unsafe`, or nothing.
macro_rules! types {
    ($($type:ident $(<$life:lifetime>)? {
        $([$($unsafe:ident)?] $name:ident($first:ident: $own:ty $(, $other:ty)*) -> $out:ty;)*
    })*) => {$(
        #[derive(Clone, Debug)]
        pub struct $type $(<$life>)? (Infallible $(, PhantomData<&$life ()>)?);

        impl $(<$life>)? $type $(<$life>)? {$(
            #[inline(always)]
            pub(crate) $($unsafe)? fn $name($first: $own $(, _: $other)*) -> $out {
                match $first.0 {}
            }
        )*}
    )*};
}

types! {
    RawStream {}
    Gpu {
        [] device(self: &Self) -> Device;
        [] new_stream(self: &Self) -> Result<DeviceStream>;
        [] default_stream(self: &Self) -> DeviceStream;
        [unsafe] wrap_stream(self: &Self, *mut c_void) -> RawStream;
        [] upload(self: &Self, Span, &[u8]) -> Result<()>;
        [] download(self: &Self, &mut [u8], Span) -> Result<()>;
        [] clear(self: &Self, Span) -> Result<()>;
        [] kernels(self: &Self) -> Result<&'static Kernels>;
    }
    Kernels {
        [] launch(self: &Self, KernelCall, &DeviceStream) -> Result<()>;
    }
    DeviceStream {
        [] new(stream: &RawStream) -> Result<Self>;
        [] gpu(self: &Self) -> &'static Gpu;
        [] raw(self: &Self) -> *mut c_void;
        [] to_raw(self: &Self) -> RawStream;
        [] for_tensors(self: &Self) -> Self;
        [] refreshed(self: Self) -> Result<Self>;
        [] is_capturing(self: &Self) -> bool;
        [] refuse_capture(self: &Self, &str) -> Result<()>;
        [] proxy_of(stream: &RawStream) -> Option<Self>;
        [] is_proxy(self: &Self) -> bool;
        [] follow_thread(self: &Self) -> Result<()>;
        [] lead_thread(self: &Self) -> Result<()>;
        [] lead_this_thread(self: &Self) -> Result<()>;
        [] lead_all_threads(self: &Self) -> Result<()>;
        [] mark(self: &Self) -> Result<Event>;
        [] drain(self: &Self, &Wait) -> Result<()>;
        [] copy_rows(self: &Self, Span, Rows, Span, Rows) -> Result<()>;
        [] keep_until_idle(self: &Self) -> Result<()>;
    }
    Event {
        [] device(self: &Self) -> Device;
        [] has_passed(self: &Self) -> Result<bool>;
        [] wait(self: Self, &Wait) -> Result<()>;
    }
    Timer {
        [] start(stream: &DeviceStream) -> Result<Self>;
        [] stop(self: &mut Self, &DeviceStream) -> Result<()>;
        [] read(self: &Self) -> Result<Option<Duration>>;
    }
    Pinned {
        [] new(gpu: &Gpu, usize) -> Result<Self>;
        [] bytes(self: &mut Self) -> &mut [u8];
    }
    DeviceMemory {
        [] new(stream: &DeviceStream, usize) -> Result<Self>;
        [] in_order(stream: &DeviceStream, usize) -> Result<Self>;
        [] copy_of(from: &DeviceBuffer, Option<&DeviceStream>) -> Result<Self>;
        [] gpu(self: &Self) -> &'static Gpu;
        [] span(self: &Self) -> Span<'_>;
        [] raw_stream(self: &Self) -> RawStream;
        [] lend(self: &Self) -> Result<BoxedBuffer<'_>>;
        [] lend_mut(self: &mut Self) -> Result<BoxedBuffer<'_>>;
        [] download(self: &Self, &mut [u8]) -> Result<()>;
    }
    DeviceBuffer<'a> {
        [unsafe] raw(gpu: &Gpu, u64, usize) -> Self;
        [] gpu(self: &Self) -> &'static Gpu;
        [] span(self: &Self) -> Span<'a>;
        [] own_stream(self: &Self, Option<&DeviceStream>) -> DeviceStream;
        [] dependencies(self: &Self) -> Option<&'a Dependencies>;
        [] has_stream(self: &Self) -> bool;
        [] set_dtype(self: &mut Self, ElementType) -> ();
        [] gets_bools(self: &Self) -> bool;
        [] make_valid(self: &Self, &DeviceStream) -> Result<()>;
        [] acquire(self: &Self, &DeviceStream, Option<&DeviceStream>) -> Result<()>;
        [] release(self: &Self, &DeviceStream, Option<&DeviceStream>) -> Result<()>;
    }
}
