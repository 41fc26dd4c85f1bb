//! `launch_with` on NCCL: one process, with a thread for each GPU.

use crate::{Route, passes};

#[test]
fn each_thread_gets_a_gpu() {
    let job =
        Route::Nccl.checks(1, "threads threads-refusals").env("CUDA_VISIBLE_DEVICES", "0,1,2");
    passes(job).assert_prints("3 threads had a GPU each");
}

#[test]
fn failed_work_that_no_thread_has_seen_is_the_launch_s_error() {
    passes(Route::Nccl.checks(1, "threads-unseen-failure"));
}

#[test]
fn one_thread_s_error_does_not_let_another_read() {
    passes(Route::Nccl.checks(1, "threads-told-apart"));
}
