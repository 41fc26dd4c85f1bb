//! Started calls, and the [`Work`] that the user holds for each.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::task::{Context, Poll, Waker};

use super::Handle;
use crate::base::{Error, Result, lock};
use crate::process::{Caller, ProcessArc, calling_back, is_exiting};
use crate::record::{Intent, Subject};
use crate::session::Session;
use crate::state::{Shared, StartedCall, Unobserved};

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
pub struct Work<B>(ProcessArc<Task<B>>);

/// The buffers, if the call has any to give back, and how it ended.
type Outcome<B> = std::result::Result<B, (Error, Option<B>)>;

type Body<B> = Box<dyn FnOnce() -> Outcome<B> + Send>;

struct Task<B> {
    state: Mutex<TaskState<B>>,
    finished: Condvar,
}

struct TaskState<B> {
    /// Run by whichever takes it first: the worker, or a thread in `wait`.
    body: Option<Body<B>>,
    outcome: Option<Outcome<B>>,
    done: bool,
    waker: Option<Waker>,
    /// Whether a thread is blocked on `finished`.
    sleeper: bool,
    /// Weak, since a finished call must not keep its communicator alive.
    communicator: Weak<Shared>,
    unobserved: Arc<Unobserved>,
}

impl<B: Send> StartedCall for Task<B> {
    fn run(&self) {
        let Some(body) = lock(&self.state).body.take() else { return };
        let outcome = body();
        let mut state = lock(&self.state);
        (state.outcome, state.done) = (Some(outcome), true);
        let (waker, sleeper) = (state.waker.take(), state.sleeper);
        let waker = waker.map(|waker| (waker, state.communicator.clone()));
        drop(state);
        if sleeper {
            self.finished.notify_one();
        }
        if let Some((waker, communicator)) = waker {
            wake(waker, &communicator);
        }
    }
}

/// A task whose waker panics will not make its next call, so the peers are told.
fn wake(waker: Waker, communicator: &Weak<Shared>) {
    if is_exiting() {
        return std::mem::forget(waker);
    }
    let caller = Caller { communicator: communicator.as_ptr().addr(), in_call: false };
    if calling_back(caller, || catch_unwind(|| waker.wake())).is_err() {
        communicator
            .upgrade()
            .inspect(|shared| _ = shared.fail_by_panic(&"a started call's waker"));
    }
}

impl<B> Drop for Task<B> {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Some(Err((error, _))) = state.outcome.take() {
            state.unobserved.add(error);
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
        self.0.get().map_err(|error| (error, None))?.run();
        let mut state = lock(&self.0.state);
        while !state.done {
            state.sleeper = true;
            state = self.0.finished.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        state.take()
    }

    /// Whether the call has ended, well or not, so that `wait` would not block.
    pub fn is_done(&self) -> bool {
        self.0.is_done()
    }
}

impl<B> ProcessArc<Task<B>> {
    fn is_done(&self) -> bool {
        self.get().map_or(true, |task| lock(&task.state).done)
    }
}

impl<B> TaskState<B> {
    fn take(&mut self) -> Outcome<B> {
        let taken = || Err((Error::invalid("this work's result was already taken"), None));
        self.outcome.take().unwrap_or_else(taken)
    }
}

impl<B> Future for Work<B> {
    type Output = Result<B>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        // Wakers are the user's code, so they are cloned and dropped with the lock free.
        let mut waker = Some(context.waker().clone());
        let mut state = lock(&self.0.get()?.state);
        if state.done {
            return Poll::Ready(state.take().map_err(|(error, _)| error));
        }
        std::mem::swap(&mut state.waker, &mut waker);
        Poll::Pending
    }
}

impl<B> fmt::Debug for Work<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work").field("done", &self.0.is_done()).finish()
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
        let task = |body, unobserved| {
            let communicator = Arc::downgrade(&self.shared.arc);
            let (outcome, done, waker, sleeper) = Default::default();
            let state = TaskState { body, outcome, done, waker, sleeper, communicator, unobserved };
            ProcessArc::new(Task { state: Mutex::new(state), finished: Condvar::new() })
        };
        let handle = self.clone();
        let call = move |ticket| -> Body<B> {
            Box::new(move || {
                let run = || handle.run(ticket, intent, |session| body(session, &mut slot));
                let subject = Subject(&intent, handle.options.label.as_ref());
                let panicked = |_| Err(handle.shared.fail_by_panic(&subject));
                match (catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(panicked), slot) {
                    (Ok(()), Some(result)) => Ok(result),
                    (Ok(()), None) => Err((Error::backend("the call left no result"), None)),
                    (Err(error), buffers) => Err((error, buffers)),
                }
            })
        };
        // A call that cannot go to the worker runs here, where it fails at once.
        let Ok(shared) = self.shared.get() else {
            let task = task(Some(call(None)), Unobserved::with_no_rank());
            task.run();
            return Work(task);
        };
        // The ticket is taken under the lock, so that the worker gets calls in ticket order.
        let mut worker = lock(&shared.worker);
        let ticket = shared.queue.ticket();
        let task = task(Some(call(Some(ticket))), shared.member.unobserved.clone());
        let submitted = worker.submit(ticket, task.arc.clone());
        drop(worker);
        if let Err(error) = submitted {
            shared.fail(error.in_call(&Subject(&intent, self.options.label.as_ref()), shared.rank));
            task.run();
        }
        Work(task)
    }
}
