//! What a test can set and see.
//!
//! | variable | meaning |
//! |---|---|
//! | `GPU_SIM_SOCKETS` | a folder for NCCL's sockets, for ranks in different network namespaces |
//! | `GPU_SIM_DEVICES` | how many GPUs the machine has (8); `CUDA_VISIBLE_DEVICES` selects among them |
//! | `GPU_SIM_MIG_SLICES` | how many of those are slices of one GPU (1) |
//! | `GPU_SIM_CAPABILITY` | their compute capability (90) |
//! | `GPU_SIM_NVSWITCH` | 1 if they are connected to a switch that can reduce (0) |
//! | `GPU_SIM_DRIVER_VERSION` | the newest CUDA that the driver supports (12040) |
//! | `GPU_SIM_NCCL_VERSION` | the version code that NCCL reports and behaves as (23207) |
//! | `GPU_SIM_NCCL_CUDA` | the major CUDA version that NCCL was built for (12) |
//! | `GPU_SIM_POOL_BYTES` | the most that one memory pool can map (2 GiB) |
//! | `GPU_SIM_FAULT` | faults to arm at start, as for [`gpuSimInject`], separated by commas |
//!
//! A fault is `POINT@N`, which fires the Nth time from now that the point is passed, or `POINT`,
//! which fires every time. Each exported function is a point, and fails when it fires. The others:
//!
//! | point | when it fires |
//! |---|---|
//! | `skip-wait` | `cuStreamWaitEvent` reports success and does nothing |
//! | `stall` | the NCCL kernel that is being launched runs until its communicator is aborted |
//! | `async-error` | the same, and the communicator reports `ncclSystemError` |
//! | `abort-hangs` | `ncclCommAbort` never returns |
//! | `short` | an allocation waits for its pool's last free, if the pool allows that |
//! | `init-hangs` | a communicator's start never ends |
//! | `same-gpu` | a communicator's start takes its ranks to be on one GPU |
//! | `connect-hangs` | a first connection waits until its communicator is aborted |
//! | `slow-connect` | a first connection takes 4 s, and then its launch goes on whatever has happened |
//! | `hidden-peer` | a first connection fails, as when a device cgroup hides the peer's GPU |
//! | `wrong-kernel` | one of the library's own kernels gets one bit wrong |
//! | `no-pools` | the device has no stream-ordered allocator |

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::{LazyLock, Mutex};

unsafe extern "C" {
    safe fn _exit(status: c_int) -> !;
}

/// Ends the process over something that a real GPU would punish only sometimes.
pub fn violation(what: impl std::fmt::Display) -> ! {
    eprintln!("gpu-sim: {what}");
    _exit(86)
}

pub fn setting(name: &str, default: i32) -> i32 {
    let Ok(text) = std::env::var(name) else { return default };
    text.parse().unwrap_or_else(|_| violation(format!("{name}={text} is not a number")))
}

#[derive(Default)]
struct Points {
    counts: HashMap<&'static str, i64>,
    /// The count at which a point fires, or `None` for always.
    armed: HashMap<String, Option<i64>>,
}

impl Points {
    fn arm(&mut self, fault: &str) {
        let (point, nth) = fault.split_once('@').map_or((fault, None), |(p, n)| (p, Some(n)));
        let nth = nth.map(|n| n.parse::<i64>().unwrap_or_else(|_| violation("bad fault count")));
        let passed = self.counts.get(point).copied().unwrap_or(0);
        self.armed.insert(point.to_owned(), nth.map(|n| passed + n));
    }
}

static POINTS: LazyLock<Mutex<Points>> = LazyLock::new(|| {
    let mut points = Points::default();
    let faults = std::env::var("GPU_SIM_FAULT").unwrap_or_default();
    faults.split_terminator(',').for_each(|fault| points.arm(fault));
    Mutex::new(points)
});

thread_local! {
    static OWN_CALLS: RefCell<BTreeMap<&'static str, i64>> = RefCell::default();
    static IS_WATCHDOG: bool =
        std::fs::read("/proc/thread-self/comm").is_ok_and(|name| name.starts_with(b"comm-nccl-watch"));
}

/// Adds to a counter that tests can read, and returns its new value.
pub fn add(name: &'static str, amount: i64) -> i64 {
    let mut points = POINTS.lock().unwrap();
    let count = points.counts.entry(name).or_default();
    *count += amount;
    *count
}

/// Counts a pass through `point`, and says whether a fault fires there.
pub fn fires(point: &'static str) -> bool {
    if point.starts_with("cu") || point.starts_with("nccl") {
        if IS_WATCHDOG.with(|it| *it) {
            violation(format!(
                "the thread that keeps deadlines has called {point}, which can block"
            ));
        }
        // A thread that is ending has no counts.
        _ = OWN_CALLS.try_with(|calls| *calls.borrow_mut().entry(point).or_default() += 1);
    }
    let count = add(point, 1);
    POINTS.lock().unwrap().armed.get(point).is_some_and(|at| at.is_none_or(|at| at == count))
}

/// Arms a fault.
///
/// # Safety
/// `fault` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuSimInject(fault: *const c_char) {
    // SAFETY: the caller's promise.
    POINTS.lock().unwrap().arm(&unsafe { CStr::from_ptr(fault) }.to_string_lossy());
}

/// How often a point has been passed, `ncclInProgress` returned (`in-progress`), a driver call been held up by
/// another (`blocked-calls`) or by its stream (`full-queues`), a path connected (`connections`), NCCL's
/// own average used (`averages`), or a communicator started on the network plugin (`on-plugin`);
/// or the present value of `pool-bytes`,
/// `device-bytes`, `pinned-bytes`, `unmapped-bytes`, `events`, `streams`, `graphs` or `communicators`.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuSimCount(name: *const c_char) -> i64 {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    POINTS.lock().unwrap().counts.get(&*name).copied().unwrap_or(0)
}

/// A line for each function that this thread has called, with its name and how often. It is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn gpuSimOwnCalls(_: *const c_char) -> *const c_char {
    let line = |(name, count)| format!("{name} {count}\n");
    let text: String = OWN_CALLS.with_borrow(|calls| calls.clone().into_iter().map(line).collect());
    CString::new(text).unwrap().into_raw()
}
