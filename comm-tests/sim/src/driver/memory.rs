//! Device and pinned memory, and the check that every access is in bounds, alive and ordered.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::clock::{Clock, Moment};
use super::{Code, OUT_OF_MEMORY};
use crate::control::{add, violation};

/// No CPU maps addresses from here up, so the host faults if it follows a device pointer.
/// They are never reused, so a stale pointer never finds a new owner.
const DEVICE_BASE: u64 = 0x4d00_0000_0000_0000;
const CAPACITY: usize = 8 << 30;
/// New memory holds rubbish.
const RUBBISH: u8 = 0xa5;

/// Bytes of one allocation. It keeps them alive until the job that uses them has run.
#[derive(Clone, Default)]
pub struct Region {
    bytes: Arc<Mutex<Vec<u8>>>,
    range: Range<usize>,
}

impl Region {
    pub fn read(&self) -> Vec<u8> {
        self.bytes.lock().unwrap()[self.range.clone()].to_vec()
    }

    /// Overwrites the start of the region.
    pub fn write(&self, data: &[u8]) {
        self.bytes.lock().unwrap()[self.range.clone()][..data.len()].copy_from_slice(data);
    }
}

/// What a job does to memory.
#[derive(Clone, Copy)]
pub struct Access {
    pub address: u64,
    pub len: usize,
    pub writes: bool,
}

impl Access {
    pub fn read(address: u64, len: usize) -> Self {
        Self { address, len, writes: false }
    }

    pub fn write(address: u64, len: usize) -> Self {
        Self { address, len, writes: true }
    }
}

struct Use {
    range: Range<usize>,
    writes: bool,
    moment: Moment,
    by: &'static str,
}

struct Allocation {
    bytes: Arc<Mutex<Vec<u8>>>,
    len: usize,
    /// `None` for pinned host memory.
    device: Option<usize>,
    /// Uses that the host has not yet seen finish.
    uses: Vec<Use>,
}

#[derive(Default)]
pub struct Memory {
    allocations: BTreeMap<u64, Allocation>,
    handed_out: u64,
}

pub fn is_device(address: u64) -> bool {
    address >= DEVICE_BASE
}

fn counter(device: Option<usize>) -> &'static str {
    if device.is_some() { "device-bytes" } else { "pinned-bytes" }
}

impl Memory {
    pub fn allocate(&mut self, len: usize, device: Option<usize>) -> Result<u64, Code> {
        if len > CAPACITY.saturating_sub(add(counter(device), 0) as usize) {
            return Err(OUT_OF_MEMORY);
        }
        add(counter(device), len as i64);
        let mut bytes = vec![RUBBISH; len];
        let address = match device {
            Some(_) => DEVICE_BASE + self.handed_out,
            None => bytes.as_mut_ptr() as u64,
        };
        self.handed_out += (len as u64).next_multiple_of(256) + 4096;
        let bytes = Arc::new(Mutex::new(bytes));
        self.allocations.insert(address, Allocation { bytes, len, device, uses: Vec::new() });
        Ok(address)
    }

    /// The length of the allocation that is about to be freed.
    pub fn len_of(&self, address: u64) -> usize {
        match self.allocations.get(&address) {
            Some(allocation) => allocation.len,
            None => violation(format!("free of {address:#x}, which is not allocated")),
        }
    }

    pub fn free(&mut self, address: u64) {
        let len = self.len_of(address);
        let allocation = self.allocations.remove(&address).unwrap();
        add(counter(allocation.device), -(len as i64));
    }

    pub fn is_pinned(&self, address: u64) -> bool {
        let found = self.allocations.range(..=address).next_back();
        found.is_some_and(|(base, a)| a.device.is_none() && address - base < a.len as u64)
    }

    /// Checks and notes an access by the job at `moment` on `device`. `before` is what is certain
    /// to have finished by then, and `seen` what the host knows to have finished.
    pub fn touch(
        &mut self,
        by: &'static str,
        Access { address, len, writes }: Access,
        (device, moment): (usize, Moment),
        (before, seen): (&Clock, &Clock),
    ) -> Region {
        if len == 0 {
            return Region::default();
        }
        let found = self.allocations.range_mut(..=address).next_back();
        let Some((base, allocation)) = found.filter(|(base, a)| address - **base < a.len as u64)
        else {
            violation(format!("{by}: use after free, or a wild pointer: {address:#x}"))
        };
        let start = (address - base) as usize;
        let range = start..start.saturating_add(len);
        if range.end > allocation.len {
            violation(format!("{by}: overrun: bytes {range:?} of {}", allocation.len));
        }
        if allocation.device.is_some_and(|owner| owner != device) {
            violation(format!("{by}: device {device} was given another device's memory"));
        }
        allocation.uses.retain(|earlier| !seen.covers(earlier.moment));
        for earlier in &allocation.uses {
            let overlaps = earlier.range.start < range.end && range.start < earlier.range.end;
            if overlaps && (writes || earlier.writes) && !before.covers(earlier.moment) {
                violation(format!(
                    "race: {by} on stream {} does not wait for {} on stream {}",
                    moment.stream, earlier.by, earlier.moment.stream
                ));
            }
        }
        // Whatever is ordered after this use is also ordered after those that it replaces.
        allocation.uses.retain(|earlier| {
            let inside = range.start <= earlier.range.start && earlier.range.end <= range.end;
            !(inside && (writes || !earlier.writes) && before.covers(earlier.moment))
        });
        allocation.uses.push(Use { range: range.clone(), writes, moment, by });
        Region { bytes: allocation.bytes.clone(), range }
    }
}
