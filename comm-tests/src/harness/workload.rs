//! One operation, ready to be timed again and again, for the benchmarks.
//!
//! An input that is never rewritten stays in the peer's cache and flatters any library. So a sample
//! rewrites a batch of buffers, meets at a barrier, and then times one call on each. Its results are
//! checked outside the timer.

use std::time::{Duration, Instant};

use comm_api::prelude::*;
use comm_api::{Device, Result, bf16, f16};

/// What is timed. Sizes are those of the whole tensor, so an all-gather's input is its 1/N.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
#[clap(rename_all = "snake_case")]
pub enum Timed {
    /// A sum, in place.
    AllReduce,
    /// A sum.
    ReduceScatter,
    /// Out of place.
    AllGather,
    /// Each rank sends to the next and receives from the one before.
    SendRecv,
    /// From rank 0.
    Broadcast,
    /// `start_all_reduce`, and at once `wait`.
    StartWait,
    /// Only the `wait` for an all-reduce that was started, before the caller slept for a while.
    LateWait,
}

impl Timed {
    /// The operations that other libraries have too.
    pub const COMMON: [Self; 5] =
        [Self::AllReduce, Self::ReduceScatter, Self::AllGather, Self::SendRecv, Self::Broadcast];

    /// How long `LateWait`'s caller is away.
    pub const AWAY: Duration = Duration::from_millis(50);
}

impl std::fmt::Display for Timed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(clap::ValueEnum::to_possible_value(self).ok_or(std::fmt::Error)?.get_name())
    }
}

/// How many calls make a sample: enough to hide the clock, and few enough to stay in the cache.
pub fn batch_for(bytes: usize) -> usize {
    ((256 << 10) / bytes.max(1)).clamp(1, 64)
}

/// Small whole numbers, whose sums over 8 ranks are exact even in bf16. The period is prime, so a
/// misplaced chunk shows.
fn value(rank: usize, at: usize) -> u8 {
    ((at + 7 * rank) % 31) as u8
}

/// One rank's buffers for one operation.
pub struct Workload {
    comm: AnyCommunicator,
    timed: Timed,
    /// Each call's output and input. An operation in place has an empty input.
    buffers: Vec<(Tensor, Tensor)>,
    fresh: Tensor,
    expected: Tensor,
    rewrite: fn(&mut Tensor, &Tensor) -> Result<()>,
    equal: fn(&Tensor, &Tensor) -> Result<bool>,
}

impl Workload {
    /// Buffers on the communicator's device. `dtype` is a float, or i32.
    pub fn new(comm: &AnyCommunicator, timed: Timed, dtype: DType, bytes: usize) -> Result<Self> {
        match dtype {
            DType::F16 => Self::of(comm, timed, bytes, |n| f16::from_f32(n as f32)),
            DType::BF16 => Self::of(comm, timed, bytes, |n| bf16::from_f32(n as f32)),
            DType::F32 => Self::of(comm, timed, bytes, |n| n as f32),
            DType::F64 => Self::of(comm, timed, bytes, f64::from),
            DType::I32 => Self::of(comm, timed, bytes, |n| n),
            other => panic!("there is no benchmark for {other}"),
        }
    }

    fn of<T: Element>(
        comm: &AnyCommunicator,
        timed: Timed,
        bytes: usize,
        from: fn(i32) -> T,
    ) -> Result<Self> {
        let (rank, size, count) = (comm.rank(), comm.size(), bytes / size_of::<T>());
        let part = count.div_ceil(size);
        let tensor = |len: usize, each: &dyn Fn(usize) -> i32| {
            Tensor::from_vec((0..len).map(|at| from(each(at))).collect(), &[len])
        };
        let of = |rank| move |at| i32::from(value(rank, at));
        let sum = |at| (0..size).map(|rank| of(rank)(at)).sum();
        let (given, expected) = match timed {
            Timed::AllReduce | Timed::StartWait | Timed::LateWait => (count, tensor(count, &sum)?),
            Timed::ReduceScatter => (part * size, tensor(part, &|at| sum(rank * part + at))?),
            Timed::AllGather => (part, tensor(part * size, &|at| of(at / part)(at % part))?),
            Timed::SendRecv => (count, tensor(count, &of((rank + size - 1) % size))?),
            Timed::Broadcast => (count, tensor(count, &of(0))?),
        };
        let apart = matches!(timed, Timed::ReduceScatter | Timed::AllGather | Timed::SendRecv);
        let zeros = |shape: &[usize]| Tensor::zeros(T::DTYPE, shape)?.to_device(comm.device());
        let pair = |_| Ok((zeros(expected.shape())?, zeros(&[if apart { given } else { 0 }])?));
        Ok(Self {
            comm: comm.clone(),
            timed,
            buffers: (0..batch_for(bytes)).map(pair).collect::<Result<_>>()?,
            fresh: tensor(given, &of(rank))?,
            expected,
            rewrite: |to, from| match to.device() {
                Device::Cpu => {
                    to.as_mut_slice::<T>()?.copy_from_slice(from.as_slice()?);
                    Ok(())
                }
                device => from.to_device(device).map(|copy| *to = copy),
            },
            equal: |got, expected| match got.device() {
                Device::Cpu => Ok(got.as_slice::<T>()? == expected.as_slice::<T>()?),
                _ => Ok(got.to_vec::<T>()? == expected.as_slice::<T>()?),
            },
        })
    }

    /// The same, on buffers from `alloc`.
    pub fn shared(mut self) -> Result<Self> {
        for tensor in self.buffers.iter_mut().flat_map(|(out, input)| [out, input]) {
            *tensor = self.comm.alloc(tensor.dtype(), tensor.shape())?;
        }
        Ok(self)
    }

    /// How many calls a sample can have.
    pub fn batch(&self) -> usize {
        self.buffers.len()
    }

    /// This rank's time for `calls` calls, at most a [batch](Self::batch).
    pub fn sample(&mut self, calls: usize) -> Result<Duration> {
        self.sample_as(self.timed, calls)
    }

    /// As [`sample`](Self::sample), for another form of the same operation.
    pub fn sample_as(&mut self, timed: Timed, calls: usize) -> Result<Duration> {
        let Self { comm, buffers, fresh, rewrite, .. } = self;
        for (out, input) in &mut buffers[..calls] {
            rewrite(if input.shape() == [0] { out } else { input }, fresh)?;
        }
        let (rank, size) = (comm.rank(), comm.size());
        let (src, dst) = ((rank + size - 1) % size, (rank + 1) % size);
        comm.barrier()?;
        let mut start = Instant::now();
        for (out, input) in &mut buffers[..calls] {
            match timed {
                Timed::AllReduce => comm.all_reduce(out, ReduceOp::Sum)?,
                Timed::ReduceScatter => comm.reduce_scatter_base(out, input, ReduceOp::Sum)?,
                Timed::AllGather => comm.all_gather_base(out, input)?,
                Timed::SendRecv => comm.send_recv(out, src, input, dst)?,
                Timed::Broadcast => comm.broadcast(out, 0)?,
                Timed::StartWait | Timed::LateWait => {
                    let work =
                        comm.start_all_reduce(std::mem::replace(out, input.clone()), ReduceOp::Sum);
                    if timed == Timed::LateWait {
                        std::thread::sleep(Timed::AWAY);
                        start = Instant::now();
                    }
                    *out = work.wait()?;
                }
            }
        }
        if comm.device() != Device::Cpu {
            comm.synchronize()?;
        }
        Ok(start.elapsed())
    }

    /// Panics unless the first `calls` results of the last sample are right.
    pub fn check(&self, calls: usize) -> Result<()> {
        for (out, _) in &self.buffers[..calls] {
            assert!((self.equal)(out, &self.expected)?, "{} gave a wrong result", self.timed);
        }
        Ok(())
    }
}
