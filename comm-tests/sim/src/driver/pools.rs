//! Memory pools, for what they cost: waits that an allocation adds to its stream, and memory that is
//! unmapped at a synchronize. Addresses are never reused, whatever a pool holds.

use std::collections::HashMap;

use super::Code;
use super::memory::Access;
use super::streams::{Gpu, Mark};
use crate::control::{add, fires};

struct Pool {
    /// `CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES`.
    adds_waits: bool,
    /// `CU_MEMPOOL_ATTR_RELEASE_THRESHOLD`.
    threshold: u64,
    /// The bytes that have been freed and are still mapped.
    spare: u64,
    last_free: Option<Mark>,
}

impl Default for Pool {
    fn default() -> Self {
        Self { adds_waits: true, threshold: 0, spare: 0, last_free: None }
    }
}

/// A device's default pool has the device's number as its handle.
#[derive(Default)]
pub struct Pools {
    pools: HashMap<usize, Pool>,
    owners: HashMap<u64, usize>,
}

impl Pools {
    pub fn create(&mut self) -> usize {
        let handle = 0x9000_0000 + self.pools.len();
        self.pools.insert(handle, Pool::default());
        handle
    }

    /// `None` if there is no such pool or attribute.
    ///
    /// # Safety
    ///
    /// `value` points to the attribute's type.
    pub unsafe fn set(&mut self, handle: usize, attribute: u32, value: *const ()) -> Option<()> {
        let pool = self.pools.get_mut(&handle)?;
        match attribute {
            // SAFETY: the caller's promise.
            3 => pool.adds_waits = unsafe { value.cast::<i32>().read() } != 0,
            // SAFETY: likewise.
            4 => pool.threshold = unsafe { value.cast::<u64>().read() },
            _ => return None,
        }
        Some(())
    }

    /// What any synchronize does.
    pub fn trim(&mut self) {
        for pool in self.pools.values_mut().filter(|pool| pool.spare > pool.threshold) {
            add("unmapped-bytes", (pool.spare - pool.threshold) as i64);
            pool.spare = pool.threshold;
        }
    }
}

impl Gpu {
    /// The memory exists only from this point in the stream, which is as if it were written here.
    pub fn allocate(&mut self, len: usize, handle: usize, stream: usize) -> Result<u64, Code> {
        if len == 0 {
            return Ok(0);
        }
        let address = self.memory.allocate(len, Some(self.device_of(stream)))?;
        let pool = self.pools.pools.entry(handle).or_default();
        pool.spare = pool.spare.saturating_sub(len as u64);
        if let Some(free) = pool.last_free.clone().filter(|_| pool.adds_waits && fires("short")) {
            self.wait(stream, &free);
        }
        self.pools.owners.insert(address, handle);
        self.launch(("the allocation", stream), &[Access::write(address, len)], &[], drop);
        Ok(address)
    }

    pub fn free(&mut self, address: u64, stream: usize) {
        let len = self.memory.len_of(address);
        let freed = self.launch(("a free", stream), &[Access::write(address, len)], &[], drop);
        self.memory.free(address);
        let Pools { pools, owners } = &mut self.pools;
        if let Some(pool) = owners.remove(&address).and_then(|handle| pools.get_mut(&handle)) {
            (pool.spare, pool.last_free) = (pool.spare + len as u64, Some(freed));
        }
    }
}
