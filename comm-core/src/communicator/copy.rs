//! Looks at, copies and adds any buffers, for what `comm-api` builds out of calls.

use super::{AnyCommunicator, Sealed};
use crate::base::{DType, Device, Error, ReduceOp, Result, Settings};
use crate::buffer::{Buffer, BufferMut, Layout, Placement, Tensor, element_count};
use crate::gpu::Rows;
use crate::kernel::{Operand, Reducer, Reduction};
use crate::wait::Wait;

/// What a buffer holds, and where.
#[derive(Clone, Debug)]
pub struct Contents {
    /// The dtype, count and shape.
    pub layout: Layout<'static>,
    device: Device,
}

impl Contents {
    /// Those of `buffer`.
    pub fn of(buffer: &(impl Buffer + ?Sized)) -> Result<Self> {
        let input = buffer.lend()?;
        let device = input.on_device().map_or(Device::Cpu, |buffer| buffer.gpu().device());
        Ok(Self { layout: input.layout.to_static(), device })
    }

    /// Those of a tensor with this dtype and shape. Fails if there can be none.
    pub fn new(dtype: DType, shape: &[usize], device: Device) -> Result<Self> {
        let dtype = crate::base::ElementType::named(dtype)?;
        let count = element_count(dtype, shape)?;
        Ok(Self { layout: Layout { dtype, count, shape: Some(shape.to_vec().into()) }, device })
    }

    /// A tensor with this dtype and device, for the caller to overwrite.
    pub fn allocate(&self, shape: &[usize]) -> Result<Tensor> {
        element_count(self.layout.dtype, shape)?;
        match self.device {
            Device::Cuda(ordinal) => Placement::Ordinal(ordinal).allocate(self.layout.dtype, shape),
            Device::Cpu => Tensor::zeroed(self.layout.dtype, shape),
        }
    }
}

/// Consecutive elements for [`copy_runs`] to move.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    /// The index of the first in the output.
    pub to: usize,
    /// The index of the first in the input.
    pub from: usize,
    /// How many there are.
    pub count: usize,
}

/// Copies `runs` of `input` into `out`, both seen as flat. On an error `out` is unchanged. On a
/// GPU, the copy has the stream and the deadline of `comm`.
pub fn copy_runs(
    comm: Option<&AnyCommunicator>,
    out: &mut (impl BufferMut + ?Sized),
    input: &(impl Buffer + ?Sized),
    runs: &[Run],
) -> Result<()> {
    let (mut out, input) = (out.lend_mut()?, input.lend()?);
    check_runs(&out.layout, &input.layout, runs)?;
    let size = input.layout.dtype.size();
    let row = |start, count| Rows { start: start * size, pitch: 0, len: count * size, count: 1 };
    let rows: Vec<_> =
        runs.iter().map(|run| (row(run.to, run.count), row(run.from, run.count))).collect();
    let (mut target, source, handle) =
        (out.memory.bytes(), input.memory.bytes(), comm.map(Sealed::handle));
    let wait = match handle {
        Some(handle) => handle.shared.wait(&"a copy", &handle.options),
        None => Wait::new(&"a copy", 0, &Settings::default()),
    };
    let given = handle.and_then(|handle| handle.options.stream.as_ref());
    target.copy_rows(source, &rows, given, &wait).map(drop)
}

/// Adds all of `input` to the elements of `sums` from `at`, on the host wherever they are.
pub fn add_at(
    comm: &AnyCommunicator,
    sums: &mut Tensor,
    at: usize,
    input: &(impl Buffer + ?Sized),
) -> Result<()> {
    let terms = input.lend()?;
    let (dtype, count, comm) = (terms.layout.dtype, terms.layout.count, Some(comm));
    let run = Run { to: at, from: 0, count };
    check_runs(&sums.layout(), &terms.layout, &[run])?;
    let sum = Reduction::new(dtype, ReduceOp::Sum, 2)?;
    let add = |sums: &mut [u8], terms: &[u8]| {
        let operands = [Operand::Output, Operand::Bytes(terms)];
        Reducer::default().fold(sum, &mut sums[..terms.len()], None, operands);
    };
    if let (Some(sums), Some(terms)) = (sums.plain_bytes_mut(), terms.memory.bytes().host()) {
        add(&mut sums[at * dtype.size()..], terms);
        return Ok(());
    }
    let mut both = Tensor::zeroed(dtype, &[2, count])?;
    copy_runs(comm, &mut both, sums, &[Run { to: 0, from: at, count }])?;
    copy_runs(comm, &mut both, input, &[Run { to: count, ..run }])?;
    if let Some(bytes) = both.lend_mut()?.memory.bytes().host() {
        let (sums, terms) = bytes.split_at_mut(bytes.len() / 2);
        add(sums, terms);
    }
    copy_runs(comm, sums, &both, &[run])
}

fn check_runs(out: &Layout<'_>, input: &Layout<'_>, runs: &[Run]) -> Result<()> {
    let fits =
        |start: usize, count, whole| start.checked_add(count).is_some_and(|end| end <= whole);
    let inside =
        |run: &Run| fits(run.to, run.count, out.count) && fits(run.from, run.count, input.count);
    if out.dtype == input.dtype && runs.iter().all(inside) {
        return Ok(());
    }
    Err(Error::invalid(format!("a copy from {input} does not fit {out}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_copied_only_if_all_fit() {
        let (mut out, input) = ([0i16; 4], [1i16, 2, 3]);
        let good = Run { to: 2, from: 1, count: 2 };
        for bad in
            [Run { to: 3, ..good }, Run { from: 2, ..good }, Run { count: usize::MAX, ..good }]
        {
            assert!(copy_runs(None, &mut out, &input, &[good, bad]).is_err());
        }
        assert!(copy_runs(None, &mut out, &[1u8; 8], &[good]).is_err());
        assert_eq!(out, [0; 4]);
        copy_runs(None, &mut out, &input, &[good]).unwrap();
        assert_eq!(out, [0, 0, 2, 3]);
    }
}
