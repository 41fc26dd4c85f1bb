//! What a call asks of the driver and NCCL.

use crate::{Route, passes};

#[test]
fn a_steady_all_reduce_makes_these_calls_and_no_thread() {
    let untracked = "each untracked call makes: cuCtxGetCurrent 3, cuEventRecord 1, \
        cuStreamIsCapturing 1, ncclAllReduce 1.";
    // cudarc waits for the slice's two events, and its next user needs one recorded.
    let tracked = "each tracked call makes: cuCtxGetCurrent 5, cuEventRecord 2, \
        cuStreamIsCapturing 1, cuStreamWaitEvent 2, ncclAllReduce 1.";
    for route in [Route::Nccl, Route::NcclAlone] {
        let outcome = passes(route.checks(2, "steady-call"));
        let counts = [untracked, tracked].map(|calls| outcome.stdout.matches(calls).count());
        assert_eq!(counts, [4, 4], "{outcome}");
    }
}

#[test]
fn nccl_reduces_fp8_only_where_it_can_and_is_exact() {
    for (variable, value, reductions) in [
        ("GPU_SIM_CAPABILITY", "90", r#"["E4M3 Max", "E4M3 Min"]"#),
        ("GPU_SIM_CAPABILITY", "$((89 + RANK))", "[]"),
        ("GPU_SIM_NCCL_VERSION", "22304", "[]"),
    ] {
        let script = format!("{variable}={value} exec '{}' fp8", crate::CHECKS);
        let job = Route::Nccl.job(2, "sh").args(["-c", &script]);
        passes(job).assert_prints(&format!("NCCL ran {reductions}"));
    }
}
