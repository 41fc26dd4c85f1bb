//! Communicators that have been dropped, and that wait for a good moment to be destroyed.
//!
//! A destroy synchronizes streams and frees memory, which spoils any thread's graph capture unless the
//! destroying thread has relaxed its capture mode. Some versions of NCCL do that work on a thread of their
//! own, whose mode cannot be set. There the destroy is put off until the program makes another group, which
//! it cannot do in a capture either, or until it exits.

use std::sync::{Arc, Mutex};

use comm_core::base::lock;
use comm_core::gpu::Gpu;
use comm_core::process::spawn;

use crate::raw::Raw;

static RETIRED: Mutex<Vec<(&Gpu, Arc<Raw>)>> = Mutex::new(Vec::new());

/// `raw` has no work left.
pub fn add(gpu: &'static Gpu, raw: Arc<Raw>) {
    lock(&RETIRED).push((gpu, raw));
}

/// Begins to destroy them all, each on a thread of its own, since a destroy may wait for its peers'. Returns
/// true if none is left.
pub fn destroy_all() -> bool {
    let mut retired = lock(&RETIRED);
    retired.retain(|(_, raw)| !raw.is_gone());
    for &(gpu, ref raw) in retired.iter().filter(|(_, raw)| !raw.is_ending()) {
        let raw = raw.clone();
        // With no thread to be had, the next call tries again.
        _ = spawn("nccl-end", move || gpu.beside_captures(|| raw.destroy()));
    }
    retired.is_empty()
}
