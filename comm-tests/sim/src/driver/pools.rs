//! Memory pools, for what they cost: waits that an allocation adds to its stream, memory that is mapped
//! because a free is still queued, and memory that is unmapped at a synchronize. Addresses are never reused,
//! whatever a pool holds.

use std::collections::HashMap;

use super::memory::Access;
use super::streams::{Gpu, Mark};
use super::{Code, OUT_OF_MEMORY};
use crate::control::{add, fires, setting};

struct Pool {
    /// `CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES`.
    adds_waits: bool,
    /// `CU_MEMPOOL_ATTR_RELEASE_THRESHOLD`.
    threshold: u64,
    /// The bytes that have been freed and are still mapped.
    spare: u64,
    mapped: u64,
    /// The frees that have not been seen to end, with their bytes.
    freeing: Vec<(Mark, u64)>,
    last_free: Option<Mark>,
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            adds_waits: true,
            threshold: 0,
            spare: 0,
            mapped: 0,
            freeing: Vec::new(),
            last_free: None,
        }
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
            add("pool-bytes", -((pool.spare - pool.threshold) as i64));
            pool.mapped -= pool.spare - pool.threshold;
            pool.spare = pool.threshold;
        }
    }
}

impl Gpu {
    /// Finds `len` bytes in a pool. A free makes room once it has ended, and before that only for an
    /// allocation that is ordered after it.
    fn take_from_pool(&mut self, len: u64, handle: usize, stream: usize) -> Result<(), Code> {
        let mut pool = self.pools.pools.remove(&handle).unwrap_or_default();
        for (_, bytes) in pool.freeing.extract_if(.., |(free, _)| self.peek(free)) {
            pool.spare += bytes;
        }
        let is_usable = |(free, bytes): &(Mark, u64)| *bytes >= len && self.follows(stream, free);
        let lacking = len.saturating_sub(pool.spare);
        let mut outcome = Ok(());
        if let Some(index) = pool.freeing.iter().position(is_usable) {
            pool.freeing[index].1 -= len;
        } else if pool.mapped + lacking > setting("GPU_SIM_POOL_BYTES", i32::MAX) as u64 {
            outcome = Err(OUT_OF_MEMORY);
        } else {
            add("pool-bytes", lacking as i64);
            pool.mapped += lacking;
            pool.spare -= len - lacking;
        }
        self.pools.pools.insert(handle, pool);
        outcome
    }

    /// The memory exists only from this point in the stream, which is as if it were written here.
    pub fn allocate(&mut self, len: usize, handle: usize, stream: usize) -> Result<u64, Code> {
        if len == 0 {
            return Ok(0);
        }
        let address = self.memory.allocate(len, Some(self.device_of(stream)))?;
        self.take_from_pool(len as u64, handle, stream)
            .inspect_err(|_| self.memory.free(address))?;
        let pool = &self.pools.pools[&handle];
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
            pool.freeing.push((freed.clone(), len as u64));
            pool.last_free = Some(freed);
        }
    }
}
