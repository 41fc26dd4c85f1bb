//! Criterion benchmarks of operation x size x dtype, and of the conveniences.
//!
//! Run alone, this starts itself as two processes on each backend in turn, and then says which backends
//! it left out and why. Under a launcher it joins that job. Rank 0 drives: it sends each case and
//! iteration count outside the timer, and takes the slowest rank's time.

use std::io;
use std::time::Duration;

use clap::ValueEnum;
use comm_api::prelude::*;
use comm_api::{BackendKind, Config, Device, Result};
use comm_tests::harness::conveniences::Convenience;
use comm_tests::harness::job::{Job, Launcher};
use comm_tests::harness::trials::Skip;
use comm_tests::harness::workload::{Timed, Workload};
use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};

const SIZES: [usize; 6] = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20];

/// The iteration count that tells the other ranks to stop.
const STOP: u64 = 0;

/// The argument with which a rank only joins its job, and prints the error if it cannot.
const PROBE: &str = "--probe";

const NO_MPI: &str = "neither mpirun.openmpi nor mpiexec.mpich is installed; to time another MPI, \
                      start this program under its launcher, with the argument --bench";

#[derive(Clone, Copy)]
enum Case {
    Call { timed: Timed, dtype: DType, is_shared: bool },
    Convenience { kind: Convenience, is_plain: bool },
}

/// Gives this rank's time for that many calls.
type Timer = Box<dyn FnMut(usize) -> Result<Duration>>;

impl Case {
    fn group_and_name(self) -> (String, String) {
        match self {
            Self::Call { timed, dtype, is_shared } => {
                (timed.to_string(), format!("{dtype}{}", if is_shared { "-alloc" } else { "" }))
            }
            Self::Convenience { kind, is_plain } => {
                let group = kind.to_possible_value().expect("a name").get_name().to_owned();
                (group, if is_plain { "plain" } else { "library" }.to_owned())
            }
        }
    }

    fn timer(self, comm: &AnyCommunicator, bytes: usize) -> Result<Timer> {
        match self {
            Self::Call { timed, dtype, is_shared } => {
                let workload = Workload::new(comm, timed, dtype, bytes)?;
                let mut workload = if is_shared { workload.shared()? } else { workload };
                Ok(Box::new(move |mut left| {
                    let (mut time, mut calls) = (Duration::ZERO, 0);
                    while left > 0 {
                        calls = left.min(workload.batch());
                        time += workload.sample(calls)?;
                        left -= calls;
                    }
                    workload.check(calls).map(|()| time)
                }))
            }
            Self::Convenience { kind, is_plain } => {
                let mut sample = kind.sampler(comm, bytes, is_plain)?;
                Ok(Box::new(move |calls| (0..calls).map(|_| sample()).sum()))
            }
        }
    }
}

/// Each with its bytes. The conveniences are for buffers on the CPU.
fn cases(comm: &AnyCommunicator) -> Vec<(Case, usize)> {
    let reductions = [Timed::AllReduce, Timed::ReduceScatter].into_iter().flat_map(|timed| {
        [DType::F16, DType::BF16, DType::F64, DType::I32].map(|dtype| (timed, dtype))
    });
    let f32s = Timed::COMMON.into_iter().chain([Timed::StartWait]).map(|timed| (timed, DType::F32));
    let ordinary = f32s.chain(reductions).map(|(timed, dtype)| (timed, dtype, false));
    let calls = ordinary.chain(Timed::COMMON.map(|timed| (timed, DType::F32, true))).flat_map(
        |(timed, dtype, is_shared)| {
            SIZES.map(|size| (Case::Call { timed, dtype, is_shared }, size))
        },
    );
    let conveniences = (Convenience::value_variants().iter())
        .filter(|_| comm.device() == Device::Cpu)
        .flat_map(|&kind| [false, true].map(|is_plain| Case::Convenience { kind, is_plain }))
        .flat_map(|case| SIZES[2..5].iter().map(move |&size| (case, size)));
    calls.chain(conveniences).collect()
}

/// One rank's side of the measurements.
struct Rank {
    comm: AnyCommunicator,
    current: Option<(usize, Timer)>,
}

impl Rank {
    /// Runs the case and count that rank 0 passes, and returns the slowest rank's time; or `None` if told to stop.
    fn run_case(&mut self, mut order: [u64; 2]) -> Result<Option<Duration>> {
        self.comm.broadcast(&mut order, 0)?;
        let [index, calls] = order.map(|it| it as usize);
        if order[1] == STOP {
            return Ok(None);
        }
        let timer = match self.current.take() {
            Some((current, timer)) if current == index => timer,
            _ => {
                let (case, bytes) = cases(&self.comm)[index];
                case.timer(&self.comm, bytes)?
            }
        };
        let (_, timer) = self.current.insert((index, timer));
        let mut seconds = timer(calls)?.as_secs_f64();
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
    for (index, (case, bytes)) in cases(&comm).into_iter().enumerate() {
        let (group, name) = case.group_and_name();
        let mut group =
            criterion.benchmark_group(format!("{}x{}/{group}", comm.backend(), comm.size()));
        group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Bytes(bytes as u64));
        group.bench_function(BenchmarkId::new(name, bytes), |bencher| {
            bencher.iter_custom(|iters| {
                rank.run_case([index as u64, iters]).expect("the call succeeds").unwrap_or_default()
            });
        });
    }
    rank.run_case([0, STOP]).map(drop)
}

/// This program as a job of two ranks on `backend`.
fn job(backend: BackendKind) -> std::result::Result<Job, Skip> {
    let launcher = if backend == BackendKind::Mpi {
        let installed = Launcher::mpi().installed().or_else(|_| Launcher::other_mpi().installed());
        installed.map_err(|_| Skip(NO_MPI.into()))?
    } else {
        Launcher::Commctl
    };
    let program = std::env::current_exe().expect("this program's path");
    let mut job = Job::new(launcher, 2, program).env("COMM_BACKEND", backend.to_string());
    if matches!(backend, BackendKind::Mpi | BackendKind::Ucx) {
        // Ranks on one machine would otherwise share memory, and time the local backend again.
        job = job.env("COMM_MPI_SHM", "0");
    }
    for library in ["COMM_MPI_LIB", "COMM_UCX_LIB", "COMM_NCCL_LIB"] {
        if let Some(path) = std::env::var_os(library) {
            job = job.env(library, path);
        }
    }
    Ok(job)
}

/// Times `backend`, or returns the reason that this build or machine cannot start it.
fn time(backend: BackendKind) -> std::result::Result<(), Skip> {
    let probe = job(backend)?.arg(PROBE).run();
    if let Some(error) = probe.assert_success().stdout.lines().next() {
        // Before its cause, the error says that this backend was asked for.
        let reason = error.split_once("cannot be used: ").map_or(error, |(_, cause)| cause);
        return Err(Skip(reason.into()));
    }
    let benchmark = job(backend)?.args(std::env::args_os().skip(1)).stdout(io::stdout());
    benchmark.limit(Duration::from_secs(3600)).run().assert_success();
    Ok(())
}

fn main() -> Result<()> {
    if std::env::args().any(|argument| argument == PROBE) {
        if let Err(error) = comm_api::init() {
            println!("{error}");
        }
        return Ok(());
    }
    if comm_api::Launcher::detect(&Config::new())?.place.size > 1 {
        return run(comm_api::init()?);
    }
    let backends = [BackendKind::Local, BackendKind::Mpi, BackendKind::Ucx, BackendKind::Nccl];
    for (backend, outcome) in backends.map(|backend| (backend, time(backend))) {
        match outcome {
            Ok(()) => eprintln!("timed {backend}"),
            Err(Skip(reason)) => eprintln!("left out {backend}: {reason}"),
        }
    }
    Ok(())
}
