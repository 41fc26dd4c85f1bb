//! One variable, and this rank's share of AdamW's state for it.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use candle_nn::ParamsAdamW;

use crate::Comm;
use crate::storage::{at_least_f32, to_f64};

#[derive(Debug)]
pub(crate) struct Parameter {
    pub name: String,
    pub variable: Tensor,
    /// This rank's share of the variable's elements.
    pub own: Range<usize>,
    /// `None` if the variable is not trained.
    pub state: Option<AdamWState>,
}

/// AdamW's state for this rank's share of a variable. Each tensor is flat, has one element for each
/// of [`Parameter::own`], and is f32 or f64.
#[derive(Debug)]
pub(crate) struct AdamWState {
    pub group: usize,
    pub first_moment: Tensor,
    pub second_moment: Tensor,
    /// The weights before they are rounded, for a variable that is narrower than f32.
    pub master: Option<Tensor>,
    /// The sum of the rank-averaged gradients since the last step, or `None` if no rank has had a
    /// gradient for this variable.
    pub gradient: Option<Tensor>,
}

impl Parameter {
    /// A variable with no `group` is not trained.
    pub fn new(comm: &Comm, name: &str, variable: &Tensor, group: Option<usize>) -> Result<Self> {
        let own = comm.share(variable.elem_count());
        let dtype = at_least_f32(variable.dtype());
        let zeros = || Tensor::zeros(own.len(), dtype, variable.device());
        let state = match group {
            None => None,
            Some(group) => Some(AdamWState {
                group,
                first_moment: zeros()?,
                second_moment: zeros()?,
                // The first update fills the master copy from the weights.
                master: if dtype == variable.dtype() { None } else { Some(zeros()?) },
                gradient: None,
            }),
        };
        Ok(Self { name: name.to_owned(), variable: variable.clone(), own, state })
    }

    pub fn state_dtype(&self) -> DType {
        at_least_f32(self.variable.dtype())
    }

    /// The variable's elements in `range`. They share its storage, and are outside any graph.
    pub fn weights(&self, range: &Range<usize>) -> Result<Tensor> {
        self.variable.detach().flatten_all()?.narrow(0, range.start, range.len())
    }

    pub fn gradient(&self) -> Option<&Tensor> {
        self.state.as_ref()?.gradient.as_ref()
    }

    /// The sum of the squares of this rank's share of the gradient, as an f64 on the variable's
    /// device.
    pub fn squares(&self) -> Result<Tensor> {
        match self.gradient() {
            Some(gradient) if !self.own.is_empty() => to_f64(gradient)?.sqr()?.sum_all(),
            _ => Tensor::zeros((), DType::F64, self.variable.device()),
        }
    }

    /// Applies AdamW's update number `step`, counted from 1, to the state, and consumes the
    /// gradient. Returns this rank's share of the new weights, or `None` if there was no gradient
    /// or the share is empty. The variable itself does not change.
    pub fn update(&mut self, groups: &[ParamsAdamW], step: u64) -> Result<Option<Tensor>> {
        let rounded = self.weights(&self.own)?;
        let Some(state) = &mut self.state else { return Ok(None) };
        let Some(gradient) = state.gradient.take() else { return Ok(None) };
        if self.own.is_empty() {
            return Ok(None);
        }
        let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = groups[state.group];

        let weights = match &state.master {
            None => rounded,
            // Use the master copy wherever it still rounds to the variable's value. Where it does
            // not, the program has set the variable since the last step, or this is the first step,
            // so the variable's value is used.
            Some(master) => {
                let is_current = master.to_dtype(rounded.dtype())?.eq(&rounded)?;
                is_current.where_cond(master, &rounded.to_dtype(master.dtype())?)?
            }
        };
        state.first_moment = ((&state.first_moment * beta1)? + (&gradient * (1.0 - beta1))?)?;
        state.second_moment =
            ((&state.second_moment * beta2)? + (gradient.sqr()? * (1.0 - beta2))?)?;

        let first_bias = 1.0 - beta1.powf(step as f64);
        let second_bias = 1.0 - beta2.powf(step as f64);
        let spread = state.second_moment.sqrt()?.affine(1.0 / second_bias.sqrt(), eps)?;
        let change = ((&state.first_moment / spread)? * (lr / first_bias))?;
        let weights = ((weights * (1.0 - lr * weight_decay))? - change)?;
        if let Some(master) = &mut state.master {
            *master = weights.clone();
        }
        weights.to_dtype(self.variable.dtype()).map(Some)
    }
}
