//! Joins a call's result to candle's graph.

use std::sync::Mutex;

use candle_core::{CpuStorage, CudaStorage, CustomOp1, Layout, Result, Shape, Storage, Tensor};

use crate::Comm;
use crate::error::invalid;
use crate::pairing::ForwardCall;
use crate::storage::{Output, no_such_storage};

impl Output {
    /// Turns this result of `call` into a tensor in `input`'s graph. `backward` maps the result's
    /// gradient to `input`'s gradient.
    pub fn with_gradient(
        self,
        call: &'static str,
        input: &Tensor,
        backward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        if input.track_op() {
            input.apply_op1(Node { call, output: Mutex::new(Some(self)), backward })
        } else {
            Ok(self.into_tensor())
        }
    }

    /// As `with_gradient`, for a `backward` that is a collective on `comm`.
    pub fn with_collective_gradient(
        self,
        comm: &Comm,
        call: &'static str,
        input: &Tensor,
        backward: impl Fn(&Comm, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        if !input.track_op() {
            return Ok(self.into_tensor());
        }
        let forward = ForwardCall::new(comm, call)?;
        let comm = comm.clone();
        self.with_gradient(call, input, move |gradient| {
            forward.check_pairing(&comm)?;
            backward(&comm, gradient)
        })
    }

    /// As `with_gradient`, for a call that has no gradient. A backward pass through the call fails.
    /// Detaching the result instead would silently give wrong gradients.
    pub fn without_gradient(self, call: &'static str, input: &Tensor) -> Result<Tensor> {
        self.with_gradient(call, input, move |_| {
            Err(invalid(format!("{call} has no gradient: detach its input")))
        })
    }
}

/// A node of candle's graph whose output has already been computed. Its forward pass only hands
/// that output over.
struct Node<F> {
    call: &'static str,
    output: Mutex<Option<Output>>,
    backward: F,
}

impl<F> Node<F> {
    fn take(&self) -> Option<Output> {
        self.output.lock().ok()?.take()
    }
}

impl<F: Fn(&Tensor) -> Result<Tensor>> CustomOp1 for Node<F> {
    fn name(&self) -> &'static str {
        self.call
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        match self.take() {
            Some(Output { storage: Storage::Cpu(storage), shape }) => Ok((storage, shape)),
            _ => Err(no_such_storage()),
        }
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        match self.take() {
            Some(Output { storage: Storage::Cuda(storage), shape }) => Ok((storage, shape)),
            _ => Err(no_such_storage()),
        }
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        (self.backward)(gradient).map(Some)
    }
}
