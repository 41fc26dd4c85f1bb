//! Joins a call's result to candle's graph.

use std::sync::Mutex;

use candle_core::{CpuStorage, CudaStorage, CustomOp1, Layout, Result, Shape, Storage, Tensor};

use crate::Comm;
use crate::error::invalid;
use crate::pairing::ForwardCall;
use crate::storage::{Output, no_such_storage};

impl Output {
    /// The tensor that `call` has made of `input`. `backward` takes its gradient to `input`'s.
    pub fn with_gradient(
        self,
        call: &'static str,
        input: &Tensor,
        backward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        match input.track_op() {
            true => input.apply_op1(Node { call, output: Mutex::new(Some(self)), backward }),
            false => Ok(self.into_tensor()),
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

    /// As `with_gradient`, for a call that has none. To detach the result would make a wrong one in silence.
    pub fn without_gradient(self, call: &'static str, input: &Tensor) -> Result<Tensor> {
        self.with_gradient(call, input, move |_| {
            Err(invalid(format!("{call} has no gradient: detach its input")))
        })
    }
}

/// An op whose forward pass has been made, and only hands its output over.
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
