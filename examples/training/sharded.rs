//! Sharded optimizer steps, as in ZeRO: between steps a rank keeps only its shard of the parameters, and
//! of Adam's state.

use comm_api::parallel::{Mesh, ShardedParameters};
use comm_api::prelude::*;

use crate::Result;
use crate::check::{OneProcess, compare_networks};
use crate::inputs::{self, BATCH, Batch};
use crate::matrix::gathered;
use crate::network::{Network, d_loss};

/// The names of the steps in torch's recording.
const STEPS: [&str; 3] = ["shallow", "adam/1", "adam/2"];

/// Adam, with torch's defaults.
struct Adam {
    steps: i32,
    moments: Vec<(f32, f32)>,
}

impl Adam {
    fn new(len: usize) -> Self {
        Self { steps: 0, moments: vec![(0.0, 0.0); len] }
    }

    fn step(&mut self, values: &mut [f32], gradients: &[f32]) {
        self.steps += 1;
        let unbias = |beta: f64| (1.0 - beta.powi(self.steps)) as f32;
        let (first, second) = (unbias(0.9), unbias(0.999));
        for ((value, gradient), (mean, square)) in
            values.iter_mut().zip(gradients).zip(&mut self.moments)
        {
            *mean += 0.1 * (gradient - *mean);
            *square += 0.001 * (gradient * gradient - *square);
            *value -= 1e-3 * (*mean / first) / ((*square / second).sqrt() + 1e-8);
        }
    }
}

fn flatten(network: &Network) -> Vec<f32> {
    network.named().into_iter().flat_map(|(_, values)| values.iter().copied()).collect()
}

fn unflatten(flat: &[f32], like: &Network) -> Network {
    let mut network = like.zeros_like();
    let slots = network.named_mut().into_iter().flat_map(|(_, values)| values.iter_mut());
    slots.zip(flat).for_each(|(slot, value)| *slot = *value);
    network
}

pub fn run(world: &AnyCommunicator) -> Result<()> {
    let mesh = Mesh::new(world, &[("dp", world.size())])?;
    let dp = mesh.axis("dp")?;
    let initial = inputs::network(inputs::SHALLOW, 0);

    let loaded = if dp.is_first() { flatten(&initial) } else { Vec::new() };
    let mut parameters = ShardedParameters::scatter(dp.comm(), &loaded, 0)?;
    let mut adam = Adam::new(parameters.range().len());

    let mut alone = flatten(&initial);
    let mut adam_alone = Adam::new(alone.len());

    for step in STEPS {
        let network = unflatten(parameters.gather()?.as_slice()?, &initial);
        let batch = Batch::whole().rows(dp.share(BATCH));
        let (output, saved) = network.forward(batch.input);
        let d_output = d_loss(&output, &batch.target, BATCH as f32 / dp.size() as f32);
        let (_, gradients) = network.backward(&saved, &d_output);
        let own = parameters.reduce_scatter(&flatten(&gradients), ReduceOp::Avg)?;
        adam.step(parameters.shard_mut().as_mut_slice()?, own.as_slice()?);

        let expected = OneProcess::new(step, &[unflatten(&alone, &initial)]);
        adam_alone.step(&mut alone, &flatten(&expected.gradients[0]));
        expected.check_output(&gathered(dp.comm(), &output, 0)?)?;
        let (all, _) = dp.comm().all_gather_cat(&own, 0)?;
        expected.check_gradients(0, &unflatten(all.as_slice()?, &initial))?;
    }
    let trained = unflatten(parameters.gather()?.as_slice()?, &initial);
    compare_networks("adam/trained", &trained, &unflatten(&alone, &initial))
}
