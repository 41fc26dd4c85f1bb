//! Writes the inputs and results of reductions to the folder `GPU_CHECK_CASES`, for `oracles/compare_torch.py`
//! to repeat through torch.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;

use comm_api::prelude::*;
use comm_api::{View, ViewMut};
use cudarc::driver::{DevicePtr, DevicePtrMut};

use crate::{Check, Rank, Result};

pub const CHECKS: &[Check] = &[("cases-for-torch", write_cases)];

/// Each with the bits of its fraction, if it is a float.
const DTYPES: [(DType, Option<usize>); 8] = [
    (DType::F16, Some(10)),
    (DType::BF16, Some(7)),
    (DType::F32, Some(23)),
    (DType::F64, Some(52)),
    (DType::I8, None),
    (DType::U8, None),
    (DType::I32, None),
    (DType::I64, None),
];

/// The elements in each rank's part, for NCCL's short algorithms and for its long ones.
const PARTS: [usize; 2] = [3, 40_001];

/// Any bits, but a float's magnitude is from 1/8 to 32, so that sums round and products stay finite.
fn elements(size: usize, fraction: Option<usize>, count: usize, rank: usize) -> Vec<u8> {
    let element = |index: usize| {
        let bits = BuildHasherDefault::<DefaultHasher>::new().hash_one((rank, index));
        let Some(fraction) = fraction else { return bits };
        let sign = 8 * size - 1;
        let exponent = (1 << (sign - fraction - 1)) - 4 + (bits >> 56) % 8;
        bits & (1 << sign | ((1 << fraction) - 1)) | exponent << fraction
    };
    (0..count).flat_map(|index| element(index).to_le_bytes().into_iter().take(size)).collect()
}

fn write_cases(rank: &Rank) -> Result {
    use ReduceOp::*;
    let folder = PathBuf::from(std::env::var("GPU_CHECK_CASES")?).join(rank.index.to_string());
    std::fs::create_dir_all(&folder)?;
    let (comm, stream) = (&rank.comm, rank.context()?.default_stream());
    for ((dtype, fraction), part) in DTYPES.into_iter().flat_map(|it| PARTS.map(|part| (it, part)))
    {
        let count = part * rank.size;
        let input = elements(dtype.size(), fraction, count, rank.index);
        std::fs::write(folder.join(format!("{dtype}-{count}.input")), &input)?;
        let ops = [Sum, Prod, Min, Max].into_iter().chain(fraction.map(|_| Avg));
        let cases =
            ops.flat_map(|op| ["all_reduce", "reduce", "reduce_scatter"].map(|it| (it, op)));
        for (operation, op) in cases {
            let len = if operation == "reduce_scatter" { part } else { count };
            let whole = stream.clone_htod(&input)?;
            let mut out = stream.clone_htod(&input[..len * dtype.size()])?;
            let (from, to) = (whole.device_ptr(&stream).0, out.device_ptr_mut(&stream).0);
            // SAFETY: the slices have these elements, and are next used and freed on the default stream.
            let (from, mut to) = unsafe {
                let from = View::from_raw_parts(from as *const u8, dtype, &[count], rank.device());
                (from?, ViewMut::from_raw_parts(to as *mut u8, dtype, &[len], rank.device())?)
            };
            match operation {
                "all_reduce" => comm.all_reduce(&mut to, op),
                "reduce" => comm.reduce(&mut to, op, 0),
                _ => comm.reduce_scatter_base(&mut to, &from, op),
            }?;
            comm.synchronize()?;
            let name = format!("{dtype}-{count}-{operation}-{op}.result");
            std::fs::write(folder.join(name), stream.clone_dtoh(&out)?)?;
        }
    }
    Ok(())
}
