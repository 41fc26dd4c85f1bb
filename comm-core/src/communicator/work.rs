//! The [`Work`] that the user holds for a nonblocking call.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::claim::{Claim, Task};
use crate::base::{Error, Result};

/// A call that is running in the background. It owns the call's buffers, and hands them back from
/// [`wait`](Work::wait) or `.await`, on any executor.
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
/// For borrowed buffers, use [`scope`](crate::Communicator::scope). The second type parameter keeps
/// a scope's `Work` from leaving the scope.
///
/// # Cancel safety
///
/// - **Dropping a receive loses no message.** If it has not matched, it is withdrawn. If it has,
///   the message goes back to the front of its line, for the next receive. [`detach`](Self::detach)
///   lets it take the message instead.
/// - **A send or a collective goes on**, even if this rank exits first. If it fails and the program
///   never learns of that, the exit status is 1, or `launch` returns the error.
/// - **A collective's result is lost** with its `Work`. The first time that a collective's `Work` is
///   dropped after being polled as a future, the process warns.
/// - In a `start_send_recv` or a `start_exchange`, the receives follow the rule for receives, and
///   the sends follow the rule for sends.
/// - In a scope, a call whose `Work` is dropped goes on, and the scope waits for it.
///
/// To keep a call across a `select!` or a timeout, await `&mut work`:
///
/// ```
/// # use comm_api::prelude::*;
/// # use std::time::Duration;
/// # comm_api::launch(2, |comm| {
/// # tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
/// let mut work = comm.start_all_reduce(1u32, ReduceOp::Sum);
/// let sum = loop {
///     tokio::select! {
///         sum = &mut work => break sum?,
///         () = tokio::time::sleep(Duration::from_secs(1)) => println!("still waiting"),
///     }
/// };
/// assert_eq!(sum, 2);
/// # comm_api::Result::Ok(()) }) }).unwrap();
/// ```
pub struct Work<B, Scope = &'static ()> {
    pub(super) claim: Claim<B>,
    scope: PhantomData<fn() -> Scope>,
}

impl<B, S> Work<B, S> {
    pub(super) fn new(claim: Claim<B>) -> Self {
        Self { claim, scope: PhantomData }
    }
}

impl<B: Send, S> Work<B, S> {
    /// Blocks until the call is done, and returns its buffers in argument order.
    pub fn wait(self) -> Result<B> {
        self.wait_or_recover().map_err(|(error, _)| error)
    }

    /// As [`wait`](Self::wait), but an error comes with the buffers that the call was given, if
    /// any. After `InvalidArgument` or `Mismatch` they are unchanged.
    pub fn wait_or_recover(mut self) -> std::result::Result<B, (Error, Option<B>)> {
        self.claim.is_open = false;
        let task = self.claim.task().map_err(|error| (error, None))?;
        task.wait();
        task.take()
    }

    /// Whether the call has ended, with or without an error, so that `wait` would not block.
    pub fn is_done(&self) -> bool {
        // In a forked child, `wait` fails at once.
        self.claim.task().map_or(true, |task| task.test())
    }

    /// Withdraws a receive that has not matched a message, and hands back its buffer untouched. If
    /// the receive has matched, or the call is not a single receive, the call goes on and its
    /// `Work` is returned as the `Err`.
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
    pub fn cancel(mut self) -> std::result::Result<B, Self> {
        let Ok(Task::Message(task)) = self.claim.task() else { return Err(self) };
        let Some(buffer) = task.cancel() else { return Err(self) };
        self.claim.is_open = false;
        Ok(buffer)
    }

    /// Lets the call go on with no handle. Unlike a dropped receive, a detached receive consumes
    /// its message. Use it to skip a message, or when the buffer is a raw view of memory that the
    /// program reads directly.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(1, |comm| {
    /// comm.start_recv(0u8, 0).detach();
    /// comm.send(&1u8, 0)?;
    /// comm.send(&2u8, 0)?;
    /// assert_eq!(comm.start_recv(0u8, 0).wait()?, 2);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias = "MPI_Request_free")]
    pub fn detach(mut self) {
        self.claim.is_open = false;
    }
}

impl<B, S> Future for Work<B, S> {
    type Output = Result<B>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        let claim = &mut self.get_mut().claim;
        let task = claim.task()?;
        if !task.test() && !task.wake_later(context.waker()) {
            claim.was_polled = true;
            return Poll::Pending;
        }
        let result = task.take().map_err(|(error, _)| error);
        claim.is_open = false;
        Poll::Ready(result)
    }
}

impl<B, S> fmt::Debug for Work<B, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_done = self.claim.task().map_or(true, |task| task.finished_at().is_some());
        f.debug_struct("Work").field("done", &is_done).finish()
    }
}
