//! Stream order, mixed memory and what calls cost; and that the simulator would notice a slip.

use crate::{Route, passes};

#[test]
fn order_and_mixed_memory_on_every_route() {
    passes(Route::Nccl.checks(1, ""));
    for &route in Route::ALL {
        passes(route.checks(3, ""));
    }
}

#[test]
fn no_order_of_launches_deadlocks_a_gpu_that_runs_one_kernel_at_a_time() {
    passes(Route::Nccl.checks(3, "messages").env("NCCL_LAUNCH_ORDER_IMPLICIT", "1"));
}

#[test]
fn nccl_calls_are_only_queued() {
    passes(Route::Nccl.checks(2, "only-queued"));
    passes(Route::Nccl.checks(2, "only-queued").env("NCCL_COMM_BLOCKING", "0"));
    passes(Route::NcclAlone.checks(2, "unchecked"));
}

#[test]
fn a_coalesced_list_is_one_agreement_and_one_launch() {
    for route in [Route::Nccl, Route::NcclAlone] {
        passes(route.checks(2, "coalesced"));
    }
}

#[test]
fn an_exchange_is_one_nccl_group() {
    for (route, ranks) in [(Route::Nccl, 2), (Route::Nccl, 5), (Route::NcclAlone, 3)] {
        passes(route.checks(ranks, "one-group"));
    }
    passes(Route::Nccl.checks(5, "exchanges-in-any-shape"));
}

#[test]
fn a_send_whose_receiver_dies_after_answering_names_it() {
    let outcome = Route::NcclAlone.checks(2, "receiver-killed-after-its-answer").run();
    outcome.assert_failure().assert_prints("GPU checks passed on rank 0");
}

#[test]
fn a_call_is_timed_beside_raw_nccl() {
    passes(Route::Nccl.checks(2, "host-time")).assert_prints("figure: host time");
}

#[test]
fn each_world_of_a_process_has_its_own_order() {
    passes(Route::Nccl.checks(3, "worlds"));
}

#[test]
fn staging_is_bounded() {
    for route in [Route::Local, Route::NcclAlone] {
        // With no kernels, NCCL's ranks stage the reduction too.
        passes(route.checks(2, "bounded-staging").env("GPU_SIM_FAULT", "cuModuleLoadData"));
    }
}

#[test]
fn nothing_leaks_and_a_rank_may_leave_with_work_queued() {
    for route in [Route::Nccl, Route::NcclAlone] {
        passes(route.checks(2, "nothing-leaks another-gpu"));
    }
    passes(Route::Nccl.checks(2, "exit-with-a-send-queued"));
}

#[test]
fn taking_out_any_stream_wait_fails() {
    for (route, waits) in [(Route::Nccl, 2), (Route::Local, 1)] {
        let without =
            |nth: usize| route.checks(2, "skipped-wait").env("COMM_TEST_WISH", nth.to_string());
        passes(without(1_000_000)).assert_prints(&format!("the call made {waits} waits"));
        for nth in 1..=waits {
            without(nth).run().assert_failure().assert_prints("gpu-sim: race");
        }
    }
}

#[test]
fn a_replay_that_waits_ends_at_a_later_call_s_deadline_or_its_peer_s_death() {
    passes(Route::Nccl.checks(2, "graph-deadline"));
    for route in [Route::Nccl, Route::NcclAlone] {
        let outcome = route.checks(2, "graph-peer-killed").run();
        outcome.assert_failure().assert_prints("GPU checks passed on rank 0");
    }
}

#[test]
fn a_rank_may_leave_with_a_live_graph() {
    passes(Route::Nccl.checks(2, "exit-with-a-live-graph"));
}

#[test]
fn bools_are_0_or_1_whatever_nccl_writes() {
    for fault in ["", "cuModuleLoadData"] {
        passes(Route::Nccl.checks(2, "unchecked-bools").env("GPU_SIM_FAULT", fault));
        passes(Route::Nccl.checks(2, "aborted-bools").env("GPU_SIM_FAULT", fault));
    }
}

#[test]
fn an_allocation_waits_for_no_stream_and_stays_mapped() {
    passes(Route::Local.checks(1, "pool"));
}

#[test]
fn the_simulator_forgives_nothing() {
    let misuse = |what| Route::Local.checks(1, "misuse").env("COMM_TEST_WISH", what).run();
    for what in ["overrun", "race", "use after free"] {
        misuse(what).assert_failure().assert_prints("gpu-sim: ").assert_prints(what);
    }
    // A launcher's status for a rank that ends with SIGSEGV.
    assert_eq!(misuse("a read by the host").status.and_then(|status| status.code()), Some(139));
}
