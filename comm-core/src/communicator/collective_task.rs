//! A nonblocking collective, between the thread that runs it and the one that takes its result.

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

/// How a collective ended: with its buffers, or with a failure and any buffers to hand back.
type Ending<B> = std::result::Result<B, (FailedCall, Option<B>)>;

/// Runs the collective when the given ticket's turn comes. With `None`, it runs the collective
/// after all the calls made so far.
type Body<'a, B> = Box<dyn FnOnce(Option<Ticket>) -> Ending<B> + Send + 'a>;

pub(super) struct CollectiveTask<B> {
    progress: Mutex<TaskProgress<B>>,
    finished: Condvar,
    /// The clock's count when the call ended, or 0 until then. It is set while `progress` is
    /// locked.
    finished_at: AtomicU64,
    /// The reference is weak, since a finished call must not keep its communicator alive. It is
    /// unwind-safe because a panic in a call ends the communicator, so no later call sees state
    /// that is half changed.
    communicator: AssertUnwindSafe<Weak<Shared>>,
    intent: Intent,
    label: Option<Label>,
    /// The call's place in the communicator's queue. It is set if the call was given to the worker.
    ticket: OnceLock<Ticket>,
    handoff: Handoff,
}

struct TaskProgress<B> {
    /// The thread that takes the body first runs it: either the worker, or a thread in `wait`.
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

    /// Returns true if the call is done. Otherwise it makes sure that the worker is awake, since
    /// the caller is not going to run the call itself.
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

    /// Whether the call has ended with no error, and nobody has taken its result yet.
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

    /// Takes the result of a call that is done, and makes this thread's GPU stream wait for the
    /// call.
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

    /// Fails if waiting for this call would deadlock. That happens when this thread is in the
    /// middle of an earlier collective, for example in a `tracing` subscriber.
    pub fn check_can_end(&self) -> Result<()> {
        match (self.ticket.get(), self.communicator()) {
            (Some(&ticket), Some(shared)) => shared.check_can_wait_for(ticket),
            _ => Ok(()),
        }
    }
}

impl<B: Send> CollectiveTask<B> {
    /// If [waiting would deadlock](Self::check_can_end), ends the communicator, so that this call
    /// ends with an error instead.
    pub fn end_if_held_up(&self) {
        if let Err(error) = self.check_can_end()
            && let Some(shared) = self.communicator()
        {
            shared.fail(error.in_call(&self.subject(), shared.rank));
            // The communicator has failed, so this returns at once and stores the call's error.
            self.run();
        }
    }

    /// Runs the call on this thread or, if another thread has begun it, waits for that thread.
    pub fn wait(&self) {
        if let (Some(&ticket), Some(shared)) = (self.ticket.get(), self.communicator()) {
            // The worker tracks how soon the program waits for its calls. If the program keeps
            // waiting at once, and so runs the calls itself, the worker is not woken for them.
            lock(&shared.worker).note_wait(ticket);
        }
        if self.is_done() {
            return;
        }
        self.end_if_held_up();
        // This does nothing if another thread has taken the body. The loop below then waits.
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
        // No thread will take the buffers, so any thread may be the one that frees them. All
        // threads' GPU streams must therefore wait for the call.
        self.handoff.abandon();
        if let Err((failed, _)) = ending {
            failed.discard();
        }
    }
}

impl Handle {
    /// Starts a collective, and returns its task. `collective` leaves its result in `slot`, and
    /// `streams` are the GPU streams of its buffers. The call normally goes to the worker thread,
    /// but runs at once on this thread if it cannot.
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
        // `handoff` is `None` in a forked child, or if a stream is capturing a graph, which only
        // this thread may add to. In both cases the call runs on this thread.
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
        // SAFETY: the worker may hold the task for longer than `'a`. But the caller promises that
        // the result is taken within `'a`, so by then the task holds no `B`.
        let call = unsafe {
            std::mem::transmute::<Arc<dyn StartedCollective + 'a>, Arc<dyn StartedCollective>>(call)
        };
        // The ticket is taken under the lock, so that the worker gets its calls in ticket order.
        let mut worker = lock(&shared.worker);
        let ticket = *task.ticket.get_or_init(|| shared.queue.ticket());
        let submitted = worker.submit(ticket, call);
        drop(worker);
        if let Err(error) = submitted {
            // With the communicator failed, `run` returns at once and stores the call's error.
            shared.fail(error.in_call(&task.subject(), shared.rank));
            task.run();
        }
        task
    }

    /// Wraps a collective in a closure that can run on any thread, and that turns a panic into an
    /// error.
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
            // Register the failure while `handle` is still alive. The handle keeps the rank in its
            // job, so the rank cannot leave without counting this failure.
            Err((handle.shared.failed_call(error, Stakes::FailsTheJob), buffers))
        })
    }
}
