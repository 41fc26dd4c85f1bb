//! Pipeline parallel: each rank is a stage with some of 8 networks, and 8 micro-batches flow through on
//! a 1F1B schedule. A stage learns the shape of its input from the message.

use std::collections::VecDeque;

use comm_api::parallel::{Axis, Mesh};
use comm_api::prelude::*;
use ndarray::concatenate;

use crate::Result;
use crate::check::OneProcess;
use crate::inputs::{self, Batch};
use crate::matrix::to_matrix;
use crate::network::{Matrix, Network, Saved, d_loss};

pub const NETWORKS: usize = 8;
pub const MICRO_BATCHES: usize = 8;

/// One rank's part of a model.
pub trait Stage {
    fn forward(&mut self, input: Matrix) -> Result<(Matrix, Vec<Saved>)>;

    /// Returns the input's gradient, and keeps the parameters'.
    fn backward(
        &mut self,
        micro_batch: usize,
        saved: Vec<Saved>,
        d_output: Matrix,
    ) -> Result<Matrix>;
}

/// Runs `batch` forward and backward through all stages, and returns this stage's output and the
/// gradient of its input.
///
/// A stage first runs one forward pass for each stage after it, and then alternates one forward and one
/// backward. So it never holds the activations of more micro-batches than there are stages.
pub fn one_f_one_b(pp: &Axis, stage: &mut impl Stage, batch: &Batch) -> Result<(Matrix, Matrix)> {
    let (comm, rows) = (pp.comm(), batch.input.nrows());
    let cut = |index| index * rows / MICRO_BATCHES;
    let micro_batch = |index| batch.rows(cut(index)..cut(index + 1));
    let warm_up = (pp.size() - 1 - pp.index()).min(MICRO_BATCHES);
    let (mut in_flight, mut outputs, mut d_inputs) = (VecDeque::new(), Vec::new(), Vec::new());

    for tick in 0..MICRO_BATCHES + warm_up {
        let (goes_forward, goes_back) = (tick < MICRO_BATCHES, tick.checked_sub(warm_up));
        if goes_forward {
            let input = match pp.previous() {
                Some(previous) => to_matrix(comm.recv_tensor(previous)?)?,
                None => micro_batch(tick).input,
            };
            let (output, saved) = stage.forward(input)?;
            outputs.push(output);
            in_flight.push_back(saved);
        }
        let Some(oldest) = goes_back else {
            comm.send(&outputs[tick], pp.index() + 1)?; // the last stage has no warm-up
            continue;
        };

        let mut d_output = Matrix::zeros(outputs[oldest].dim());
        match pp.next() {
            // The next stage is sending to this one now, so a plain `send` could wait for ever.
            Some(next) if goes_forward => {
                comm.send_recv(&mut d_output, next, &outputs[tick], next)?
            }
            Some(next) => comm.recv(&mut d_output, next)?,
            None => d_output = d_loss(&outputs[oldest], &micro_batch(oldest).target, rows as f32),
        }
        let saved = in_flight.pop_front().ok_or("a backward pass came before its forward pass")?;
        let d_input = stage.backward(oldest, saved, d_output)?;
        if let Some(previous) = pp.previous() {
            comm.send(&d_input, previous)?;
        }
        d_inputs.push(d_input);
    }
    Ok((stacked(&outputs)?, stacked(&d_inputs)?))
}

fn stacked(parts: &[Matrix]) -> Result<Matrix> {
    Ok(concatenate(ndarray::Axis(0), &parts.iter().map(|part| part.view()).collect::<Vec<_>>())?)
}

/// Whole networks, with their gradients summed over the micro-batches.
struct Layers {
    networks: Vec<Network>,
    gradients: Vec<Network>,
}

impl Stage for Layers {
    fn forward(&mut self, mut values: Matrix) -> Result<(Matrix, Vec<Saved>)> {
        let mut all_saved = Vec::new();
        for network in &self.networks {
            let saved;
            (values, saved) = network.forward(values);
            all_saved.push(saved);
        }
        Ok((values, all_saved))
    }

    fn backward(&mut self, _: usize, saved: Vec<Saved>, mut d_values: Matrix) -> Result<Matrix> {
        for (index, network) in self.networks.iter().enumerate().rev() {
            let gradients;
            (d_values, gradients) = network.backward(&saved[index], &d_values);
            for (sum, term) in self.gradients[index].named_mut().into_iter().zip(gradients.named())
            {
                *sum.1 += term.1;
            }
        }
        Ok(d_values)
    }
}

pub fn run(world: &AnyCommunicator) -> Result<()> {
    let mesh = Mesh::new(world, &[("pp", world.size())])?;
    let pp = mesh.axis("pp")?;
    let networks: Vec<_> =
        pp.share(NETWORKS).map(|index| inputs::network(inputs::DEEP, index)).collect();
    let mut stage =
        Layers { gradients: networks.iter().map(Network::zeros_like).collect(), networks };

    let (output, d_input) = one_f_one_b(pp, &mut stage, &Batch::whole())?;

    let expected = OneProcess::deep();
    if pp.is_last() {
        expected.check_output(&output)?;
    }
    if pp.is_first() {
        expected.check_d_input(&d_input)?;
    }
    let mut gradients = pp.share(NETWORKS).zip(&stage.gradients);
    gradients.try_for_each(|(index, gradients)| expected.check_gradients(index, gradients))
}
