//! Criterion benchmarks of operation x size x dtype.
//!
//! Run alone, this times two threads on the local backend, and then starts itself as two processes on
//! each other backend that the build and the machine have. Under a launcher it joins that job. Rank 0
//! drives: it sends each case and iteration count outside the timer, and takes the slowest rank's time.

use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{Launcher, Result};
use comm_tests::harness::workload::{Timed, Workload};
use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};

const SIZES: [usize; 6] = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20];

/// The iteration count that tells the other ranks to stop.
const STOP: u64 = 0;

/// Each with whether its buffers come from `alloc`.
fn cases() -> Vec<(Timed, DType, bool, usize)> {
    let reductions = [Timed::AllReduce, Timed::ReduceScatter].into_iter().flat_map(|timed| {
        [DType::F16, DType::BF16, DType::F64, DType::I32].map(|dtype| (timed, dtype))
    });
    let f32s = Timed::COMMON.into_iter().chain([Timed::StartWait]).map(|timed| (timed, DType::F32));
    let ordinary = f32s.chain(reductions).map(|(timed, dtype)| (timed, dtype, false));
    ordinary
        .chain(Timed::COMMON.map(|timed| (timed, DType::F32, true)))
        .flat_map(|(timed, dtype, is_shared)| SIZES.map(|size| (timed, dtype, is_shared, size)))
        .collect()
}

/// One rank's side of the measurements.
struct Rank {
    comm: AnyCommunicator,
    current: Option<(usize, Workload)>,
}

impl Rank {
    /// Runs the case and count that rank 0 passes, and returns the slowest rank's time; or `None` if told to stop.
    fn run_case(&mut self, mut order: [u64; 2]) -> Result<Option<Duration>> {
        self.comm.broadcast(&mut order, 0)?;
        let (case, mut left) = (order[0] as usize, order[1] as usize);
        if order[1] == STOP {
            return Ok(None);
        }
        let workload = match self.current.take() {
            Some((current, workload)) if current == case => workload,
            _ => {
                let (timed, dtype, is_shared, bytes) = cases()[case];
                let workload = Workload::new(&self.comm, timed, dtype, bytes)?;
                if is_shared { workload.shared()? } else { workload }
            }
        };
        let (_, workload) = self.current.insert((case, workload));
        let mut seconds = 0.0;
        while left > 0 {
            let calls = left.min(workload.batch());
            seconds += workload.sample(calls)?.as_secs_f64();
            left -= calls;
            if left == 0 {
                workload.check(calls)?;
            }
        }
        self.comm.all_reduce(&mut seconds, ReduceOp::Max)?;
        Ok(Some(Duration::from_secs_f64(seconds)))
    }
}

fn run(comm: AnyCommunicator) -> Result<()> {
    let mut rank = Rank { comm: comm.with_timeout(None), current: None };
    if comm.rank() != 0 {
        while rank.run_case([0, STOP])?.is_some() {}
        return Ok(());
    }
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400))
        .nresamples(2000)
        .configure_from_args();
    for (case, (timed, dtype, is_shared, bytes)) in cases().into_iter().enumerate() {
        let mut group =
            criterion.benchmark_group(format!("{}x{}/{timed}", comm.backend(), comm.size()));
        group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Bytes(bytes as u64));
        let name = format!("{dtype}{}", if is_shared { "-alloc" } else { "" });
        group.bench_function(BenchmarkId::new(name, bytes), |bencher| {
            bencher.iter_custom(|iters| {
                rank.run_case([case as u64, iters]).expect("the call succeeds").unwrap_or_default()
            });
        });
    }
    rank.run_case([0, STOP]).map(drop)
}

/// Runs this benchmark again as a job on another backend.
#[cfg(any(feature = "mpi", feature = "nccl"))]
fn relaunch(launcher: comm_tests::harness::job::Launcher, backend: &str) {
    let program = std::env::current_exe().expect("this program's path");
    let job =
        comm_tests::harness::job::Job::new(launcher, 2, program).args(std::env::args_os().skip(1));
    let outcome = job.env("COMM_BACKEND", backend).limit(Duration::from_secs(3600)).run();
    match outcome.stderr.lines().find(|line| line.contains("was asked for, but cannot be used")) {
        // A machine may lack a GPU. A build with MPI has no such excuse.
        Some(reason) if backend == "nccl" => eprintln!("skipped {backend}: {reason}"),
        _ => print!("{}", outcome.assert_success().stdout),
    }
}

fn main() -> Result<()> {
    if Launcher::detect(&comm_api::Config::new())?.place.size > 1 {
        return run(comm_api::init()?);
    }
    comm_api::launch(2, run)?;
    #[cfg(feature = "mpi")]
    relaunch(comm_tests::harness::job::Launcher::mpi(), "mpi");
    #[cfg(feature = "nccl")]
    relaunch(comm_tests::harness::job::Launcher::Commctl, "nccl");
    Ok(())
}
