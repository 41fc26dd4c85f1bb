//! Kernels, the driver and NCCL hanging, on one machine and with each host channel between machines.
//! Failed work is never taken for a result, and every deadline holds.

use comm_tests::harness::job::Job;

use crate::{Route, passes};

/// The jobs mostly sleep, so they run side by side.
fn on_each_channel(check: &str, wishes: &[&str], judge: impl Fn(&str, Job) + Sync) {
    let routes = Route::ALL.iter().filter(|route| route.backend() == "nccl");
    std::thread::scope(|scope| {
        for (&route, &wish) in routes.flat_map(|route| wishes.iter().map(move |it| (route, it))) {
            let (job, judge) = (route.checks(2, check).env("COMM_TEST_WISH", wish), &judge);
            scope.spawn(move || judge(wish, job));
        }
    });
}

fn all_pass(check: &str, wishes: &[&str]) {
    on_each_channel(check, wishes, |_, job| _ = passes(job));
}

/// The job fails, with an error from the read or else at the exit.
fn has_no_result(wish: &str, job: Job, cause: &str) {
    let outcome = job.run();
    let words = if wish == "read" { "holds no valid result" } else { "exiting with status 1" };
    assert!(!outcome.assert_error(&[cause, words]).stdout.contains("read "), "{outcome}");
}

#[test]
fn the_first_example_with_a_stalled_kernel_fails() {
    on_each_channel("first-example", &["read", "unread"], |wish, job| {
        has_no_result(wish, job, "all_reduce did not finish on the GPU within 1 s");
    });
}

#[test]
fn the_exit_status_is_the_program_s_own_only_if_it_was_given_the_error() {
    let job = |call| Route::Nccl.checks(1, "told-by").env("COMM_TEST_WISH", call);
    for call in ["barrier", "recv", "recv_tensor", "probe", "synchronize", "wait", "scope", "read"]
    {
        passes(job(call));
    }
    job("a dropped `Work`").run().assert_error(&["nothing waited for it", "exiting with status 1"]);
}

#[test]
fn a_rank_whose_peer_aborted_while_its_stream_was_busy_fails() {
    on_each_channel("peer-aborts", &["read", "unread"], |wish, job| {
        has_no_result(wish, job, "rank 0 aborted: enough");
    });
}

#[test]
fn no_tensor_that_a_peer_s_aborted_kernels_fed_can_be_read() {
    all_pass("stale-results", &[""]);
}

#[test]
fn a_failed_result_spoils_what_is_made_from_it() {
    all_pass("spoiled-input", &[""]);
}

#[test]
fn a_program_that_reads_failed_work_by_itself_is_ended_first() {
    on_each_channel("reads-by-itself", &["slice", "message", "view", "copy", "group"], |_, job| {
        let traces = tempfile::tempdir().unwrap();
        let outcome = job.env("COMM_GPU_GRACE", "0.5").env("COMM_TRACE_DIR", traces.path()).run();
        outcome.assert_error(&["exiting with status 1", "did not finish on the GPU within 1 s"]);
        assert!(traces.path().read_dir().unwrap().next().is_some(), "{outcome}");
        assert!(outcome.code() == Some(1) && !outcome.stdout.contains("read "), "{outcome}");
    });
}

#[test]
fn a_stream_stays_blocked_until_any_call_on_the_gpu_has_given_the_error() {
    all_pass("told-elsewhere", &["queued", "staged", "read"]);
}

#[test]
fn a_failure_spares_earlier_work_and_idle_groups() {
    all_pass("earlier-work-survives", &[""]);
}

#[test]
fn a_rank_ends_itself_rather_than_abort_beside_a_silent_peer() {
    on_each_channel("silent-peer", &[""], |_, job| {
        let outcome = job.env("COMM_GPU_GRACE", "0.5").run();
        outcome.assert_error(&["rank 1 of its communicator has not answered in 1 s"]);
        assert!(!outcome.stdout.contains("the kernel was aborted"), "{outcome}");
    });
}

#[test]
fn a_deadline_holds_while_the_driver_is_blocked() {
    all_pass("blocked-driver", &[""]);
}

#[test]
fn a_blocked_launch_ends_at_its_deadline_or_an_abort() {
    all_pass("blocked-launch", &["deadline", "abort"]);
    // This NCCL has no `ncclCommRevoke`.
    let job = Route::Nccl.checks(2, "blocked-launch").env("COMM_TEST_WISH", "deadline");
    passes(job.env("GPU_SIM_NCCL_VERSION", "22803"));
}

#[test]
fn a_buffer_is_kept_until_nccl_can_no_longer_launch_on_it() {
    on_each_channel("late-launch", &["1", "0"], |is_blocking, job| {
        passes(job.env("NCCL_COMM_BLOCKING", is_blocking));
    });
}

#[test]
fn calls_never_fill_a_launch_queue_and_deadlines_hold_when_other_work_does() {
    all_pass("full-queue", &["calls", "other work"]);
}

#[test]
fn making_a_group_has_a_deadline() {
    all_pass("stuck-split", &["split", "group"]);
}

#[test]
fn start_up_has_a_deadline() {
    // The first start is the trial on one rank.
    for route in [Route::Nccl, Route::NcclAlone] {
        let job = route.checks(1, "metrics").env("COMM_TIMEOUT", "1");
        job.env("GPU_SIM_FAULT", "init-hangs@2").run().assert_error(&["init timed out after 1 s"]);
    }
}

/// An abort that never returns is the other way to be there, and `faults` has that.
#[test]
fn no_exit_handler_runs_while_a_destroy_waits_inside_nccl() {
    all_pass("early-exit", &[""]);
}
