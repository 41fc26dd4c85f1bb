//! A started call, which any number of threads may wait for.

use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use comm_api::{Error, ErrorKind, Result};
use pyo3::prelude::*;

use crate::error::to_python;
use crate::memory::Borrowed;

/// The result of a call. A successful receive gives `Some` of the sender's rank, and any other
/// successful call gives `None`.
type Outcome = Result<Option<usize>>;

/// A `comm_api::Work` with the type of its buffers erased.
pub trait Pending: Send {
    fn is_done(&self) -> bool;
    fn wait(self: Box<Self>) -> Outcome;
    fn poll(&mut self, waker: &Waker) -> Poll<Outcome>;
    /// Cancels a receive that no message has matched yet, and returns `None`. Any other call cannot
    /// be cancelled, and is returned in `Some`.
    fn cancel(self: Box<Self>) -> Option<Box<dyn Pending>>;
    /// Lets the call finish in the background. A detached receive still fills its tensor, whereas a
    /// dropped receive would be cancelled.
    fn detach(self: Box<Self>);
}

struct Typed<B, F> {
    work: comm_api::Work<B>,
    /// Turns the value that the finished call returns into an `Outcome`.
    read: F,
}

/// Erases the type of `work`, for a call that has no sender to report.
pub fn pending<B: Send + 'static>(work: comm_api::Work<B>) -> Box<dyn Pending> {
    pending_with(work, |_| Ok(None))
}

/// Erases the type of `work`. If the call succeeds, `read` turns its value into the `Outcome`.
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
    /// The unfinished call. A thread that takes the call out must either put it back or set
    /// `outcome`. The mutex is locked only while the GIL is held, so a forked child never finds the
    /// mutex locked.
    running: Mutex<Option<Running>>,
    outcome: OnceLock<Outcome>,
}

struct Running {
    call: Box<dyn Pending>,
    /// Dropping the tensors may run Python code, so they are never dropped while `running` is
    /// locked.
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

    /// Arranges for `waker` to be woken when the call ends, and returns true. Returns false, and
    /// will not wake `waker`, if the call has already ended or another thread is waiting for the
    /// call.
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

    /// Waits for the call to end, with the GIL released. Returns the sender's rank for a receive,
    /// and `None` for other calls. The first thread takes the call and waits for it. Other threads
    /// wait for that thread to set `outcome`.
    fn wait(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        let outcome = match self.take() {
            Some(Running { call, tensors: _tensors }) => {
                py.detach(|| self.outcome.get_or_init(|| call.wait()))
            }
            None => py.detach(|| self.outcome.wait()),
        };
        outcome.clone().map_err(|error| to_python(py, &error))
    }

    /// Cancels a receive that no message has matched yet, so that `wait` fails with `cause`. Does
    /// nothing for any other call, or if a thread is already waiting.
    fn cancel(&self, cause: &str) {
        let Some(Running { call, tensors }) = self.take() else { return };
        match call.cancel() {
            Some(call) => *lock(&self.running) = Some(Running { call, tensors }),
            None => _ = self.outcome.set(Err(Error::new(ErrorKind::Backend, cause))),
        }
    }
}

impl Drop for Work {
    /// An unfinished call continues after its `Work` is dropped, so its tensors must stay alive.
    /// They are moved into a waker, which frees them when the call ends.
    fn drop(&mut self) {
        let Some(Running { mut call, tensors }) = self.take() else { return };
        if !call.is_done() {
            let release = Arc::new(Release(Mutex::new(ManuallyDrop::new(tensors))));
            if call.poll(&release.clone().into()).is_ready() {
                // The call has ended since `is_done`, so the library will not wake the waker.
                release.wake();
            }
        }
        call.detach();
    }
}

/// A waker that frees a call's tensors. If it is dropped without being woken, the tensors are
/// leaked, because the call may still be using them.
struct Release(Mutex<ManuallyDrop<Borrowed>>);

impl Wake for Release {
    fn wake(self: Arc<Self>) {
        let _tensors = std::mem::take(&mut **lock(&self.0));
    }
}
