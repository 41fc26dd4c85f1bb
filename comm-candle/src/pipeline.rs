//! Runs micro-batches through stages on consecutive ranks, on a 1F1B schedule.
//!
//! A stage first runs one forward pass for each stage after it, and then alternates a forward and a
//! backward pass. Its sends are nonblocking, so two neighbours that send to each other at once do
//! not wait for each other.

use std::collections::VecDeque;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use comm_api::{Communicator, ReduceOp};

use crate::error::invalid;
use crate::storage::to_f64;
use crate::{Comm, Pending};

/// A model whose stages are on consecutive ranks. Stage `i` of `n` holds the activations of at most
/// `n - i` micro-batches at a time. Each message carries its own shape and dtype, so these may
/// differ between micro-batches.
///
/// ```
/// # use candle_core::{DType, Module, Tensor};
/// # use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, loss::mse};
/// # let comm = comm_candle::init()?;
/// # let variables = VarMap::new();
/// # let layers = candle_nn::linear(2, 2, VarBuilder::from_varmap(&variables, DType::F32, comm.device()))?;
/// # let mut optimizer = AdamW::new_lr(variables.all_vars(), 0.1)?;
/// # let inputs = vec![Tensor::ones((3, 2), DType::F32, comm.device())?; 4];
/// # let targets = inputs.clone();
/// let pipeline = comm_candle::Pipeline::new(&comm)?;
/// let pass = pipeline.forward_backward(inputs.len(), |index, received| {
///     let output = layers.forward(received.unwrap_or(&inputs[index]))?;
///     if pipeline.is_last() { mse(&output, &targets[index]) } else { Ok(output) }
/// })?;
/// optimizer.step(&pass.grads)?;
/// # candle_core::Result::Ok(())
/// ```
#[doc(alias = "1F1B")]
#[derive(Debug)]
pub struct Pipeline {
    comm: Comm,
}

/// What [`Pipeline::forward_backward`] returns.
#[derive(Debug)]
#[non_exhaustive]
pub struct Pass {
    /// The mean of the micro-batches' losses. Every stage has it.
    pub loss: f64,
    /// The gradients of that mean, for this stage's variables.
    pub grads: GradStore,
}

/// A micro-batch between its forward and its backward pass.
struct InFlight {
    /// What the stage before has sent, as a variable.
    input: Option<Tensor>,
    output: Tensor,
    /// The send of `output` to the next stage.
    send: Option<Pending<()>>,
}

impl Pipeline {
    /// Makes rank `i` of `comm` stage `i`. Every rank must call it. The pipeline has a communicator
    /// of its own, so its messages do not meet the program's.
    pub fn new(comm: &Comm) -> Result<Self> {
        Ok(Self { comm: comm.over(&comm.raw().duplicate()?) })
    }

    /// Whether this stage reads the data.
    pub fn is_first(&self) -> bool {
        self.comm.rank() == 0
    }

    /// Whether this stage computes the loss.
    pub fn is_last(&self) -> bool {
        self.comm.rank() + 1 == self.comm.size()
    }

    /// Runs `micro_batches` forward and backward through all stages. `stage` gets a micro-batch's
    /// index, and the output of the stage before, if there is one. It returns its own output, or on
    /// the last stage a scalar loss.
    ///
    /// If a stage fails, all other stages fail with `PeerLost` and the failed stage's reason. The
    /// pipeline can then no longer be used, but a new pipeline can be made from the original
    /// communicator.
    pub fn forward_backward(
        &self,
        micro_batches: usize,
        stage: impl FnMut(usize, Option<&Tensor>) -> Result<Tensor>,
    ) -> Result<Pass> {
        self.comm
            .agree("Pipeline::forward_backward", &[format!("{micro_batches} micro-batches")])?;
        if micro_batches == 0 {
            return Err(invalid("a pipeline needs at least one micro-batch"));
        }
        let pass = self.run(micro_batches, stage);
        if let Err(error) = &pass {
            self.comm.raw().abort(error);
        }
        pass
    }

    /// Runs this stage's 1F1B schedule, and sums the gradients of all micro-batches. The warm-up is
    /// one forward pass for each later stage.
    fn run(
        &self,
        micro_batches: usize,
        mut stage: impl FnMut(usize, Option<&Tensor>) -> Result<Tensor>,
    ) -> Result<Pass> {
        let warm_up = (self.comm.size() - 1 - self.comm.rank()).min(micro_batches);
        let mut in_flight = VecDeque::new();
        let mut grads = GradStore::default();
        let mut losses = Vec::new();
        let mut gradient_send: Option<Pending<()>> = None;

        // Each tick runs the next forward pass, if one is left. After the warm-up, it also runs the
        // backward pass of the oldest micro-batch.
        for tick in 0..micro_batches.saturating_add(warm_up) {
            if tick < micro_batches {
                in_flight.push_back(self.forward(tick, &mut stage)?);
            }
            if tick < warm_up {
                continue;
            }
            let Some(oldest) = in_flight.pop_front() else { break };
            let objective = if self.is_last() {
                losses.push(oldest.output.detach());
                (&oldest.output / micro_batches as f64)?
            } else {
                let gradient = self.comm.recv(self.comm.rank() + 1)?;
                wait_for(oldest.send)?;
                // candle's backward pass can start only from a scalar. The derivative of this
                // scalar with respect to the output is the received gradient.
                (&oldest.output * gradient.to_device(oldest.output.device())?)?.sum_all()?
            };
            let mut own = variable_gradients(&objective)?;
            // The gradient of this stage's input goes back to the stage before.
            if let Some(input) = &oldest.input {
                let gradient = match own.remove(input) {
                    Some(gradient) => gradient,
                    None => input.zeros_like()?,
                };
                wait_for(gradient_send.take())?;
                gradient_send = Some(self.comm.start_send(&gradient, self.comm.rank() - 1)?);
            }
            grads.extend(own)?;
        }
        wait_for(gradient_send)?;

        let mut loss = 0.0;
        for term in losses {
            loss += to_f64(&term)?.to_scalar::<f64>()? / micro_batches as f64;
        }
        // Only the last stage has a loss, so a broadcast would be enough to share it. But an
        // all-reduce waits for every stage, so no stage can apply the gradients of a pass that
        // failed on another stage.
        self.comm.raw().all_reduce(&mut loss, ReduceOp::Sum)?;
        Ok(Pass { loss, grads })
    }

    /// Runs the forward pass of the micro-batch `index`: receives its input from the previous
    /// stage, calls `stage`, and starts sending the output to the next stage.
    fn forward(
        &self,
        index: usize,
        stage: &mut impl FnMut(usize, Option<&Tensor>) -> Result<Tensor>,
    ) -> Result<InFlight> {
        let input = if self.is_first() {
            None
        } else {
            // As a variable, the input gets a gradient in the backward pass.
            let received = self.comm.recv(self.comm.rank() - 1)?;
            Some(Var::from_tensor(&received)?.into_inner())
        };
        let output = stage(index, input.as_ref())?;
        if !self.is_last() {
            let send = self.comm.start_send(&output, self.comm.rank() + 1)?;
            return Ok(InFlight { input, output, send: Some(send) });
        }
        if output.rank() != 0 || !output.dtype().is_float() {
            return Err(invalid(format!(
                "the last stage must return a scalar loss, not {:?} {:?}",
                output.dtype(),
                output.dims()
            )));
        }
        Ok(InFlight { input, output, send: None })
    }
}

fn wait_for(send: Option<Pending<()>>) -> Result<()> {
    match send {
        Some(send) => send.wait(),
        None => Ok(()),
    }
}

/// Runs the backward pass of `objective`, and returns only its variables' gradients, detached from
/// the graph. candle's own store also has gradients for constants, and the tensors in that store
/// keep the activations alive.
fn variable_gradients(objective: &Tensor) -> Result<GradStore> {
    let mut all = objective.backward()?;
    let mut kept = GradStore::default();
    for variable in objective.sorted_nodes().into_iter().filter(|node| node.is_variable()) {
        if let Some(gradient) = all.remove(variable) {
            kept.insert(variable, gradient.detach());
        }
    }
    Ok(kept)
}
