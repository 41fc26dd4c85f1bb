//! The CUDA driver: which devices there are, and which one a thread is using.

pub mod capture;
mod clock;
pub mod contention;
mod exports;
mod kernels;
pub mod memory;
mod pools;
pub mod streams;

use std::cell::Cell;
use std::sync::LazyLock;

use crate::control::setting;

/// A `CUresult` other than success.
pub type Code = u32;
pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const NOT_INITIALIZED: Code = 3;
pub const NO_DEVICE: Code = 100;
pub const INVALID_DEVICE: Code = 101;
pub const INVALID_CONTEXT: Code = 201;
pub const INVALID_HANDLE: Code = 400;
pub const NOT_READY: Code = 600;
pub const LAUNCH_FAILED: Code = 719;
pub const NOT_SUPPORTED: Code = 801;

/// The machine's number for each device that this process can see.
pub static VISIBLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let installed = setting("GPU_SIM_DEVICES", 8) as u8;
    match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => {
            list.split(',').map_while(|n| n.parse().ok().filter(|&n| n < installed)).collect()
        }
        Err(_) => (0..installed).collect(),
    }
});

/// The newest CUDA that the driver supports.
pub static DRIVER_VERSION: LazyLock<i32> =
    LazyLock::new(|| setting("GPU_SIM_DRIVER_VERSION", 12040));

/// Each GPU's compute capability, as ten times the major plus the minor.
pub static CAPABILITY: LazyLock<i32> = LazyLock::new(|| setting("GPU_SIM_CAPABILITY", 90));

/// The PCI bus of a device. MIG slices of one GPU share it.
pub fn bus(device: usize) -> i32 {
    i32::from(VISIBLE[device]) / setting("GPU_SIM_MIG_SLICES", 1)
}

thread_local! {
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// The device whose context is current on this thread.
pub fn current() -> Result<usize, Code> {
    CURRENT.get().ok_or(INVALID_CONTEXT)
}
