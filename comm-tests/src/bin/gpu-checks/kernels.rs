//! The library's own kernels: their bits beside the CPU's, their bandwidth, and that they spare the host.

use std::time::Instant;

use comm_api::compose::{BufferInfo, CopyRange, add_into, convert_range, copy_ranges};
use comm_api::parallel::{GradientBuckets, Parameter};
use comm_api::prelude::*;
use comm_api::{Device, bf16, f16};
use comm_core::kernel::Reduction;
use comm_tests::harness::simulator::count;
use comm_tests::{Array, Values};

use crate::{Check, Rank, Result};

pub const CHECKS: &[Check] = &[
    ("reproducible-bits", reproducible_bits),
    ("conversions", conversions),
    ("long-averages", long_averages),
    ("kernel-bandwidth", bandwidth),
];

pub const SIMULATED: &[Check] = &[
    ("host-copies", host_copies),
    ("reproducible-host-copies", reproducible_host_copies),
    ("averages-on-nccl", averages_on_nccl),
];

/// A reduction of `data`, which it replaces with this rank's result.
type Form = fn(&AnyCommunicator, &mut Tensor, ReduceOp) -> comm_api::Result<()>;

const FORMS: [(&str, Form); 5] = [
    ("all_reduce", |comm, data, op| comm.all_reduce(data, op)),
    ("reduce", |comm, data, op| comm.reduce(data, op, comm.size() - 1)),
    ("reduce_scatter_split", reduce_scatter_unevenly),
    ("scan", |comm, data, op| comm.scan(data, op)),
    ("exclusive_scan", |comm, data, op| comm.exclusive_scan(data, op)),
];

fn reduce_scatter_unevenly(
    comm: &AnyCommunicator,
    data: &mut Tensor,
    op: ReduceOp,
) -> comm_api::Result<()> {
    let shares = comm_api::parallel::shares(comm, data.shape()[0]);
    let sizes: Vec<usize> = shares.iter().map(|share| share.len()).collect();
    *data = comm.reduce_scatter_split(data, 0, &sizes, op)?;
    Ok(())
}

fn input(rank: &Rank, values: Values, dtype: DType, len: usize) -> Array {
    values.generate(dtype, &[len], rank.size, rank.index as u64)
}

/// Fails unless `form` gives the same bits on the GPU as it does on the host.
fn compare(rank: &Rank, form: (&str, Form), given: &Array, op: ReduceOp) -> Result {
    let (name, reduce) = form;
    let mut on_host = given.to_tensor(Device::Cpu)?;
    let mut on_gpu = given.to_tensor(rank.device())?;
    reduce(&rank.comm, &mut on_host, op)?;
    reduce(&rank.comm, &mut on_gpu, op)?;
    if Array::from_tensor(&on_gpu)? != Array::from_tensor(&on_host)? {
        let (dtype, count) = (on_host.dtype(), given.count());
        return Err(format!("{name} of {count} {dtype} with {op} differs from the CPU's").into());
    }
    Ok(())
}

/// Every form, dtype and operator in reproducible mode, and then lengths that are cut into slices.
fn reproducible_bits(rank: &Rank) -> Result {
    for &dtype in DType::ALL {
        let kinds = [Values::Bits, Values::Cancelling, Values::Special, Values::Factors];
        let given = Array::concat(&kinds.map(|values| input(rank, values, dtype, 131)), 0);
        for &op in ReduceOp::ALL.iter().filter(|&&op| Reduction::new(dtype, op, rank.size).is_ok())
        {
            for form in FORMS {
                compare(rank, form, &given, op)?;
            }
        }
    }
    // Small chunks make a short buffer take several windows.
    let len = if std::env::var_os("COMM_CHUNK_BYTES").is_some() { 1_003 } else { 600_003 };
    for (dtype, op) in [(DType::BF16, ReduceOp::Avg), (DType::F32, ReduceOp::Sum)] {
        let given = input(rank, Values::Cancelling, dtype, len);
        for form in FORMS {
            compare(rank, form, &given, op)?;
        }
    }
    Ok(())
}

/// `input` as `dtype`, converted on `device` to an offset that is not aligned for a pack.
fn converted(rank: &Rank, input: &Array, dtype: DType, device: Device) -> Result<Array> {
    let count = input.count();
    let mut out = Tensor::zeros(dtype, &[count + 1])?.to_device(device)?;
    let range = CopyRange { to: 1, from: 0, count };
    convert_range(&rank.comm, &mut out, &input.to_tensor(device)?, range)?;
    Ok(Array::from_tensor(&out)?)
}

/// Every 16-bit float is widened, and the f32s at and around each tie between two of them are narrowed.
fn conversions(rank: &Rank) -> Result {
    for (narrow, dropped_bits) in [(DType::F16, 13), (DType::BF16, 16)] {
        let all = Array::from_bits(narrow, &[1 << 16], 0..1 << 16);
        let wide = converted(rank, &all, DType::F32, Device::Cpu)?;
        assert!(converted(rank, &all, DType::F32, rank.device())? == wide, "{narrow} to f32");

        let tie = 1 << (dropped_bits - 1);
        let ties = (0..wide.count())
            .flat_map(|at| [0, tie - 1, tie, tie + 1].map(|by| wide.bits(at) + by));
        let ties = Array::from_bits(DType::F32, &[4 * wide.count()], ties);
        let given = Array::concat(&[ties, input(rank, Values::Bits, DType::F32, 1 << 16)], 0);
        let expected = converted(rank, &given, narrow, Device::Cpu)?;
        assert!(converted(rank, &given, narrow, rank.device())? == expected, "f32 to {narrow}");
    }
    Ok(())
}

/// Averages that are long enough for a switch. Their f16 sum would overflow.
fn long_averages(rank: &Rank) -> Result {
    let len = rank.size << 19;
    let value = |rank: usize, at: usize| (60_000 - 1_000 * rank - 32 * (at % 7)) as f32;
    let check = |got: &Tensor, start: usize| -> Result {
        let mut wide = got.to_device(Device::Cpu)?;
        if got.dtype() != DType::F32 {
            wide = Tensor::zeros(DType::F32, got.shape())?;
            convert_range(
                &rank.comm,
                &mut wide,
                got,
                CopyRange { to: 0, from: 0, count: got.shape()[0] },
            )?;
        }
        // Each input and each step may round by one part in this many.
        let precision = match got.dtype() {
            DType::BF16 => 256.0,
            DType::F16 => 2048.0,
            _ => 16_777_216.0,
        };
        for (at, &got) in wide.as_slice::<f32>()?.iter().enumerate() {
            let mean =
                (0..rank.size).map(|rank| value(rank, start + at)).sum::<f32>() / rank.size as f32;
            assert!(
                (got - mean).abs() <= mean * (rank.size + 2) as f32 / precision,
                "{got} for {mean}"
            );
        }
        Ok(())
    };
    let own: Vec<f32> = (0..len).map(|at| value(rank.index, at)).collect();
    for given in [
        Tensor::from_vec(own.iter().copied().map(f16::from_f32).collect(), &[len])?,
        Tensor::from_vec(own.iter().copied().map(bf16::from_f32).collect(), &[len])?,
        Tensor::from_vec(own.clone(), &[len])?,
    ] {
        let mut data = given.to_device(rank.device())?;
        let info = BufferInfo::of(&data)?;
        let mut part = info.allocate(&[len / rank.size])?;
        let mut out = info.allocate(&[len])?;
        rank.comm.reduce_scatter_base(&mut part, &data, ReduceOp::Avg)?;
        rank.comm.all_reduce_into(&mut out, &data, ReduceOp::Avg)?;
        assert!(Array::from_tensor(&data)? == Array::from_tensor(&given)?, "an input has changed");
        rank.comm.all_reduce(&mut data, ReduceOp::Avg)?;
        check(&part, rank.index * len / rank.size)?;
        check(&out, 0)?;
        check(&data, 0)?;
    }
    Ok(())
}

fn averages_on_nccl(rank: &Rank) -> Result {
    long_averages(rank)?;
    println!("NCCL made {} averages.", count("averages"));
    Ok(())
}

/// Prints each kernel's bytes read and written in a second, beside those of a copy within the GPU.
fn bandwidth(rank: &Rank) -> Result {
    const CALLS: usize = 10;
    let is_simulated = rank.context()?.name()?.contains("Simulated");
    let bytes: usize = if is_simulated { 1 << 20 } else { 256 << 20 };
    let stream = rank.context()?.default_stream();
    let rate = |touched: usize, call: &mut dyn FnMut() -> comm_api::Result<()>| -> Result<f64> {
        call()?;
        stream.synchronize()?;
        let start = Instant::now();
        for _ in 0..CALLS {
            call()?;
        }
        stream.synchronize()?;
        Ok((CALLS * touched) as f64 / start.elapsed().as_secs_f64() / 1e9)
    };
    let zeros = |dtype, count| Tensor::zeros(dtype, &[count])?.to_device(rank.device());

    let floats = CopyRange { to: 0, from: 0, count: bytes / 4 };
    let mut wide = zeros(DType::F32, floats.count)?;
    let source = zeros(DType::F32, floats.count)?;
    let mut narrow = zeros(DType::BF16, floats.count)?;
    let copy = rate(2 * bytes, &mut || copy_ranges(None, &mut wide, &source, &[floats]))?;
    let mut rates = vec![
        (
            "widen".to_owned(),
            rate(bytes * 3 / 2, &mut || convert_range(&rank.comm, &mut wide, &narrow, floats))?,
        ),
        (
            "narrow".to_owned(),
            rate(bytes * 3 / 2, &mut || convert_range(&rank.comm, &mut narrow, &wide, floats))?,
        ),
    ];
    for dtype in
        [DType::F32, DType::F64, DType::BF16, DType::F16, DType::F8E4M3, DType::I16, DType::U8]
    {
        let mut sums = zeros(dtype, bytes / dtype.size())?;
        let terms = zeros(dtype, bytes / dtype.size())?;
        rates.push((
            format!("add {dtype}"),
            rate(3 * bytes, &mut || add_into(&rank.comm, &mut sums, 0, &terms))?,
        ));
    }
    let shares: Vec<_> =
        rates.iter().map(|(name, rate)| format!("{name} {:.0}%", 100.0 * rate / copy)).collect();
    println!("figure: a device copy moves {copy:.0} GB/s; of that, {}", shares.join(", "));
    Ok(())
}

/// Runs `calls`, and prints whether they copied anything between the GPU and the host.
fn report<T>(rank: &Rank, what: &str, calls: impl FnOnce() -> comm_api::Result<T>) -> Result<T> {
    let copies = || count("cuMemcpyDtoHAsync_v2") + count("cuMemcpyHtoDAsync_v2");
    let before = copies();
    let value = calls()?;
    rank.comm.synchronize()?;
    let route = if copies() == before { "on the GPU" } else { "staged" };
    println!("rank {}: {what} is {route}.", rank.index);
    Ok(value)
}

/// Reports on each form of a reduction, and compares its result with the CPU's.
fn report_forms(rank: &Rank, dtype: DType, op: ReduceOp, forms: &[(&str, Form)]) -> Result {
    let given = input(rank, Values::Factors, dtype, 100);
    for (name, reduce) in forms {
        let mut on_host = given.to_tensor(Device::Cpu)?;
        let mut on_gpu = given.to_tensor(rank.device())?;
        reduce(&rank.comm, &mut on_host, op)?;
        report(rank, &format!("{name} of {dtype} with {op}"), || {
            reduce(&rank.comm, &mut on_gpu, op)
        })?;
        assert!(Array::from_tensor(&on_gpu)? == Array::from_tensor(&on_host)?, "{name} of {dtype}");
    }
    Ok(())
}

fn host_copies(rank: &Rank) -> Result {
    for (dtype, op) in [
        (DType::Bool, ReduceOp::BitXor),
        (DType::I16, ReduceOp::Sum),
        (DType::U16, ReduceOp::Max),
        (DType::F8E4M3, ReduceOp::Avg),
        (DType::F8E5M2, ReduceOp::Min),
        (DType::I64, ReduceOp::BitAnd),
        (DType::ComplexF32, ReduceOp::Prod),
    ] {
        report_forms(rank, dtype, op, &FORMS)?;
    }
    report_forms(rank, DType::F32, ReduceOp::Sum, &FORMS[3..])?;
    report_forms(rank, DType::Bool, ReduceOp::Max, &FORMS[..1])?;

    let weight =
        Parameter::new("w", DType::BF16, &[1]).average_in(DType::F32).device(rank.device());
    let mut buckets = GradientBuckets::new(&rank.comm, &[weight], 1024)?;
    let gradient =
        |value| Tensor::from_vec(vec![bf16::from_f32(value)], &[1])?.to_device(rank.device());
    let (large, small, mut average) = (gradient(256.0)?, gradient(1.0)?, gradient(0.0)?);
    report(rank, "accumulating gradients in f32", || {
        buckets.accumulate("w", &large)?;
        buckets.accumulate("w", &small)?;
        buckets.push("w", &small)?;
        buckets.finish()?;
        buckets.read("w", &mut average)
    })?;
    // In bf16, each 1 would be lost.
    assert_eq!(average.to_vec::<bf16>()?, [bf16::from_f32(258.0)]);
    Ok(())
}

fn reproducible_host_copies(rank: &Rank) -> Result {
    report_forms(rank, DType::F32, ReduceOp::Sum, &FORMS)?;
    report_forms(rank, DType::BF16, ReduceOp::Avg, &FORMS)
}
