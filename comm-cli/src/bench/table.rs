//! Runs the benchmark's rows, and shows them as a table.

use anyhow::Result;
use comm_api::Device;
use comm_api::prelude::*;
use comm_core::base::RankList;
use indicatif::{ProgressBar, ProgressStyle};

use super::trial::{Measurement, Trial};
use super::{Args, Operation, Shape, values};
use crate::output::{complain, print};

/// By default an operation is repeated until about this many bytes have passed.
const BYTES_TO_TIME: usize = 256 << 20;

/// Runs every row. Rank 0 shows the table as it grows.
pub fn measure(
    args: &Args,
    comm: &AnyCommunicator,
    device: Device,
    rows: &[(Operation, Shape)],
) -> Result<Vec<Measurement>> {
    // The bar hides itself if stderr is not a terminal, and draws only between rows.
    let bar =
        if comm.rank() == 0 { ProgressBar::new(rows.len() as u64) } else { ProgressBar::hidden() };
    bar.set_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
    let shown = comm.rank() == 0 && !args.json;
    let show = |line: String| {
        if shown { bar.suspend(|| print(line)) } else { Ok(()) }
    };

    let (backend, ranks, dtype) = (comm.backend(), comm.size(), args.dtype);
    show(format!("backend {backend}, ranks {ranks}, device {device}, dtype {dtype}\n"))?;
    show(line(
        ["op", "shape", "bytes", "iters", "time (us)", "algbw (GB/s)", "busbw (GB/s)", "check"]
            .map(Into::into),
    ))?;
    let mut results = Vec::new();
    for &(op, ref shape) in rows {
        bar.set_message(format!("{} {shape}", op.name()));
        let by_size = (BYTES_TO_TIME / (shape.count() * dtype.size()).max(1)).clamp(5, 1000);
        let iters = args.iters.unwrap_or(by_size as u32);
        let seed = 2 * results.len() as u64;
        let result = values::dispatch(dtype, Trial { comm, device, op, shape, iters, seed })?;
        if let Some(fault) = &result.fault {
            bar.suspend(|| {
                complain(format_args!("{} of {shape} on rank {}: {fault}", op.name(), comm.rank()))
            });
        }
        show(line([
            op.name(),
            shape.to_string(),
            result.bytes.to_string(),
            iters.to_string(),
            format!("{:.2}", result.time_us),
            format!("{:.3}", result.algbw_gb_s),
            format!("{:.3}", result.busbw_gb_s),
            match &result.wrong_ranks[..] {
                [] => "ok".into(),
                wrong => format!("WRONG on {}", RankList(wrong)),
            },
        ]))?;
        results.push(result);
        bar.inc(1);
    }
    bar.finish_and_clear();
    Ok(results)
}

fn line([op, shape, bytes, iters, time, algbw, busbw, check]: [String; 8]) -> String {
    format!(
        "{op:<14} {shape:>11} {bytes:>11} {iters:>6} {time:>12} {algbw:>13} {busbw:>13}  {check}"
    )
}
