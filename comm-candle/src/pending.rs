//! Started calls.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use candle_core::{Result, Tensor};
use comm_api::{Communicator, ReduceOp, Work};

use crate::Comm;
use crate::storage::{Output, snapshot};

type Finish<T> = Box<dyn Fn(comm_api::Tensor) -> Result<T> + Send>;

/// A call that runs in the background. It is also a future, which works on any executor. Dropping
/// it has the same effect as dropping a [`Work`]: a receive leaves its message for a later receive,
/// and any other call goes on.
#[must_use = "errors come from `wait`"]
pub struct Pending<T> {
    work: Work<comm_api::Tensor>,
    finish: Finish<T>,
}

impl<T> Pending<T> {
    pub(crate) fn new(
        work: Work<comm_api::Tensor>,
        finish: impl Fn(comm_api::Tensor) -> Result<T> + Send + 'static,
    ) -> Self {
        Self { work, finish: Box::new(finish) }
    }

    /// Waits for the call, and returns its result.
    pub fn wait(self) -> Result<T> {
        (self.finish)(self.work.wait()?)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.work.is_done()
    }

    /// As [`Work::cancel`]: withdraws a receive that has not matched a message yet. Any other call
    /// cannot be cancelled, and is returned as the error.
    pub fn cancel(self) -> std::result::Result<(), Self> {
        let Self { work, finish } = self;
        work.cancel().map(drop).map_err(|work| Self { work, finish })
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let result = ready!(Pin::new(&mut self.work).poll(context))?;
        Poll::Ready((self.finish)(result))
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_done", &self.is_done()).finish()
    }
}

/// A nonblocking call works on a copy of its input, which candle is free to overwrite meanwhile.
impl Comm {
    /// Starts an [`all_reduce`](Self::all_reduce), which has no gradient.
    pub fn start_all_reduce(&self, input: &Tensor, op: ReduceOp) -> Result<Pending<Tensor>> {
        let comm = self.on(input.device());
        let input = input.clone();
        let copy = self.or_refuse("all_reduce", snapshot(&comm, &input))?;
        Ok(Pending::new(comm.start_all_reduce(copy, op), move |sum| {
            Output::adopt(&comm, sum, input.device())?.without_gradient("start_all_reduce", &input)
        }))
    }

    /// Starts a [`send`](Self::send).
    pub fn start_send(&self, input: &Tensor, dst: usize) -> Result<Pending<()>> {
        let comm = self.on(input.device());
        Ok(Pending::new(comm.start_send(snapshot(&comm, input)?, dst), |_| Ok(())))
    }

    /// Starts a [`recv`](Self::recv).
    pub fn start_recv(&self, src: usize) -> Pending<Tensor> {
        let comm = self.clone();
        Pending::new(self.on(self.device()).start_recv_tensor(src), move |got| comm.received(got))
    }
}
