//! NCCL, the driver and peers going wrong. Each ends in an error, and none in a hang.

use crate::{CHECKS, Route, passes};

const BOTH: [Route; 2] = [Route::Nccl, Route::NcclAlone];

#[test]
fn a_failed_call_is_an_error_with_its_cause() {
    for (route, faults, cause) in [
        (Route::Nccl, "ncclAllReduce@1", "an injected fault in ncclAllReduce"),
        (Route::Nccl, "ncclAllReduce@1,abort-hangs", "an injected fault in ncclAllReduce"),
        (Route::Nccl, "async-error@1", "an injected network error"),
        (Route::NcclAlone, "async-error@1", "an injected network error"),
        (Route::Nccl, "cuEventRecord@1", "CUDA failed to record an event"),
        (Route::Local, "cuMemcpyDtoHAsync_v2@1", "CUDA failed to copy"),
    ] {
        let outcome = passes(route.checks(2, "fault").env("COMM_TEST_WISH", faults));
        let told = |line: &str| line.starts_with("rank 1: Backend") && line.contains(cause);
        assert!(outcome.stdout.lines().any(told), "{outcome}");
    }
}

#[test]
fn the_last_warning_of_nccl_is_not_passed_off_as_the_cause() {
    for route in BOTH {
        let job = route.checks(2, "fault").env("COMM_TEST_WISH", "ncclAllReduce@1");
        passes(job).assert_prints("NCCL's last warning, which may be another call's: an injected");
    }
}

#[test]
fn a_peer_s_hidden_gpu_comes_with_advice() {
    for route in BOTH {
        let job = |prepare| {
            let script = format!("{prepare} exec '{CHECKS}' only-queued");
            route.job(2, "sh").args(["-c", &script]).env("GPU_SIM_FAULT", "hidden-peer").run()
        };
        job("CUDA_VISIBLE_DEVICES=$RANK")
            .assert_error(&["invalid device ordinal", "--gpu-bind=none"]);
        let outcome = job("");
        assert!(!outcome.assert_error(&["invalid device ordinal"]).stderr.contains("--gpu-bind"));
    }
}

#[test]
fn running_out_of_gpu_memory_is_not_final() {
    passes(Route::Nccl.checks(2, "out-of-memory"));
}

#[test]
fn a_backend_that_runs_out_of_gpu_memory_says_that_it_has_failed() {
    passes(Route::NcclAlone.checks(2, "staging-out-of-memory"));
}

#[test]
fn the_watchdog_aborts_overdue_work_and_says_so() {
    passes(Route::Nccl.checks(2, "watchdog")).assert_prints("aborting NCCL on cuda:");
}

#[test]
fn a_late_peer_is_named() {
    BOTH.into_iter().for_each(|route| _ = passes(route.checks(2, "late-peer")));
}

#[test]
fn a_peer_that_is_killed_after_the_agreement_is_lost() {
    for route in BOTH {
        let outcome = route.checks(2, "killed-peer").run();
        outcome.assert_failure().assert_prints("GPU checks passed on rank 0");
    }
}

#[test]
fn work_that_waits_for_a_busy_peer_ends_at_a_deadline_an_abort_or_its_death() {
    passes(Route::Nccl.checks(2, "busy-peer-deadline"));
    passes(Route::Nccl.checks(2, "busy-peer-abort"));
    for route in BOTH {
        let outcome = route.checks(2, "busy-peer-killed").run();
        outcome.assert_failure().assert_prints("GPU checks passed on rank 0");
    }
}

#[test]
fn a_peer_s_aborted_kernel_gives_no_result() {
    BOTH.into_iter().for_each(|route| _ = passes(route.checks(2, "busy-peer-is-told")));
}

#[test]
fn abort_ends_queued_work() {
    passes(Route::Nccl.checks(2, "abort"));
}

#[test]
fn two_sends_that_face_each_other_time_out_with_advice() {
    BOTH.into_iter().for_each(|route| _ = passes(route.checks(2, "both-send")));
}

#[test]
fn a_failed_start_is_an_error() {
    // The first call of each is the trial's.
    for function in ["ncclGetUniqueId", "ncclCommInitRankConfig"] {
        for fault in [function, &format!("{function}@2")] {
            let outcome = Route::Nccl.checks(2, "metrics").env("GPU_SIM_FAULT", fault).run();
            outcome.assert_failure().assert_prints(&format!("NCCL failed in {function}"));
            assert!(!outcome.stderr.contains("panicked"), "{outcome}");
        }
    }
}

#[test]
fn one_rank_s_failed_start_ends_the_others_wait_inside_nccl() {
    for route in BOTH {
        // Rank 1 stays, so that the launcher does not end the job.
        let script = format!(
            "[ $RANK = 0 ] && exec '{CHECKS}' metrics
            GPU_SIM_FAULT=ncclCommInitRankConfig@2 '{CHECKS}' metrics; exec sleep 100"
        );
        let outcome = route.job(2, "sh").args(["-c", &script]).run();
        outcome.assert_error(&["lost rank 1", "NCCL failed in ncclCommInitRankConfig"]);
    }
}

#[test]
fn a_shared_gpu_comes_with_advice_however_nccl_words_it() {
    for (version, words) in [("22809", "Duplicate GPU"), ("23007", "Multiple Ranks")] {
        let job = Route::Nccl.checks(2, "metrics").env("GPU_SIM_FAULT", "same-gpu");
        let outcome = job.env("GPU_SIM_NCCL_VERSION", version).run();
        outcome.assert_error(&[words, "NCCL needs a GPU for each rank"]);
    }
}
