//! Puts a job on the GPU simulator (`sim/`), and talks to the simulator from within a rank.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use cudarc::driver::sys;

use crate::harness::job::Job;

/// A folder, beside the simulator, that has it under the names of the driver and NCCL.
pub fn folder() -> PathBuf {
    let program = std::env::current_exe().expect("the program has a path");
    let places = program.ancestors().flat_map(|dir| [dir.join("deps"), dir.to_owned()]);
    let library = places.map(|dir| dir.join("libcomm_sim.so")).find(|path| path.exists());
    let library = library.expect("the `nccl` feature builds libcomm_sim.so");
    let folder = library.with_file_name("gpu-sim");
    std::fs::create_dir_all(&folder).expect("the target folder can be written");
    for name in ["libcuda.so", "libnccl.so.2"] {
        // Another test may have made it.
        _ = symlink("../libcomm_sim.so", folder.join(name));
    }
    folder
}

/// Gives every rank a machine with 8 simulated GPUs and NCCL.
pub fn with_gpus(job: Job) -> Job {
    let usual = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let paths = std::iter::once(folder()).chain(std::env::split_paths(&usual));
    job.env("LD_LIBRARY_PATH", std::env::join_paths(paths).expect("the paths have no colon"))
        .env("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
        // Each step of a long call allocates. By default glibc would have the pages faulted in anew.
        .env("MALLOC_MMAP_THRESHOLD_", (32 << 20).to_string())
        .env("MALLOC_TRIM_THRESHOLD_", (256 << 20).to_string())
}

/// Arms one of the simulator's faults in this process.
pub fn inject(fault: &str) {
    call::<()>("gpuSimInject", fault);
}

/// One of the simulator's counters in this process.
pub fn count(name: &str) -> i64 {
    call("gpuSimCount", name)
}

/// How often this thread has called each of the driver's and NCCL's functions.
pub fn own_calls() -> BTreeMap<String, i64> {
    // SAFETY: the simulator's text ends with a zero, and is never freed.
    let text = unsafe { CStr::from_ptr(call("gpuSimOwnCalls", "")) }.to_string_lossy();
    let rows = text.lines().filter_map(|line| line.split_once(' '));
    rows.map(|(name, count)| (name.to_owned(), count.parse().expect("a count"))).collect()
}

fn call<T>(function: &str, argument: &str) -> T {
    let argument = CString::new(argument).expect("a name has no zero");
    // SAFETY: the callers name the simulator's functions with the types that they return.
    unsafe {
        let function = sys::culib().get::<unsafe extern "C" fn(*const c_char) -> T>(function);
        function.expect("the driver is the simulator")(argument.as_ptr())
    }
}
