//! This library's side of the comparison, and the protocol that every contestant's program follows.
//!
//! Each argument is a case, `operation:dtype:bytes:calls:samples`. A sample rewrites the inputs of
//! `calls` buffers, meets at a barrier and times one call on each. Rank 0 prints the case and the
//! median, over the samples, of the slowest rank's seconds per call. A wrong result fails the job.

use std::hint::black_box;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use comm_api::Result;
use comm_api::prelude::*;
use comm_core::{Folder, Operand, Reduction};
use comm_tests::workload::{Timed, Workload};

pub fn run(cases: &[String]) -> Result<()> {
    let world = comm_api::init()?;
    for case in cases {
        let fields: Vec<&str> = case.split(':').collect();
        let number = |field: usize| fields[field].parse::<usize>().expect("a number");
        let (bytes, calls, samples) = (number(2), number(3), number(4));
        let mut figures = match (fields[0], Timed::from_str(fields[0], false)) {
            (_, Ok(timed)) => {
                let mut workload = Workload::new(&world, timed, fields[1].parse()?, bytes)?;
                let times = (0..samples).map(|_| workload.sample(calls)).collect::<Result<_>>()?;
                workload.check(calls)?;
                per_call(times, calls)
            }
            ("memory", _) => vec![memory(&world, bytes)?],
            (name, _) => per_call(limit(&world, name == "add", bytes, calls, samples)?, calls),
        };
        world.all_reduce(&mut figures, ReduceOp::Max)?;
        if world.rank() == 0 {
            println!("{case} {:e}", crate::median(&figures));
        }
    }
    Ok(())
}

fn per_call(times: Vec<Duration>, calls: usize) -> Vec<f64> {
    times.iter().map(|time| time.as_secs_f64() / calls as f64).collect()
}

/// The limit: every rank at once does a local `a += b`, or else copies `b` to `a`.
fn limit(
    world: &AnyCommunicator,
    add: bool,
    bytes: usize,
    calls: usize,
    samples: usize,
) -> Result<Vec<Duration>> {
    let (fresh, sum) = (vec![0x3cu8; bytes], Reduction::new(DType::F32, ReduceOp::Sum, 2)?);
    let (mut folder, mut pairs) = (Folder::default(), vec![(fresh.clone(), fresh.clone()); calls]);
    let sample = |_| {
        for (a, b) in &mut pairs {
            b.copy_from_slice(&fresh);
            if add {
                a.copy_from_slice(&fresh);
            }
        }
        world.barrier()?;
        let start = Instant::now();
        for (a, b) in &mut pairs {
            match add {
                true => folder.fold(sum, a, None, [Operand::Output, Operand::Bytes(b)]),
                false => black_box(a).copy_from_slice(b),
            }
        }
        Ok(start.elapsed())
    };
    (0..samples).map(sample).collect()
}

/// The bytes of heap and shared memory that this rank holds at the peak of an all-reduce, beyond what
/// it held when it had joined the job and filled its buffer; plus its share of the shared memory then.
fn memory(world: &AnyCommunicator, bytes: usize) -> Result<f64> {
    let kib = |file: &str, field: &str| -> f64 {
        let text = std::fs::read_to_string(format!("/proc/self/{file}")).expect("a /proc file");
        let line =
            text.lines().find_map(|line| line.strip_prefix(field)).expect("a field in /proc");
        line.trim_end_matches("kB").trim().parse().expect("a size")
    };
    let mut data = vec![1f32; bytes / 4];
    let private =
        || kib("status", "VmHWM:") - kib("status", "RssFile:") - kib("status", "RssShmem:");
    let before = private();
    world.all_reduce(&mut data, ReduceOp::Sum)?;
    assert!(data.iter().all(|&sum| sum == world.size() as f32), "a wrong result");
    let held = (private() - before).max(0.0) + kib("smaps_rollup", "Pss_Shmem:");
    world.barrier()?;
    Ok(1024.0 * held)
}
