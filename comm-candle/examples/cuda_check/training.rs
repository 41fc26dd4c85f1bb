//! A few training steps on the communicator's device, beside the same steps in one process on the CPU.
//!
//! The model has no matrix product, so it needs no cuBLAS.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{AdamW, Init, Optimizer, ParamsAdamW, VarMap};
use comm_candle::{Comm, DataParallel, ShardedAdamW};

const STEPS: usize = 5;
const FEATURES: usize = 7;
const ROWS_ON_A_RANK: usize = 4;

/// A linear model.
struct Model {
    variables: VarMap,
    weight: Tensor,
}

impl Model {
    fn new(device: &Device) -> Result<Self> {
        let variables = VarMap::new();
        let weight = variables.get(FEATURES, "weight", Init::Const(0.5), DType::F32, device)?;
        Ok(Self { variables, weight })
    }

    /// The mean squared error on these `ranks`' rows of the batch of `step`.
    fn loss(&self, step: usize, ranks: std::ops::Range<usize>) -> Result<Tensor> {
        let per_rank = ROWS_ON_A_RANK * FEATURES;
        let places = ranks.start * per_rank..ranks.end * per_rank;
        let inputs: Vec<f32> = places.map(|at| ((at * at + step) as f32).sin()).collect();
        let inputs = Tensor::from_vec(inputs, ((), FEATURES), self.weight.device())?;
        let predictions = inputs.broadcast_mul(&self.weight)?.sum(1)?;
        (predictions - 1.0)?.sqr()?.mean_all()
    }
}

pub fn check(comm: &Comm) -> Result<()> {
    let settings = ParamsAdamW { lr: 0.05, ..ParamsAdamW::default() };
    let own = comm.rank()..comm.rank() + 1;

    let alone = Model::new(&Device::Cpu)?;
    let mut optimizer = AdamW::new(alone.variables.all_vars(), settings.clone())?;
    for step in 0..STEPS {
        optimizer.backward_step(&alone.loss(step, 0..comm.size())?)?;
    }

    let replica = Model::new(comm.device())?;
    let mut parallel = DataParallel::new(comm, &replica.variables)?;
    let mut optimizer = AdamW::new(replica.variables.all_vars(), settings.clone())?;
    for step in 0..STEPS {
        let mut gradients = replica.loss(step, own.clone())?.backward()?;
        parallel.average(&mut gradients)?;
        optimizer.step(&gradients)?;
    }

    let sharded = Model::new(comm.device())?;
    let mut optimizer = ShardedAdamW::new(comm, &sharded.variables, settings)?;
    for step in 0..STEPS {
        optimizer.backward_step(&sharded.loss(step, own.clone())?)?;
    }

    let expected = alone.weight.to_vec1::<f32>()?;
    for (name, model) in [("DataParallel", replica), ("ShardedAdamW", sharded)] {
        let found = model.weight.to_vec1::<f32>()?;
        let is_close = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4);
        assert!(is_close, "{name} gives {found:?}, and one process {expected:?}");
    }
    Ok(())
}
