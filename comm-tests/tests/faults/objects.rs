//! Objects from several threads, and what long ones cost.

use std::thread;

use comm_api::ErrorKind::{InvalidArgument, Mismatch};
use comm_api::Result;
use comm_api::prelude::*;
use comm_tests::harness::expect_error;
use comm_tests::harness::path::Path;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Serialize, Serializer};

use crate::allocations::bytes_allocated_in;
use crate::scenario::{Rank, Scenario};

const MIB: usize = 1 << 20;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("threads_each_receive_a_whole_object", 2, receive_on_threads),
    Scenario::new("an_all_gather_holds_the_sum_of_the_sizes", 9, gather_one_long_object)
        .on(&[Path::Threads]),
    Scenario::new("memory_grows_in_step_with_the_size", 3, grow_tenfold).on(&[Path::Threads]),
    Scenario::new("a_deep_object_is_refused", 1, send_a_deep_object).on(&[Path::Threads]),
    Scenario::new("limits_hold_under_a_cap_on_memory_and_time", 2, refuse_under_a_cap)
        .on(&[Path::Local, Path::MpiAlone]),
];

fn receive_on_threads(rank: &Rank) -> Result<()> {
    const EACH: usize = 100;
    let object = |number: usize| {
        let len = if number.is_multiple_of(50) { 2 * MIB } else { number };
        (number, "x".repeat(len))
    };
    if rank.rank() == 0 {
        return (0..3 * EACH).try_for_each(|number| rank.send_object(&object(number), 1));
    }
    let receive = || {
        let mut numbers = Vec::new();
        for _ in 0..EACH {
            let received: (usize, String) = rank.recv_object(0).unwrap();
            assert!(received == object(received.0));
            numbers.push(received.0);
        }
        assert!(numbers.is_sorted());
        numbers
    };
    let mut numbers = thread::scope(|scope| {
        let threads = [(); 3].map(|()| scope.spawn(receive));
        threads.map(|thread| thread.join().unwrap()).concat()
    });
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..3 * EACH));
    Ok(())
}

/// A rank allocates for its own bytes, for everyone's, and for the strings as they grow.
fn gather_one_long_object(rank: &Rank) -> Result<()> {
    const LEN: usize = 4 * MIB;
    let own = "x".repeat(if rank.rank() == 4 { LEN } else { 1 });
    let bytes = bytes_allocated_in(|| {
        let lengths = Vec::from_iter(rank.all_gather_object(&own)?.iter().map(String::len));
        assert_eq!(lengths, [1, 1, 1, 1, LEN, 1, 1, 1, 1]);
        Ok(())
    })?;
    assert!(bytes < 5 * LEN, "rank {} allocated {bytes} bytes", rank.rank());
    Ok(())
}

fn grow_tenfold(rank: &Rank) -> Result<()> {
    let every_call = |count: usize| {
        let own = vec!["x".repeat(100); count];
        bytes_allocated_in(|| {
            rank.broadcast_object(Some(&own), 0)?;
            rank.gather_object(&own, 1)?;
            rank.scatter_object(&vec![own.clone(); 3], 2)?;
            rank.all_gather_object(&own)?;
            rank.send_object(&own, rank.rank())?;
            rank.recv_object::<Vec<String>>(rank.rank()).map(drop)
        })
    };
    // A rank's first call allocates its flight recorder.
    every_call(1)?;
    let usual = every_call(500)?;
    let tenfold = every_call(5000)?;
    // A vector's room doubles, so the ratio is not exactly 10.
    assert!(tenfold < 15 * usual, "{usual} bytes became {tenfold}");
    Ok(())
}

/// A list of lists, this deep.
struct Nested(usize);

impl Serialize for Nested {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.checked_sub(1).map(Nested))
    }
}

fn send_a_deep_object(rank: &Rank) -> Result<()> {
    let words = ["nested more than 128 deep"];
    expect_error(rank.send_object(&Nested(100_000), 0), InvalidArgument, &words);
    expect_error(rank.recv_object::<()>(0), Mismatch, &words);
    Ok(())
}

/// A list that never ends.
struct Endless;

impl Serialize for Endless {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_seq(std::iter::repeat("x".repeat(1000)))
    }
}

/// Lets this process have 48 MiB more of data, and 10 s more of CPU time.
fn cap_memory_and_time() {
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: usize = sizes.split(' ').nth(5).unwrap().parse().unwrap();
    let bytes = pages * rustix::param::page_size() + 48 * MIB;
    let used = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    for (resource, limit) in
        [(Resource::Data, bytes as u64), (Resource::Cpu, used.tv_sec as u64 + 10)]
    {
        setrlimit(resource, Rlimit { current: Some(limit), ..getrlimit(resource) }).unwrap();
    }
}

/// Rank 1 has the cap, and is sent an object that is longer than that.
fn refuse_under_a_cap(rank: &Rank) -> Result<()> {
    let limited = rank.with_object_limit(MIB);
    let too_long = ["over the limit of 1048576 bytes"];
    if rank.rank() == 0 {
        let long = "x".repeat(100 * MIB);
        rank.send_object(&long, 1)?;
        expect_error(rank.broadcast_object(Some(&long), 0), Mismatch, &too_long);
        expect_error(rank.all_gather_object(&long), Mismatch, &too_long);
        expect_error(rank.recv_object::<()>(1), Mismatch, &too_long);
        expect_error(rank.recv_object::<()>(1), Mismatch, &["nested"]);
    } else {
        cap_memory_and_time();
        expect_error(limited.recv_object::<String>(0), InvalidArgument, &too_long);
        expect_error(limited.broadcast_object::<String>(None, 0), InvalidArgument, &too_long);
        expect_error(limited.all_gather_object(&String::new()), InvalidArgument, &too_long);
        expect_error(limited.send_object(&Endless, 0), InvalidArgument, &too_long);
        expect_error(limited.send_object(&Nested(usize::MAX), 0), InvalidArgument, &["nested"]);
    }
    rank.barrier()
}
