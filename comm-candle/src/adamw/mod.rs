//! AdamW whose gradients and state are split among the ranks.
//!
//! Every rank holds the whole model, and is in charge of an even share of each variable's elements.
//! `parameter` has the state and the arithmetic of a share, and `bucket` moves shares between the
//! ranks.

mod bucket;
mod parameter;

use std::collections::HashSet;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};
use candle_nn::{ParamsAdamW, VarMap};
use comm_api::{Communicator, ReduceOp};

use self::bucket::Bucket;
pub(crate) use self::parameter::Parameter;
use crate::Comm;
use crate::error::invalid;
use crate::norm::check_max_norm;
use crate::variables::{Variables, has_gradient};

/// Data parallelism with AdamW, where each rank keeps only its share of the summed gradients and of
/// the moments, as in ZeRO's second stage. It takes the place of both
/// [`DataParallel`](crate::DataParallel) and candle's `AdamW`, and gives the same weights. For bf16
/// and f16 variables, the gradients, moments and a master copy of the weights are f32.
///
/// ```
/// # use candle_core::{DType, Module, Tensor};
/// # use candle_nn::{ParamsAdamW, VarBuilder, VarMap};
/// # let comm = comm_candle::init()?;
/// # let variables = VarMap::new();
/// # let model = candle_nn::linear(2, 1, VarBuilder::from_varmap(&variables, DType::F32, comm.device()))?;
/// # let micro_batches = [Tensor::ones((3, 2), DType::F32, comm.device())?];
/// let mut optimizer = comm_candle::ShardedAdamW::new(&comm, &variables, ParamsAdamW::default())?;
/// for x in &micro_batches {
///     let loss = model.forward(x)?.sqr()?.mean_all()?;
///     optimizer.accumulate(&(loss / micro_batches.len() as f64)?.backward()?)?;
/// }
/// optimizer.clip_grad_norm(1.0)?;
/// optimizer.step()?;
/// # candle_core::Result::Ok(())
/// ```
#[doc(alias("ZeRO", "ZeroRedundancyOptimizer", "DistributedOptimizer"))]
#[derive(Debug)]
pub struct ShardedAdamW {
    pub(crate) comm: Comm,
    variables: Variables,
    /// One entry for each variable, trained or not, sorted by name.
    pub(crate) parameters: Vec<Parameter>,
    groups: Vec<ParamsAdamW>,
    pub(crate) steps: u64,
    /// True if a step or a load failed partway, so that the weights and the state may be
    /// inconsistent.
    pub(crate) is_torn: bool,
}

impl ShardedAdamW {
    /// Trains every float variable with `params`. This overwrites all ranks' variables with rank
    /// 0's, so call it after the model has created all its variables. If the ranks' variables
    /// differ in name, dtype or shape, it fails on all ranks and changes nothing.
    pub fn new(comm: &Comm, variables: &VarMap, params: ParamsAdamW) -> Result<Self> {
        Self::with_groups(comm, variables, vec![params], |_| Some(0))
    }

    /// As [`new`](Self::new), with several groups of settings. `group_of` maps a float variable's
    /// name to an index in `groups`. If it returns `None`, the variable is frozen and has no state.
    pub fn with_groups(
        comm: &Comm,
        variables: &VarMap,
        groups: Vec<ParamsAdamW>,
        group_of: impl Fn(&str) -> Option<usize>,
    ) -> Result<Self> {
        const CALL: &str = "ShardedAdamW::new";
        let variables = Variables::of(variables);
        let parameters = check_groups(&groups)
            .and_then(|()| parameters(comm, &variables, groups.len(), group_of));
        let parameters = comm.or_refuse(CALL, parameters)?;
        comm.agree(CALL, &parameters.iter().map(describe).collect::<Vec<_>>())?;
        for (name, variable) in variables.sorted() {
            comm.labeled(name).broadcast_in_place(variable, 0)?;
        }
        Ok(Self { comm: comm.clone(), variables, parameters, groups, steps: 0, is_torn: false })
    }

    /// Averages `grads` over the ranks, and adds this rank's share to the gradients for the next
    /// [`step`](Self::step). All ranks must call it equally often. A gradient that a rank lacks
    /// counts as zeros, so a rank with no data passes `GradStore::default()`.
    ///
    /// If a gradient does not fit its variable, all ranks get an error and nothing changes. A
    /// failure during the averaging itself also discards the gradients accumulated by earlier
    /// calls.
    pub fn accumulate(&mut self, grads: &GradStore) -> Result<()> {
        let mut used = self.comm.or_refuse("ShardedAdamW::accumulate", self.used(grads))?;
        // Find the variables that have a gradient on any rank, so that all ranks pack the same
        // buckets.
        self.comm.raw().all_reduce(&mut used, ReduceOp::BitOr)?;
        for bucket in Bucket::pack(&self.comm, &self.parameters, |index| used[index]) {
            if let Err(error) = bucket.reduce(&self.comm, &mut self.parameters, grads) {
                // Otherwise the sums would include this batch for only some of the variables.
                self.discard();
                return Err(error);
            }
        }
        Ok(())
    }

    /// For each parameter, whether it is trained and this rank has a gradient for it.
    fn used(&self, grads: &GradStore) -> Result<Vec<bool>> {
        self.variables.check_unchanged()?;
        let mut used = Vec::with_capacity(self.parameters.len());
        for Parameter { name, variable, state, .. } in &self.parameters {
            let is_trained = state.is_some();
            used.push(is_trained && has_gradient(grads, name, variable)?);
        }
        Ok(used)
    }

    /// The L2 norm of the accumulated gradients, summed in f64. It is the same on all ranks, and
    /// may be NaN or infinite. Every rank must call it.
    pub fn grad_norm(&self) -> Result<f64> {
        Ok(self.squares()?.iter().sum::<f64>().sqrt())
    }

    /// For each parameter, the sum of the squares of its whole gradient.
    fn squares(&self) -> Result<Vec<f64>> {
        let own: Result<Vec<_>> = self.parameters.iter().map(Parameter::squares).collect();
        let own = own.and_then(|sums| Tensor::stack(&sums, 0)?.to_vec1::<f64>());
        let mut sums = self.comm.or_refuse("ShardedAdamW::grad_norm", own)?;
        self.comm.raw().all_reduce(&mut sums, ReduceOp::Sum)?;
        Ok(sums)
    }

    /// If the [norm](Self::grad_norm) of the accumulated gradients is above `max_norm`, scales the
    /// gradients down to that norm. Returns the norm from before the scaling.
    ///
    /// If a gradient has a NaN or an infinity, every rank gets an error that names the variable,
    /// and nothing changes. To skip such a step, call [`discard`](Self::discard).
    pub fn clip_grad_norm(&mut self, max_norm: f64) -> Result<f64> {
        self.comm.or_refuse("ShardedAdamW::clip_grad_norm", check_max_norm(max_norm))?;
        let squares = self.squares()?;
        let norm = squares.iter().sum::<f64>().sqrt();
        if !norm.is_finite() {
            let mut cause = format!("the gradients' norm is {norm}");
            if let Some(index) = squares.iter().position(|sum| !sum.is_finite()) {
                cause += &format!(", from that of {:?}", self.parameters[index].name);
            }
            return Err(invalid(cause));
        }
        if norm > max_norm {
            self.scale_grads(max_norm / norm)?;
        }
        Ok(norm)
    }

    /// Multiplies the accumulated gradients by `factor`, as for a loss scale or a norm that spans a
    /// pipeline's stages. Every rank must pass the same factor, but none waits for another.
    pub fn scale_grads(&mut self, factor: f64) -> Result<()> {
        for state in self.parameters.iter_mut().filter_map(|it| it.state.as_mut()) {
            if let Some(gradient) = &mut state.gradient {
                *gradient = (&*gradient * factor)?;
            }
        }
        Ok(())
    }

    /// Forgets the accumulated gradients. Every rank must call it, but none waits for another.
    pub fn discard(&mut self) {
        for state in self.parameters.iter_mut().filter_map(|it| it.state.as_mut()) {
            state.gradient = None;
        }
    }

    /// Applies the accumulated gradients and forgets them. Every rank then has the same new
    /// weights. A variable that has had a gradient on no rank is left alone.
    pub fn step(&mut self) -> Result<()> {
        let ready = self.check_intact().and_then(|()| check_groups(&self.groups));
        self.comm.together("ShardedAdamW::step", ready)?;
        // `is_torn` stays set if a bucket fails, since the earlier buckets have then been updated.
        self.is_torn = true;
        self.steps += 1;
        let has_gradient = |index: usize| self.parameters[index].gradient().is_some();
        for bucket in Bucket::pack(&self.comm, &self.parameters, has_gradient) {
            bucket.gather(&self.comm, &mut self.parameters, |it| {
                it.update(&self.groups, self.steps)
            })?;
        }
        self.is_torn = false;
        Ok(())
    }

    /// Runs `loss`'s backward pass, and then [`accumulate`](Self::accumulate) and
    /// [`step`](Self::step).
    pub fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        let grads = self.comm.or_refuse("ShardedAdamW::backward_step", loss.backward())?;
        self.accumulate(&grads)?;
        drop(grads);
        self.step()
    }

    /// The number of steps so far, including the steps recorded in a loaded checkpoint.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Each group's settings, for a schedule to change. All ranks must make the same changes.
    pub fn groups_mut(&mut self) -> &mut [ParamsAdamW] {
        &mut self.groups
    }

    /// Sets every group's learning rate.
    pub fn set_learning_rate(&mut self, lr: f64) {
        for group in &mut self.groups {
            group.lr = lr;
        }
    }

    /// Fails if a step or a load has been left half done, or if the model has changed.
    pub(crate) fn check_intact(&self) -> Result<()> {
        if self.is_torn {
            return Err(invalid("an earlier step or load has failed halfway: load a checkpoint"));
        }
        self.variables.check_unchanged()
    }
}

/// Makes a parameter of each variable. `groups` is the number of groups.
fn parameters(
    comm: &Comm,
    variables: &Variables,
    groups: usize,
    group_of: impl Fn(&str) -> Option<usize>,
) -> Result<Vec<Parameter>> {
    let mut parameters = Vec::<Parameter>::new();
    let mut trained = HashSet::new();
    for (name, variable) in variables.sorted() {
        if let Some(first) = parameters.first()
            && !variable.device().same_device(first.variable.device())
        {
            return Err(invalid(format!("{name:?} and {:?} are on different devices", first.name)));
        }
        let group = if variable.dtype().is_float() { group_of(name) } else { None };
        if let Some(group) = group
            && group >= groups
        {
            return Err(invalid(format!("{name:?} is in group {group}, but there are {groups}")));
        }
        // A tied weight may have several names, and is updated only under the first name. `insert`
        // records the tensor's id, and returns false for the later names.
        let is_trained_here = group.is_some() && trained.insert(variable.id());
        let group = if is_trained_here { group } else { None };
        parameters.push(Parameter::new(comm, name, variable, group)?);
    }
    if trained.is_empty() {
        return Err(invalid("the VarMap has no variables to train: build the model first"));
    }
    Ok(parameters)
}

fn describe(parameter: &Parameter) -> String {
    let Parameter { name, variable, state, .. } = parameter;
    let group = match state {
        Some(state) => format!("in group {}", state.group),
        None => "frozen".to_owned(),
    };
    format!("{name:?} of {:?} {:?}, {group}", variable.dtype(), variable.dims())
}

fn check_groups(groups: &[ParamsAdamW]) -> Result<()> {
    for group in groups {
        let amounts = [("lr", group.lr), ("eps", group.eps), ("weight_decay", group.weight_decay)];
        for (name, value) in amounts {
            if !(0.0..f64::INFINITY).contains(&value) {
                return Err(invalid(format!(
                    "{name} is {value}, not a finite number of 0 or more"
                )));
            }
        }
        for (name, value) in [("beta1", group.beta1), ("beta2", group.beta2)] {
            if !(0.0..1.0).contains(&value) {
                return Err(invalid(format!("{name} is {value}, not from 0 to below 1")));
            }
        }
    }
    Ok(())
}
