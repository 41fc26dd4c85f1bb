//! A started call, which any number of threads may wait for.

use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use comm_api::{Error, ErrorKind, Result};
use pyo3::prelude::*;

use crate::error::to_python;
use crate::memory::Borrowed;

/// How a call has ended. A receive gives its sender.
type Outcome = Result<Option<usize>>;

/// The library's `Work`, whatever its buffers.
pub trait Pending: Send {
    fn is_done(&self) -> bool;
    fn wait(self: Box<Self>) -> Outcome;
    fn poll(&mut self, waker: &Waker) -> Poll<Outcome>;
    /// Withdraws a receive that has not matched. Any other call is given back.
    fn cancel(self: Box<Self>) -> Option<Box<dyn Pending>>;
    /// Lets the call go on. A receive then still fills its tensor, which a drop would stop.
    fn detach(self: Box<Self>);
}

struct Typed<B, F> {
    work: comm_api::Work<B>,
    /// It reads the outcome from what the call gives back.
    read: F,
}

pub fn pending<B: Send + 'static>(work: comm_api::Work<B>) -> Box<dyn Pending> {
    pending_with(work, |_| Ok(None))
}

pub fn pending_with<B: Send + 'static>(
    work: comm_api::Work<B>,
    read: impl Fn(B) -> Outcome + Send + 'static,
) -> Box<dyn Pending> {
    Box::new(Typed { work, read })
}

impl<B: Send + 'static, F: Fn(B) -> Outcome + Send + 'static> Pending for Typed<B, F> {
    fn is_done(&self) -> bool {
        self.work.is_done()
    }

    fn wait(self: Box<Self>) -> Outcome {
        self.work.wait().and_then(self.read)
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Outcome> {
        let polled = Pin::new(&mut self.work).poll(&mut Context::from_waker(waker));
        polled.map(|result| result.and_then(&self.read))
    }

    fn cancel(self: Box<Self>) -> Option<Box<dyn Pending>> {
        match self.work.cancel() {
            Ok(_) => None,
            Err(work) => Some(pending_with(work, self.read)),
        }
    }

    fn detach(self: Box<Self>) {
        self.work.detach();
    }
}

#[pyclass(frozen, module = "comm_torch._native")]
pub struct Work {
    /// Whoever takes it sets `outcome`. It is locked only with the GIL, so a forked child finds it free.
    running: Mutex<Option<Running>>,
    outcome: OnceLock<Outcome>,
}

struct Running {
    call: Box<dyn Pending>,
    /// Freeing these may run Python, so they are never dropped under the lock.
    tensors: Borrowed,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Work {
    pub fn new(call: Box<dyn Pending>, tensors: Borrowed) -> Self {
        Self { running: Mutex::new(Some(Running { call, tensors })), outcome: OnceLock::new() }
    }

    fn take(&self) -> Option<Running> {
        lock(&self.running).take()
    }

    /// Has `waker` woken when the call ends. Returns false if it has ended, or if a thread is waiting for it.
    pub fn wake_at_end(&self, waker: &Waker) -> bool {
        let Some(mut running) = self.take() else { return false };
        match running.call.poll(waker) {
            Poll::Pending => {
                *lock(&self.running) = Some(running);
                true
            }
            Poll::Ready(outcome) => {
                _ = self.outcome.set(outcome);
                false
            }
        }
    }
}

#[pymethods]
impl Work {
    fn is_done(&self) -> bool {
        match &*lock(&self.running) {
            Some(running) => running.call.is_done(),
            None => self.outcome.get().is_some(),
        }
    }

    /// Returns the sender, if it is a receive.
    fn wait(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        let outcome = match self.take() {
            Some(Running { call, tensors: _tensors }) => {
                py.detach(|| self.outcome.get_or_init(|| call.wait()))
            }
            None => py.detach(|| self.outcome.wait()),
        };
        outcome.clone().map_err(|error| to_python(py, &error))
    }

    /// Withdraws a receive that has not matched. It then fails with `cause`.
    fn cancel(&self, cause: &str) {
        let Some(Running { call, tensors }) = self.take() else { return };
        match call.cancel() {
            Some(call) => *lock(&self.running) = Some(Running { call, tensors }),
            None => _ = self.outcome.set(Err(Error::new(ErrorKind::Backend, cause))),
        }
    }
}

impl Drop for Work {
    /// A call goes on without its work, so its tensors must too.
    fn drop(&mut self) {
        let Some(Running { mut call, tensors }) = self.take() else { return };
        if !call.is_done() {
            let release = Arc::new(Release(Mutex::new(ManuallyDrop::new(tensors))));
            if call.poll(&release.clone().into()).is_ready() {
                release.wake();
            }
        }
        call.detach();
    }
}

/// Frees a call's tensors when it is woken, and never otherwise.
struct Release(Mutex<ManuallyDrop<Borrowed>>);

impl Wake for Release {
    fn wake(self: Arc<Self>) {
        let _tensors = std::mem::take(&mut **lock(&self.0));
    }
}
