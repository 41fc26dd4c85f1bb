//! A started call, between the thread that finishes it and the one that takes its result.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, Weak};
use std::task::Waker;

use super::Handle;
use crate::base::{Error, ErrorKind, Result, lock};
use crate::gpu::{Handoff, Stream, WorkLog};
use crate::message::{CallId, Endpoint};
use crate::process::{Caller, ProcessArc, calling_back, is_exiting, panics};
use crate::record::{Intent, Label, Operation, Subject, Tick};
use crate::session::Session;
use crate::state::{Shared, StartedCall, Unobserved, Urgency, nothing_from_self};

/// The buffers, if the call has any to give back, and how it ended.
type Outcome<B> = std::result::Result<B, (Error, Option<B>)>;

type Body<B> = Box<dyn FnOnce() -> Outcome<B> + Send>;

pub(super) struct Task<B> {
    state: Mutex<TaskState<B>>,
    finished: Condvar,
    /// 0 until it has ended. Setting it publishes nothing that the lock does not.
    finished_at: AtomicU64,
    /// Weak, since a finished call must not keep its communicator alive. A panic ends that, and so
    /// leaves nothing half done.
    communicator: AssertUnwindSafe<Weak<Shared>>,
    subject: (Intent, Option<Label>),
    /// Set if it is a send or receive.
    call: OnceLock<CallId>,
    /// Set if it uses the per-thread default stream.
    handoff: OnceLock<Handoff>,
    unobserved: Arc<Unobserved>,
    work_log: Option<Arc<WorkLog>>,
}

struct TaskState<B> {
    /// A collective's. Run by whichever takes it first: the worker, or a thread in `wait`.
    body: Option<Body<B>>,
    outcome: Option<Outcome<B>>,
    /// Whether it is a receive that has ended without matching.
    is_withdrawn: bool,
    waker: Option<Waker>,
    /// Whether a thread is blocked on `finished`.
    sleeper: bool,
}

impl<B: Send> StartedCall for Task<B> {
    fn run(&self) {
        let body = lock(&self.state).body.take();
        body.into_iter().for_each(|body| self.finish(body()));
    }
}

impl<B> Task<B> {
    pub fn new(handle: &Handle, intent: Intent) -> ProcessArc<Self> {
        let (body, outcome, is_withdrawn, waker, sleeper) = Default::default();
        let shared = handle.shared.get();
        ProcessArc::new(Self {
            state: Mutex::new(TaskState { body, outcome, is_withdrawn, waker, sleeper }),
            finished: Condvar::new(),
            finished_at: AtomicU64::new(0),
            communicator: AssertUnwindSafe(
                shared.as_ref().map_or(Weak::new(), |_| Arc::downgrade(&handle.shared.arc)),
            ),
            subject: (intent, handle.options.label.clone()),
            call: OnceLock::new(),
            handoff: OnceLock::new(),
            work_log: shared.as_ref().ok().and_then(|shared| shared.work_log.clone()),
            unobserved: shared
                .map_or_else(|_| Unobserved::with_no_rank(), |it| it.member.unobserved.clone()),
        })
    }

    pub fn set_call(&self, id: CallId) {
        _ = self.call.set(id);
    }

    #[inline]
    pub fn set_handoff(&self, handoff: Handoff) {
        if !handoff.is_empty() {
            _ = self.handoff.set(handoff);
        }
    }

    pub fn is_message(&self) -> bool {
        self.call.get().is_some()
    }

    pub fn communicator(&self) -> Option<Arc<Shared>> {
        self.communicator.upgrade()
    }

    fn subject(&self) -> Subject<'_> {
        Subject(&self.subject.0, self.subject.1.as_ref())
    }

    /// An unfinished send or receive, and its communicator.
    fn pending_message(&self) -> Option<(CallId, Arc<Shared>)> {
        Some((*self.call.get().filter(|_| !self.is_done())?, self.communicator()?))
    }

    pub fn finished_at(&self) -> Option<u64> {
        Some(self.finished_at.load(Acquire)).filter(|&at| at != 0)
    }

    pub fn is_done(&self) -> bool {
        self.finished_at().is_some()
    }

    /// As `is_done`, after moving what can be moved.
    pub fn test(&self) -> bool {
        self.pending_message().inspect(|(_, shared)| _ = shared.poll_messages());
        self.is_done()
    }

    pub fn finish_withdrawn(&self, error: Error, buffers: B) {
        lock(&self.state).is_withdrawn = true;
        self.finish(Err((error, Some(buffers))));
    }

    pub fn finish(&self, outcome: Outcome<B>) {
        let mut state = lock(&self.state);
        state.outcome = Some(outcome);
        self.finished_at.store(Tick::now().count().max(1), Release);
        let (waker, sleeper) = (state.waker.take(), state.sleeper);
        drop(state);
        if sleeper {
            self.finished.notify_all();
        }
        if let Some(waker) = waker {
            wake(waker, &self.communicator);
        }
    }

    /// Has `waker` woken at the end, unless that has come. Says whether it has.
    pub fn wake_later(&self, waker: &Waker) -> bool {
        // Wakers are the user's code, so they are cloned and dropped with the lock free.
        let mut waker = Some(waker.clone());
        let mut state = lock(&self.state);
        let is_done = self.finished_at.load(Relaxed) != 0;
        if !is_done {
            std::mem::swap(&mut state.waker, &mut waker);
        }
        drop(state);
        // An error has ended the call, and so woken it.
        self.pending_message().inspect(|(_, shared)| _ = shared.serve(Urgency::Immediate));
        is_done
    }

    /// Waits until another thread has finished it.
    fn sleep(&self) {
        let mut state = lock(&self.state);
        while !self.is_done() {
            state.sleeper = true;
            state = self.finished.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// The result of a call that has ended.
    pub fn take(&self) -> Outcome<B> {
        let mut outcome = lock(&self.state).outcome.take();
        if let Some(Err(error)) = outcome.as_ref().and(self.handoff.get()).map(Handoff::end) {
            outcome = outcome.map(|it| it.and_then(|buffers| Err((error, Some(buffers)))));
        }
        if let (Some(Err((error, _))), Some(log)) = (&outcome, &self.work_log) {
            log.note_seen(error);
        }
        match outcome {
            Some(Err((error, buffers))) if self.is_message() => {
                // A receive whose sender has left in good order has not ended the communicator until now.
                let shared = self.communicator().filter(|_| error.kind() == ErrorKind::PeerLost);
                shared.inspect(|shared| _ = shared.fail(error.clone()));
                Err((error, buffers.filter(|_| self.subject.0.operation != Operation::RecvTensor)))
            }
            Some(outcome) => outcome,
            None => Err((Error::invalid("this work's result was already taken"), None)),
        }
    }

    /// Whether its result has been taken.
    pub fn is_spent(&self) -> bool {
        self.is_done() && lock(&self.state).outcome.is_none()
    }

    /// Ends its receives that have not matched.
    pub fn withdraw(&self) {
        if let (Some(&id), Some(shared)) = (self.call.get(), self.communicator()) {
            _ = shared.with_endpoint(&self.subject(), |endpoint| {
                endpoint.withdraw(id, None);
                Ok(())
            });
        }
    }

    /// Withdraws it if it is one receive that has not matched, and returns its buffer.
    pub fn cancel(&self) -> Option<B> {
        if let (Some(&id), Some(shared)) = (self.call.get(), self.communicator()) {
            let withdraw = |endpoint: &mut Endpoint| {
                // A message that has come is not left behind.
                let source = endpoint.unmatched_receive(id);
                source.map(|source| endpoint.drain(source)).transpose()?;
                let has_ended = endpoint.has_ended(id) || endpoint.unmatched_receive(id).is_some();
                Ok(has_ended.then(|| endpoint.withdraw(id, None)).is_some())
            };
            shared
                .with_endpoint(&self.subject(), withdraw)
                .unwrap_or(true)
                .then(|| self.sleep())?;
        }
        let mut state = lock(&self.state);
        let is_withdrawn = state.is_withdrawn;
        state.outcome.take_if(|_| is_withdrawn)?.err()?.1
    }
}

impl<B: Send> Task<B> {
    pub fn wait(&self) {
        if let Some((id, shared)) = self.pending_message() {
            let subject = self.subject();
            // After an error, the call is about to end with it.
            if shared.is_self(self.subject.0.src) {
                _ = shared.with_endpoint(&subject, |endpoint| {
                    endpoint
                        .unmatched_receive(id)
                        .inspect(|_| endpoint.withdraw(id, Some(nothing_from_self())));
                    Ok(())
                });
            }
            _ = Shared::drive(&[&shared], (&subject, None), true, &|| self.is_done());
        }
        if !self.is_done() {
            self.run();
            self.sleep();
        }
    }
}

/// A task whose waker panics will not make its next call, so the peers are told.
fn wake(waker: Waker, communicator: &Weak<Shared>) {
    if is_exiting() {
        return std::mem::forget(waker);
    }
    let caller = Caller { communicator: communicator.as_ptr().addr(), in_call: false };
    if calling_back(caller, || panics(|| waker.wake())) {
        communicator
            .upgrade()
            .inspect(|shared| _ = shared.fail_by_panic(&"a started call's waker"));
    }
}

impl<B> Drop for Task<B> {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        state.outcome.as_ref().and(self.handoff.get()).inspect(|handoff| handoff.abandon());
        if let Some(Err((error, _))) = state.outcome.take() {
            self.unobserved.add(error);
        }
    }
}

impl Handle {
    /// Starts a collective that leaves its result in `slot`, and whose buffers have these `streams`.
    ///
    /// # Safety
    ///
    /// The task ends, and its result is taken, within `'a`.
    pub(super) unsafe fn start<'a, B: Send + 'a>(
        &self,
        streams: &[Option<Stream>],
        intent: Intent,
        mut slot: Option<B>,
        body: impl FnOnce(&mut Session<'_>, &mut Option<B>) -> Result<()> + Send + 'a,
    ) -> ProcessArc<Task<B>> {
        let (task, handle) = (Task::new(self, intent), self.clone());
        let streams = streams.iter().chain([&self.options.stream]).flatten();
        let handoff = self.shared.get().ok().and_then(|_| Handoff::begin(streams));
        let runs_here = handoff.is_none();
        handoff.iter().for_each(|handoff| task.set_handoff(handoff.clone()));
        let set_body = |ticket| {
            let call: Box<dyn FnOnce() -> Outcome<B> + Send + 'a> = Box::new(move || {
                let run = || handle.run(ticket, intent, |session| body(session, &mut slot));
                let run = || match &handoff {
                    Some(handoff) => handoff.run(run),
                    None => run(),
                };
                let subject = Subject(&intent, handle.options.label.as_ref());
                let panicked = |_| Err(handle.shared.fail_by_panic(&subject));
                match (catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(panicked), slot) {
                    (Ok(()), Some(result)) => Ok(result),
                    (Ok(()), None) => Err((Error::backend("the call left no result"), None)),
                    (Err(error), buffers) => Err((error, buffers)),
                }
            });
            // SAFETY: the body has been used up when the task ends, which the caller promises is within `'a`.
            let call = unsafe {
                std::mem::transmute::<Box<dyn FnOnce() -> Outcome<B> + Send + 'a>, Body<B>>(call)
            };
            lock(&task.state).body = Some(call);
        };
        // A call that cannot go to the worker runs here: it is captured in a graph, or fails at once.
        let (Ok(shared), false) = (self.shared.get(), runs_here) else {
            set_body(None);
            task.run();
            return task;
        };
        // The ticket is taken under the lock, so that the worker gets calls in ticket order.
        let mut worker = lock(&shared.worker);
        let ticket = shared.queue.ticket();
        set_body(Some(ticket));
        let call: Arc<dyn StartedCall + 'a> = task.arc.clone();
        // SAFETY: the worker may hold the task for longer than `'a`, but by then there is no `B` in it.
        let call =
            unsafe { std::mem::transmute::<Arc<dyn StartedCall + 'a>, Arc<dyn StartedCall>>(call) };
        let submitted = worker.submit(ticket, call);
        drop(worker);
        if let Err(error) = submitted {
            shared.fail(error.in_call(&task.subject(), shared.rank));
            task.run();
        }
        task
    }
}
