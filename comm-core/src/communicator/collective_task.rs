//! A started collective, between the thread that runs it and the one that takes its result.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, Weak};
use std::task::Waker;

use super::handle::Handle;
use crate::base::{Error, Result, lock};
use crate::gpu::{Handoff, Stream};
use crate::message::MessageContext;
use crate::process::{ProcessArc, unless_it_panics};
use crate::record::{Intent, Label, Subject, Tick};
use crate::session::Session;
use crate::state::{Shared, StartedCollective, Ticket};
use crate::unseen::{Ended, FailedCall, Stakes, already_taken};
use crate::wait::{WaitContext, wake};

/// The buffers, or the failure and any buffers that there are to give back.
type Ending<B> = std::result::Result<B, (FailedCall, Option<B>)>;

/// Runs the collective in the turn of a ticket or, with `None`, after the calls made so far.
type Body<'a, B> = Box<dyn FnOnce(Option<Ticket>) -> Ending<B> + Send + 'a>;

pub(super) struct CollectiveTask<B> {
    progress: Mutex<TaskProgress<B>>,
    finished: Condvar,
    /// The clock's count at the call's end, or 0 before that. It is set under the lock.
    finished_at: AtomicU64,
    /// It is weak, since a finished call must not keep its communicator alive. A panic in a call
    /// ends the communicator, and so leaves nothing half done.
    communicator: AssertUnwindSafe<Weak<Shared>>,
    intent: Intent,
    label: Option<Label>,
    /// Set if the call has gone to the worker.
    ticket: OnceLock<Ticket>,
    handoff: Handoff,
}

struct TaskProgress<B> {
    /// Whichever takes it first runs it: the worker, or a thread in `wait`.
    body: Option<Body<'static, B>>,
    ending: Option<Ending<B>>,
    waker: Option<Waker>,
    /// Whether a thread is blocked on `finished`.
    has_sleeper: bool,
}

impl<B: Send> StartedCollective for CollectiveTask<B> {
    fn run(&self) {
        let body = lock(&self.progress).body.take();
        if let Some(body) = body {
            self.finish(body(self.ticket.get().copied()));
        }
    }
}

impl<B> CollectiveTask<B> {
    pub fn communicator(&self) -> Option<Arc<Shared>> {
        self.communicator.upgrade()
    }

    pub fn subject(&self) -> Subject<'_> {
        Subject(&self.intent, self.label.as_ref())
    }

    /// The clock's count when the call ended, if it has.
    pub fn finished_at(&self) -> Option<u64> {
        Some(self.finished_at.load(Acquire)).filter(|&count| count != 0)
    }

    pub fn is_done(&self) -> bool {
        self.finished_at().is_some()
    }

    /// As `is_done`, for a caller that will not run the call itself, and so needs the worker to.
    pub fn test(&self) -> bool {
        if !self.is_done()
            && let Some(shared) = self.communicator()
        {
            lock(&shared.worker).hurry();
        }
        self.is_done()
    }

    /// Whether the call is done, and its result has been taken.
    pub fn is_spent(&self) -> bool {
        self.is_done() && lock(&self.progress).ending.is_none()
    }

    /// Whether it has a result that nobody has taken, and that is no error.
    pub fn has_succeeded(&self) -> bool {
        matches!(lock(&self.progress).ending, Some(Ok(_)))
    }

    fn finish(&self, ending: Ending<B>) {
        let mut progress = lock(&self.progress);
        progress.ending = Some(ending);
        self.finished_at.store(Tick::now().count().max(1), Release);
        let waker = progress.waker.take();
        let has_sleeper = progress.has_sleeper;
        drop(progress);
        if has_sleeper {
            self.finished.notify_all();
        }
        if let Some(waker) = waker {
            wake(waker, self.communicator().as_deref().map(|shared| shared as _));
        }
    }

    /// Has `waker` woken when the call ends. Returns true if it has ended already.
    pub fn wake_later(&self, waker: &Waker) -> bool {
        // Wakers are the user's code, so they are cloned and dropped with the lock free.
        let mut waker = Some(waker.clone());
        let mut progress = lock(&self.progress);
        let is_done = self.is_done();
        if !is_done {
            std::mem::swap(&mut progress.waker, &mut waker);
        }
        drop(progress);
        is_done
    }

    /// The result of a call that is done.
    pub fn take(&self) -> Ended<B> {
        let ending = lock(&self.progress).ending.take();
        let Some(ending) = ending else { return Err((already_taken(), None)) };
        match (ending, self.handoff.end()) {
            (Ok(buffers), Ok(())) => Ok(buffers),
            (Err((failed, buffers)), _) => Err((failed.into_seen(), buffers)),
            (Ok(buffers), Err(error)) => {
                if let Some(shared) = self.communicator() {
                    shared.note_seen(&error);
                }
                Err((error, Some(buffers)))
            }
        }
    }

    /// Fails if this thread is in the middle of an earlier collective, and so would wait for this
    /// one for ever.
    pub fn check_can_end(&self) -> Result<()> {
        match (self.ticket.get(), self.communicator()) {
            (Some(&ticket), Some(shared)) => shared.check_can_wait_for(ticket),
            _ => Ok(()),
        }
    }
}

impl<B: Send> CollectiveTask<B> {
    /// Ends the communicator, and with it this call, unless the call
    /// [can end](Self::check_can_end) by itself.
    pub fn end_if_held_up(&self) {
        if let Err(error) = self.check_can_end()
            && let Some(shared) = self.communicator()
        {
            shared.fail(error.in_call(&self.subject(), shared.rank));
            self.run();
        }
    }

    /// Runs the call on this thread, or else waits for the thread that is running it.
    pub fn wait(&self) {
        if let (Some(&ticket), Some(shared)) = (self.ticket.get(), self.communicator()) {
            lock(&shared.worker).note_wait(ticket);
        }
        if self.is_done() {
            return;
        }
        self.end_if_held_up();
        self.run();
        let mut progress = lock(&self.progress);
        while !self.is_done() {
            progress.has_sleeper = true;
            progress = self.finished.wait(progress).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

impl<B> Drop for CollectiveTask<B> {
    /// Warns of an error that nobody has taken.
    fn drop(&mut self) {
        let progress = self.progress.get_mut().unwrap_or_else(PoisonError::into_inner);
        let Some(ending) = progress.ending.take() else { return };
        // No thread will take the buffers, so any may free them.
        self.handoff.abandon();
        if let Err((failed, _)) = ending {
            failed.discard();
        }
    }
}

impl Handle {
    /// Starts a collective that leaves its result in `slot`, and whose buffers have these
    /// `streams`.
    ///
    /// # Safety
    ///
    /// The task ends, and its result is taken, within `'a`.
    pub(super) unsafe fn start_collective<'a, B: Send + 'a>(
        &self,
        streams: &[Option<Stream>],
        intent: Intent,
        slot: Option<B>,
        collective: impl FnOnce(&mut Session<'_>, &mut Option<B>) -> Result<()> + Send + 'a,
    ) -> ProcessArc<CollectiveTask<B>> {
        let shared = self.shared.get().ok();
        let streams = streams.iter().chain([&self.options.stream]).flatten();
        // There is none if a stream is capturing a graph, or in a forked child.
        let handoff = shared.and_then(|_| Handoff::begin(streams));
        let body = self.body_of(intent, handoff.clone(), slot, collective);
        // SAFETY: the body is used up when the task ends, which the caller promises is within `'a`.
        let body = unsafe { std::mem::transmute::<Body<'a, B>, Body<'static, B>>(body) };
        let progress =
            TaskProgress { body: Some(body), ending: None, waker: None, has_sleeper: false };
        let can_go_to_worker = handoff.is_some();
        let communicator = shared.map_or(Weak::new(), |_| Arc::downgrade(&self.shared.arc));
        let task = ProcessArc::new(CollectiveTask {
            progress: Mutex::new(progress),
            finished: Condvar::new(),
            finished_at: AtomicU64::new(0),
            communicator: AssertUnwindSafe(communicator),
            intent,
            label: self.options.label.clone(),
            ticket: OnceLock::new(),
            handoff: handoff.unwrap_or_default(),
        });
        let Some(shared) = shared.filter(|_| can_go_to_worker) else {
            task.run();
            return task;
        };

        let call: Arc<dyn StartedCollective + 'a> = task.arc.clone();
        // SAFETY: the worker may hold the task for longer than `'a`, but by then it has no `B`.
        let call = unsafe {
            std::mem::transmute::<Arc<dyn StartedCollective + 'a>, Arc<dyn StartedCollective>>(call)
        };
        // The ticket is taken under the lock, so that the worker gets its calls in ticket order.
        let mut worker = lock(&shared.worker);
        let ticket = *task.ticket.get_or_init(|| shared.queue.ticket());
        let submitted = worker.submit(ticket, call);
        drop(worker);
        if let Err(error) = submitted {
            shared.fail(error.in_call(&task.subject(), shared.rank));
            task.run();
        }
        task
    }

    /// Wraps a collective so that it can run on any thread, and never unwinds.
    fn body_of<'a, B: Send + 'a>(
        &self,
        intent: Intent,
        handoff: Option<Handoff>,
        mut slot: Option<B>,
        collective: impl FnOnce(&mut Session<'_>, &mut Option<B>) -> Result<()> + Send + 'a,
    ) -> Body<'a, B> {
        let handle = self.clone();
        Box::new(move |ticket| {
            let run = || handle.run(ticket, intent, |session| collective(session, &mut slot));
            let ran = unless_it_panics(|| match &handoff {
                Some(handoff) => handoff.run(run),
                None => run(),
            });
            let subject = Subject(&intent, handle.options.label.as_ref());
            let (error, buffers) = match (ran, slot) {
                (Some(Ok(())), Some(result)) => return Ok(result),
                (Some(Ok(())), None) => (Error::backend("the call left no result"), None),
                (Some(Err(error)), buffers) => (error, buffers),
                (None, buffers) => (handle.shared.fail_by_panic(&subject), buffers),
            };
            // `handle` still keeps the rank in its job here, so an exit waits for this.
            Err((handle.shared.failed_call(error, Stakes::FailsTheJob), buffers))
        })
    }
}
