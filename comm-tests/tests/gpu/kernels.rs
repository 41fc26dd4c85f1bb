//! The library's own kernels, and the staged route that stands in for them.

use comm_tests::harness::job::Outcome;

use crate::{Route, passes};

/// How many calls `host-copies` and `reproducible-host-copies` report on, on each rank.
const CALLS: usize = 7 * 5 + 3 + 1;
const REPRODUCIBLE_CALLS: usize = 2 * 5;

fn count(outcome: &Outcome, route: &str) -> usize {
    outcome.stdout.matches(&format!(" is {route}.")).count()
}

#[test]
fn every_reduction_has_the_cpu_s_bits() {
    passes(Route::Nccl.checks(3, "reproducible-bits conversions"));
}

#[test]
fn so_it_has_in_many_windows_on_an_old_nccl() {
    let job = Route::Nccl.checks(2, "reproducible-bits").env("COMM_CHUNK_BYTES", "256");
    passes(
        job.env("GPU_SIM_NCCL_VERSION", "21903")
            .env("GPU_SIM_DRIVER_VERSION", "11040")
            .env("GPU_SIM_NCCL_CUDA", "11"),
    );
}

#[test]
fn no_call_copies_to_the_host() {
    for (check, calls) in [("host-copies", CALLS), ("reproducible-host-copies", REPRODUCIBLE_CALLS)]
    {
        let outcome = passes(Route::Nccl.checks(3, check));
        assert_eq!(
            (count(&outcome, "on the GPU"), count(&outcome, "staged")),
            (3 * calls, 0),
            "{outcome}"
        );
    }
}

#[test]
fn all_ranks_stage_if_the_kernels_fail_on_one() {
    for (fault, cause) in [
        ("wrong-kernel@100", "differs from the CPU's"),
        ("cuModuleLoadData", "CUDA failed to load the library's kernels"),
    ] {
        let script = format!(
            "[ $RANK = 0 ] || export GPU_SIM_FAULT={fault}; exec '{}' host-copies",
            crate::CHECKS
        );
        let outcome = passes(Route::Nccl.job(3, "sh").args(["-c", &script]));
        // Rank 0's kernels still set its bools and add its gradients, since no peer takes part in that.
        let counts = (count(&outcome, "on the GPU"), count(&outcome, "staged"));
        assert_eq!(counts, (2, 3 * CALLS - 2), "{outcome}");
        let warnings: Vec<_> =
            outcome.stderr.lines().filter(|line| line.contains("warning")).collect();
        let [warning] = warnings[..] else { panic!("not one warning: {outcome}") };
        assert!(warning.contains("cuda:1 of rank 1") && warning.contains(cause), "{warning}");
    }
}

#[test]
fn a_long_average_is_a_sum_where_a_switch_could_reduce_it() {
    for (switch, averages) in [("1", 0), ("0", 9)] {
        let job = Route::Nccl.checks(3, "averages-on-nccl").env("GPU_SIM_NVSWITCH", switch);
        passes(job).assert_prints(&format!("NCCL made {averages} averages."));
    }
}

#[test]
fn kernels_are_timed_beside_a_copy() {
    passes(Route::Nccl.checks(1, "kernel-bandwidth")).assert_prints("figure: a device copy moves");
}
