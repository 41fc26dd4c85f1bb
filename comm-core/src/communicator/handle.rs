//! The handle that every communicator type wraps. The handle runs each collective in its turn, and
//! records the call.

use std::fmt::{self, Display};

use tracing::Level;
use tracing::span::EnteredSpan;

use crate::base::{Error, Result, Settings};
use crate::process::{ProcessArc, is_exiting};
use crate::record::{Intent, Options, Subject, Tick, Volume};
use crate::session::Session;
use crate::state::{Shared, Ticket};
use crate::wait::WaitContext;

/// A reference to a communicator, together with options such as the tag and the timeout. Each clone
/// has its own options.
#[derive(Clone)]
pub struct Handle {
    pub(super) shared: ProcessArc<Shared>,
    pub(super) options: Options,
}

type Body<'a> = &'a mut dyn FnMut(&mut Session<'_>) -> Result<()>;

impl Handle {
    pub(super) fn new(shared: ProcessArc<Shared>) -> Self {
        let Settings { timeout, warn_after, .. } = shared.settings;
        Self { shared, options: Options { timeout, warn_after, ..Options::default() } }
    }

    /// A clone with other options.
    pub(super) fn with(&self, change: impl FnOnce(&mut Options)) -> Self {
        let mut clone = self.clone();
        change(&mut clone.options);
        clone
    }

    /// Fails in a forked child, or once the communicator has ended.
    #[inline]
    pub(super) fn check_usable(&self) -> Result<()> {
        self.shared.get()?.check_usable()
    }

    /// Runs a blocking collective, after all earlier collectives. An error is marked as seen, since
    /// it is returned to the program.
    #[inline]
    pub(crate) fn call<T>(
        &self,
        intent: Intent,
        body: impl FnOnce(&mut Session<'_>) -> Result<T>,
    ) -> Result<T> {
        self.run(None, intent, body).map_err(|error| self.shared.seen(error))
    }

    /// Runs a collective in its turn. A nonblocking collective passes the `ticket` that it already
    /// has.
    #[inline]
    pub(crate) fn run<T>(
        &self,
        ticket: Option<Ticket>,
        intent: Intent,
        body: impl FnOnce(&mut Session<'_>) -> Result<T>,
    ) -> Result<T> {
        // `run_erased` is not generic, so it is compiled only once. It takes an `FnMut` that
        // returns no value, so `body` and its value pass through these two `Option`s.
        let mut body = Some(body);
        let mut value = None;
        self.run_erased(ticket, &intent, &mut |session| {
            if let Some(body) = body.take() {
                value = Some(body(session)?);
            }
            Ok(())
        })?;
        value.ok_or_else(|| Error::backend("the call was skipped"))
    }

    /// Waits for the collective's turn, runs `body` in a new session, and records the call. A panic
    /// at any step ends the communicator.
    fn run_erased(&self, ticket: Option<Ticket>, intent: &Intent, body: Body<'_>) -> Result<()> {
        let shared = &*self.shared;
        let subject = Subject(intent, self.options.label.as_ref());
        let wait = shared.wait(&subject, &self.options);
        self.check_usable().map_err(|error| wait.explain(error))?;
        let entered = self.ending_on_panic(&subject, || shared.enter(ticket, &wait));
        let mut turn = entered.map_err(|error| shared.fail(wait.explain(error)))?;

        // On a panic the guard is dropped before the turn. So the communicator has ended before a
        // later call can start on state that is half changed.
        let mut guard = self.guard(&subject);
        let span = self.enter_span(&subject);
        let sequence = turn.guarded.number(intent.operation);
        let record = shared.begin_record(&subject, sequence, Tick::now());
        guard.number = Some(record.number);
        let mut session = Session::new(shared, &self.options, &mut turn.guarded, intent, &wait);
        let result = session.attempt(body).map_err(|error| wait.explain(error));
        match &result {
            Ok(()) => _ = shared.record_success(record, &subject, session.volume, session.timer),
            Err(error) => shared.record_failure(record, &subject, session.volume, error),
        }
        drop(span);
        guard.disarm();
        result
    }

    /// A guard that ends the communicator if a panic unwinds through the call.
    #[inline(always)]
    pub(super) fn guard<'a>(&'a self, subject: &'a dyn Display) -> UnwindGuard<'a> {
        UnwindGuard { shared: &self.shared, subject, number: None }
    }

    /// Enters the call's `tracing` span, if a subscriber wants it.
    #[inline(always)]
    pub(super) fn enter_span(&self, subject: &Subject<'_>) -> Option<Box<CallSpan<'_>>> {
        if !tracing::level_enabled!(Level::TRACE) || is_exiting() {
            return None;
        }
        Some(CallSpan::enter(&self.shared, subject))
    }

    /// Runs `action`, and ends the communicator if it unwinds.
    #[inline(always)]
    pub(super) fn ending_on_panic<T>(
        &self,
        subject: &dyn Display,
        action: impl FnOnce() -> T,
    ) -> T {
        let guard = self.guard(subject);
        let value = action();
        guard.disarm();
        value
    }
}

/// A call's `tracing` span. Entering and leaving the span both run the user's subscriber.
pub(super) struct CallSpan<'a> {
    shared: &'a Shared,
    entered: Option<EnteredSpan>,
}

impl<'a> CallSpan<'a> {
    #[cold]
    fn enter(shared: &'a Shared, subject: &Subject<'_>) -> Box<Self> {
        let entered = shared.logging(|| {
            tracing::trace_span!(target: "comm", "call", rank = shared.rank, %subject).entered()
        });
        Box::new(Self { shared, entered: Some(entered) })
    }
}

impl Drop for CallSpan<'_> {
    fn drop(&mut self) {
        self.shared.logging(|| drop(self.entered.take()));
    }
}

/// Ends the communicator when it is dropped, unless it has been disarmed. After a panic the
/// communicator cannot go on: the peers may be part of the way through the call, or may pair their
/// call with this rank's next one.
pub(super) struct UnwindGuard<'a> {
    shared: &'a ProcessArc<Shared>,
    subject: &'a dyn Display,
    /// The call's number in the flight recorder, once it has one.
    pub number: Option<u64>,
}

impl UnwindGuard<'_> {
    #[inline(always)]
    pub fn disarm(self) {
        std::mem::forget(self);
    }
}

impl Drop for UnwindGuard<'_> {
    #[cold]
    fn drop(&mut self) {
        let Ok(shared) = self.shared.get() else { return };
        let error = shared.fail_by_panic(self.subject);
        if let Some(number) = self.number {
            shared.member.recorder.lock().end(number, Volume::default(), Tick::now(), Some(&error));
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shared = &self.shared;
        write!(f, "rank {} of {} on {}", shared.rank, shared.size(), shared.group.backend)?;
        if let Some(label) = &self.options.label {
            write!(f, ", labeled {:?}", label.text)?;
        }
        Ok(())
    }
}
