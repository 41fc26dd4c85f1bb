//! The handle that every communicator type wraps: it runs each call in its turn, and records it.

use std::fmt::{self, Display};

use tracing::Level;
use tracing::span::EnteredSpan;

use crate::base::{Error, ErrorKind, Result, Settings};
use crate::gpu::Timer;
use crate::process::{ProcessArc, is_exiting};
use crate::record::{Intent, Options, Subject, Tick, Volume};
use crate::session::Session;
use crate::state::{Shared, Ticket};

/// A communicator, with the options of one clone of it.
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

    /// Runs a blocking call, after those made before it.
    #[inline]
    pub(crate) fn call<T>(
        &self,
        intent: Intent,
        body: impl FnOnce(&mut Session<'_>) -> Result<T>,
    ) -> Result<T> {
        self.run(None, intent, body).inspect_err(|error| self.shared.note_seen(error))
    }

    /// Runs a call in its turn. One that was started has a `ticket` already.
    #[inline]
    pub(crate) fn run<T>(
        &self,
        ticket: Option<Ticket>,
        intent: Intent,
        body: impl FnOnce(&mut Session<'_>) -> Result<T>,
    ) -> Result<T> {
        // The generic part is kept this small so that each call site does not compile the rest again.
        let (mut body, mut value) = (Some(body), None);
        self.run_erased(ticket, &intent, &mut |session| {
            value = body.take().map(|body| body(session)).transpose()?;
            Ok(())
        })?;
        value.ok_or_else(|| Error::backend("the call was skipped"))
    }

    fn run_erased(&self, ticket: Option<Ticket>, intent: &Intent, body: Body<'_>) -> Result<()> {
        let (shared, subject) = (&*self.shared, Subject(intent, self.options.label.as_ref()));
        let wait = shared.wait(&subject, &self.options);
        self.check_usable().map_err(|error| wait.explain(error))?;
        let mut turn = (self.ending_on_panic(&subject, || shared.enter(ticket, &wait)))
            .map_err(|error| shared.fail(wait.explain(error)))?;
        // Within the turn, so that no later call starts on what a panic has left.
        let mut guard = self.guard(&subject);
        let span = self.enter_span(&subject);
        let record = self.begin(intent, turn.guarded.number(intent.operation), Tick::now());
        guard.number = Some(record.0);
        let mut session = Session::new(shared, &self.options, &mut turn.guarded, intent, &wait);
        let outcome = session.attempt(body).map_err(|error| wait.explain(error));
        let outcome = self.end(record, intent, (session.volume, session.timer), outcome);
        drop(span);
        guard.disarm();
        outcome
    }

    #[inline(always)]
    pub(super) fn guard<'a>(&'a self, subject: &'a dyn Display) -> UnwindGuard<'a> {
        UnwindGuard { shared: &self.shared, subject, number: None }
    }

    #[inline(always)]
    pub(super) fn enter_span(&self, subject: &Subject<'_>) -> Option<Box<CallSpan<'_>>> {
        (tracing::level_enabled!(Level::TRACE) && !is_exiting())
            .then(|| CallSpan::enter(&self.shared, subject))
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

    /// Records a call's start, and returns its number and that moment.
    #[inline(always)]
    pub(super) fn begin(&self, intent: &Intent, sequence: Option<u64>, start: Tick) -> (u64, Tick) {
        let (shared, label) = (&*self.shared, self.options.label.as_ref());
        (shared.member.recorder.lock().begin(&shared.group, sequence, intent, label, start), start)
    }

    /// Records a call's `outcome`, and returns it.
    #[inline(always)]
    pub(super) fn end(
        &self,
        (number, start): (u64, Tick),
        intent: &Intent,
        (volume, timer): (Volume, Option<Timer>),
        outcome: Result<()>,
    ) -> Result<()> {
        let (shared, label, operation) =
            (&*self.shared, self.options.label.as_ref(), intent.operation);
        let (recorder, end) = (&shared.member.recorder, Tick::now());
        let mut recorder = recorder.lock();
        recorder.end(number, volume, end, outcome.as_ref().err());
        if let Err(error) = &outcome {
            drop(recorder);
            self.report(error);
            return outcome;
        }
        let (totals, settings) = (recorder.totals(shared.totals), &shared.settings);
        match timer {
            Some(timer) => totals.add_queued(label, operation, volume.bytes, timer, settings),
            None => {
                totals.add(label, operation, volume.bytes, end.since(start), settings.sample_every)
            }
        }
        Ok(())
    }

    #[cold]
    fn report(&self, error: &Error) {
        let member = &self.shared.member;
        match error.kind() {
            ErrorKind::Timeout => member.write_trace("timeout", None),
            ErrorKind::Mismatch => member.write_trace("mismatch", None),
            ErrorKind::PeerLost => member.write_trace("peer_lost", None),
            _ => {}
        }
        if !is_exiting() {
            self.shared
                .logging(|| tracing::debug!(target: "comm", kind = ?error.kind(), "{error}"));
        }
    }
}

/// A call's span. Entering and leaving it run the user's subscriber.
pub(super) struct CallSpan<'a>(&'a Shared, Option<EnteredSpan>);

impl<'a> CallSpan<'a> {
    #[cold]
    fn enter(shared: &'a Shared, subject: &Subject<'_>) -> Box<Self> {
        let enter =
            || tracing::trace_span!(target: "comm", "call", rank = shared.rank, %subject).entered();
        Box::new(Self(shared, Some(shared.logging(enter))))
    }
}

impl Drop for CallSpan<'_> {
    fn drop(&mut self) {
        self.0.logging(|| drop(self.1.take()));
    }
}

/// Ends the communicator unless it is disarmed. After a panic, the peers may be part of the way through the
/// call, or about to pair it with the next.
pub(super) struct UnwindGuard<'a> {
    shared: &'a ProcessArc<Shared>,
    subject: &'a dyn Display,
    /// The call's number in the recorder.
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
        self.options.label.as_ref().map_or(Ok(()), |label| write!(f, ", labeled {:?}", label.text))
    }
}
