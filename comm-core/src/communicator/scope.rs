//! Started calls on borrowed buffers: the scope waits for them all before the borrows can end.

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};

use super::claim::{Claim, Reread};
use super::messages::Received;
use super::task::Task;
use super::{Communicator, Handle, Work};
use crate::base::{Error, Result, lock};
use crate::gpu::Stream;
use crate::message::Lent;
use crate::process::{Owner, ProcessArc, panics};
use crate::record::{Intent, Operation};
use crate::session::Session;

/// Starts calls whose buffers need only outlive a [`scope`](Communicator::scope). Each `start_*` is as the
/// communicator's.
#[derive(Clone)]
pub struct Scope<'scope, 'env: 'scope> {
    pub(super) handle: Handle,
    /// `None` only where `'scope` is `'static`.
    calls: Option<Arc<Calls>>,
    /// Both are invariant, as in `std::thread::Scope`.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// A [`Work`] that cannot leave its scope.
pub(super) type Scoped<'scope, B> = Work<B, &'scope ()>;

type Calls = Mutex<Vec<(Owner, Arc<dyn Joined>)>>;

/// What a scope does with a call, whatever its buffers.
trait Joined: Send + Sync {
    fn withdraw(&self);
    fn wait(&self);
    fn is_spent(&self) -> bool;
    /// Drops the buffers, and returns the error if nobody has looked at it.
    fn release(&self) -> Option<Error>;
}

impl<B: Send> Joined for Task<B> {
    fn withdraw(&self) {
        Task::withdraw(self);
    }

    fn wait(&self) {
        Task::wait(self);
    }

    fn is_spent(&self) -> bool {
        Task::is_spent(self)
    }

    fn release(&self) -> Option<Error> {
        if self.gives_back() && self.has_succeeded() {
            self.disown();
        }
        (!Task::is_spent(self)).then(|| self.take().err()).flatten().map(|(error, _)| error)
    }
}

impl Handle {
    /// Starts calls that own their buffers.
    #[inline]
    pub(super) fn unscoped(&self) -> Scope<'static, 'static> {
        Scope { handle: self.clone(), calls: None, lifetimes: PhantomData }
    }

    pub(super) fn scope<'env, T>(
        &self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        let calls = Arc::new(Calls::default());
        let scope =
            Scope { handle: self.clone(), calls: Some(calls.clone()), lifetimes: PhantomData };
        let ended = catch_unwind(AssertUnwindSafe(|| body(&scope)));
        let (mut unobserved, mut first_panic) = (None, None);
        // A call may start another, from a closure that it was given.
        let next = || Some(std::mem::take(&mut *lock(&calls))).filter(|calls| !calls.is_empty());
        while let Some(mut started) = next() {
            // The calls of a parent do not run in its forked child, whose copy of the memory they never touch.
            started.extract_if(.., |(owner, _)| !owner.is_current()).for_each(std::mem::forget);
            // No panic may end the scope early. One that passes through a call has ended that call.
            if !matches!(ended, Ok(Ok(_))) {
                started.iter().for_each(|(_, call)| _ = panics(|| call.withdraw()));
            }
            for (_, call) in &started {
                while panics(|| call.wait()) {}
                match catch_unwind(AssertUnwindSafe(|| call.release())) {
                    Ok(error) => unobserved = unobserved.or(error),
                    Err(panic) => _ = first_panic.get_or_insert(ManuallyDrop::new(panic)),
                }
            }
        }
        if let (Ok(_), Some(panic)) = (&ended, first_panic) {
            resume_unwind(ManuallyDrop::into_inner(panic));
        }
        let value = ended.unwrap_or_else(|panic| resume_unwind(panic))?;
        unobserved.map_or(Ok(value), Err)
    }
}

impl<'scope> Scope<'scope, '_> {
    /// The same scope, for calls with this [tag](Communicator::tagged).
    pub fn tagged(&self, tag: u32) -> Self {
        Self {
            handle: self.handle.with(|options| options.tag = tag),
            calls: self.calls.clone(),
            ..*self
        }
    }

    /// The same scope, for calls on another communicator or on a clone with other options.
    pub fn on(&self, comm: &impl Communicator) -> Self {
        Self { handle: comm.handle().clone(), calls: self.calls.clone(), ..*self }
    }

    /// Starts a collective that works on `buffers`, and hands them back.
    pub(super) fn start<B: Send + 'scope>(
        &self,
        streams: &[Option<Stream>],
        intent: Intent,
        buffers: B,
        body: impl FnOnce(&mut Session<'_>, &mut B) -> Result<()> + Send + 'scope,
    ) -> Scoped<'scope, B> {
        self.start_with(streams, intent, Some(buffers), |session, buffers| {
            buffers.as_mut().map_or(Ok(()), |buffers| body(session, buffers))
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
        // SAFETY: `keep` follows, with nothing that can unwind once the call has been started.
        self.keep(unsafe { self.handle.start(streams, intent, slot, body) })
    }

    /// `reread` finds the buffers of the receives in the result. It is `None` if there are only sends.
    pub(super) fn start_transfers<B: Send + 'scope, R: Send + 'scope>(
        &self,
        intent: Intent,
        buffers: B,
        lend: impl for<'b> FnOnce(&'b mut B) -> Result<Vec<Lent<'b>>>,
        result: fn(B, Received) -> R,
        reread: Option<Reread<R>>,
    ) -> Scoped<'scope, R> {
        let intent = Intent { is_started: true, ..intent };
        // In a scope the caller has the message, unless it came as a new tensor.
        let reread =
            reread.filter(|_| self.calls.is_none() || intent.operation == Operation::RecvTensor);
        // SAFETY: as in `start_with`.
        self.keep(unsafe { self.handle.start_transfers(intent, buffers, lend, result, reread) })
    }

    /// Sees that `task` ends, and gives up its buffers, within `'scope`.
    fn keep<B: Send + 'scope>(&self, task: ProcessArc<Task<B>>) -> Scoped<'scope, B> {
        if let Some(calls) = &self.calls {
            let call: Arc<dyn Joined + 'scope> = task.arc.clone();
            let mut calls = lock(calls);
            if calls.len() == calls.capacity() {
                calls.retain(|(owner, call)| !(owner.is_current() && call.is_spent()));
                let live = calls.len();
                calls.reserve(live);
            }
            // SAFETY: `Handle::scope` empties the list before `'scope` ends.
            let call =
                unsafe { std::mem::transmute::<Arc<dyn Joined + 'scope>, Arc<dyn Joined>>(call) };
            calls.push((task.owner, call));
        }
        Work(Claim { task, is_open: self.calls.is_none(), was_polled: false }, PhantomData)
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(&self.handle).finish()
    }
}
