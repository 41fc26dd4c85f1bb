//! Compares an example's results with one process, element by element, and with torch.
//!
//! Of each of torch's tensors the recording keeps the shape, the norm and a few dot products with random
//! vectors, which any wrong or misplaced element changes.

use std::collections::HashMap;

use crate::Result;
use crate::inputs::{self, BATCH, Batch, uniform};
use crate::network::{Matrix, Network, d_loss};

const RECORDING: &str = include_str!("../../comm-tests/oracles/recordings/training.jsonl");

/// The error allowed in an element, as a share of its tensor's root mean square. Ranks add f32s in
/// another order than one process does, and torch was recorded in f64.
const TOLERANCE: f64 = 1e-4;

/// One forward and backward pass of the whole batch, with no communication.
pub struct OneProcess {
    model: &'static str,
    pub output: Matrix,
    pub d_input: Matrix,
    pub gradients: Vec<Network>,
}

impl OneProcess {
    pub fn shallow() -> Self {
        Self::new("shallow", &[inputs::network(inputs::SHALLOW, 0)])
    }

    pub fn deep() -> Self {
        let networks: Vec<_> = (0..8).map(|index| inputs::network(inputs::DEEP, index)).collect();
        Self::new("deep", &networks)
    }

    /// `model` is the name of torch's results in the recording.
    pub fn new(model: &'static str, networks: &[Network]) -> Self {
        let Batch { input: mut output, target } = Batch::whole();
        let mut stack = Vec::new();
        for network in networks {
            let saved;
            (output, saved) = network.forward(output);
            stack.push((network, saved));
        }
        let (mut d_input, mut gradients) = (d_loss(&output, &target, BATCH as f32), Vec::new());
        while let Some((network, saved)) = stack.pop() {
            let gradient;
            (d_input, gradient) = network.backward(&saved, &d_input);
            gradients.insert(0, gradient);
        }
        Self { model, output, d_input, gradients }
    }

    pub fn check_output(&self, found: &Matrix) -> Result<()> {
        compare(&format!("{}/output", self.model), found, &self.output)
    }

    pub fn check_d_input(&self, found: &Matrix) -> Result<()> {
        compare(&format!("{}/d_input", self.model), found, &self.d_input)
    }

    pub fn check_gradients(&self, network: usize, found: &Network) -> Result<()> {
        compare_networks(
            &format!("{}/gradient/{network}", self.model),
            found,
            &self.gradients[network],
        )
    }
}

pub fn compare_networks(name: &str, found: &Network, one_process: &Network) -> Result<()> {
    let mut pairs = found.named().into_iter().zip(one_process.named());
    pairs.try_for_each(|((part, found), (_, one))| compare(&format!("{name}/{part}"), found, one))
}

/// Fails unless `found` is close to `one_process`, and to what torch got for `name`.
pub fn compare(name: &str, found: &Matrix, one_process: &Matrix) -> Result<()> {
    let torch = recorded(name)?;
    let (shape, expected) = (found.shape(), one_process.shape());
    if shape != expected || !shape.iter().map(|&len| len as f64).eq(torch["shape"].clone()) {
        let torch = &torch["shape"];
        return Err(
            format!("{name} has shape {shape:?}, not {expected:?}; torch has {torch:?}").into()
        );
    }
    let norm = torch["norm"][0];
    let near = |a: f64, b: f64, scale: f64| (a - b).abs() <= TOLERANCE * scale;

    let root_mean_square = norm / (found.len() as f64).sqrt();
    for ((at, &value), &expected) in found.indexed_iter().zip(one_process) {
        if !near(value.into(), expected.into(), root_mean_square) {
            return Err(format!("{name}{at:?} is {value}, but {expected} in one process").into());
        }
    }
    for (probe, &expected) in torch["dots"].iter().enumerate() {
        let term = |(at, &value)| f64::from(value) * f64::from(uniform(1000 + probe, at));
        let dot: f64 = found.iter().enumerate().map(term).sum();
        if !near(dot, expected, norm) {
            return Err(format!("{name} . probe {probe} is {dot}, but {expected} in torch").into());
        }
    }
    Ok(())
}

/// The fields of the recording's line for `name`.
pub fn recorded(name: &str) -> Result<HashMap<String, Vec<f64>>> {
    let line = RECORDING.lines().find(|line| line.starts_with(&format!("[{name:?},")));
    let (_, fields): (String, _) =
        serde_json::from_str(line.ok_or(format!("no {name} from torch"))?)?;
    Ok(fields)
}
