//! The handle that every communicator type wraps: it orders calls, records them, and keeps the first
//! fatal error.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::backend::{Backend, Monitor, gather_records};
use crate::base::{Device, Error, ErrorKind, Result, Settings, lock, nonce};
use crate::communicator::Member;
use crate::communicator::queue::{Queue, Ticket};
use crate::communicator::worker::Worker;
use crate::gpu::Stream;
use crate::record::{Group, Tally, Tick};
use crate::record::{Intent, Label, Subject};
use crate::session::{Session, State, description};
use crate::wait::{ExitReason, Wait};

/// A launcher blames the first rank to end. One that fails for want of a peer gives that peer this long to
/// be the first, since it tells the others before it has quite ended.
const PRECEDENCE: Duration = Duration::from_millis(100);

/// A communicator, with the options of one clone of it.
#[derive(Clone)]
pub struct Handle {
    pub(crate) shared: Arc<Shared>,
    pub(crate) label: Option<Label>,
    pub(crate) timeout: Option<Duration>,
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) stream: Option<Stream>,
}

/// What all clones of a communicator share.
pub(crate) struct Shared {
    pub rank: usize,
    pub group: Arc<Group>,
    pub device: Device,
    pub settings: Settings,
    pub member: Arc<Member>,
    pub monitor: Arc<dyn Monitor>,
    pub queue: Queue<State>,
    pub worker: Mutex<Worker>,
    /// Its metrics' number in the member's recorder.
    tally: usize,
    failure: OnceLock<Error>,
}

impl Handle {
    /// Makes a job's world. Every rank calls it, and they compare their settings.
    ///
    /// The caller sees to it that [`Member::leave`] is called when the rank ends.
    pub fn world(
        mut backend: Box<dyn Backend>,
        local_rank: usize,
        settings: Settings,
    ) -> Result<Self> {
        let (rank, size) = (backend.rank(), backend.size());
        let wait = Wait::new(&"init", rank, &settings);
        compare_settings(&settings, &mut *backend, &wait).map_err(|error| wait.explain(error))?;
        let drawn = nonce().to_le_bytes();
        let draws =
            gather_records(&mut *backend, &drawn, &wait).map_err(|error| wait.explain(error))?;
        let job = draws.first_chunk().map_or(0, |&rank_0s| u64::from_le_bytes(rank_0s));
        let member = Arc::new(Member::new(job, rank, size, local_rank, &settings));
        let group = Group { id: 0, backend: backend.kind(), world_ranks: (0..size).collect() };
        Ok(Self::new(backend, group, member, settings))
    }

    pub(crate) fn new(
        backend: Box<dyn Backend>,
        group: Group,
        member: Arc<Member>,
        settings: Settings,
    ) -> Self {
        let (timeout, tally) = (settings.timeout, member.recorder.lock().open_tally());
        let shared = Arc::new(Shared {
            rank: backend.rank(),
            group: Arc::new(group),
            device: Some(backend.device()).filter(|&d| d != Device::Cpu).unwrap_or(settings.device),
            settings,
            tally,
            member,
            monitor: backend.monitor(),
            worker: Mutex::default(),
            queue: Queue::new(State::new(backend)),
            failure: OnceLock::new(),
        });
        shared.member.adopt(&shared);
        Self { shared, label: None, timeout, stream: None }
    }

    /// The rank that this communicator belongs to.
    pub fn member(&self) -> Arc<Member> {
        self.shared.member.clone()
    }

    /// Has this rank leave its job when the process exits, or when the program finalizes `library`.
    pub fn leave_at_exit(&self, library: Option<&'static str>) {
        let member = self.member();
        crate::process::at_exit_or_finalize(library, move |status| {
            member.leave(status == 0);
            if status != 0 && member.has_lost_a_peer() {
                std::thread::sleep(PRECEDENCE);
            }
        });
    }

    /// Runs a blocking call, after those made before it.
    #[inline]
    pub(crate) fn call<T>(
        &self,
        intent: Intent,
        body: impl FnOnce(&mut Session<'_>) -> Result<T>,
    ) -> Result<T> {
        self.run(None, intent, body)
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

    fn run_erased(
        &self,
        ticket: Option<Ticket>,
        intent: &Intent,
        body: &mut dyn FnMut(&mut Session<'_>) -> Result<()>,
    ) -> Result<()> {
        let (shared, label, operation) = (&*self.shared, self.label.as_ref(), intent.operation);
        let subject = Subject(intent, label);
        let wait = Wait::within(shared, &subject, self.timeout);
        shared.check_usable().map_err(|error| wait.explain(error))?;
        // Each earlier call has its own deadline, so a started call needs none to wait for its turn.
        let in_line = || Wait::within(shared, &subject, self.timeout.filter(|_| ticket.is_none()));
        let mut turn = (shared.queue.enter(ticket, self.timeout, in_line))
            .and_then(|turn| shared.check_usable().map(|()| turn))
            .map_err(|error| shared.fail(wait.explain(error)))?;

        let _span =
            tracing::trace_span!(target: "comm", "call", rank = shared.rank, %subject).entered();
        let state = &mut *turn.guarded;
        let (sequence, start) = (state.number(operation), Tick::now());
        let recorder = &shared.member.recorder;
        let number = recorder.lock().begin(&shared.group, sequence, intent, label, start);
        let mut session = Session::new(self, state, intent, &wait);
        let outcome = session.attempt(body).map_err(|error| wait.explain(error));
        let (volume, end) = (session.volume, Tick::now());
        let mut recorder = recorder.lock();
        recorder.end(number, volume, end, outcome.as_ref().err());
        if let Err(error) = &outcome {
            drop(recorder);
            shared.note(error);
            return outcome;
        }
        let (tally, every) = (recorder.tally(shared.tally), shared.settings.sample_every);
        #[cfg(feature = "cuda")]
        if let Some(timer) = session.timer {
            tally.add_queued(label, operation, volume.bytes, timer, every);
            return Ok(());
        }
        tally.add(label, operation, volume.bytes, end.since(start), every);
        Ok(())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.member.recorder.lock().close_tally(self.tally);
    }
}

impl Shared {
    pub fn size(&self) -> usize {
        self.group.world_ranks.len()
    }

    pub fn with_tally<T>(&self, look: impl FnOnce(&mut Tally) -> T) -> T {
        look(self.member.recorder.lock().tally(self.tally))
    }

    #[inline]
    pub fn check_usable(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| {
            let cause = format!("the communicator can no longer be used: {failure}");
            let error = Error::new(failure.kind(), cause).with_hops(failure.hops());
            Err(error.with_ranks(failure.ranks().iter().copied()).with_source(failure.clone()))
        })
    }

    /// Makes every call from now on fail, here and on the peers that need this rank.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::PeerLost {
            // Before any call can return it: `end` wakes those that wait for their turn.
            _ = self.member.lost_a_peer.set(());
        }
        self.end(&error, &ExitReason::of(&error));
        error
    }

    /// As `fail`, for a rank that is leaving.
    pub fn close(&self, reason: &str) {
        self.end(&Error::backend("this rank has left the job"), &ExitReason::new(reason));
    }

    fn end(&self, error: &Error, exit_reason: &ExitReason) {
        if self.failure.set(error.clone()).is_ok() {
            self.monitor.fail(exit_reason);
            self.queue.wake();
        }
    }

    /// Waits for the calls that were started, and those queued on a GPU. Each has its own deadline.
    pub fn finish_started(&self) {
        let after_last = lock(&self.worker).after_last();
        _ = self.queue.reach(after_last, &Wait::within(self, &"exit", None));
        // The worker warns of a call that nothing waits for only after that call's turn has ended.
        let thread = lock(&self.worker).dismiss();
        _ = thread.map(JoinHandle::join);
        self.monitor.finish();
    }

    #[cold]
    fn note(&self, error: &Error) {
        tracing::debug!(target: "comm", kind = ?error.kind(), "{error}");
        match error.kind() {
            ErrorKind::Timeout => self.member.write_trace("timeout"),
            ErrorKind::Mismatch => self.member.write_trace("mismatch"),
            ErrorKind::PeerLost => self.member.write_trace("peer_lost"),
            _ => {}
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shared = &self.shared;
        write!(f, "rank {} of {} on {}", shared.rank, shared.size(), shared.group.backend)?;
        self.label.as_ref().map_or(Ok(()), |label| write!(f, ", labeled {:?}", label.text))
    }
}

/// Fails on every rank unless all have the same settings, of those that shape the protocol.
fn compare_settings(settings: &Settings, backend: &mut dyn Backend, wait: &Wait<'_>) -> Result<()> {
    const NAMES: [&str; 4] =
        ["the library's version", "`reproducible`", "`check`", "COMM_CHUNK_BYTES"];
    let record = description::encode(&[
        env!("CARGO_PKG_VERSION").to_owned(),
        settings.reproducible.to_string(),
        settings.check.to_string(),
        if settings.chunk_limit == usize::MAX {
            "none".into()
        } else {
            settings.chunk_limit.to_string()
        },
    ]);
    let records = gather_records(backend, &record, wait)?;
    description::compare(&records, &NAMES, 0..NAMES.len()).map_or(Ok(()), Err)
}
