//! What the library asks of NCCL and the driver besides its calls: plugins, destroys, memory and queries.

use crate::{Route, passes};

#[test]
fn the_trial_does_not_make_nccl_forget_its_network_plugin() {
    for version in ["22707", "22803", "22907", "23003"] {
        let job = Route::Nccl.checks(2, "plugin").env("NCCL_NET_PLUGIN", "ofi");
        passes(job.env("GPU_SIM_NCCL_VERSION", version));
    }
}

#[test]
fn nccl_starts_with_enough_stack_however_small_other_threads_are() {
    passes(Route::Nccl.checks(2, "metrics").env("RUST_MIN_STACK", "1000000"));
}

#[test]
fn a_dropped_group_spoils_no_capture_whichever_thread_destroys_it() {
    for version in ["22707", "22809"] {
        passes(Route::Nccl.checks(2, "capture-after-a-drop").env("GPU_SIM_NCCL_VERSION", version));
    }
}

#[test]
fn a_host_that_is_far_ahead_of_the_gpu_needs_no_more_memory() {
    passes(Route::Nccl.checks(2, "gathers-far-ahead"));
}

#[test]
fn an_allocation_that_fails_is_tried_again_after_the_queued_frees() {
    passes(Route::Local.checks(1, "allocation-waits-for-room").env("GPU_SIM_POOL_BYTES", "6000"));
}

#[test]
fn copies_behind_a_busy_stream_take_one_query_each() {
    passes(Route::Local.checks(1, "many-copies"));
}
