//! A started call, between the thread that finishes it and the one that takes its result.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, Weak};
use std::task::Waker;

use super::Handle;
use super::claim::Reread;
use crate::base::{Error, ErrorKind, Result, lock};
use crate::gpu::{Handoff, Stream};
use crate::message::{CallId, Endpoint, Receipt};
use crate::process::{
    Callback, Caller, ProcessArc, calling_back, is_exiting, panics, unless_it_panics, warn,
};
use crate::record::{Intent, Label, Operation, Subject, Tick};
use crate::session::Session;
use crate::state::{
    Failure, Shared, StartedCall, Ticket, Unobserved, Urgency, Witness, nothing_from_self,
};

/// The buffers, if the call has any to give back, and how it ended.
type Outcome<B> = std::result::Result<B, (Error, Option<B>)>;

type Body<B> = Box<dyn FnOnce() -> Ending<B> + Send>;

/// All that a call leaves for its task.
pub(super) struct Ending<B> {
    pub outcome: Outcome<B>,
    /// Set if the error fails the job, unless the program comes to know of it.
    pub failure: Option<Arc<Failure>>,
    /// Whether it is a receive that has ended without matching.
    pub is_withdrawn: bool,
    pub receipts: Vec<Receipt>,
}

impl<B> Ending<B> {
    pub fn new(outcome: Outcome<B>) -> Self {
        Self { outcome, failure: None, is_withdrawn: false, receipts: Vec::new() }
    }

    /// Has the error, if there is one, fail the job unless the program comes to know of it.
    pub fn failing_the_job(mut self, handle: &Handle) -> Self {
        if let (Err((error, _)), Ok(shared)) = (&self.outcome, handle.shared.get()) {
            self.failure = Some(shared.note_unseen(error));
        }
        self
    }
}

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
    /// Set if it is a collective that waits for its turn.
    ticket: OnceLock<Ticket>,
    /// Set if it uses the per-thread default stream.
    handoff: OnceLock<Handoff>,
    /// Set if it has receives that give their messages back when nobody takes the result.
    pub reread: Option<Reread<B>>,
    /// These two are `None` in a forked child.
    unobserved: Option<Arc<Unobserved>>,
    witness: Option<Arc<Witness>>,
}

struct TaskState<B> {
    /// A collective's. Run by whichever takes it first: the worker, or a thread in `wait`.
    body: Option<Body<B>>,
    ending: Option<Ending<B>>,
    /// Whether nobody will take the result, so that its messages are to be given back.
    is_disowned: bool,
    waker: Option<Waker>,
    /// Whether a thread is blocked on `finished`.
    sleeper: bool,
}

impl<B: Send> StartedCall for Task<B> {
    fn run(&self) {
        let body = lock(&self.state).body.take();
        if let Some(body) = body {
            self.finish(body());
        }
    }
}

impl<B> Task<B> {
    pub fn new(handle: &Handle, intent: Intent, reread: Option<Reread<B>>) -> ProcessArc<Self> {
        let shared = handle.shared.get().ok();
        let state =
            TaskState { body: None, ending: None, is_disowned: false, waker: None, sleeper: false };
        ProcessArc::new(Self {
            state: Mutex::new(state),
            finished: Condvar::new(),
            finished_at: AtomicU64::new(0),
            communicator: AssertUnwindSafe(
                shared.map_or(Weak::new(), |_| Arc::downgrade(&handle.shared.arc)),
            ),
            subject: (intent, handle.options.label.clone()),
            call: OnceLock::new(),
            ticket: OnceLock::new(),
            handoff: OnceLock::new(),
            reread,
            unobserved: shared.map(|shared| shared.member.unobserved.clone()),
            witness: shared.map(|shared| shared.witness.clone()),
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

    pub fn message_id(&self) -> Option<CallId> {
        self.call.get().copied()
    }

    pub fn is_collective(&self) -> bool {
        self.ticket.get().is_some()
    }

    pub fn gives_back(&self) -> bool {
        self.reread.is_some()
    }

    pub fn communicator(&self) -> Option<Arc<Shared>> {
        self.communicator.upgrade()
    }

    pub fn subject(&self) -> Subject<'_> {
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

    pub fn finish(&self, ending: Ending<B>) {
        let mut state = lock(&self.state);
        if state.is_disowned {
            drop(state);
            self.give_back(ending);
            state = lock(&self.state);
        } else {
            state.ending = Some(ending);
        }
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

    /// Notes that nobody will take the result, and returns it if the call has ended. If not, `finish` sees to it.
    pub fn mark_disowned(&self) -> Option<Ending<B>> {
        let mut state = lock(&self.state);
        state.is_disowned = true;
        state.ending.take()
    }

    pub fn take_waker(&self) -> Option<Waker> {
        lock(&self.state).waker.take()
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
    pub fn sleep(&self) {
        let mut state = lock(&self.state);
        while !self.is_done() {
            state.sleeper = true;
            state = self.finished.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// The result of a call that has ended.
    pub fn take(&self) -> Outcome<B> {
        let ending = lock(&self.state).ending.take();
        if let Some(Ending { failure: Some(failure), .. }) = &ending {
            failure.note_taken();
        }
        let mut outcome = ending.map(|ending| ending.outcome);
        if let Some(Err(error)) = outcome.as_ref().and(self.handoff.get()).map(Handoff::end) {
            outcome = outcome.map(|it| it.and_then(|buffers| Err((error, Some(buffers)))));
        }
        if let (Some(Err((error, _))), Some(witness)) = (&outcome, &self.witness) {
            witness.note_seen(error);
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
        self.is_done() && lock(&self.state).ending.is_none()
    }

    /// Whether it has a result that nobody has taken, and that is no error.
    pub fn has_succeeded(&self) -> bool {
        lock(&self.state).ending.as_ref().is_some_and(|ending| ending.outcome.is_ok())
    }

    /// No thread will take the buffers, so any may free them.
    pub fn abandon_buffers(&self) {
        if let Some(handoff) = self.handoff.get() {
            handoff.abandon();
        }
    }

    /// Drops a result that nobody has taken, and warns if it is an error.
    pub fn discard(&self, ending: Ending<B>) {
        self.abandon_buffers();
        let Err((error, _)) = ending.outcome else { return };
        match &self.unobserved {
            Some(unobserved) => unobserved.add(error),
            // A forked child has no exit hook to give a late warning.
            None => warn(&Unobserved::describe(&error)),
        }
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
        let ending = lock(&self.state).ending.take_if(|ending| ending.is_withdrawn)?;
        ending.outcome.err()?.1
    }
}

impl<B: Send> Task<B> {
    /// Fails if this thread is in the middle of an earlier collective, so that it would wait for this one for ever.
    pub fn check_can_end(&self) -> Result<()> {
        match (self.ticket.get(), self.communicator()) {
            (Some(&ticket), Some(shared)) => shared.check_can_wait_for(ticket),
            _ => Ok(()),
        }
    }

    /// Ends the communicator, and with it this collective, unless the collective [can end](Self::check_can_end).
    pub fn end_if_held_up(&self) {
        if let Err(error) = self.check_can_end()
            && let Some(shared) = self.communicator()
        {
            shared.fail(error.in_call(&self.subject(), shared.rank));
            self.run();
        }
    }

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
            self.end_if_held_up();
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
    let caller = Caller { communicator: communicator.as_ptr().addr(), callback: Callback::Waker };
    if calling_back(caller, || panics(|| waker.wake())) {
        communicator
            .upgrade()
            .inspect(|shared| _ = shared.fail_by_panic(&"a started call's waker"));
    }
}

impl<B> Drop for Task<B> {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Some(ending) = state.ending.take() {
            self.discard(ending);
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
        let (task, handle) = (Task::new(self, intent, None), self.clone());
        let streams = streams.iter().chain([&self.options.stream]).flatten();
        let handoff = self.shared.get().ok().and_then(|_| Handoff::begin(streams));
        let runs_here = handoff.is_none();
        handoff.iter().for_each(|handoff| task.set_handoff(handoff.clone()));
        let set_body = |ticket| {
            let call: Box<dyn FnOnce() -> Ending<B> + Send + 'a> = Box::new(move || {
                let run = || handle.run(ticket, intent, |session| body(session, &mut slot));
                let run = || match &handoff {
                    Some(handoff) => handoff.run(run),
                    None => run(),
                };
                let subject = Subject(&intent, handle.options.label.as_ref());
                let panicked = || Err(handle.shared.fail_by_panic(&subject));
                let outcome = match (unless_it_panics(run).unwrap_or_else(panicked), slot) {
                    (Ok(()), Some(result)) => Ok(result),
                    (Ok(()), None) => Err((Error::backend("the call left no result"), None)),
                    (Err(error), buffers) => Err((error, buffers)),
                };
                // While `handle` still keeps the rank in its job, so that an exit waits for this.
                Ending::new(outcome).failing_the_job(&handle)
            });
            // SAFETY: the body has been used up when the task ends, which the caller promises is within `'a`.
            let call = unsafe {
                std::mem::transmute::<Box<dyn FnOnce() -> Ending<B> + Send + 'a>, Body<B>>(call)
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
        _ = task.ticket.set(ticket);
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
