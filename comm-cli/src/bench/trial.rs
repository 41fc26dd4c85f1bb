//! Times one operation at one size, and checks its result on every rank.

use std::time::Instant;

use anyhow::Result;
use comm_api::Device;
use comm_api::prelude::*;

use super::operation::Operation;
use super::shape::Shape;
use super::values::{Value, Values};

pub struct Trial<'a> {
    pub comm: &'a AnyCommunicator,
    pub device: Device,
    pub op: Operation,
    pub shape: &'a Shape,
    pub iters: u32,
    pub seed: u64,
}

/// The same on every rank, but for `fault`.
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
    /// What is wrong on this rank.
    #[serde(skip)]
    pub fault: Option<String>,
}

impl Trial<'_> {
    pub fn run<T: Value>(self) -> Result<Measurement> {
        let Self { comm, op, iters, .. } = self;
        // Checked calls come before and after the timed ones, with different values, so that
        // whatever the timed calls leave behind in the library cannot pass for a right result.
        let (mut out, input, before) = self.checked_call::<T>(self.seed)?;
        let repeat = |times| {
            (0..times).try_for_each(|_| op.call(comm, &mut out, &input))?;
            comm.synchronize()
        };
        let seconds = time(comm, iters, repeat)?;
        drop((out, input));
        let (.., after) = self.checked_call::<T>(self.seed + 1)?;

        let fault = before.or(after);
        let mut right = vec![false; comm.size()];
        comm.all_gather_base(&mut right, &[fault.is_none()])?;
        let bytes = self.shape.count() * T::DTYPE.size();
        let algbw_gb_s = bytes as f64 / seconds / 1e9;
        Ok(Measurement {
            op,
            shape: self.shape.dims().to_vec(),
            bytes,
            iters,
            time_us: seconds * 1e6,
            algbw_gb_s,
            busbw_gb_s: algbw_gb_s * op.bus_factor(comm.size()),
            // Our own verdict does not rely on the library under test.
            wrong_ranks: (0..comm.size())
                .filter(|&rank| !right[rank] || (rank == comm.rank() && fault.is_some()))
                .collect(),
            fault,
        })
    }

    /// Calls the operation on fresh buffers. Returns them, and what is wrong with the output.
    fn checked_call<T: Value>(&self, seed: u64) -> Result<(Tensor, Tensor, Option<String>)> {
        let Self { comm, op, device, .. } = *self;
        let plan = op.plan(self.shape.count(), comm.rank(), comm.size());
        let summed =
            matches!(op, Operation::AllReduce | Operation::Reduce | Operation::ReduceScatter);
        let values = Values { seed, ranks: comm.size(), summed };
        let place = |tensor: Tensor| tensor.into_device(device);
        let input = place(values.tensor::<T>(&plan.input)?)?;
        let mut out = place(match &plan.in_place {
            Some(runs) => values.tensor::<T>(runs)?,
            None => Values { seed: !seed, ..values }.tensor::<T>(&plan.expected)?,
        })?;
        op.call(comm, &mut out, &input)?;
        comm.synchronize()?;
        let copy = (device != Device::Cpu).then(|| out.to_device(Device::Cpu)).transpose()?;
        let wrong =
            values.first_wrong(copy.as_ref().unwrap_or(&out).as_slice::<T>()?, &plan.expected);
        Ok((out, input, wrong))
    }
}

/// The slowest rank's mean seconds a call, after a warm-up.
fn time(
    comm: &AnyCommunicator,
    iters: u32,
    mut repeat: impl FnMut(u32) -> comm_api::Result<()>,
) -> Result<f64> {
    repeat(iters.div_ceil(10))?;
    comm.barrier()?;
    let start = Instant::now();
    repeat(iters)?;
    let mut seconds = start.elapsed().as_secs_f64() / f64::from(iters);
    comm.all_reduce(&mut seconds, ReduceOp::Max)?;
    Ok(seconds)
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;
    use crate::bench::values::dispatch;

    fn wrong_ranks(
        ranks: usize,
        dtype: DType,
        op: Operation,
        seed: fn(usize) -> u64,
    ) -> Vec<Vec<usize>> {
        let shape = &Shape::flat(ranks * 67);
        let trial = |comm: AnyCommunicator| {
            let trial = Trial {
                comm: &comm,
                device: Device::Cpu,
                op,
                shape,
                iters: 1,
                seed: seed(comm.rank()),
            };
            dispatch(dtype, trial).map(|measured| measured.wrong_ranks)
        };
        comm_api::launch(ranks, trial).unwrap()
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
