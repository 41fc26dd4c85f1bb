//! Trains a two-tower contrastive model with candle, data-parallel on the CPU, and checks that its loss
//! curve is that of one process.
//!
//! Each rank embeds its own pairs, and must tell each query's key from the keys of the whole batch. So
//! the keys are gathered, and a rank's loss has gradients in every other rank's graph.

mod gather;

use std::ops::Range;

use candle_core::{Device, Tensor, Var};
use comm_api::parallel::{GradientBuckets, Mesh, Parameter, SyncGather};
use comm_api::{Communicator, DType, ReduceOp};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const BATCH: usize = 32;
const FEATURES: usize = 16;
const HIDDEN: usize = 32;
const EMBEDDING: usize = 8;
const STEPS: usize = 40;
const LEARNING_RATE: f64 = 0.5;

/// How far two losses may differ, as a share of one, when only the order of f32 sums differs.
const TOLERANCE: f32 = 1e-4;

/// Numbers in [-1, 1) that every rank can make. candle's CPU generator cannot be seeded.
fn random(seed: u64, rows: usize, columns: usize) -> Result<Tensor> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let values = (0..rows * columns).map(|_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    });
    Ok(Tensor::from_vec(values.collect(), (rows, columns), &Device::Cpu)?)
}

/// The two layers of the query tower, then those of the key tower.
struct Model([(&'static str, Var); 4]);

impl Model {
    fn new() -> Result<Self> {
        let weight = |seed, inputs: usize, outputs| -> Result<Var> {
            Ok(Var::from_tensor(&(random(seed, inputs, outputs)? * (3.0 / inputs as f64).sqrt())?)?)
        };
        Ok(Self([
            ("query/w1", weight(1, FEATURES, HIDDEN)?),
            ("query/w2", weight(2, HIDDEN, EMBEDDING)?),
            ("key/w1", weight(3, FEATURES, HIDDEN)?),
            ("key/w2", weight(4, HIDDEN, EMBEDDING)?),
        ]))
    }

    /// The embedded queries and keys of some rows of a step's batch. A key is its query with noise.
    fn embed(&self, step: usize, rows: &Range<usize>) -> Result<(Tensor, Tensor)> {
        let own = |seed| -> Result<Tensor> {
            Ok(random(seed + step as u64, BATCH, FEATURES)?.narrow(0, rows.start, rows.len())?)
        };
        let queries = own(1000)?;
        let keys = (&queries + (own(2000)? * 0.1)?)?;
        let tower = |input: Tensor, at: usize| {
            input.matmul(&self.0[at].1)?.tanh()?.matmul(&self.0[at + 1].1)
        };
        Ok((tower(queries, 0)?, tower(keys, 2)?))
    }
}

/// The cross entropy of picking each query's own key from `all_keys`, summed over the queries.
fn contrastive_loss(queries: &Tensor, own_keys: &Tensor, all_keys: &Tensor) -> Result<Tensor> {
    let normalizer = queries.matmul(&all_keys.t()?)?.exp()?.sum(1)?.log()?;
    Ok((normalizer - (queries * own_keys)?.sum(1)?)?.sum_all()?)
}

fn descend(weight: &Var, gradient: &Tensor) -> Result<()> {
    Ok(weight.set(&weight.sub(&(gradient * LEARNING_RATE)?)?)?)
}

/// The loss curve of plain candle.
fn train_alone() -> Result<Vec<f32>> {
    let (model, mut curve) = (Model::new()?, Vec::new());
    for step in 0..STEPS {
        let (queries, keys) = model.embed(step, &(0..BATCH))?;
        let loss = (contrastive_loss(&queries, &keys, &keys)? / BATCH as f64)?;
        let gradients = loss.backward()?;
        for (name, weight) in &model.0 {
            descend(weight, gradients.get(weight).ok_or(*name)?)?;
        }
        curve.push(loss.to_scalar()?);
    }
    Ok(curve)
}

fn train_together(mesh: &Mesh, gather: &SyncGather) -> Result<Vec<f32>> {
    let (dp, model, mut curve) = (mesh.axis("dp")?, Model::new()?, Vec::new());
    let parameters =
        model.0.each_ref().map(|(name, w)| Parameter::new(*name, DType::F32, w.dims()));
    let mut buckets = GradientBuckets::new(&dp.comm().labeled("gradients"), &parameters, 4096)?;
    for step in 0..STEPS {
        let (queries, keys) = model.embed(step, &dp.share(BATCH))?;
        let all_keys = gather::all_gather(gather, &keys)?;
        // Dividing by the mean number of rows keeps the average right when the shares are uneven.
        let loss =
            (contrastive_loss(&queries, &keys, &all_keys)? * (dp.size() as f64 / BATCH as f64))?;

        let gradients = loss.backward()?;
        for (name, weight) in model.0.iter().rev() {
            buckets.push(
                name,
                &gradients.get(weight).ok_or(*name)?.flatten_all()?.to_vec1::<f32>()?,
            )?;
        }
        buckets.finish()?;
        for (name, weight) in &model.0 {
            let mut average = vec![0f32; weight.elem_count()];
            buckets.read(name, &mut average)?;
            descend(weight, &Tensor::from_vec(average, weight.shape(), &Device::Cpu)?)?;
        }

        let mut loss: f32 = loss.to_scalar()?;
        dp.comm().labeled("loss").all_reduce(&mut loss, ReduceOp::Avg)?;
        curve.push(loss);
    }
    Ok(curve)
}

/// The largest relative difference between two curves, which is NaN if any is.
fn gap(found: &[f32], expected: &[f32]) -> f32 {
    let gaps = found.iter().zip(expected).map(|(a, b)| ((a - b) / b).abs());
    gaps.max_by(f32::total_cmp).unwrap_or(f32::NAN)
}

fn main() -> Result<()> {
    let world = comm_api::init()?;
    let mesh = Mesh::new(&world, &[("dp", world.size())])?;
    let comm = mesh.axis("dp")?.comm();
    let gather = SyncGather::new(Some(comm)).label("keys");

    let (together, alone) = (train_together(&mesh, &gather)?, train_alone()?);
    let (first, last, metrics) = (together[0], together[STEPS - 1], comm.metrics());
    let right = gap(&together, &alone);
    assert!(right <= TOLERANCE, "the curves differ:\n{together:?}\n{alone:?}");
    assert!(last < first / 2.0, "the model did not learn: {together:?}");

    // The check means something only if it notices when gradients do not cross between ranks.
    let wrong = gap(&train_together(&mesh, &gather.sum_gradients(false))?, &alone);
    assert!(world.size() == 1 || wrong > 10.0 * TOLERANCE, "the check cannot fail: {wrong}");

    if world.rank() == 0 {
        println!("{metrics}");
        println!("on {} ranks the loss fell from {first:.4} to {last:.4}", world.size());
        println!(
            "it is within {right:.1e} of one process ({wrong:.1e} without the summed gradient)"
        );
    }
    Ok(())
}
