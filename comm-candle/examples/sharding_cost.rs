//! Measures `ShardedAdamW` beside `DataParallel` with candle's `AdamW`, and the memory that checkpoints need:
//! `commctl run -n 2 -- sharding_cost FOLDER`. It fails if a figure misses its target.
//!
//! The variables have the shapes of SmolLM2-135M's. Memory is what rank 0 has on its heap.

use std::time::Instant;

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, bail};
use candle_nn::{AdamW, Init, Optimizer, ParamsAdamW, VarMap};
use comm_candle::{Checkpoints, Comm, DataParallel, ShardedAdamW};
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const ROUNDS: usize = 7;
const MIB: f64 = (1 << 20) as f64;

fn variables(comm: &Comm) -> Result<VarMap> {
    let block: [&[usize]; 9] = [
        &[576],
        &[576],
        &[576, 576],
        &[576, 576],
        &[192, 576],
        &[192, 576],
        &[1536, 576],
        &[1536, 576],
        &[576, 1536],
    ];
    let others: [&[usize]; 2] = [&[49152, 576], &[576]];
    let map = VarMap::new();
    for (index, shape) in block.repeat(30).into_iter().chain(others).enumerate() {
        map.get(shape, &index.to_string(), Init::Const(0.5), DType::F32, comm.device())?;
    }
    Ok(map)
}

/// The time that all ranks take for `step`, given new gradients.
fn seconds(
    comm: &Comm,
    variables: &VarMap,
    step: impl FnOnce(GradStore) -> Result<()>,
) -> Result<f64> {
    let mut grads = GradStore::default();
    for variable in variables.all_vars() {
        let gradient = Tensor::full(0.01 + comm.rank() as f32, variable.shape(), comm.device())?;
        grads.insert(&variable, gradient.contiguous()?);
    }
    comm.barrier()?;
    let start = Instant::now();
    step(grads)?;
    comm.barrier()?;
    Ok(start.elapsed().as_secs_f64())
}

/// The most MiB that `work` has had on the heap at once.
fn extra_memory(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    HEAP.reset_peak_usage();
    let before = heap();
    work()?;
    Ok(HEAP.peak_usage() as f64 / MIB - before)
}

fn heap() -> f64 {
    HEAP.current_usage() as f64 / MIB
}

fn main() -> Result<()> {
    let Some(folder) = std::env::args_os().nth(1) else { bail!("usage: sharding_cost FOLDER") };
    let comm = &comm_candle::init()?;
    let variables = &variables(comm)?;

    let before = heap();
    let mut sharded = ShardedAdamW::new(comm, variables, ParamsAdamW::default())?;
    let mut sharded_step =
        |grads: GradStore| sharded.accumulate(&grads).and_then(|()| sharded.step());
    seconds(comm, variables, &mut sharded_step)?;
    let sharded_state = heap() - before;

    let mut parallel = DataParallel::new(comm, variables)?;
    let before = heap();
    let mut plain = AdamW::new(variables.all_vars(), ParamsAdamW::default())?;
    let plain_state = heap() - before;
    let mut plain_step = |mut grads| parallel.average(&mut grads).and_then(|()| plain.step(&grads));

    let mut sharded_time = f64::INFINITY;
    let mut plain_time = f64::INFINITY;
    for _ in 0..ROUNDS {
        plain_time = plain_time.min(seconds(comm, variables, &mut plain_step)?);
        sharded_time = sharded_time.min(seconds(comm, variables, &mut sharded_step)?);
    }

    let mut checkpoints = Checkpoints::new(folder);
    let saving = extra_memory(|| checkpoints.save(&sharded, &()))?;
    let loading = extra_memory(|| checkpoints.load::<()>(&mut sharded).map(drop))?;
    if comm.rank() > 0 {
        return Ok(());
    }
    let memory = sharded_state / plain_state;
    let time = sharded_time / plain_time;
    println!("state: {sharded_state:.0} MiB, {memory:.3} of AdamW's {plain_state:.0} MiB");
    println!("step: {sharded_time:.2} s, {time:.2} of DataParallel and AdamW's {plain_time:.2} s");
    println!("extra memory: {saving:.1} MiB to save, and {loading:.1} MiB to load");
    if memory > 1.1 / comm.size() as f64 || time > 1.0 || saving.max(loading) > sharded_state {
        bail!("a figure misses its target");
    }
    Ok(())
}
