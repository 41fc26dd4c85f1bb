//! This library's side of the comparison, and the protocol that every setup's program follows.
//!
//! Rank 0 prints `ready`. Each rank then reads cases, `operation:dtype:bytes:calls:samples`, a line each,
//! from the pipe named for it in the job's [folder](crate::standby). A sample rewrites the inputs of
//! `calls` buffers, meets at a barrier and times one call on each. Rank 0 prints the case and the
//! median, over the samples, of the slowest rank's seconds per call; then, if the job has a
//! [probe](crate::placement), the round trips before and after. A wrong result fails the job.
//!
//! For a [`Program`], `bytes` is its size and `calls` its steps.

use std::fs::File;
use std::hint::black_box;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use comm_api::Result;
use comm_api::prelude::*;
use comm_core::kernel::{Operand, Reducer, Reduction};
use comm_tests::harness::conveniences::Convenience;
use comm_tests::harness::workload::{Timed, Workload};

use crate::figures::median;
use crate::messages::waking::{Sleeper, answer_time};
use crate::messages::{self, Library, Program, pending};
use crate::placement::Probe;
use crate::standby;

/// In place of the dtype of a [`Convenience`], it asks for the plain calls.
pub const PLAIN: &str = "plain";

type Outcome = std::result::Result<(), Box<dyn std::error::Error>>;

/// Takes this many samples, and gives each one's seconds per call on the slowest rank.
type Time<'a> =
    dyn FnMut(usize, &mut dyn FnMut(usize) -> Result<Duration>) -> Result<Vec<f64>> + 'a;

struct Spec<'a> {
    operation: &'a str,
    dtype: &'a str,
    bytes: usize,
    calls: usize,
    samples: usize,
}

pub fn run(is_shared: bool) -> Outcome {
    let world = comm_api::init()?;
    serve(&world, |Spec { operation, dtype, bytes, calls, samples }, time| {
        if let Ok(convenience) = Convenience::from_str(operation, false) {
            let mut sample = convenience.sampler(&world, bytes, dtype == PLAIN)?;
            return Ok(median(time(samples, &mut |_| (0..calls).map(|_| sample()).sum())?));
        }
        Ok(match (operation, Timed::from_str(operation, false)) {
            (_, Ok(timed)) => {
                let workload = Workload::new(&world, timed, dtype.parse()?, bytes)?;
                let mut workload = if is_shared { workload.shared()? } else { workload };
                let times = time(samples, &mut |_| workload.sample(calls))?;
                workload.check(calls)?;
                median(times)
            }
            // The two forms take turns on the same buffers, so that nothing else differs.
            ("start_cost", _) => {
                let forms = [Timed::AllReduce, Timed::StartWait];
                let mut workload = Workload::new(&world, forms[0], dtype.parse()?, bytes)?;
                let times = time(2 * samples, &mut |at| workload.sample_as(forms[at % 2], calls))?;
                workload.check(calls)?;
                median(times.chunks(2).map(|pair| pair[1] - pair[0]))
            }
            ("memory", _) => memory(&world, bytes)?,
            ("pending_memory", _) => pending::bytes_for_each(&world, bytes)?,
            ("wake_caller", _) => median(time(1, &mut |_| answer_time(&world, Sleeper::Caller))?),
            ("wake_thread", _) => {
                median(time(1, &mut |_| answer_time(&world, Sleeper::ProgressThread))?)
            }
            ("pending_idle", _) => pending::idle_share(&world, bytes)?,
            (name, _) => median(time(samples, &mut limit(&world, name == "add", bytes, calls)?)?),
        })
    })
}

/// Plain MPI's side of the programs that pass messages.
#[cfg(feature = "mpi")]
pub fn run_rsmpi() -> Outcome {
    let universe = comm_mpi::mpi::initialize().ok_or("MPI has already started")?;
    let library = messages::rsmpi::Rsmpi(universe.world());
    serve(&library, |spec, _| panic!("no program is called {}", spec.operation))
}

#[cfg(not(feature = "mpi"))]
pub fn run_rsmpi() -> Outcome {
    Err("plain MPI's programs need the `mpi` feature".into())
}

/// Follows the protocol. `measure` takes the cases that are not [`Program`]s.
fn serve(
    library: &impl Library,
    measure: impl Fn(Spec<'_>, &mut Time<'_>) -> Result<f64>,
) -> Outcome {
    let (rank, folder) = (library.place().0, PathBuf::from(std::env::var(standby::VARIABLE)?));
    let (mut probe, mut trips) = (Probe::open(&folder, rank), String::new());
    let cases = BufReader::new(File::open(folder.join(rank.to_string()))?);
    library.meet()?;
    if rank == 0 {
        println!("ready");
    }
    for case in cases.lines() {
        let case = case?;
        let fields: Vec<&str> = case.split(':').collect();
        let number = |field: usize| fields[field].parse::<usize>().expect("a number");
        let (bytes, calls, samples) = (number(2), number(3), number(4));
        let mut time = |count: usize, sample: &mut dyn FnMut(usize) -> Result<Duration>| {
            let mut look = || probe.as_mut().map(|probe| format!("{:e} ", probe.round_trip()));
            let before = look();
            let per_call = |index| Ok(sample(index)?.as_secs_f64() / calls as f64);
            let mut times = (0..count).map(per_call).collect::<Result<Vec<f64>>>()?;
            trips = before.into_iter().chain(look()).collect();
            library.max(&mut times).map(|()| times)
        };
        let (operation, dtype) = (fields[0], fields[1]);
        let figure = match Program::named(operation) {
            Some(program) => {
                median(time(samples, &mut |_| messages::sample(library, program, bytes, calls))?)
            }
            None => measure(Spec { operation, dtype, bytes, calls, samples }, &mut time)?,
        };
        let trips = std::mem::take(&mut trips);
        if rank == 0 {
            println!("{case} {figure:e} {trips}");
        }
    }
    Ok(())
}

/// The limit: every rank at once does a local `a += b`, or else copies `b` to `a`.
fn limit(
    world: &AnyCommunicator,
    add: bool,
    bytes: usize,
    calls: usize,
) -> Result<impl FnMut(usize) -> Result<Duration>> {
    let (fresh, sum) = (vec![0x3cu8; bytes], Reduction::new(DType::F32, ReduceOp::Sum, 2)?);
    let (mut reducer, mut pairs) =
        (Reducer::default(), vec![(fresh.clone(), fresh.clone()); calls]);
    Ok(move |_| {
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
                true => reducer.fold(sum, a, None, [Operand::Output, Operand::Bytes(b)]),
                false => black_box(a).copy_from_slice(b),
            }
        }
        Ok(start.elapsed())
    })
}

/// The bytes of heap and shared memory that a rank holds at the peak of an all-reduce, beyond what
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
    let mut held = (private() - before).max(0.0) + kib("smaps_rollup", "Pss_Shmem:");
    world.all_reduce(&mut held, ReduceOp::Max)?;
    Ok(1024.0 * held)
}
