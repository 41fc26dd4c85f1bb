//! The memory pool that tensors come from.
//!
//! CUDA's default pool has two drawbacks. To reuse memory, it may make an allocation wait for all
//! work that is queued before an earlier free, and that work can be a stuck collective. It also
//! unmaps its spare memory at every synchronize.
//!
//! The library's pool does neither. Freed memory can be reused immediately on the stream that
//! queued the free, and on other streams once the free has run.

use std::ffi::c_int;

use cudarc::driver::{DriverError, result, sys};

use super::capture::relaxed;
use super::{DeviceStream, Gpu};
use crate::base::lock;

#[derive(Clone, Copy, Debug)]
pub(super) struct Pool(sys::CUmemoryPool);

// SAFETY: any thread may use a pool.
unsafe impl Send for Pool {}

/// Our own declaration of `CUmemPoolProps`. cudarc's declaration has different fields for each
/// version of CUDA.
#[repr(C, align(8))]
struct Properties {
    allocation: sys::CUmemAllocationType,
    handle_types: c_int,
    location: sys::CUmemLocationType,
    ordinal: c_int,
    zeros: [u8; 72],
}

const _: () = assert!(size_of::<Properties>() == size_of::<sys::CUmemPoolProps>());

impl Pool {
    fn new(ordinal: usize) -> Result<Self, DriverError> {
        use sys::CUmemPool_attribute as Attribute;
        let properties = Properties {
            allocation: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handle_types: 0,
            location: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            ordinal: ordinal as c_int,
            zeros: [0; 72],
        };
        // An allocation never waits for other work, and spare memory is never given back.
        let mut may_add_waits: c_int = 0;
        let mut spare_bytes_kept = u64::MAX;
        // SAFETY: the properties and the two values have the types that `cuda.h` gives them.
        unsafe {
            let pool = result::mem_pool::create((&raw const properties).cast())?;
            let set = |attribute, value| result::mem_pool::set_attribute(pool, attribute, value);
            let reuse = Attribute::CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES;
            set(reuse, (&raw mut may_add_waits).cast())?;
            set(Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, (&raw mut spare_bytes_kept).cast())?;
            Ok(Self(pool))
        }
    }
}

impl Gpu {
    fn get_or_make_pool(&self) -> Result<Pool, DriverError> {
        let mut known = lock(&self.pool);
        if let Some(pool) = *known {
            return Ok(pool);
        }
        let pool = Pool::new(self.context.ordinal())?;
        *known = Some(pool);
        Ok(pool)
    }

    /// Allocates at least one byte in the order of `stream`. The context must be current.
    pub(super) fn allocate(&self, len: usize, stream: &DeviceStream) -> Result<u64, DriverError> {
        relaxed(|| {
            if !self.context.has_async_alloc() {
                // SAFETY: the memory is not read here.
                return unsafe { result::malloc_sync(len.max(1)) };
            }
            let pool = self.get_or_make_pool()?;
            // SAFETY: the pool lasts as long as the process, and the stream is live.
            unsafe { result::mem_pool::alloc_async(pool.0, len.max(1), stream.inner.cu_stream()) }
        })
    }
}
