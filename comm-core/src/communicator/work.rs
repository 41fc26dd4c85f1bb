//! Started calls, and the [`Work`] that the user holds for each.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Waker};

use crate::base::{Error, Result, lock};
use crate::communicator::Handle;
use crate::communicator::worker::Job;
use crate::process::warn;
use crate::record::Intent;
use crate::session::Session;

/// A call that is running in the background. It owns the call's buffers, and hands them back from
/// [`wait`](Work::wait) or `.await`, on any executor.
///
/// Dropping or forgetting it cancels nothing: the call still runs, even if this rank exits first. If
/// a dropped one fails, a warning says so.
///
/// ```
/// # use comm_api::prelude::*;
/// comm_api::launch(2, |comm| {
///     let work = comm.start_all_reduce(vec![1u32, 2], ReduceOp::Sum);
///     // ... compute something else ...
///     assert_eq!(work.wait()?, [2, 4]);
///     comm_api::Result::Ok(())
/// })?;
/// # comm_api::Result::Ok(())
/// ```
///
/// A buffer in flight cannot be touched, since the call owns it:
///
/// ```compile_fail,E0382
/// # use comm_api::prelude::*;
/// # fn f(comm: AnyCommunicator) {
/// let mut data = vec![1.0f32; 4];
/// let work = comm.start_all_reduce(data, ReduceOp::Sum);
/// data[0] = 2.0;
/// # }
/// ```
///
/// Nor can it be a borrow, which could end while the call runs:
///
/// ```compile_fail,E0597
/// # use comm_api::prelude::*;
/// # fn f(comm: AnyCommunicator) {
/// let mut data = vec![1.0f32; 4];
/// std::mem::forget(comm.start_recv(&mut data, 0));
/// # }
/// ```
pub struct Work<B>(Arc<Task<B>>);

/// The buffers, if the call has any to give back, and how it ended.
type Outcome<B> = std::result::Result<B, (Error, Option<B>)>;

type Body<B> = Box<dyn FnOnce() -> Outcome<B> + Send>;

struct Task<B> {
    progress: Mutex<Stage<B>>,
    finished: Condvar,
}

struct Stage<B> {
    /// Taken by whoever comes first: the worker, or a caller of `wait` that would only idle.
    body: Option<Body<B>>,
    outcome: Option<Outcome<B>>,
    done: bool,
    waker: Option<Waker>,
    sleeper: bool,
}

impl<B: Send> Job for Task<B> {
    fn run(&self) {
        let Some(body) = lock(&self.progress).body.take() else { return };
        let outcome = body();
        let mut stage = lock(&self.progress);
        (stage.outcome, stage.done) = (Some(outcome), true);
        let (waker, sleeper) = (stage.waker.take(), stage.sleeper);
        drop(stage);
        if sleeper {
            self.finished.notify_one();
        }
        waker.into_iter().for_each(Waker::wake);
    }
}

impl<B> Drop for Task<B> {
    fn drop(&mut self) {
        if let Some(Err((error, _))) = lock(&self.progress).outcome.take() {
            warn(&format!("a started call failed, and nothing waited for it: {error}"));
        }
    }
}

impl<B: Send> Work<B> {
    /// Blocks until the call is done, and returns its buffers in argument order.
    pub fn wait(self) -> Result<B> {
        self.wait_or_recover().map_err(|(error, _)| error)
    }

    /// As [`wait`](Self::wait), but an error comes with the buffers that the call was given, if any.
    /// After `InvalidArgument` or `Mismatch` they are unchanged.
    pub fn wait_or_recover(self) -> std::result::Result<B, (Error, Option<B>)> {
        self.0.run();
        let mut stage = lock(&self.0.progress);
        while !stage.done {
            stage.sleeper = true;
            stage = self.0.finished.wait(stage).unwrap_or_else(PoisonError::into_inner);
        }
        stage.take()
    }

    /// Whether the call has ended, well or not, so that `wait` would not block.
    pub fn is_done(&self) -> bool {
        lock(&self.0.progress).done
    }
}

impl<B> Stage<B> {
    fn take(&mut self) -> Outcome<B> {
        let taken = || Err((Error::invalid("this work's result was already taken"), None));
        self.outcome.take().unwrap_or_else(taken)
    }
}

impl<B> Future for Work<B> {
    type Output = Result<B>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        let mut stage = lock(&self.0.progress);
        if stage.done {
            return Poll::Ready(stage.take().map_err(|(error, _)| error));
        }
        stage.waker = Some(context.waker().clone());
        Poll::Pending
    }
}

impl<B> fmt::Debug for Work<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work").field("done", &lock(&self.0.progress).done).finish()
    }
}

impl Handle {
    /// Starts a call that works on `buffers`, and hands them back.
    pub(crate) fn start<B: Send + 'static>(
        &self,
        intent: Intent,
        buffers: B,
        body: impl FnOnce(&mut Session<'_>, &mut B) -> Result<()> + Send + 'static,
    ) -> Work<B> {
        self.start_with(intent, Some(buffers), |session, buffers| {
            buffers.as_mut().map_or(Ok(()), |buffers| body(session, buffers))
        })
    }

    /// Starts a call that leaves its result in `slot`.
    pub(crate) fn start_with<B: Send + 'static>(
        &self,
        intent: Intent,
        mut slot: Option<B>,
        body: impl FnOnce(&mut Session<'_>, &mut Option<B>) -> Result<()> + Send + 'static,
    ) -> Work<B> {
        // The ticket is taken under the lock, so that the worker gets jobs in ticket order.
        let mut worker = lock(&self.shared.worker);
        let (handle, ticket) = (self.clone(), self.shared.queue.ticket());
        let body: Body<B> = Box::new(move || {
            let run = || handle.run(Some(ticket), intent, |session| body(session, &mut slot));
            let panicked = |_| Err(handle.shared.fail(Error::backend("a started call panicked")));
            match (catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(panicked), slot) {
                (Ok(()), Some(result)) => Ok(result),
                (Ok(()), None) => Err((Error::backend("the call left no result"), None)),
                (Err(error), buffers) => Err((error, buffers)),
            }
        });
        let stage =
            Stage { body: Some(body), outcome: None, done: false, waker: None, sleeper: false };
        let task = Arc::new(Task { progress: Mutex::new(stage), finished: Condvar::new() });
        let submitted = worker.submit(ticket, task.clone());
        drop(worker);
        // With no thread, the call is still made, only not in the background.
        submitted.unwrap_or_else(|job| job.run());
        Work(task)
    }
}
