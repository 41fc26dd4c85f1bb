//! A copy of the model on each rank, with averaged gradients.

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor};
use candle_nn::VarMap;
use comm_api::parallel::{GradientBuckets, Parameter};
use comm_api::{Communicator, ReduceOp};

use crate::error::{Wrap, invalid};
use crate::norm::{check_max_norm, own_squares, scale};
use crate::storage::{Output, comm_device, comm_dtype, prepare, read};
use crate::variables::{Variables, has_gradient};
use crate::{Comm, Shard};

/// How [`DataParallel`] packs gradients.
#[derive(Clone, Copy, Debug)]
pub struct Buckets {
    /// The most bytes in one all-reduce. A larger variable gets an all-reduce of its own. The
    /// default is 25 MiB.
    pub bytes: usize,
    /// Whether bf16 and f16 gradients are averaged in f32, for twice the traffic. The default is
    /// no.
    pub in_f32: bool,
}

impl Default for Buckets {
    fn default() -> Self {
        Self { bytes: 25 << 20, in_f32: false }
    }
}

/// Keeps the ranks' copies of a model equal, as torch's DDP does. The [crate's example](crate)
/// shows it.
#[doc(alias("DistributedDataParallel", "DDP"))]
#[derive(Debug)]
pub struct DataParallel {
    comm: Comm,
    model: Variables,
    /// The float variables, sorted by name.
    variables: Vec<Averaged>,
    buckets: GradientBuckets,
}

/// A variable whose gradient is averaged.
#[derive(Debug)]
struct Averaged {
    name: String,
    tensor: Tensor,
    /// The dtype in which its gradient travels.
    dtype: DType,
}

impl DataParallel {
    /// Overwrites every rank's variables with rank 0's. Call this after the model has created all
    /// its variables. If the ranks' float variables differ in name, dtype or shape, it fails on all
    /// ranks and changes nothing.
    pub fn new(comm: &Comm, variables: &VarMap) -> Result<Self> {
        Self::with_buckets(comm, variables, Buckets::default())
    }

    /// As [`new`](Self::new), with other buckets.
    pub fn with_buckets(comm: &Comm, variables: &VarMap, buckets: Buckets) -> Result<Self> {
        let model = Variables::of(variables);
        let all = model.sorted();
        let mut variables = Vec::new();
        for (name, tensor) in all.iter().filter(|(_, tensor)| tensor.dtype().is_float()) {
            let dtype = match tensor.dtype() {
                DType::BF16 | DType::F16 if buckets.in_f32 => DType::F32,
                dtype => dtype,
            };
            variables.push(Averaged { name: name.clone(), tensor: tensor.clone(), dtype });
        }

        let parameters = comm.or_refuse("DataParallel::new", parameters(&variables))?;
        let device = match variables.first() {
            Some(first) => first.tensor.device(),
            None => comm.device(),
        };
        let on_device = comm.on(device);
        let buckets = GradientBuckets::new(&on_device, &parameters, buckets.bytes)?;
        for (name, tensor) in all {
            comm.labeled(name).broadcast_in_place(tensor, 0)?;
        }
        Ok(Self { comm: comm.clone(), model, variables, buckets })
    }

    /// Replaces each variable's gradient with its mean over all ranks. A gradient that a rank lacks
    /// counts as zeros, so a rank with [no more data](comm_api::parallel::Join) passes
    /// `GradStore::default()`. If no rank has a gradient for a variable, the variable gets no
    /// gradient, and the optimizer leaves it alone.
    ///
    /// It fails on all ranks if the `VarMap` has gained or replaced a variable since
    /// [`new`](Self::new).
    pub fn average(&mut self, grads: &mut GradStore) -> Result<()> {
        self.comm.or_refuse("DataParallel::average", self.model.check_unchanged())?;
        let used = self.variables.iter().map(|it| has_gradient(grads, &it.name, &it.tensor));
        let mut used: Vec<_> = self.comm.or_refuse("DataParallel::average", used.collect())?;
        // Find the variables that have a gradient on any rank.
        self.comm.raw().all_reduce(&mut used, ReduceOp::BitOr)?;

        // If a push fails, `finish` tells the peers, and all ranks give the step up together.
        let pushed = self.push(grads);
        let finished = self.buckets.finish().wrap();
        if let Err(error) = pushed.and(finished) {
            // The first error is the one to report, so an error from `discard` is ignored.
            _ = self.buckets.discard();
            return Err(error);
        }
        for (Averaged { name, tensor, dtype }, is_used) in self.variables.iter().zip(used) {
            if !is_used {
                continue;
            }
            // Dropping the old gradient first lets the mean reuse its memory.
            grads.remove(tensor);
            let mut mean = Output::zeros(tensor.dims(), *dtype, tensor.device())?;
            mean.write(|out| self.buckets.read(name, out).wrap())?;
            grads.insert(tensor, mean.into_tensor().to_dtype(tensor.dtype())?);
        }
        Ok(())
    }

    /// If the L2 norm of the [averaged](Self::average) gradients is above `max_norm`, scales the
    /// gradients down to that norm. Returns the norm from before the scaling.
    ///
    /// If a gradient has a NaN or an infinity, the error names the variable, and no gradient
    /// changes. All ranks have the same gradients, so they get the same outcome without
    /// communicating.
    pub fn clip_grad_norm(&self, grads: &mut GradStore, max_norm: f64) -> Result<f64> {
        check_max_norm(max_norm)?;
        let shards: Vec<_> = self.variables.iter().map(|it| Shard::split(&it.tensor)).collect();
        let norm = own_squares(grads, &shards)?.sqrt();
        if norm.is_finite() {
            scale(grads, &shards, norm, max_norm)?;
            return Ok(norm);
        }
        let mut cause = format!("the gradients' norm is {norm}");
        for (shard, variable) in shards.iter().zip(&self.variables) {
            let squares = own_squares(grads, std::slice::from_ref(shard));
            if !squares.is_ok_and(f64::is_finite) {
                cause += &format!(", from that of {:?}", variable.name);
                break;
            }
        }
        Err(invalid(cause))
    }

    /// Copies every gradient into its bucket. It goes from the last variable to the first, which is
    /// the order of the buckets, so each bucket is averaged while the next is filled.
    fn push(&mut self, grads: &GradStore) -> Result<()> {
        for Averaged { name, tensor, dtype } in self.variables.iter().rev() {
            let gradient = match grads.get(tensor) {
                Some(gradient) => prepare(gradient)?.to_dtype(*dtype)?,
                None => Tensor::zeros(tensor.shape(), *dtype, tensor.device())?,
            };
            read(&gradient, |view| self.buckets.push(name, view).wrap())?;
        }
        Ok(())
    }
}

/// Describes the variables to [`GradientBuckets`]. Fails if there are no variables, or if they are
/// on different devices.
fn parameters(variables: &[Averaged]) -> Result<Vec<Parameter>> {
    let Some(first) = variables.first() else {
        return Err(invalid("the VarMap has no float variables: build the model first"));
    };
    let mut parameters = Vec::new();
    for Averaged { name, tensor, dtype } in variables {
        if !tensor.device().same_device(first.tensor.device()) {
            return Err(invalid(format!("{name:?} and {:?} are on different devices", first.name)));
        }
        let device = comm_device(tensor.device())?;
        parameters.push(Parameter::new(name, comm_dtype(*dtype)?, tensor.dims()).device(device));
    }
    Ok(parameters)
}
