//! The conformance suite and the checks of `comm_api::parallel`, with buffers on the GPU.
//!
//! NCCL runs every case but the long messages on 3 ranks. Those, other sizes and routes, and the runs with
//! small chunks, are sampled unless `COMM_TEST_FULL=1`, as in scripts/conformance.

use std::time::Duration;

use comm_tests::harness::job::Job;
use comm_tests::harness::{is_full, shard_argument};

use crate::Route;

/// `conformance` with one in `every` of the cases that `args` select. Each job has other ones.
fn suite(route: Route, ranks: usize, args: &str, every: u64) -> Job {
    let every = if is_full() { 1 } else { every };
    let shard = shard_argument(&format!("{route:?} on {ranks}"), every);
    let job = route.job(ranks, env!("CARGO_BIN_EXE_conformance")).args([shard]);
    job.args(args.split_whitespace()).limit(Duration::from_secs(if is_full() { 7200 } else { 600 }))
}

#[track_caller]
fn conforms(route: Route, job: Job) {
    let backend = format!("ranks on {}", route.backend());
    job.run().assert_success().assert_prints(&backend).assert_prints(" 0 failed");
}

fn on_ranks(route: Route, ranks: usize, every: u64) {
    let check = |args, every| conforms(route, suite(route, ranks, args, every));
    check("--device=cuda results/ forms/ refuse/ groups/ usage/", 1);
    check("--device=cuda torch/ jittor/ grid/ length/", every);
    check(
        "--device=cuda long/ --exclude=/overlap/ --exclude=/messages/",
        if every == 1 { 1 } else { 64 },
    );
    check("--device=cuda long/overlap/ long/messages/", 16);
    let small_chunks = suite(route, ranks, "--device=cuda length/*blocking", 8 * every);
    conforms(route, small_chunks.env("COMM_CHUNK_BYTES", "256"));
}

/// The everyday run's share of this file.
#[test]
fn a_sample_on_3_ranks() {
    conforms(Route::Nccl, suite(Route::Nccl, 3, "--device=cuda --exclude=long/", 8));
}

#[test]
fn nccl_on_every_short_case() {
    on_ranks(Route::Nccl, 3, 1);
}

#[test]
fn nccl_on_other_sizes() {
    [1, 2, 4].into_iter().for_each(|ranks| on_ranks(Route::Nccl, ranks, 4));
}

#[test]
fn nccl_with_no_host_channel() {
    (1..=4).for_each(|ranks| on_ranks(Route::NcclAlone, ranks, 8));
}

#[test]
fn staged_on_the_local_backend() {
    on_ranks(Route::Local, 3, 4);
}

#[cfg(feature = "mpi")]
#[test]
fn with_mpi() {
    on_ranks(Route::NcclOverMpi, 3, 8);
    on_ranks(Route::Mpi, 3, 8);
}

#[test]
fn host_buffers_on_nccl() {
    for route in [Route::Nccl, Route::NcclAlone] {
        conforms(route, suite(route, 3, "--device=cpu --exclude=long/", 8));
    }
}

/// It has no gather, scatter or all-to-all, and its one-rank average is wrong. The GPU has no pools.
#[test]
fn the_oldest_nccl() {
    for (ranks, cases) in [
        (3, "grid/*gather*/blocking grid/*scatter*/blocking grid/*all_to_all*/blocking"),
        (1, "avg"),
    ] {
        let job = suite(Route::Nccl, ranks, &format!("--device=cuda --exclude=long/ {cases}"), 2);
        conforms(
            Route::Nccl,
            job.env("GPU_SIM_NCCL_VERSION", "21903").env("GPU_SIM_FAULT", "no-pools"),
        );
    }
}

/// These cases compare every bit with one recording of torch's left fold, so NCCL's bits are MPI's.
#[test]
fn reproducible_bits_are_the_same_on_every_route() {
    let folds = "--device=cuda --reproducible reproducible/ torch/*/fold/blocking";
    Route::ALL.iter().for_each(|&route| conforms(route, suite(route, 4, folds, 1)));
}

#[test]
fn buckets_gathers_and_shards() {
    for &route in Route::ALL {
        let job = route.job(3, env!("CARGO_BIN_EXE_parallel-checks")).args(["--device", "cuda"]);
        let passed =
            format!("checks passed on 3 ranks of {} with buffers on cuda", route.backend());
        job.run().assert_success().assert_prints(&passed);
    }
}
