//! The suite catches a backend that is slightly wrong.

use std::sync::Arc;
use std::thread;

use comm_core::backend::{Backend, Buffers, Call, Monitor, Pattern, Subgroup, Transport, Verdict};
use comm_core::base::Settings;
use comm_core::communicator::{Handle, Sealed};
use comm_core::wait::Wait;
use comm_core::{AnyCommunicator, BackendKind, Result};
use comm_tests::suite::{self, Options, Report};

const RANKS: usize = 3;
const VICTIM: usize = 1;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// The victim's output has one bit wrong, in its middle byte.
    Corrupt,
    /// The victim's output keeps the last 8 bytes that it had.
    DropTail,
    /// The first and last ranks take each other's place.
    SwapRanks,
}

type Target = fn(&Pattern) -> bool;

struct Saboteur {
    inner: Box<dyn Backend>,
    rank: usize,
    fault: Fault,
    target: Target,
    /// The first call is the comparison of settings, which must go through.
    armed: bool,
}

impl Backend for Saboteur {
    fn kind(&self) -> BackendKind {
        self.inner.kind()
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.inner.size()
    }

    fn machine(&self) -> usize {
        self.inner.machine()
    }

    fn collective(&mut self, call: &Call, buffers: Buffers, wait: &Wait) -> Result<Verdict> {
        let armed = std::mem::replace(&mut self.armed, true);
        let Buffers { input, output } = buffers;
        let tail = output.len().saturating_sub(8);
        let before = output[tail..].to_vec();
        let verdict = self.inner.collective(call, Buffers { input, output }, wait)?;
        if armed && self.rank == VICTIM && (self.target)(&call.pattern) && !output.is_empty() {
            match self.fault {
                Fault::Corrupt => output[output.len() / 2] ^= 1,
                Fault::DropTail => output[tail..].copy_from_slice(&before),
                Fault::None | Fault::SwapRanks => {}
            }
        }
        Ok(verdict)
    }

    fn transport(&mut self) -> Result<Transport> {
        self.inner.transport()
    }

    fn split(&mut self, group: &Subgroup, wait: &Wait) -> Result<Option<Box<dyn Backend>>> {
        self.inner.split(group, wait)
    }

    fn monitor(&self) -> Arc<dyn Monitor> {
        self.inner.monitor()
    }
}

/// Each rank's report on the cases that match `filter`.
fn run(fault: Fault, target: Target, filter: &str, reproducible: bool) -> Vec<Report> {
    let options = Options { filters: vec![filter.into()], reproducible, ..Options::default() };
    let mut backends = comm_local::threads(RANKS).unwrap();
    if fault == Fault::SwapRanks {
        backends.swap(0, RANKS - 1);
    }
    let run_rank = |rank, inner| {
        let backend = Box::new(Saboteur { inner, rank, fault, target, armed: false });
        let timeout = Some(std::time::Duration::from_secs(60));
        let settings = Settings { reproducible, timeout, ..Settings::default() };
        let comm = AnyCommunicator::from_handle(Handle::world(backend, rank, settings).unwrap());
        let report = suite::run(&comm, &options, |_| {});
        comm.handle().member().leave(true);
        report
    };
    thread::scope(|scope| {
        let ranks = backends.into_iter().enumerate();
        let threads: Vec<_> =
            ranks.map(|(rank, inner)| scope.spawn(move || run_rank(rank, inner))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Cases of each pattern whose results reach the victim.
const TARGETS: [(&str, Target); 8] = [
    ("torch/all_reduce/i*/4x15/*blocking", |p| matches!(p, Pattern::AllReduce(_))),
    ("grid/all_reduce/*/sum/67/*started", |p| matches!(p, Pattern::AllReduce(_))),
    ("grid/reduce/i*/sum/root1/67/", |p| matches!(p, Pattern::Reduce { .. })),
    ("grid/reduce_scatter_base/*/sum/201/*blocking", |p| matches!(p, Pattern::ReduceScatter(..))),
    ("grid/broadcast/*/root0/67/*blocking", |p| matches!(p, Pattern::Broadcast { .. })),
    ("grid/all_gather_base/*/67/*blocking", |p| matches!(p, Pattern::AllGather(_))),
    ("grid/scatter/*/201/", |p| matches!(p, Pattern::Scatter { .. })),
    ("grid/all_to_all/*/201/", |p| matches!(p, Pattern::AllToAll { .. })),
];

fn count(filter: &str) -> usize {
    suite::list(RANKS, &Options { filters: vec![filter.into()], ..Options::default() }).len()
}

#[test]
fn the_wrapper_alone_does_no_harm() {
    let (filter, target) = TARGETS[0];
    assert!(run(Fault::None, target, filter, false).iter().all(Report::passed));
}

#[test]
fn one_wrong_bit_fails_every_case_on_the_rank_that_has_it() {
    for (filter, target) in TARGETS {
        let reports = run(Fault::Corrupt, target, filter, false);
        let failures: Vec<_> = reports.iter().map(|report| report.failures.len()).collect();
        assert_eq!(failures, [0, count(filter), 0], "{filter}");
        assert!(reports[0].passed() && !reports[VICTIM].passed(), "{filter}");
    }
}

#[test]
fn a_failure_names_the_case_the_rank_and_the_first_wrong_element() {
    let case = "grid/all_reduce/u8/sum/67/bits/blocking";
    let failure = run(Fault::Corrupt, TARGETS[0].1, case, false)[VICTIM].failures[0].to_string();
    assert!(failure.starts_with(&format!("FAILED {case} on rank 1: element 33: ")), "{failure}");
    assert!(failure.ends_with("(1 of 67 are wrong)"), "{failure}");
}

#[test]
fn a_bit_within_the_tolerance_is_caught_as_a_difference_between_ranks() {
    // The middle byte of 60 f32 is the lowest of one.
    let filter = "torch/all_reduce/f32/sum/4x15/cancelling/fold/blocking";
    let failure = &run(Fault::Corrupt, TARGETS[0].1, filter, false)[VICTIM].failures[0];
    assert!(failure.what.starts_with("differs from rank 0 at element 30"), "{failure}");
}

#[test]
fn a_dropped_tail_is_caught() {
    for (filter, target) in TARGETS {
        let report = &run(Fault::DropTail, target, filter, false)[VICTIM];
        // By chance, a tail may hold the right values already.
        assert!(2 * report.failures.len() > count(filter), "{filter}: {report}");
    }
}

#[test]
fn swapped_ranks_are_caught() {
    for operation in ["broadcast/*/root0", "all_gather_base", "reduce_scatter_base", "all_to_all"] {
        let filter = format!("grid/{operation}/*/blocking");
        let report = &run(Fault::SwapRanks, |_| true, &filter, false)[0];
        assert!(!report.failures.is_empty() && !report.stopped, "{filter}: {report}");
    }
}

#[test]
fn a_sum_in_another_order_passes_except_in_reproducible_mode() {
    let filter = "torch/all_reduce/f32/sum/*/cancelling/fold/blocking";
    assert!(run(Fault::SwapRanks, |_| true, filter, false).iter().all(Report::passed));
    assert!(!run(Fault::SwapRanks, |_| true, filter, true).iter().any(Report::passed));
}
