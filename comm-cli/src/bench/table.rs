//! Runs the benchmark's rows, and shows them as a table.

use anyhow::Result;
use comm_api::Device;
use comm_api::prelude::*;
use comm_core::base::RankList;
use indicatif::{ProgressBar, ProgressStyle};

use super::args::Args;
use super::benchmark::{Benchmark, Measurement};
use super::operation::Operation;
use super::shape::Shape;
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

    let backend = comm.backend();
    let ranks = comm.size();
    let dtype = args.dtype;
    show(format!("backend {backend}, ranks {ranks}, device {device}, dtype {dtype}\n"))?;
    show(format!(
        "{:<14} {:>11} {:>11} {:>6} {:>12} {:>13} {:>13}  check",
        "op", "shape", "bytes", "iters", "time (us)", "algbw (GB/s)", "busbw (GB/s)"
    ))?;
    let mut results = Vec::new();
    for &(op, ref shape) in rows {
        bar.set_message(format!("{op} {shape}"));
        let bytes = shape.count * dtype.size();
        let default_iters = (BYTES_TO_TIME / bytes.max(1)).clamp(5, 1000);
        let iters = args.iters.unwrap_or(default_iters as u32);
        // Each row uses two seeds: one for the check before its timed calls, and one for after.
        let seed = 2 * results.len() as u64;
        let warmup = args.warmup_iters.unwrap_or(iters.div_ceil(10));
        let benchmark = Benchmark { comm, device, op, shape, warmup, iters, seed };
        let result = benchmark.run(dtype)?;
        if let Some(wrong) = &result.wrong_element {
            bar.suspend(|| complain(format!("{op} of {shape} on rank {}: {wrong}", comm.rank())));
        }
        let check = match &result.wrong_ranks[..] {
            [] => "ok".into(),
            wrong => format!("WRONG on {}", RankList(wrong)),
        };
        show(format!(
            "{op:<14} {shape:>11} {:>11} {iters:>6} {:>12.2} {:>13.3} {:>13.3}  {check}",
            result.bytes, result.time_us, result.algbw_gb_s, result.busbw_gb_s
        ))?;
        results.push(result);
        bar.inc(1);
    }
    bar.finish_and_clear();
    Ok(results)
}
