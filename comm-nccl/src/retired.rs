//! Communicators that have been dropped, and that wait for a good moment to be destroyed.
//!
//! A destroy synchronizes streams and frees memory. That invalidates a CUDA graph capture on any
//! thread, unless the destroying thread has relaxed its capture mode. Some versions of NCCL do the
//! work on a thread of their own, whose mode we cannot set. With those versions, the destroy is put
//! off until the program exits or makes another group. Making a group is a safe moment, because a
//! program cannot do that during a capture either.

use std::sync::{Arc, Mutex};

use comm_core::base::lock;
use comm_core::gpu::Gpu;
use comm_core::process::spawn;

use crate::raw::Raw;

static RETIRED: Mutex<Vec<(&Gpu, Arc<Raw>)>> = Mutex::new(Vec::new());

/// Keeps `raw` until [`destroy_all`]. The communicator must have no work left.
pub fn add(gpu: &'static Gpu, raw: Arc<Raw>) {
    lock(&RETIRED).push((gpu, raw));
}

/// Begins to destroy every retired communicator. Each gets a thread of its own, since a destroy may
/// wait for the other ranks. Returns true if all have been destroyed.
pub fn destroy_all() -> bool {
    let mut retired = lock(&RETIRED);
    retired.retain(|(_, raw)| !raw.is_gone());
    for (gpu, raw) in retired.iter() {
        if raw.is_ending() {
            continue;
        }
        let gpu = *gpu;
        let raw = raw.clone();
        // If no thread can be started, the next `destroy_all` tries again.
        _ = spawn("nccl-end", move || gpu.beside_captures(|| raw.destroy()));
    }
    retired.is_empty()
}
