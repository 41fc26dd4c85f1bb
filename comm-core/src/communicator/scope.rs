//! Nonblocking calls on borrowed buffers. The scope waits for them all before the borrows can end.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use super::claim::{Claim, OwnedTask};
use super::collective_task::CollectiveTask;
use super::handle::Handle;
use super::work::Work;
use crate::base::{Error, Result, SpinLock};
use crate::gpu::Stream;
use crate::message::{Destination, LentList, MessageTask, ResultForm};
use crate::process::{Owner, panics};
use crate::record::{Intent, Operation};
use crate::session::Session;

/// Starts calls whose buffers need only outlive a [`scope`](crate::Communicator::scope). Each
/// `start_*` method works like the communicator's method of the same name.
#[derive(Clone)]
pub struct Scope<'scope, 'env: 'scope> {
    pub(super) handle: Handle,
    /// The calls that the scope must wait for. This is `None` for unscoped calls, where `'scope` is
    /// `'static`.
    calls: Option<Arc<SpinLock<Calls>>>,
    /// Both lifetimes are invariant, as in `std::thread::Scope`.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// A [`Work`] that cannot leave its scope.
pub(super) type Scoped<'scope, B> = Work<B, &'scope ()>;

/// An exchange's receives and sends, each with its peer.
pub(super) type Lists<O, I> = (Vec<(O, usize)>, Vec<(I, usize)>);

/// What a scope does with a call, whatever its buffers are.
trait ScopedCall: Send + Sync {
    /// Ends the call's receives that have not matched.
    fn withdraw(&self) {}
    fn wait(&self);
    /// Whether the call is done, and its result has been taken.
    fn is_spent(&self) -> bool;
    /// Drops the buffers of a call that is done. Returns the call's error, unless the program has
    /// already taken it.
    fn release(&self) -> Option<Error>;
}

impl<B: Send> ScopedCall for CollectiveTask<B> {
    fn wait(&self) {
        CollectiveTask::wait(self);
    }

    fn is_spent(&self) -> bool {
        CollectiveTask::is_spent(self)
    }

    fn release(&self) -> Option<Error> {
        if self.is_spent() { None } else { self.take().err().map(|(error, _)| error) }
    }
}

impl<B: Send> ScopedCall for MessageTask<B> {
    fn withdraw(&self) {
        MessageTask::withdraw(self);
    }

    fn wait(&self) {
        MessageTask::wait(self);
    }

    fn is_spent(&self) -> bool {
        MessageTask::is_spent(self)
    }

    fn release(&self) -> Option<Error> {
        if self.gives_back() && self.has_succeeded() {
            // Nobody has taken the received tensor, so put its message back.
            self.disown();
        }
        if self.is_spent() { None } else { self.take().err().map(|(error, _)| error) }
    }
}

/// The calls that a scope has yet to wait for.
struct Calls {
    /// The process that started the calls.
    owner: Owner,
    list: Vec<Arc<dyn ScopedCall>>,
}

impl Calls {
    /// The list of calls. In a forked child, the parent's calls are first forgotten.
    #[inline]
    fn of_this_process(&mut self) -> &mut Vec<Arc<dyn ScopedCall>> {
        if !self.owner.is_current() {
            // A parent's calls do not run in its forked child, and never touch the child's memory.
            std::mem::forget(std::mem::take(&mut self.list));
            self.owner = Owner::current();
        }
        &mut self.list
    }

    #[inline]
    fn push(&mut self, call: Arc<dyn ScopedCall>) {
        let list = self.of_this_process();
        if list.len() == list.capacity() {
            // Before the list grows, drop the finished calls, or a long-lived scope would grow
            // without limit. Reserving as much again keeps this scan rare.
            list.retain(|call| !call.is_spent());
            list.reserve(list.len());
        }
        list.push(call);
    }
}

/// What a scope has found while it waited for its calls.
#[derive(Default)]
struct Leftovers {
    /// The first error that nobody had taken.
    error: Option<Error>,
    /// The first panic from dropping a buffer. If the panic is not resumed, its payload is leaked,
    /// since dropping the payload might panic again.
    panic: Option<ManuallyDrop<Box<dyn Any + Send>>>,
}

impl Leftovers {
    /// Waits for a call, and drops its buffers. No panic gets out, since that would end the scope
    /// while other calls still borrow from it.
    fn finish(&mut self, call: Arc<dyn ScopedCall>) {
        // A panic inside `wait` ends the call, so the next try returns.
        while panics(|| call.wait()) {}
        match catch_unwind(AssertUnwindSafe(|| call.release())) {
            Ok(error) => self.error = self.error.take().or(error),
            Err(panic) => self.panic = self.panic.take().or(Some(ManuallyDrop::new(panic))),
        }
    }
}

impl Handle {
    /// Starts calls that own their buffers.
    #[inline]
    pub(super) fn unscoped(&self) -> Scope<'static, 'static> {
        Scope { handle: self.clone(), calls: None, lifetimes: PhantomData }
    }

    /// Runs `body`, and then waits for every call that was started in the scope, even if `body` has
    /// failed or panicked.
    ///
    /// Of the things that may have gone wrong, the first in this list is reported: a panic in
    /// `body`, a panic from dropping a buffer, the error of `body`, and an error that nobody has
    /// taken.
    pub(super) fn scope<'env, T>(
        &self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        let calls = Arc::new(SpinLock::new(Calls { owner: Owner::current(), list: Vec::new() }));
        let scope =
            Scope { handle: self.clone(), calls: Some(calls.clone()), lifetimes: PhantomData };
        let ended = catch_unwind(AssertUnwindSafe(|| body(&scope)));
        let has_body_succeeded = matches!(ended, Ok(Ok(_)));

        let mut leftovers = Leftovers::default();
        // This is a loop because a call may start another, from a closure that it was given.
        loop {
            let started = std::mem::take(calls.lock().of_this_process());
            if started.is_empty() {
                break;
            }
            if !has_body_succeeded {
                // The messages may never be sent now, so do not wait for unmatched receives.
                for call in &started {
                    panics(|| call.withdraw());
                }
            }
            for call in started {
                leftovers.finish(call);
            }
        }

        let result = ended.unwrap_or_else(|panic| resume_unwind(panic));
        if let Some(panic) = leftovers.panic {
            resume_unwind(ManuallyDrop::into_inner(panic));
        }
        let value = result?;
        leftovers.error.map_or(Ok(value), Err)
    }
}

impl<'scope> Scope<'scope, '_> {
    /// The same scope, for calls on `handle`.
    pub(super) fn with_handle(&self, handle: Handle) -> Self {
        Self { handle, calls: self.calls.clone(), lifetimes: PhantomData }
    }

    /// Starts a collective that works on `buffers`, and hands them back.
    pub(super) fn start<B: Send + 'scope>(
        &self,
        streams: &[Option<Stream>],
        intent: Intent,
        buffers: B,
        body: impl FnOnce(&mut Session<'_>, &mut B) -> Result<()> + Send + 'scope,
    ) -> Scoped<'scope, B> {
        self.start_with(streams, intent, Some(buffers), |session, buffers| match buffers {
            Some(buffers) => body(session, buffers),
            None => Ok(()),
        })
    }

    /// Starts a collective that leaves its result in `slot`.
    pub(super) fn start_with<B: Send + 'scope>(
        &self,
        streams: &[Option<Stream>],
        intent: Intent,
        slot: Option<B>,
        body: impl FnOnce(&mut Session<'_>, &mut Option<B>) -> Result<()> + Send + 'scope,
    ) -> Scoped<'scope, B> {
        // SAFETY: `keep` makes the scope end the task within `'scope`. Nothing can unwind between
        // the start of the call and `keep`.
        let task = unsafe { self.handle.start_collective(streams, intent, slot, body) };
        self.keep(&task.arc);
        self.work(OwnedTask::Collective(task))
    }

    /// Starts the transfers that `lend` makes from the buffers in `result`. `destination` finds the
    /// part of `result` that each receive writes to.
    #[inline]
    pub(super) fn start_transfers<R: Send + 'scope>(
        &self,
        intent: Intent,
        result: R,
        lend: impl for<'b> FnOnce(&'b mut R) -> Result<LentList<'b>>,
        destination: for<'b> fn(&'b mut R, usize) -> Destination<'b>,
    ) -> Scoped<'scope, R> {
        let intent = Intent { is_started: true, ..intent };
        let has_buffers = intent.operation != Operation::RecvTensor;
        // In a scope the buffer may be borrowed, so the caller can read a message that has filled
        // it, even without the `Work`. Such a message must not be put back.
        let is_with_caller = has_buffers && self.calls.is_some();
        let gives_back = intent.operation != Operation::Send && !is_with_caller;
        let form = ResultForm { destination, gives_back, has_buffers };
        // SAFETY: `keep` makes the scope end the task within `'scope`. Nothing can unwind between
        // the start of the call and `keep`.
        let task = unsafe { self.handle.start_transfers(&intent, result, form, lend) };
        self.keep(&task.arc);
        self.work(OwnedTask::Message(task))
    }

    /// Adds `task` to the scope's list, so that it ends and gives up its buffers within `'scope`.
    /// An unscoped call needs no list, since its `'scope` is `'static`.
    #[inline]
    fn keep(&self, task: &Arc<impl ScopedCall + 'scope>) {
        let Some(calls) = &self.calls else { return };
        let call: Arc<dyn ScopedCall + 'scope> = task.clone();
        // SAFETY: `Handle::scope` empties the list before `'scope` ends.
        let call = unsafe {
            std::mem::transmute::<Arc<dyn ScopedCall + 'scope>, Arc<dyn ScopedCall>>(call)
        };
        calls.lock().push(call);
    }

    #[inline]
    fn work<B>(&self, task: OwnedTask<B>) -> Scoped<'scope, B> {
        Work::new(Claim { task, is_open: self.calls.is_none(), was_polled: false })
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(&self.handle).finish()
    }
}
