//! The [`Work`] that the user holds for a started call.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::task::Task;
use crate::base::{Error, Result};
use crate::process::ProcessArc;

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
///
/// For borrowed buffers there is [`scope`](crate::Communicator::scope). The second parameter keeps a scope's
/// work within it.
pub struct Work<B, Scope = &'static ()>(
    pub(super) ProcessArc<Task<B>>,
    pub(super) PhantomData<fn() -> Scope>,
);

impl<B: Send, S> Work<B, S> {
    /// Blocks until the call is done, and returns its buffers in argument order.
    pub fn wait(self) -> Result<B> {
        self.wait_or_recover().map_err(|(error, _)| error)
    }

    /// As [`wait`](Self::wait), but an error comes with the buffers that the call was given, if any.
    /// After `InvalidArgument` or `Mismatch` they are unchanged.
    pub fn wait_or_recover(self) -> std::result::Result<B, (Error, Option<B>)> {
        let task = self.0.get().map_err(|error| (error, None))?;
        task.wait();
        task.take()
    }

    /// Whether the call has ended, well or not, so that `wait` would not block.
    pub fn is_done(&self) -> bool {
        self.0.get().map_or(true, Task::test)
    }

    /// Withdraws a receive that has not matched a message, and hands back its buffer untouched. If it is too
    /// late for that, or the call is not a single receive, the call goes on and this gives it back.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(2, |comm| {
    /// let stop = comm.tagged(9).start_recv([7u8], 1 - comm.rank());
    /// match stop.cancel() {
    ///     Ok(buffer) => assert_eq!(buffer, [7]),
    ///     Err(too_late) => println!("received {:?}", too_late.wait()?),
    /// }
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    pub fn cancel(self) -> std::result::Result<B, Self> {
        self.0.get().ok().and_then(Task::cancel).ok_or(self)
    }
}

impl<B, S> Future for Work<B, S> {
    type Output = Result<B>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        let task = self.0.get()?;
        match task.test() || task.wake_later(context.waker()) {
            true => Poll::Ready(task.take().map_err(|(error, _)| error)),
            false => Poll::Pending,
        }
    }
}

impl<B, S> fmt::Debug for Work<B, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work").field("done", &self.0.get().map_or(true, Task::is_done)).finish()
    }
}
