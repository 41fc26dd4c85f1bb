//! Small programs that pass messages. Their computation and checks are here, and each library has a file with
//! only its calls, so that nothing else differs.

mod ours;
pub mod pending;
#[cfg(feature = "mpi")]
pub mod rsmpi;
mod solver;
#[path = "../../../../examples/hpc/stencil.rs"]
mod stencil;
pub mod waking;

use std::time::{Duration, Instant};

use comm_api::Result;
use rustix::time::{ClockId, clock_gettime};

use solver::Solver;

pub const STAGES: usize = 4;
pub const MICRO_BATCHES: usize = 16;
const MICRO_BATCH_BYTES: usize = 1 << 20;

/// The farm's tags, and the task that ends a worker.
const TASK: u32 = 1;
const RESULT: u32 = 2;
const STOP: u64 = u64::MAX;

/// A program. Each has a size, in a unit of its own, and is timed for each of its steps.
#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    /// Iterations of conjugate gradients, on a cube of this edge for each rank.
    Solver,
    /// Tasks of this many microseconds of CPU time, which rank 0 deals to whichever rank is free.
    Farm,
    /// One pass of all the micro-batches through stages that sleep this many microseconds on each.
    Pipeline,
    /// This many receives of 8 bytes, all started before the first is sent.
    Pending,
    /// This many messages of 8 bytes each way, in one batch.
    Exchange,
}

impl Program {
    pub fn name(self) -> &'static str {
        ["solver", "farm", "pipeline", "pending", "exchange"][self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        let all = [Self::Solver, Self::Farm, Self::Pipeline, Self::Pending, Self::Exchange];
        all.into_iter().find(|program| program.name() == name)
    }

    /// The steps in a sample, and the number of samples.
    pub fn steps_and_samples(self, size: usize) -> (usize, usize) {
        match self {
            Self::Solver if size <= 16 => (30, 15),
            Self::Solver => (10, 3),
            // Long enough for the kernel to spread ranks that outnumber the cores.
            Self::Farm => (50_000 / size, 3),
            Self::Pipeline => (1, 3),
            // The first sample also grows each library's tables, and the median leaves that out.
            Self::Pending => (size, 5),
            Self::Exchange => (size, 1),
        }
    }
}

/// The calls that the programs make, as a user of the library would write them.
pub trait Library {
    /// This rank, and the number of ranks.
    fn place(&self) -> (usize, usize);
    fn meet(&self) -> Result<()>;
    fn sum(&self, own: f64) -> Result<f64>;
    fn max(&self, values: &mut [f64]) -> Result<()>;
    /// Swaps `faces` for the neighbours' `halos`, while `interior` runs.
    fn swap_halos(
        &self,
        halos: &mut [Vec<f64>; 2],
        faces: [&[f64]; 2],
        interior: impl FnOnce(),
    ) -> Result<()>;
    fn send_tagged(&self, message: &[u64; 2], dst: usize, tag: u32) -> Result<()>;
    /// From `src` or any rank. Also returns the sender.
    fn recv_tagged(&self, src: Option<usize>, tag: u32) -> Result<([u64; 2], usize)>;
    /// For each batch: waits for it, starts the next one's receive, sleeps, and starts its send.
    fn stage(&self, batches: &mut [Vec<u64>], sleep: Duration) -> Result<()>;
    /// Starts a receive from rank 1 for each value, meets it at a barrier, and waits for them all.
    fn receive_all(&self, values: &mut [u64]) -> Result<()>;
    /// Meets rank 0 at a barrier, and sends it each value.
    fn send_each(&self, values: &[u64]) -> Result<()>;
    /// One message for each value.
    fn exchange_each(&self, out: &mut [u64], input: &[u64], peer: usize) -> Result<()>;
}

/// Runs `steps` of `program`, checks the result, and returns this rank's time.
pub fn sample(
    library: &impl Library,
    program: Program,
    size: usize,
    steps: usize,
) -> Result<Duration> {
    let (rank, ranks) = library.place();
    let micros = Duration::from_micros(size as u64);
    let values = |rank: usize| (0..size).map(|at| (2 * at + rank + 1) as u64).collect::<Vec<_>>();
    match program {
        Program::Solver => {
            let mut solver = Solver::new(library, size)?;
            let time = timed(library, || (0..steps).try_for_each(|_| solver.iterate()))?;
            solver.check().map(|()| time)
        }
        Program::Farm if rank == 0 => timed(library, || deal(library, steps as u64)),
        Program::Farm => timed(library, || work(library, micros)),
        Program::Pipeline => {
            let batch = |value: usize| vec![value as u64; MICRO_BATCH_BYTES / 8];
            // No batch starts as zeros, whose pages would be mapped while the clock runs.
            let first = |index| batch(if rank == 0 { index + 1 } else { usize::MAX });
            let mut batches: Vec<_> = (0..MICRO_BATCHES).map(first).collect();
            let time = timed(library, || library.stage(&mut batches, micros))?;
            assert!(
                batches.iter().zip(1..).all(|(got, value)| *got == batch(value)),
                "a wrong batch"
            );
            Ok(time)
        }
        Program::Pending | Program::Exchange => {
            assert_eq!(ranks, 2, "the program is for two ranks");
            let (own, mut got) = (values(rank), vec![u64::MAX; size]);
            let time = timed(library, || match (program, rank) {
                (Program::Exchange, _) => library.exchange_each(&mut got, &own, 1 - rank),
                (_, 0) => library.receive_all(&mut got),
                _ => library.send_each(&own),
            })?;
            assert!(
                (program, rank) == (Program::Pending, 1) || got == values(1 - rank),
                "a wrong message"
            );
            Ok(time)
        }
    }
}

/// The second barrier keeps one rank's checks from taking a core while another is still timed.
fn timed(library: &impl Library, run: impl FnOnce() -> Result<()>) -> Result<Duration> {
    library.meet()?;
    let start = Instant::now();
    run()?;
    let time = start.elapsed();
    library.meet().map(|()| time)
}

fn deal(library: &impl Library, tasks: u64) -> Result<()> {
    let (mut left, mut total) = (0..tasks, 0);
    let mut give = |worker| library.send_tagged(&[left.next().unwrap_or(STOP), 0], worker, TASK);
    (1..library.place().1).try_for_each(&mut give)?;
    for _ in 0..tasks {
        let ([task, square], worker) = library.recv_tagged(None, RESULT)?;
        assert_eq!(square, task * task, "a wrong result");
        total += task + 1;
        give(worker)?;
    }
    assert_eq!(total, tasks * (tasks + 1) / 2, "a task was lost");
    Ok(())
}

/// A task takes CPU time, so that a rank that has lost its core makes no progress on it.
fn work(library: &impl Library, length: Duration) -> Result<()> {
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).expect("a time");
    loop {
        let ([task, _], _) = library.recv_tagged(Some(0), TASK)?;
        if task == STOP {
            return Ok(());
        }
        let end = used() + length;
        while used() < end {}
        library.send_tagged(&[task, task * task], 0, RESULT)?;
    }
}
