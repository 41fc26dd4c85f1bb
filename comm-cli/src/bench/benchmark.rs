//! Times one operation at one size, and checks its result on every rank.

use std::time::Instant;

use anyhow::{Result, bail};
use comm_api::prelude::*;
use comm_api::{Complex, Device, F8E4M3, F8E5M2, bf16, f16};

use super::operation::Operation;
use super::shape::Shape;
use super::values::{Value, Values};

pub struct Benchmark<'a> {
    pub comm: &'a AnyCommunicator,
    pub device: Device,
    pub op: Operation,
    pub shape: &'a Shape,
    pub warmup: u32,
    pub iters: u32,
    pub seed: u64,
}

/// One row's result. It is the same on every rank, except for `wrong_element`.
#[derive(serde::Serialize)]
pub struct Measurement {
    pub op: Operation,
    pub shape: Vec<usize>,
    pub bytes: usize,
    pub iters: u32,
    /// The mean time of a call on the slowest rank.
    pub time_us: f64,
    pub algbw_gb_s: f64,
    pub busbw_gb_s: f64,
    pub wrong_ranks: Vec<usize>,
    /// The first wrong element on this rank.
    #[serde(skip)]
    pub wrong_element: Option<String>,
}

/// The buffers of a call whose result has been checked.
struct CheckedCall {
    out: Tensor,
    input: Tensor,
    /// Describes the first wrong element of `out`, if there is one.
    wrong_element: Option<String>,
}

impl Benchmark<'_> {
    /// Runs the benchmark on elements of `dtype`.
    pub fn run(self, dtype: DType) -> Result<Measurement> {
        match dtype {
            DType::F16 => self.run_on::<f16>(),
            DType::BF16 => self.run_on::<bf16>(),
            DType::F32 => self.run_on::<f32>(),
            DType::F64 => self.run_on::<f64>(),
            DType::I8 => self.run_on::<i8>(),
            DType::I16 => self.run_on::<i16>(),
            DType::I32 => self.run_on::<i32>(),
            DType::I64 => self.run_on::<i64>(),
            DType::U8 => self.run_on::<u8>(),
            DType::U16 => self.run_on::<u16>(),
            DType::U32 => self.run_on::<u32>(),
            DType::U64 => self.run_on::<u64>(),
            DType::Bool => self.run_on::<bool>(),
            DType::F8E4M3 => self.run_on::<F8E4M3>(),
            DType::F8E5M2 => self.run_on::<F8E5M2>(),
            DType::ComplexF32 => self.run_on::<Complex<f32>>(),
            DType::ComplexF64 => self.run_on::<Complex<f64>>(),
            _ => bail!("{dtype} cannot be benchmarked"),
        }
    }

    /// Checks one call, times `iters` calls after a warm-up, and checks one more call. The ranks
    /// then share the slowest rank's time, and which ranks got a wrong result.
    fn run_on<T: Value>(self) -> Result<Measurement> {
        let Self { comm, op, iters, .. } = self;
        // One checked call comes before the timed calls, and one after. The two use different
        // values, so that stale data in the library's buffers cannot pass for a right result.
        let CheckedCall { mut out, input, wrong_element: wrong_before } =
            self.checked_call::<T>(self.seed)?;
        let mut repeat = |times| {
            for _ in 0..times {
                op.call(comm, &mut out, &input)?;
            }
            comm.synchronize()
        };
        repeat(self.warmup)?;
        comm.barrier()?;
        let start = Instant::now();
        repeat(iters)?;
        let mut seconds = start.elapsed().as_secs_f64() / f64::from(iters);
        comm.all_reduce(&mut seconds, ReduceOp::Max)?;
        drop((out, input));
        let wrong_after = self.checked_call::<T>(self.seed + 1)?.wrong_element;
        let wrong_element = wrong_before.or(wrong_after);
        let mut is_right = vec![false; comm.size()];
        comm.all_gather_base(&mut is_right, &[wrong_element.is_none()])?;
        // The all-gather is itself being tested, so do not rely on it to report this rank's own
        // wrong result.
        if wrong_element.is_some() {
            is_right[comm.rank()] = false;
        }
        let wrong_ranks = (0..comm.size()).filter(|&rank| !is_right[rank]).collect();

        let bytes = self.shape.count * T::DTYPE.size();
        let algbw_gb_s = bytes as f64 / seconds / 1e9;
        Ok(Measurement {
            op,
            shape: self.shape.dims.clone(),
            bytes,
            iters,
            time_us: seconds * 1e6,
            algbw_gb_s,
            busbw_gb_s: algbw_gb_s * op.bus_factor(comm.size()),
            wrong_ranks,
            wrong_element,
        })
    }

    /// Calls the operation once on fresh buffers, and checks its output.
    fn checked_call<T: Value>(&self, seed: u64) -> Result<CheckedCall> {
        let Self { comm, op, device, .. } = *self;
        let contents = op.contents(self.shape.count, comm.rank(), comm.size());
        let summed =
            matches!(op, Operation::AllReduce | Operation::Reduce | Operation::ReduceScatter);
        let values = Values { seed, ranks: comm.size(), summed };
        let input = values.tensor::<T>(&contents.input, device)?;
        let mut out = match &contents.in_place {
            Some(segments) => values.tensor::<T>(segments, device)?,
            // The output starts with other values than the expected ones, so that an element which
            // the call leaves alone is found wrong.
            None => Values { seed: !seed, ..values }.tensor::<T>(&contents.expected, device)?,
        };
        op.call(comm, &mut out, &input)?;
        comm.synchronize()?;
        let on_host = if device == Device::Cpu { &out } else { &out.to_device(Device::Cpu)? };
        let wrong_element = values.first_wrong(on_host.as_slice::<T>()?, &contents.expected);
        Ok(CheckedCall { out, input, wrong_element })
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    fn wrong_ranks(
        ranks: usize,
        dtype: DType,
        op: Operation,
        seed: fn(usize) -> u64,
    ) -> Vec<Vec<usize>> {
        let shape = &Shape::flat(ranks * 67);
        let benchmark = |comm: AnyCommunicator| {
            let benchmark = Benchmark {
                comm: &comm,
                device: Device::Cpu,
                op,
                shape,
                warmup: 1,
                iters: 1,
                seed: seed(comm.rank()),
            };
            benchmark.run(dtype).map(|measured| measured.wrong_ranks)
        };
        comm_api::launch(ranks, benchmark).unwrap()
    }

    #[test]
    fn sums_are_exact_in_every_dtype_with_more_ranks_than_addends() {
        for &dtype in DType::ALL {
            assert_eq!(
                wrong_ranks(9, dtype, Operation::AllReduce, |_| 0).concat(),
                [0usize; 0],
                "{dtype}"
            );
        }
    }

    #[test]
    fn every_rank_learns_when_one_has_sent_other_values() {
        for &op in Operation::value_variants() {
            let reports = wrong_ranks(3, DType::F32, op, |rank| if rank == 1 { 100 } else { 0 });
            assert!(!reports[0].is_empty() && reports.iter().all(|it| *it == reports[0]), "{op:?}");
        }
    }
}
